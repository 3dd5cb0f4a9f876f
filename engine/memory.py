"""How much memory this process has, measured without /proc, which the jail does not show."""

import contextlib
import mmap
import resource
from collections.abc import Iterator

from engine import originals
from toolcell._shared.limits import MB

_PROBE_STEP_BYTES = 2**18


@contextlib.contextmanager
def soft_limit(kind: int, value: int) -> Iterator[None]:
    """Lower a resource limit within the block."""
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The program's code has lowered the hard limit.
            resource.setrlimit(kind, (soft, hard))


def private_map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def peak_bytes() -> int:
    """Return the largest resident size so far, which is what the broker holds to the limit."""
    return originals.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def resident_bytes() -> int:
    """Return the resident size: the peak, less what can be touched before the peak moves.

    That takes time in proportion to the difference, and raises the peak by at most one step.
    """
    peak, touched = peak_bytes(), 0
    with contextlib.suppress(OSError, MemoryError), private_map(peak) as probe:
        with contextlib.suppress(OSError):  # A kernel without huge pages.
            probe.madvise(mmap.MADV_NOHUGEPAGE)
        while touched + _PROBE_STEP_BYTES <= peak:
            for offset in range(touched, touched + _PROBE_STEP_BYTES, mmap.PAGESIZE):
                probe[offset] = 1
            if peak_bytes() > peak:
                break
            touched += _PROBE_STEP_BYTES
    return peak - touched


def data_bytes() -> int:
    """Return, to within a megabyte, the private writable mappings that RLIMIT_DATA counts."""
    low, high = 0, 64 * MB
    while not _can_map_under(high):
        if high > 2**46:
            raise MemoryError
        low, high = high, 2 * high
    while high - low > MB:
        middle = (low + high) // 2
        low, high = (low, middle) if _can_map_under(middle) else (middle, high)
    return high


def _can_map_under(limit: int) -> bool:
    """Python itself may fail to allocate under so low a limit, so it is lifted first of all."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if before[1] != resource.RLIM_INFINITY and limit >= before[1]:
        return True
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
        try:
            private_map(mmap.PAGESIZE).close()
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)
    except (OSError, MemoryError):
        return False
    return True
