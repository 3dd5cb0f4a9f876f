"""Each watchdog sleeps until it has a reason to end the run, and returns that verdict.

None of them answers the client: the run's owner does, on the first verdict.
"""

import asyncio
import math
import os
import signal
import time
from collections.abc import Awaitable, Callable

from broker.executors.handle import Executor
from broker.executors.spawner import Spawner
from jsonrpc import RpcError
from toolcell._shared.limits import MAX_FILES, MAX_FOLDER_DEPTH, MB, Limits
from toolcell._shared.protocol import Code

_MEMORY_POLL_S = 0.02
_WORKSPACE_POLL_S = 0.05
_SHORTEST_SLEEP_S = 0.005
_EXIT_STATUS_S = 5
_CORES = os.cpu_count() or 1
_FAIR_THREADS = 8
_WEIGHT_OF_A_NICE_STEP = 1.25  # See sched(7).
# For each limit on time: what it was spent on, and the advice.
_TIMEOUT_TEXTS = {
    "cpu_s": ("of CPU time", "Look for an endless loop, or use a faster method or less data."),
    "timeout_s": ("of running", "Look for an endless loop or a long sleep, or do less at once."),
    "tool_wait_s": ("of waiting for tools", "Make fewer slow calls, or make them together."),
}


class Clock:
    """Splits a run's time into its own, and that which the client kept it waiting."""

    def __init__(self) -> None:
        self._started = self._changed = time.monotonic()
        self._waited_s = 0.0
        self._waiting = False

    def set_waiting(self, waiting: bool) -> None:
        self._waited_s, self._changed, self._waiting = self.waited_s(), time.monotonic(), waiting

    def wall_s(self) -> float:
        return time.monotonic() - self._started

    def waited_s(self) -> float:
        return self._waited_s + (time.monotonic() - self._changed if self._waiting else 0)


async def timeout(executor: Executor, limits: Limits, clock: Clock) -> RpcError:
    while True:
        waited_s = clock.waited_s()
        left_s = {  # Until each limit could be reached, at the soonest.
            "cpu_s": (limits.cpu_s - executor.meter.cpu_s()) / _CORES,
            "timeout_s": limits.timeout_s - (clock.wall_s() - waited_s),
            "tool_wait_s": limits.tool_wait_s - waited_s,
        }
        limit = min(left_s, key=left_s.__getitem__)
        if left_s[limit] <= 0:
            break
        await asyncio.sleep(max(left_s[limit], _SHORTEST_SLEEP_S))
    spent, advice = _TIMEOUT_TEXTS[limit]
    message = f"The program was stopped after {getattr(limits, limit):g} s {spent} ({limit})."
    return RpcError(Code.TIMEOUT, f"{message} {advice}", limit=limit)


async def memory(executor: Executor, limits: Limits) -> RpcError:
    most_threads = _FAIR_THREADS
    while status := executor.meter.status():
        if max(status.peak_bytes, status.held_bytes) > limits.memory_mb * MB:
            return out_of_memory(limits)
        if status.threads > most_threads:
            most_threads = status.threads
            executor.meter.lower_priority(_niceness_for(most_threads))
        await asyncio.sleep(_MEMORY_POLL_S)
    # The main thread has ended. Others may live on, in memory that can no longer be read.
    return await cause_of_death(executor)


def _niceness_for(threads: int) -> int:
    """Keep many threads from starving other runs: together they weigh as `_FAIR_THREADS`."""
    return os.nice(0) + math.ceil(math.log(threads / _FAIR_THREADS, _WEIGHT_OF_A_NICE_STEP))


def out_of_memory(limits: Limits) -> RpcError:
    return RpcError(
        Code.MEMORY,
        f"The program was stopped for using more than {limits.memory_mb} MB of memory (memory_mb). "
        "Work through the data in pieces, and keep less of it at once.",
        limit="memory_mb",
    )


async def workspace(
    executor: Executor,
    spawner: Spawner,
    max_bytes: int,
    sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
) -> RpcError:
    measured_at_cpu_s, over = None, False
    while not spawner.workspace_is_lost(executor):
        if over:
            return RpcError(
                Code.MEMORY,
                f"The program was stopped because its files passed {max_bytes // MB} MB "
                f"(--workspace-mb), {MAX_FILES} entries or {MAX_FOLDER_DEPTH} levels. "
                "Write less, and delete what is no longer needed.",
                limit="workspace_mb",
            )
        await sleep(_WORKSPACE_POLL_S)
        if (cpu_s := executor.meter.cpu_s()) != measured_at_cpu_s:  # Or it has written nothing.
            measured_at_cpu_s = cpu_s
            over = await _measure_workspace(executor, spawner, cpu_s)
    return RpcError(
        Code.CRASHED,
        "The program was stopped because something on the server, such as a cleaner of TMPDIR, "
        "removed its working directory. The program is not at fault.",
    )


async def _measure_workspace(executor: Executor, spawner: Spawner, cpu_s: float) -> bool:
    """A busy program is paused while the answer is overdue, so that a delay gains it no room."""
    meter, paused = executor.meter, False
    answer = spawner.janitor.measure(executor.id, meter.pid)
    while not (await asyncio.wait([answer], timeout=_WORKSPACE_POLL_S))[0]:
        if not paused and meter.cpu_s() != cpu_s:
            meter.pause()
            paused = True
    if paused and not answer.result():
        meter.resume()
    return answer.result()


async def eof(executor: Executor, drained: asyncio.Event) -> RpcError:
    """Waits for the relay to drain the socket, so that a result which was sent comes first."""
    await drained.wait()
    return await cause_of_death(executor)


async def cause_of_death(executor: Executor) -> RpcError:
    executor.meter.kill()  # This does not change the status of one that is dying.
    exited = await executor.meter.wait_for_exit(_EXIT_STATUS_S)
    if exited is None:
        cause = "it was lost through a fault of the sandbox"
    elif exited.code == -signal.SIGSYS:
        return RpcError(
            Code.FORBIDDEN,
            "The program was killed for a forbidden system call, such as one that starts a "
            "process. Do the work in Python itself, or use a tool.",
        )
    elif exited.code == -signal.SIGKILL:
        cause = (
            "it was killed, as when the host runs out of memory, or it ended its main thread or "
            "closed the sandbox's socket"
        )
    elif exited.code < 0:
        cause = f"signal {-exited.code}, {signal.strsignal(-exited.code)}"
    else:
        cause = f"exit status {exited.code}"
    return RpcError(
        Code.CRASHED,
        f"The program's process died before it finished ({cause}). Avoid os._exit, signals and "
        "unsafe native calls; stderr may say more.",
    )
