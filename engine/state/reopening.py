"""Restores a saved file that a session's setup code has just opened, and still holds for writing.

SQLite notices that its file has changed, and a plain file object only needs to move to the new end.
Any other library would write its old view over the restored file, so it is cut off from it.
"""

import contextlib
import gc
import io
import os
import sys
from collections.abc import Iterable
from typing import Any

from engine import originals
from engine.state import closing

_SQLITE_MARK = b"SQLite format 3\0"
_SQLITE_SUFFIXES = ("-wal", "-shm", "-journal")
# These write through a plain file object, but keep their own idea of what the file holds.
_PACKERS = (
    ("zipfile", "ZipFile"),
    ("tarfile", "TarFile"),
    ("gzip", "GzipFile"),
    ("bz2", "BZ2File"),
    ("lzma", "LZMAFile"),
    ("compression.zstd", "ZstdFile"),
)
_WHY = "the setup code opened the file before the saved one was put back: open it again"


class HeldFiles:
    """Make it before the files are written, and call `finish` afterwards."""

    def __init__(self, root: str, names: Iterable[str]) -> None:
        self.lost: dict[str, str] = {}  # For the model: what, and why.
        self._plain: list[int] = []
        if not (inodes := closing.writable_files()):
            return
        objects = gc.get_objects()
        plain = {each.fileno() for each in objects if type(each) is io.FileIO and not each.closed}
        packed = _packed_descriptors(objects)
        plain -= packed
        cut_off = []
        for name in names:
            with contextlib.suppress(OSError):  # The setup code has made no such file.
                inode = originals.stat(f"{root}/{name}").st_ino
                holders = {descriptor for descriptor, held in inodes.items() if held == inode}
                self._plain += holders & plain
                if holders & packed or (holders - plain and not _is_sqlite(f"{root}/{name}")):
                    cut_off.append(name)
        if cut_off:
            _close_duckdb_files(objects)
        for name in cut_off:
            with contextlib.suppress(FileNotFoundError):  # A log, which its database has removed.
                originals.unlink(f"{root}/{name}")
                self.lost[f"the connection to {name}"] = _WHY

    def finish(self) -> None:
        for descriptor in self._plain:
            os.lseek(descriptor, 0, os.SEEK_END)


def _packed_descriptors(objects: list[object]) -> set[int]:
    """Return those that an archive or a compressor writes to."""
    found = [getattr(sys.modules.get(module), name, None) for module, name in _PACKERS]
    kinds = tuple(kind for kind in found if isinstance(kind, type))
    descriptors = set()
    for each in [it for it in objects if issubclass(type(it), kinds)]:
        with contextlib.suppress(Exception):  # It is closed, or in memory.
            file: Any = getattr(each, "fp", each)  # A ZipFile's.
            while not hasattr(file, "fileno"):  # A TarFile, and the stream that it may have.
                file = file.fileobj
            descriptors.add(file.fileno())
    return descriptors


def _is_sqlite(path: str) -> bool:
    """A database to which nothing has been written yet is empty."""
    with originals.open_file(path, "rb") as file:
        return path.endswith(_SQLITE_SUFFIXES) or file.read(len(_SQLITE_MARK)) in (
            _SQLITE_MARK,
            b"",
        )


def _close_duckdb_files(objects: list[object]) -> None:
    """DuckDB finds its log by name, so closing it any later would remove the restored one."""
    if kind := getattr(sys.modules.get("duckdb"), "DuckDBPyConnection", None):
        # The garbage collector does not track connections, only what holds them.
        for each in [it for it in gc.get_referents(*objects) if type(it) is kind]:
            with contextlib.suppress(Exception):  # It is closed already.
                if each.sql(
                    "select path from duckdb_databases() where path is not null"
                ).fetchall():
                    each.close()
