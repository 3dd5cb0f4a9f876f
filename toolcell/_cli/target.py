"""Which sandbox a command uses: the server at `--url`, or a private one."""

import os
from typing import TypeVar

from toolcell._sandbox import AsyncSandbox, Sandbox

Box = TypeVar("Box", Sandbox, AsyncSandbox)


def sandbox(kind: type[Box], url: str | None, **flags: object) -> Box:
    """`flags` are for a server that this starts."""
    if url is not None:
        return kind(url, token=os.environ.get("TOOLCELL_TOKEN"))
    return kind.local(**flags)
