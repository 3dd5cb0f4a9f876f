"""The keyword arguments of `run`. Its limits are inherited, so a new limit needs no edit here."""

import os
from collections.abc import Callable, Mapping
from typing import Final, Literal

from toolcell._result import Call
from toolcell._shared.limits import LimitOptions
from toolcell._shared.protocol import Policy, Stream, ToolStyle

FileContent = bytes | bytearray | memoryview | str | os.PathLike[str]
Direction = Literal["sent", "received"]
CALLBACKS: Final = ("on_output", "on_call", "on_transfer")


class ResumeOptions(LimitOptions, total=False):
    """What may differ from one attempt at a run to the next. None stands for the default."""

    keep_state: bool
    on_output: Callable[[Stream, str], object] | None
    on_call: Callable[[Call], object] | None
    on_transfer: Callable[[Direction, int, int], object] | None


class Options(ResumeOptions, total=False):
    inputs: Mapping[str, object] | None
    files: Mapping[str, FileContent] | None
    state: bytes | None
    policy: Policy | None
    tool_style: ToolStyle | None
    pausable: bool
