"""Keeps a few confined executors ready, leases each once, and replaces a dead zygote.

Leases are granted in the order that they asked, at most `--max-runs` at once. An executor goes to
one client only: a session keeps its own, and queues for each step.
"""

import asyncio
import collections
import contextlib
import time
from collections.abc import Coroutine, Iterator
from typing import Protocol

from broker import metrics
from broker.capacity import SPARE_EXECUTORS
from broker.executors.handle import Executor
from broker.executors.spawner import Spawner
from broker.logs import log
from broker.settings import Settings
from jail.config import JailConfig, JailError
from toolcell._shared.protocol import EndingReason

_RETRY_S = 0.25
_RESTART_AFTER_S = 10  # For so long a zygote may fail to give an executor before it is replaced.


class LiveSession(Protocol):
    def ask_to_leave(self, reason: EndingReason) -> None: ...


class Lease:
    """A place in the queue, and then a turn to run on one executor, until `Pool.lease` ends it."""

    def __init__(self, queue: collections.deque["Lease"], kept: Executor | None) -> None:
        self.executor: Executor | None = None
        self.kept = kept  # An executor that outlives the lease, until `Pool.release`.
        self._queue = queue
        self._settled = asyncio.Event()
        queue.append(self)

    async def wait(self, timeout_s: float | None) -> Executor | None:
        """Return None if the time runs out or `stop_waiting` is called first."""
        if not self._settled.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await self._settled.wait()
            self.stop_waiting()
        return self.executor

    def grant(self, executor: Executor) -> None:
        self.executor = executor
        self.stop_waiting()

    def stop_waiting(self) -> None:
        if not self._settled.is_set():
            self._queue.remove(self)
            self._settled.set()


