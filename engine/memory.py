"""How much memory this process has, measured without /proc, which the jail does not show."""

import contextlib
import ctypes
import errno
import mmap
import resource
from collections.abc import Iterator

from engine import originals
from toolcell._shared.limits import MB

_PROBE_STEP_BYTES = 2**18
_MAP_NORESERVE = 0x4000  # On x86-64 and arm64. The `mmap` module has it only from Python 3.13.
_PROBE_FLAGS = mmap.MAP_PRIVATE | _MAP_NORESERVE

# `mmap.mmap` needs a free descriptor. This one keeps the GIL.
_mmap = ctypes.PyDLL(None, use_errno=True).mmap
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)


@contextlib.contextmanager
def soft_limit(kind: int, value: int) -> Iterator[None]:
    """Set a resource limit within the block."""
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


def data_bytes(socket_fd: int) -> int:
    """Return, to within a megabyte, the private writable mappings that RLIMIT_DATA counts.

    It finds how much more would fit under a known limit. That stays well above what is mapped:
    a library's native threads go on allocating meanwhile, and some abort if they cannot.
    """
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]  # The jail always sets it.
    with soft_limit(resource.RLIMIT_DATA, address_space):
        room = _largest_mapping(socket_fd, address_space)
    if (step := room // 2) < MB:
        raise MemoryError
    at_most = address_space - room
    while at_most > 0:
        with soft_limit(resource.RLIMIT_DATA, at_most + step // 2):
            if not _would_fit(socket_fd, step):
                limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
                return limit - _largest_mapping(socket_fd, step)
        at_most -= step // 2
    return address_space  # A security module refuses each probe first. No cap will then bind.


def _largest_mapping(socket_fd: int, high: int) -> int:
    low = 0
    while high - low > MB:
        middle = (low + high) // 2
        low, high = (middle, high) if _would_fit(socket_fd, middle) else (low, middle)
    return low


def _would_fit(socket_fd: int, size: int) -> bool:
    """Ask without taking any room. Linux checks the limits before it refuses to map a socket."""
    _mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, _PROBE_FLAGS, socket_fd, 0)
    return ctypes.get_errno() != errno.ENOMEM
