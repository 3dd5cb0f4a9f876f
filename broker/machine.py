"""How much memory the server has, and how much of it is free: the host's, or a cgroup's.

These totals count all that runs hold, with their files in a tmpfs and the kernel's memory for them.
"""

import os
import re
import time
from pathlib import Path

import psutil

from broker import cgroups

CORES = len(os.sched_getaffinity(0))

_AVAILABLE_KB = re.compile(rb"^MemAvailable: *(\d+)", re.MULTILINE)
_OOM_KILLS = re.compile(rb"^oom_kill (\d+)", re.MULTILINE)
_NUMBER = re.compile(rb"^(\d+)")
# What the kernel frees before it kills. A tmpfs's pages are on neither list of file pages.
_V1_CACHES = re.compile(rb"\ntotal_(?:in)?active_file (\d+)")
_V2_CACHES = re.compile(rb"\n(?:(?:in)?active_file|slab_reclaimable) (\d+)")
# Version 1 does not say how much of the kernel's memory is cache, as that of file names is. Past
# this share of the limit it is taken for cache, or a server that had run for long would seem full.
_V1_KERNEL_SHARE = 8
_CLAIM_S = 3  # From the kernel's kill of an executor until we know of it, at most.


def memory_bytes() -> int:
    return min([psutil.virtual_memory().total, *_memory_limits().values()])


def _memory_limits() -> dict[Path, int]:
    host_bytes = psutil.virtual_memory().total
    limits = cgroups.limits("memory", "max", "limit_in_bytes")
    return {file: limit for file, limit in limits.items() if limit < host_bytes}


class Machine:
    """Holds its files open, so that it can read them when the server is out of descriptors."""

    def __init__(self) -> None:
        self._limits = [
            (file.parent, file.name == "memory.max", limit)
            for file, limit in _memory_limits().items()
        ]
        self._descriptors: dict[tuple[Path, str], int | None] = {}
        self._proc = Path("/proc")
        counters = [
            (folder, name)
            for folder in cgroups.folders("memory")
            for name in ("memory.events", "memory.oom_control")
            if (folder / name).exists()
        ]
        self._oom_counter = counters[0] if counters else (self._proc, "vmstat")
        self._explained_kills = self._counted_kills = self._read(*self._oom_counter, _OOM_KILLS)
        self._counted_at = time.monotonic()
        self.free_bytes()

    def close(self) -> None:
        while self._descriptors:
            if (descriptor := self._descriptors.popitem()[1]) is not None:
                os.close(descriptor)

    def free_bytes(self) -> int:
        """Return how much more could be allocated before the kernel had to kill or swap."""
        free = self._read(self._proc, "meminfo", _AVAILABLE_KB) * 1024
        for folder, is_v2, limit in self._limits:
            if is_v2:
                used = self._read(folder, "memory.current")
                used -= self._read(folder, "memory.stat", _V2_CACHES)
            else:
                used = self._read(folder, "memory.usage_in_bytes")
                used -= self._read(folder, "memory.stat", _V1_CACHES)
                kernel = self._read(folder, "memory.kmem.usage_in_bytes")
                used -= max(0, kernel - limit // _V1_KERNEL_SHARE)
            free = min(free, limit - used)
        return free

    def forget_old_kills(self) -> None:
        """Call this while runs are in flight. A kill that none of them claims was not theirs."""
        if (age_s := time.monotonic() - self._counted_at) > _CLAIM_S:
            kills = self._read(*self._oom_counter, _OOM_KILLS)
            old_kills = kills if age_s > 2 * _CLAIM_S else self._counted_kills
            self._explained_kills = max(self._explained_kills, old_kills)
            self._counted_kills, self._counted_at = kills, time.monotonic()

    def explain_kill(self) -> bool:
        """Whether the kernel has killed a process for memory that no earlier call has claimed."""
        is_new = self._read(*self._oom_counter, _OOM_KILLS) > self._explained_kills
        self._explained_kills += is_new
        return is_new

    def _read(self, folder: Path, name: str, pattern: re.Pattern[bytes] = _NUMBER) -> int:
        """Return the sum of the numbers that match, or zero if the kernel has no such file."""
        if (folder, name) not in self._descriptors:
            file = folder / name
            self._descriptors[folder, name] = os.open(file, os.O_RDONLY) if file.exists() else None
        if (descriptor := self._descriptors[folder, name]) is None:
            return 0
        return sum(map(int, pattern.findall(os.pread(descriptor, 16384, 0))))