class Pool:
    def __init__(self, config: JailConfig, settings: Settings) -> None:
        self.config = config
        self.spawner = Spawner(config)
        self.queue_timeout_s = settings.queue_timeout_s
        self.max_sessions, self.session_idle_s = settings.max_sessions, settings.session_idle_s
        self.sessions: set[LiveSession] = set()
        self.failure: str | None = None  # Why the last attempt to get an executor failed.
        self._failing_since = 0.0
        self._max_runs, self._max_queue = settings.max_runs, settings.max_queue
        self._max_leased = settings.max_leases
        self._running = 0
        self._ready: collections.deque[Executor] = collections.deque()
        self._queue: collections.deque[Lease] = collections.deque()
        self._leased: dict[Executor, asyncio.Event] = {}  # The event is set by `release`.
        self._alive = 0  # Starting, ready, leased or dying.
        self._starting = 0
        self._generation = 0  # An executor that was asked for in an earlier one is discarded.
        self._open = False
        self._tasks: set[asyncio.Task[None]] = set()
        metrics.RUNS_IN_FLIGHT.set_function(lambda: self._running)
        metrics.SESSIONS.set_function(lambda: len(self.sessions))
        metrics.RUNS_QUEUED.set_function(lambda: len(self._queue))
        metrics.EXECUTORS_READY.set_function(lambda: len(self._ready))

    async def start(self) -> None:
        """Raise the cause if a first executor cannot be confined. Call `stop` either way."""
        await self.spawner.start()
        first = await self.spawner.spawn(rehearse=False)
        self._alive += 1
        self._start_task(self._own_executor(self.spawner, first, self._generation))
        self._start_task(self._replace_zygotes())
        self._open = True

    async def stop(self) -> None:
        self._open = False
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.spawner.stop()

    @property
    def healthy(self) -> bool:
        return self._open and (self.failure is None or bool(self._ready))

    def is_full(self, kept: Executor | None) -> bool:
        """Whether one more lease would have to wait, with no room for it in the queue."""
        places = self._max_runs - self._running
        if kept and places:
            return False
        places = min(places, self._max_leased - len(self._leased))  # Idle sessions hold some.
        return len(self._queue) >= places + self._max_queue

    @property
    def why_busy(self) -> str:
        if self._running < self._max_runs and len(self._leased) >= self._max_leased:
            return "other runs and idle sessions hold the server's memory (--max-sessions)"
        return "the server is busy with --max-runs others"

    @contextlib.contextmanager
    def lease(self, kept: Executor | None = None) -> Iterator[Lease]:
        """Join the queue. When the block ends, an executor that is not kept is killed."""
        lease = Lease(self._queue, kept)
        try:
            self._dispatch()
            if not lease.executor:
                self._refill()
            yield lease
        finally:
            lease.stop_waiting()
            if lease.executor:
                self._running -= 1
                if not lease.kept:
                    self.release(lease.executor)
                self._dispatch()

    def release(self, executor: Executor) -> None:
        executor.meter.kill()
        if released := self._leased.pop(executor, None):
            released.set()
            self._dispatch()

    def discard_ready(self) -> None:
        """See to it that no executor which exists now, or is on its way, serves a later run."""
        self._generation += 1
        while self._ready:
            self._ready.pop().meter.kill()

    def _dispatch(self) -> None:
        while self._running < self._max_runs:
            # A session's step does not wait behind runs for which there is no executor.
            has_spare = self._ready and len(self._leased) < self._max_leased
            if not (lease := next((it for it in self._queue if has_spare or it.kept), None)):
                return
            if not (executor := lease.kept):
                executor = self._ready.popleft()
                if self.spawner.workspace_is_lost(executor):
                    executor.meter.kill()
                    continue
                self._leased[executor] = asyncio.Event()
            self._running += 1
            lease.grant(executor)

    def _refill(self) -> None:
        max_alive = self._max_leased + 2 * SPARE_EXECUTORS
        while (
            self._open
            and len(self._ready) + self._starting < SPARE_EXECUTORS
            and self._alive < max_alive
        ):
            self._starting += 1
            self._alive += 1
            self._start_task(self._add_executor())

    async def _add_executor(self) -> None:
        spawner, generation = self.spawner, self._generation
        try:
            executor = await spawner.spawn(rehearse=not self._queue and not self._running)
        except (JailError, OSError) as error:
            self._note_failure(error)
            lasting = time.monotonic() - self._failing_since > _RESTART_AFTER_S
            if (lasting or isinstance(error, TimeoutError)) and not self._ready:
                for session in self.sessions:  # They would die with the zygote.
                    session.ask_to_leave("restart")
                if not self._leased:
                    spawner.abandon()
            await asyncio.sleep(_RETRY_S)
            self._starting -= 1
            self._alive -= 1
            self._refill()
        else:
            self._starting -= 1
            await self._own_executor(spawner, executor, generation)

    async def _own_executor(self, spawner: Spawner, executor: Executor, generation: int) -> None:
        """Offer an executor, and close its descriptors once it is dead and nobody holds it."""
        try:
            self.failure = None
            if generation == self._generation:
                self._ready.append(executor)
                self._dispatch()
            else:
                executor.meter.kill()
            self._refill()
            await asyncio.shield(executor.meter.exited)
            if released := self._leased.get(executor):
                await released.wait()
        finally:
            with contextlib.suppress(ValueError):
                self._ready.remove(executor)
            executor.meter.kill()
            spawner.release(executor)
            self._alive -= 1
        self._refill()  # Only now, so that a fork does not compete with the response.

    async def _replace_zygotes(self) -> None:
        while True:
            await self.spawner.ended.wait()
            self._open = False
            self.discard_ready()
            log.warning("zygote_died")
            metrics.ZYGOTE_RESTARTS.inc()
            retry_s = _RETRY_S
            while not self._open:
                await self.spawner.stop()
                self.spawner = Spawner(self.config)
                try:
                    await self.spawner.start()
                    self._open = True
                except (JailError, OSError) as error:
                    self._note_failure(error)
                    await asyncio.sleep(retry_s)
                    retry_s = min(2 * retry_s, _RESTART_AFTER_S)
            self._failing_since = time.monotonic()
            self._refill()

    def _note_failure(self, error: Exception) -> None:
        """Log the first of a series. The reasons may differ only in an executor's number."""
        reason = str(error) or "it took too long"
        if self.failure is None:
            log.warning("no_executor", reason=reason)
            self._failing_since = time.monotonic()
        self.failure = reason

    def _start_task(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
