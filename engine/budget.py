"""Keeps the engine's work after a program inside what is left of the run's limits.

The broker kills a run that passes a limit, and its result is then lost. Work that `Budget.run`
does raises shortly before that: MemoryError, through RLIMIT_DATA, or OutOfTimeError, from a timer.
"""

import contextlib
import resource
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

from engine import memory, originals
from engine.interrupts import INTERRUPTS
from engine.link import Link
from engine.output import SERVER_LOAD
from toolcell._shared.limits import MB, Limits

T = TypeVar("T")

_TICK_S = 0.01
_RESERVE_S = 0.02  # For sending the response.
_RESERVE_BYTES = 8 * MB  # For the chunks of a transfer, and code that is yet to be paged in.
_PAGE_TABLE_SHARE = 256  # Page tables count against the limit, but not in the resident size.
_MAX_CAUSE_CHARS = 150


class OutOfTimeError(BaseException):
    """Its message is the limit's name. It passes the program's own `except Exception`."""


class Budget:
    """Make it when the job arrives. Use it in the main thread, inside `pristine.modules`."""

    def __init__(self, limits: Limits | None, link: Link, *, in_session: bool) -> None:
        self._limits, self._link = limits, link
        self.memory_bytes = limits.memory_mb * MB if limits else sys.maxsize
        self._reserve_bytes = _RESERVE_BYTES + self.memory_bytes // _PAGE_TABLE_SHARE
        self._started = originals.monotonic() - link.waited_s
        self._earlier_cpu_s = originals.process_time() if in_session else 0
        # The peak covers the process's life. One from a step with a higher limit says nothing.
        self._knows_memory = not in_session or memory.peak_bytes() <= self.memory_bytes
        self._data_limit = 0  # Zero until it is needed.
        self._is_exact = False
        self._armed = False

    def seconds_left(self) -> tuple[float, str]:
        """Return the time until the nearer of the two limits on it, and that limit's name."""
        if self._limits is None:
            return float("inf"), ""
        if INTERRUPTS.requested:
            return 0, "timeout_s"
        own_s = originals.monotonic() - self._started - self._link.waited_s - SERVER_LOAD.delay_s()
        return min(
            (self._limits.timeout_s - own_s, "timeout_s"),
            (self._limits.cpu_s + self._earlier_cpu_s - originals.process_time(), "cpu_s"),
        )

    def run(self, work: Callable[[], T], *, share: float = 0.8) -> T:
        """Give `work` the memory that is left, and a share of the time.

        It is called a second time if it ran out of memory, and a closer look finds more.
        """
        if self._limits is None:
            return work()
        # A cap would make the allocations of other threads fail too.
        if self._link.count_other_threads() or not self._knows_memory:
            return self._attempt(work, share, contextlib.nullcontext())
        if not self._data_limit:  # The peak is quick to read, and never less than the truth.
            _map_blas_buffer()
            self._allow(memory.peak_bytes())
        try:
            return self._attempt(work, share, self._cap())
        except MemoryError:
            if self._is_exact or memory.peak_bytes() > self.memory_bytes - self._reserve_bytes // 2:
                raise
        before, self._is_exact = self._data_limit, True
        self._allow(memory.resident_bytes())
        if self._data_limit < before + _RESERVE_BYTES:
            raise MemoryError
        return self._attempt(work, share, self._cap())

    def replacing(self, size: int) -> contextlib.AbstractContextManager[None]:
        """Cap memory for work that frees `size` resident bytes as it goes."""
        room = self._bytes_above_peak() + size
        return memory.soft_limit(resource.RLIMIT_DATA, self._data_bytes() + room)

    def _data_bytes(self) -> int:
        return memory.data_bytes(self._link.descriptor)

    def _bytes_above_peak(self) -> int:
        used_bytes = memory.peak_bytes() if self._knows_memory else 0
        return self.memory_bytes - self._reserve_bytes - used_bytes

    def _cap(self) -> contextlib.AbstractContextManager[None]:
        return memory.soft_limit(resource.RLIMIT_DATA, self._data_limit)

    def _allow(self, used_bytes: int) -> None:
        free_bytes = self.memory_bytes - used_bytes
        room = max(free_bytes - self._reserve_bytes, free_bytes // 4, 0)
        self._data_limit = self._data_bytes() + room

    def spare_bytes(self) -> int:
        """Return how much the work that is running may still allocate."""
        if self._link.count_other_threads() or not self._knows_memory:
            return self._bytes_above_peak()
        return self._data_limit - self._data_bytes()

    def _attempt(
        self, work: Callable[[], T], share: float, cap: contextlib.AbstractContextManager[None]
    ) -> T:
        left_s, name = self.seconds_left()
        if left_s < _RESERVE_S:
            raise OutOfTimeError(name)
        stop_s = max(left_s * (1 - share), _RESERVE_S)
        stop_bytes = max(self.memory_bytes - self._reserve_bytes // 2, memory.peak_bytes())

        def check(*_: object) -> None:
            if self._armed:
                left_s, name = self.seconds_left()
                if left_s < stop_s:
                    raise OutOfTimeError(name)
                if memory.peak_bytes() > stop_bytes:  # In pages that were mapped already.
                    raise MemoryError

        handler = signal.signal(signal.SIGALRM, check)
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.setitimer(signal.ITIMER_REAL, _TICK_S, _TICK_S)
        try:
            with cap:
                try:
                    self._armed = True
                    return work()
                finally:
                    self._armed = False
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)


def _map_blas_buffer() -> None:
    """OpenBLAS maps a large buffer on first use, and ends the process if that is refused."""
    with contextlib.suppress(Exception):  # There is no numpy, or the program has replaced it.
        sys.modules["numpy"].linalg.inv([[1.0]])


def explain(error: BaseException) -> str:
    """Say in a few words why work failed, whatever it raised."""
    if isinstance(error, OutOfTimeError):
        return f"the run has too little time left, see {error}"
    if isinstance(error, MemoryError):
        return "the run has too little memory left, see memory_mb"
    try:
        text = str(error)[:_MAX_CAUSE_CHARS].partition("\n")[0]
    except BaseException:  # The program wrote that `__str__`.
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
