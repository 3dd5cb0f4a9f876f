"""Measures and stops what an executor runs, from outside. Nothing that it says is believed here.

It assumes that an executor is one process. So do the users of `Meter.pid`: the self-test, and the
watchdog that asks the janitor to measure a workspace.
"""

import asyncio
import contextlib
import os
import re
import signal
import time
from collections.abc import Iterator
from typing import NamedTuple

from jail import libc
from zygote.messages import Exited

_STATUS = re.compile(
    rb"\nState:\s*(\w).*?\nVmHWM:\s*(\d+).*?\nVmRSS:\s*(\d+).*?\nVmPTE:\s*(\d+).*?\nThreads:\s*(\d+)",
    re.DOTALL,
)
_WRITE_BYTES_PER_CPU_S = 2 * 2**30  # To a tmpfs, roughly.
_CPUCLOCK_SCHED = 2  # In the id of a process's CPU clock, as clock_getcpuclockid(3) makes it.


class Status(NamedTuple):
    peak_bytes: int  # Since `reset`.
    held_bytes: int  # Resident pages, and the page tables, of which sparse mappings need many.
    threads: int
    state: bytes  # The main thread's: R if it has a CPU or wants one, D if it waits for the disk.


class Meter:
    """Before `attach` and after `close`, it has no process: signals do nothing."""

    def __init__(self) -> None:
        self.pid = 0
        # None if the zygote died, and took the exit status with it.
        self.exited: asyncio.Future[Exited | None] = asyncio.get_running_loop().create_future()
        self._pidfd = self._status_fd = -1
        self._cpu_baseline_s = self._earlier_cpu_s = 0.0  # The latter is that of earlier steps.
        self._earlier_peak_bytes = self._peak_bytes = self._seen_bytes = 0
        self._pauses, self._was_killed = 0, False
        self._delay_s = self._paused_at = 0.0
        self._cpu_waits_ns: dict[str, int] = {}  # By thread.
        self.held_bytes = 0  # At the last `status`.

    def attach(self, pidfd: int) -> None:
        """Take over the process's pidfd."""
        self._pidfd = pidfd
        # The zygote's own number for the process is from another PID namespace.
        with open(f"/proc/self/fdinfo/{pidfd}", "rb", 0) as fdinfo:
            self.pid = int(fdinfo.read().partition(b"\nPid:")[2].split()[0])
        # Held open, so that the watchdog can read it even when the server is out of descriptors.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It is dead already.
            self._status_fd = os.open(f"/proc/{self.pid}/status", os.O_RDONLY)

    def close(self) -> None:
        descriptors = {self._pidfd, self._status_fd} - {-1}
        self._pidfd = self._status_fd = -1
        for descriptor in descriptors:
            os.close(descriptor)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def pause(self) -> None:
        """Stop every thread until there has been a `resume` for each `pause`."""
        if not self._pauses:
            self._paused_at = time.monotonic()
        self._pauses += 1
        self._signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._delay_s += time.monotonic() - self._paused_at
            self._signal(signal.SIGCONT)

    def kill(self) -> None:
        if not self._was_killed:
            self._signal(signal.SIGKILL)
            self._was_killed = self._pidfd >= 0

    async def wait_for_exit(self, timeout_s: float) -> Exited | None:
        """Return None if it has not exited by then, or its exit status is lost."""
        await asyncio.wait([self.exited], timeout=timeout_s)
        return self.exited.result() if self.exited.done() else None

    def reset_cpu(self) -> None:
        self._cpu_baseline_s += self.cpu_s()

    def reset(self) -> None:
        """Count CPU time, delays and the peak of memory from now on."""
        self._earlier_cpu_s += self.cpu_s()
        self.reset_cpu()
        self.count_cpu_waits()
        self._delay_s, self._paused_at = 0, time.monotonic()
        self._earlier_peak_bytes, self._seen_bytes = self._peak_bytes, 0

    def peak_since_reset(self, lifetime_peak_bytes: int) -> int:
        """The kernel keeps one peak for a process's life. Below that, there are only our polls."""
        if lifetime_peak_bytes > self._earlier_peak_bytes:
            return lifetime_peak_bytes
        return self._seen_bytes

    def cpu_s(self) -> float:
        """Return the CPU time of all threads since `reset_cpu`."""
        if self.exited.done() and (exited := self.exited.result()):
            return max(0, exited.cpu_s - self._cpu_baseline_s)
        try:
            return time.clock_gettime(~self.pid << 3 | _CPUCLOCK_SCHED) - self._cpu_baseline_s
        except OSError:
            return 0

    def delay_s(self) -> float:
        """Return the time since `reset` that it was paused, or was counted as wanting a CPU."""
        paused_now_s = time.monotonic() - self._paused_at if self._pauses else 0
        return self._delay_s + paused_now_s

    def count_cpu_waits(self) -> None:
        """Add the longest that any one thread has waited for a CPU since the last count.

        The kernel counts a wait once it is over, and forgets those of a thread that has ended.
        """
        earlier = self._cpu_waits_ns
        self._cpu_waits_ns = {
            thread: int(text.split()[1]) for thread, text in self._read_threads("schedstat")
        }
        waits_ns = [ns - earlier.get(thread, 0) for thread, ns in self._cpu_waits_ns.items()]
        self._delay_s += max([0, *waits_ns]) / 1e9

    def written_bytes(self) -> int:
        """Return what it has passed to `write` in its life, or else what it has had the time to.

        Only root may read that of a process which is not dumpable, as in `namespaces` mode.
        """
        try:
            with open(f"/proc/{self.pid}/io", "rb", 0) as file:
                return int(file.read(1024).partition(b"wchar:")[2].split()[0])
        except OSError:
            return int((self._earlier_cpu_s + self.cpu_s()) * _WRITE_BYTES_PER_CPU_S)

    def is_runnable(self) -> bool:
        """Whether any thread has a CPU or waits for one. The state follows the thread's name."""
        stats = self._read_threads("stat")
        return any(text.rpartition(b") ")[2].startswith(b"R") for _, text in stats)

    def _read_threads(self, name: str) -> Iterator[tuple[str, bytes]]:
        for thread in self._threads():
            path = f"/proc/{self.pid}/task/{thread}/{name}"
            with contextlib.suppress(OSError), open(path, "rb", 0) as file:
                yield thread, file.read(1024)

    def _threads(self) -> list[str]:
        try:
            return os.listdir(f"/proc/{self.pid}/task")
        except OSError:
            return []

    def status(self) -> Status | None:
        """Return None once the main thread has ended."""
        if self._status_fd < 0:
            return None
        try:
            # Past the first line, which is a name that the program chooses.
            found = _STATUS.search(os.pread(self._status_fd, 65536, 0).partition(b"\n")[2])
        except ProcessLookupError:
            return None
        if not found:
            return None
        peak_kb, resident_kb, tables_kb, threads = map(int, found.groups()[1:])
        self._peak_bytes = max(self._peak_bytes, peak_kb * 1024)
        self._seen_bytes = max(self._seen_bytes, resident_kb * 1024)
        peak_bytes = self.peak_since_reset(peak_kb * 1024)
        self.held_bytes = (resident_kb + tables_kb) * 1024
        return Status(peak_bytes, self.held_bytes, threads, found[1])

    def lower_priority(self, niceness: int) -> None:
        for thread in self._threads():
            with contextlib.suppress(OSError):  # It has ended, or is nicer already.
                os.setpriority(os.PRIO_PROCESS, int(thread), niceness)

    def _signal(self, number: signal.Signals) -> None:
        if self._pidfd >= 0:
            with contextlib.suppress(ProcessLookupError):
                libc.call("pidfd_send_signal", self._pidfd, number, None, 0)
