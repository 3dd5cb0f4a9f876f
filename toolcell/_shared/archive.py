"""Many files as one blob: a line of JSON, `[["name", size], ...]`, then each file's bytes.

An archive is untrusted. What is read from one has only plain relative names, no two of which
collide, and sizes that add up. Anything else raises ValueError, in time linear in the input.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec

from toolcell._shared.decoding import DECODE_ERRORS
from toolcell._shared.limits import MAX_FILES

MAX_INDEX_BYTES = 4 * 2**20
_MAX_NAME_BYTES = 4095
_MAX_PART_BYTES = 255

_Entries = list[tuple[str, Annotated[int, msgspec.Meta(ge=0)]]]


def check_name(name: str) -> None:
    """Refuse all but `a/b.txt`: a name that stays inside whichever POSIX folder it is joined to."""
    try:
        encoded = name.encode()
    except UnicodeError:
        raise ValueError(f"the file name {name[:200]!r} is not valid Unicode") from None
    parts = encoded.split(b"/")
    if b"\0" in encoded or not {b"", b".", b".."}.isdisjoint(parts):
        raise ValueError(f"{name[:200]!r} is not a plain relative file name, such as 'data/a.csv'")
    if len(encoded) > _MAX_NAME_BYTES or max(map(len, parts)) > _MAX_PART_BYTES:
        raise ValueError(f"the file name {name[:200]!r} is too long")


def _check_names(names: list[str]) -> None:
    if len(names) > MAX_FILES:
        raise ValueError(f"{len(names)} files are over the limit of {MAX_FILES}")
    for name in names:
        check_name(name)
    # With a slash at its end, a name sorts straight before whatever is inside it.
    for first, second in itertools.pairwise(sorted(f"{name}/" for name in names)):
        if second.startswith(first):
            clash = "occurs twice" if first == second else "is both a file and a folder"
            raise ValueError(f"the name {first[:-1][:200]!r} {clash}")


def index(entries: Iterable[tuple[str, int]]) -> bytes:
    """Return an archive's first line, with its newline, for these names and sizes."""
    entries = list(entries)
    _check_names([name for name, _ in entries])
    line = msgspec.json.encode(entries) + b"\n"
    if len(line) > MAX_INDEX_BYTES:
        raise ValueError(f"the names of the files take over {MAX_INDEX_BYTES} bytes")
    return line


def read_index(head: bytes | bytearray, archive_bytes: int) -> tuple[list[tuple[str, int]], int]:
    """Return the names and sizes in an archive that begins with `head`, and its data's offset."""
    start = head.find(b"\n", 0, MAX_INDEX_BYTES) + 1
    if not start:
        raise ValueError(f"the archive has no index in its first {MAX_INDEX_BYTES} bytes")
    try:
        entries = msgspec.json.decode(head[:start], type=_Entries)
    except DECODE_ERRORS as error:
        raise ValueError(f"the archive's index is damaged: {error}") from None
    _check_names([name for name, _ in entries])
    if start + sum(size for _, size in entries) != archive_bytes:
        raise ValueError("the sizes in the archive's index do not add up to its length")
    return entries, start


def parts(files: Mapping[str, bytes]) -> list[bytes]:
    return [index((name, len(data)) for name, data in files.items()), *files.values()]


def pack(files: Mapping[str, bytes]) -> bytes:
    return b"".join(parts(files))


def unpack(data: bytes | bytearray) -> dict[str, bytes]:
    entries, offset = read_index(data, len(data))
    files = {}
    with memoryview(data) as view:
        for name, size in entries:
            files[name] = bytes(view[offset : offset + size])
            offset += size
    return files
