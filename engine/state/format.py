"""A run's variables and workspace as bytes that users store, which every later version must open.

Format 1 is three lines and a payload:

    toolcell-state 1 python-3.11.7
    the SHA-256, in hex, of all but this line
    the manifest, as JSON
    each file's bytes, then each pickle's, in the manifest's order

`saving.py` writes it, and `restoring.py` reads it.
"""

import importlib.util
import platform
import re
from collections.abc import Sequence

import msgspec

from engine.language.source import Source
from engine.state.pickles import Needs, Pickle
from engine.state.workspace import Entry
from jsonrpc import Count
from toolcell._shared import archive
from toolcell._shared.decoding import DECODE_ERRORS

FORMAT = 1
TITLE = f"toolcell-state {FORMAT} python-{platform.python_version()}\n".encode()
_FORMAT = re.compile(rb"toolcell-state (\d{1,9}) ")  # Every later format must begin like this.
_HEAD = re.compile(rb"(toolcell-state 1 python-\S{1,64}\n)([0-9a-f]{64})\n")
_NEWLINE = re.compile(rb"\n")
HEAD_BYTES = len(TITLE) + 65
BYTECODE = importlib.util.MAGIC_NUMBER.hex()
_ADVICE = "Pass the bytes exactly as an earlier run returned them, or start again without state."


class StateError(Exception):
    __module__ = "builtins"


class _Variable(msgspec.Struct, frozen=True, omit_defaults=True):
    names: list[str]
    size: Count
    needs: Needs
    set_tables: bool = False


class Manifest(msgspec.Struct, frozen=True):
    step: Count  # How many runs led here.
    bytecode: str
    sources: dict[str, Source]  # Of the functions that are kept, by file name.
    folders: list[str]  # The empty ones.
    files: list[tuple[str, Count]]
    variables: list[_Variable]


_decode_manifest = msgspec.json.Decoder(Manifest).decode


def damaged(how: object) -> StateError:
    return StateError(f"the state is damaged: {how}. {_ADVICE}")


def manifest(
    step: int,
    sources: dict[str, Source],
    folders: list[str],
    files: list[Entry],
    pickles: Sequence[Pickle],
) -> bytes:
    """Return the third line."""
    variables = [_Variable(it.names, it.size, it.needs, it.has_set_tables) for it in pickles]
    return msgspec.json.encode(Manifest(step, BYTECODE, sources, folders, files, variables)) + b"\n"


def read_title(data: memoryview) -> tuple[bytes, bytes, int]:
    """Return the first line, the checksum, and the offset of the manifest."""
    if (stated := _FORMAT.match(data)) and int(stated[1]) > FORMAT:
        raise StateError(
            f"the state has format {int(stated[1])}, and this server reads format {FORMAT}. "
            "Upgrade toolcell, or start again without state."
        )
    if not (head := _HEAD.match(data)):
        raise StateError(f"the state is damaged, or is not toolcell state. {_ADVICE}")
    return head[1], head[2], head.end()


def read_manifest(data: memoryview, start: int, state_bytes: int) -> tuple[Manifest, int]:
    """Return the manifest that begins at `start`, and the offset of the payload."""
    end = newline.end() if (newline := _NEWLINE.search(data, start)) else start
    try:
        found = _decode_manifest(data[start:end])
        for name in (*found.folders, *(name for name, _ in found.files)):
            archive.check_name(name)
        sizes = [size for _, size in found.files] + [each.size for each in found.variables]
        if end + sum(sizes) != state_bytes:
            raise ValueError("its sizes do not add up")
    except DECODE_ERRORS as error:
        raise damaged(error) from None
    return found, end
