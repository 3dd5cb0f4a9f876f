"""What the scheduler knows of an executor that a run or a session holds."""

import asyncio
import contextlib
import time

from broker.executors.meter import Meter, Status

_BUSY_S = 0.001  # Of CPU time between two looks.
_MAX_THREADS_READ = 16  # A run with more is taken to want a CPU whenever it has used one.
_COUNT_PERIOD_S = 0.005  # For each thread, so that counting takes a small share of the broker.


class Activity:
    def __init__(self, meter: Meter, tenant: str, shared_bytes: int, workspace_bytes: int) -> None:
        """`shared_bytes` is how much of a new executor's resident memory is the zygote's."""
        self.meter, self.tenant = meter, tenant
        self.limit_bytes = 0  # What its run may come to hold, files included.
        self.status: Status | None = None  # At the last look that found that it had run.
        self.wants_cpu = self.is_paused = False
        self.is_ending = False  # Its run has a verdict, and must not be kept waiting.
        self.is_leaving = False  # It is saving a session, as the server asked.
        self.was_stopped = False  # Because the server was out of memory.
        self.leases = self.turn_ticks = 0
        self._shared_bytes, self._workspace_bytes = shared_bytes, workspace_bytes
        self._rested_bytes = 0
        self._file_bytes: int | None = None  # Read when it is needed, and again once it has run.
        self._cpu_s = self._ran_at = self._counted_at = 0.0
        self._has_run = asyncio.Event()

    def begin(self, limit_bytes: int) -> None:
        self.limit_bytes, self.status, self._file_bytes = limit_bytes, None, None
        self.is_ending = self.is_leaving = False
        self.leases += 1
        self._rested_bytes, self._ran_at = self.own_bytes, time.monotonic()

    @property
    def own_bytes(self) -> int:
        return max(0, self.meter.held_bytes - self._shared_bytes)

    def total_bytes(self) -> int:
        """With an estimate of its files: all that it has written, up to a workspace's size."""
        if self._file_bytes is None:
            self._file_bytes = min(self.meter.written_bytes(), self._workspace_bytes)
        return self.own_bytes + self._file_bytes

    @property
    def grown_bytes(self) -> int:
        """Since it last waited."""
        return self.own_bytes - self._rested_bytes

    @property
    def reserved_bytes(self) -> int:
        return max(0, self.limit_bytes - self.meter.held_bytes)

    def look(self) -> bool:
        """Return whether it is computing. This is cheap for one that has not run since the last."""
        if self.is_paused:
            self._measure()
            return True
        used_s = self._measure()
        state, threads = (self.status.state, self.status.threads) if self.status else (b"S", 1)
        if state in b"RD" or threads == 1:
            self.wants_cpu = state in b"RD"
        elif threads > _MAX_THREADS_READ:
            self.wants_cpu = used_s > 0
        elif used_s or self.wants_cpu:
            self.wants_cpu = self.meter.is_runnable()
        if not (is_busy := self.wants_cpu or used_s >= _BUSY_S):
            self._rested_bytes = self.own_bytes
        return is_busy

    def _measure(self) -> float:
        cpu_s = self.meter.cpu_s()
        used_s, self._cpu_s = abs(cpu_s - self._cpu_s), cpu_s  # A new step counts from zero.
        if used_s or (self.wants_cpu and not self.is_paused):
            self.status = self.meter.status()
            self.note_run()
            threads = self.status.threads if self.status else 1
            if threads > 1 and self._ran_at > self._counted_at + threads * _COUNT_PERIOD_S:
                self._counted_at = self._ran_at
                self.meter.count_cpu_waits()  # Before they end.
        return used_s

    def note_run(self) -> None:
        self._ran_at, self._file_bytes = time.monotonic(), None
        self._has_run.set()
        self._has_run.clear()

    def has_run_within(self, period_s: float) -> bool:
        return time.monotonic() - self._ran_at < period_s

    async def until_it_runs(self, timeout_s: float | None = None) -> None:
        """Return at the next look that reads `status`. Watchdogs wait here, and cost nothing."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._has_run.wait()

    def pause(self) -> None:
        if not self.is_paused:
            self.is_paused = self.wants_cpu = True
            self.meter.pause()

    def resume(self) -> None:
        if self.is_paused:
            self.is_paused = False
            self.meter.resume()
