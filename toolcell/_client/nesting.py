"""Runs that a tool starts on its own sandbox, and the deadlock that they can cause.

The outer run keeps its place on the server while its tool waits for the inner one. If every place
is held like that, no inner run can start. The client cannot be sure of it, because a URL may lead
to many replicas, so it tries an empty program first, which is harmless to give up on.
"""

import asyncio
import contextlib
import contextvars
import math
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from toolcell._client.connection import SandboxConnection
from toolcell._client.invoke import StartTask
from toolcell._client.pool import ConnectionPool
from toolcell._errors import ToolcellError
from toolcell._shared.protocol import Code

T = TypeVar("T")

_PROBE_TIMEOUT_S = 2
# For this long after a deadlock a probe gets less time, or a crowd would each wait for one in turn.
_AFTER_DEADLOCK_S = 10
_SHORT_PROBE_SHARE = 0.025


@dataclass(eq=False)
class OuterRun:
    """A run in flight, as the code of its tools finds it."""

    pool: ConnectionPool
    connection: SandboxConnection
    owner: object  # Stands for its session, if it is a step.
    async_calls: set[asyncio.Future[Any]] = field(default_factory=set)
    ended: bool = False


@dataclass(eq=False)
class Caller:
    """A tool call of a run, or the run's callbacks. A task that it starts may outlive it."""

    run: OuterRun
    returned: bool = False


# A tool inherits these, and so does any task or `asyncio.to_thread` that it starts.
_callers: contextvars.ContextVar[tuple[Caller, ...]] = contextvars.ContextVar(
    "toolcell_callers", default=()
)
# The threads of event loops for tools that are blocked in `Sandbox.run`, waiting for this code.
blocked_loops: contextvars.ContextVar[tuple[threading.Thread, ...]] = contextvars.ContextVar(
    "toolcell_blocked_loops", default=()
)


@contextlib.contextmanager
def _acting_for(run: OuterRun) -> Iterator[None]:
    others = (it for it in _callers.get() if it.run is not run and not it.run.ended)
    token = _callers.set((*others, caller := Caller(run)))
    try:
        yield
    finally:
        caller.returned = True
        with contextlib.suppress(ValueError):  # An abandoned task is closed in another context.
            _callers.reset(token)


def calling() -> contextlib.AbstractContextManager[None]:
    """Mark the code that starts in this block as belonging to one tool call of the current run."""
    return _acting_for(_callers.get()[-1].run)


def callers(pool: ConnectionPool) -> list[Caller]:
    """Return the calls of runs on `pool` that, directly or not, have started the current code."""
    return [it for it in _callers.get() if it.run.pool is pool and not it.run.ended]


class NestedRuns:
    def __init__(self) -> None:
        self.requested = 0  # The sandbox's runs, with those that have no connection yet.
        self._runs: set[OuterRun] = set()
        self._waiting: list[list[Caller]] = []  # The callers of each inner run.
        self._deadlock_at = -math.inf

    @contextlib.contextmanager
    def running(
        self,
        pool: ConnectionPool,
        connection: SandboxConnection,
        start_task: StartTask,
        owner: object,
    ) -> Iterator[StartTask]:
        """Mark the tasks that start in this block as one run's. Yield how to start its tools."""

        def start(tool: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
            run.async_calls.add(task := start_task(tool))
            task.add_done_callback(run.async_calls.discard)
            return task

        self._runs.add(run := OuterRun(pool, connection, owner))
        try:
            with _acting_for(run):
                yield start
        finally:
            run.ended = True
            self._runs.remove(run)

    async def run(
        self,
        outer: list[Caller],
        work: Callable[[], Awaitable[T]],
        probe: Callable[[], Coroutine[Any, Any, object]],
    ) -> T:
        """Return `work()` on behalf of `outer`, unless it seems that it could never start."""
        self._waiting.append(outer)
        try:
            run = outer[-1].run
            max_runs = run.connection.info.limits.max_runs
            places = min(max_runs, run.pool.max_connections)
            # While the loop for async tools is blocked, any other run may yet come to wait for it.
            held = self.requested if blocked_loops.get() else self._count_stuck()
            if held >= places:
                await self._wait_for_room(asyncio.create_task(probe()), places, max_runs)
            result = await work()
            self._deadlock_at = -math.inf
            return result
        finally:
            self._waiting.remove(outer)

    def _count_stuck(self) -> int:
        """Count the runs with a call that cannot return before an inner run does."""
        stuck = {it.run for outer in self._waiting for it in outer if not it.returned}
        if blocked_loops.get():
            stuck |= {run for run in self._runs if run.async_calls}
        return len(stuck & self._runs)

    async def _wait_for_room(self, probe: asyncio.Task[object], places: int, max_runs: int) -> None:
        is_recent = time.monotonic() < self._deadlock_at + _AFTER_DEADLOCK_S
        timeout_s = _PROBE_TIMEOUT_S * (_SHORT_PROBE_SHARE if is_recent else 1)
        try:
            while not (await asyncio.wait([probe], timeout=timeout_s))[0]:
                if self._count_stuck() >= places:
                    if not is_recent:
                        self._deadlock_at = time.monotonic()
                    raise _deadlock(places, max_runs)
            probe.result()
        finally:
            if probe.cancel():
                await asyncio.gather(probe, return_exceptions=True)


def _deadlock(places: int, max_runs: int) -> ToolcellError:
    limit = f"--max-runs {max_runs}" if max_runs == places else "--max-connections"
    return ToolcellError(
        f"a tool started this run, but the server is full ({limit}) of runs that are waiting for "
        "such tools. Start fewer runs at once, or give the tool a sandbox of its own",
        Code.NOT_STARTED.value,
        retryable=True,
    )
