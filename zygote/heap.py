"""Arranges the zygote's memory so that a fork copies little of it. No object changes."""

import contextlib
import gc
import os
import re
import sys

from jail import libc

_POOL_BYTES = 16 * 2**10  # Python keeps small objects of one size together, in pools.
_BLOCK_SIZES = range(48, 513, 16)  # Those that a `bytes` can have.
_MAX_FILLERS = 4096  # For each size. Another allocator than Python's may never start a pool.
_ANONYMOUS_MAPPING = re.compile(rb"^(\w+)-(\w+) rw-p \w+ 00:00 .*?^Rss: +(\d+)", re.M | re.S)
_MIN_RESIDENT_SHARE = 0.9  # A huge page is resident as a whole, and counts against `memory_mb`.
_MADV_COLLAPSE = 25

_fillers: list[bytes] = []


def settle(proc: int) -> None:
    """Call this last before forking begins. `proc` is a descriptor of the host's /proc."""
    gc.collect()
    gc.freeze()  # A collection in an executor would otherwise copy every page.
    for size in _BLOCK_SIZES:
        _fill_gaps(size)
    with contextlib.suppress(OSError):
        _use_huge_pages(proc)


def _fill_gaps(size: int) -> None:
    """Take the free blocks among old objects, so that new ones share a few pages of their own."""
    length, pool, in_pool = size - sys.getsizeof(b""), 0, 0
    for _ in range(_MAX_FILLERS):
        _fillers.append(filler := bytes(length))
        last_pool, pool = pool, id(filler) // _POOL_BYTES
        in_pool = in_pool + 1 if pool == last_pool else 1
        if in_pool * size > _POOL_BYTES * 3 // 4:
            del _fillers[-in_pool:]
            return


def _use_huge_pages(proc: int) -> None:
    """A fork and an exit handle each as one piece, while a write still copies one small page."""
    with open(os.open("self/smaps", os.O_RDONLY, dir_fd=proc), "rb") as smaps:
        mappings = _ANONYMOUS_MAPPING.findall(smaps.read())
    for first, last, resident_kb in mappings:
        start, end = int(first, 16), int(last, 16)
        if int(resident_kb) * 1024 >= (end - start) * _MIN_RESIDENT_SHARE:
            # It fails before Linux 6.1, and where the kernel has no huge page to spare.
            with contextlib.suppress(OSError):
                libc.call("madvise", start, end - start, _MADV_COLLAPSE)
