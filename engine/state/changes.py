"""Tells which of a session's files a step has changed, without reading them.

A write changes a file's ctime, with two exceptions. The kernel's clock for files moves only once in
a tick, so a program does not start before it has moved past every ctime on record. And a write to
a shared memory map may leave the time as it is, so a mapped file is judged by its content.
"""

import os
import weakref
from collections.abc import Callable
from typing import NamedTuple

from engine import originals

_CLOCK_REALTIME_COARSE = 5  # See clock_gettime(2).
_SLEEP_S = 0.0005
_MAX_SLEEPS = 40  # Two ticks of the slowest clock, in case it has been set back.
_SECOND_NS = 10**9

_maps: dict[int, weakref.WeakSet[object]] = {}  # By inode.


def note_map(descriptor: int, mapping: object) -> None:
    """Record that the program can write to a file through `mapping`."""
    _maps.setdefault(originals.fstat(descriptor).st_ino, weakref.WeakSet()).add(mapping)


class Version(NamedTuple):
    inode: int
    size: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Version":
        return cls(status.st_ino, status.st_size, status.st_ctime_ns)


class Changes:
    """The version of each file that the client has."""

    def __init__(self) -> None:
        self._known: dict[str, Version] = {}
        self._checksums: dict[str, int] = {}  # Of the mapped files.
        self._found_checksums: dict[str, int] = {}
        self._newest_ns = 0

    def is_known(self, name: str, version: Version) -> bool:
        return self._known.get(name) == version

    def is_all(self, versions: dict[str, Version]) -> bool:
        """Whether these are the very files that the client has."""
        return not _maps and versions == self._known

    def is_unchanged(self, name: str, version: Version, checksum: Callable[[], int]) -> bool:
        if version.inode in _maps:
            self._found_checksums[name] = checksum()
            return self.is_known(name, version) and (
                self._found_checksums[name] == self._checksums.get(name)
            )
        return self.is_known(name, version)

    def record(self, name: str, version: Version) -> None:
        # A file system that counts whole seconds, or even two, would need too long a wait.
        if not version.ctime_ns % _SECOND_NS and _now_ns() < version.ctime_ns + 2 * _SECOND_NS:
            self._known.pop(name, None)
        else:
            self._known[name] = version
            self._newest_ns = max(self._newest_ns, version.ctime_ns)

    def replace(self, versions: dict[str, Version]) -> None:
        """Record that these are all the files, and that the client has them."""
        self._known, self._checksums, self._found_checksums = {}, self._found_checksums, {}
        for name, version in versions.items():
            self.record(name, version)
        for inode in [inode for inode, maps in list(_maps.items()) if not maps]:
            del _maps[inode]

    def wait_for_clock(self) -> None:
        for _ in range(_MAX_SLEEPS if self._newest_ns else 0):
            if _now_ns() > self._newest_ns:
                break
            originals.sleep(_SLEEP_S)
        self._newest_ns = 0


def _now_ns() -> int:
    return originals.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
