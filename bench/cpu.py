"""CPU time, read from outside the processes that use it."""

import contextlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import psutil

from bench.subjects import Server

_CPUCLOCK_SCHED = 2  # The kernel's name for the CPU clock that the scheduler keeps.


def used_s(processes: Iterable[psutil.Process]) -> float:
    """Add up the processes' CPU clocks, which count nanoseconds where /proc counts ticks."""
    # Python has no clock_getcpuclockid(3), so this makes the clock's id as that function does.
    return sum(time.clock_gettime(~process.pid << 3 | _CPUCLOCK_SCHED) for process in processes)


class Shares(NamedTuple):
    broker: float
    zygote: float  # With the keeper: every other process of the server's that lasted.
    executor: float
    client: float


class Split:
    """Who has used the CPU since this was made. Make it and read it while the server is at rest."""

    def __init__(self, server: Server) -> None:
        self._broker = server.process
        self._before = self._read()
        self._client_before_s = time.process_time()

    def seconds(self) -> Shares:
        client_s, after = time.process_time() - self._client_before_s, self._read()
        own_s = reaped_s = 0.0
        for process in after.keys() & self._before.keys():
            own_s += after[process][0] - self._before[process][0]
            reaped_s += after[process][1] - self._before[process][1]
        broker_s = after[self._broker][0] - self._before[self._broker][0]
        return Shares(broker_s, own_s - broker_s, reaped_s, client_s)

    def _read(self) -> dict[psutil.Process, tuple[float, float]]:
        """Return each process's own time, and that of the children which it has waited for."""
        readings = {}
        for process in self._broker, *self._broker.children(recursive=True):
            # The pool may be letting a spare executor go.
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                times = process.cpu_times()
                readings[process] = used_s([process]), times.children_user + times.children_system
        return readings
