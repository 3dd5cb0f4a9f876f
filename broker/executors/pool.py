"""Keeps confined executors ready, leases each once, and replaces a dead zygote.

A lease is granted when its tenant's turn comes, if the quotas and the scheduler allow. An executor
goes to one client only: a session keeps its own, and queues for each step.
"""

import asyncio
import collections
import contextlib
import time
from collections.abc import Coroutine, Iterable, Iterator
from typing import Protocol

from broker import metrics
from broker.capacity import SPARE_EXECUTORS, left_for_others
from broker.executors.handle import Executor
from broker.executors.queue import Lease, Queue
from broker.executors.scheduler import Scheduler
from broker.executors.spawner import Spawner
from broker.identity import Identity
from broker.logs import log
from broker.machine import CORES
from broker.settings import Settings
from jail.config import JailConfig, JailError
from toolcell._shared.limits import MB
from toolcell._shared.protocol import EndingReason

_RETRY_S = 0.25
_RESTART_AFTER_S = 10  # For so long a zygote may fail to give an executor before it is replaced.
_MAX_SPARES = max(16, 4 * CORES)
_SHRINK_AFTER_S = 5  # Without a run that found no spare.
_MAX_QUEUE_WHEN_LOW = 64  # Each holds its request in the broker's memory.


class LiveSession(Protocol):
    tenant: str
    ending: EndingReason | None

    @property
    def is_idle(self) -> bool: ...

    @property
    def own_bytes(self) -> int: ...

    def ask_to_leave(self, reason: EndingReason) -> None: ...


class Pool:
    def __init__(self, config: JailConfig, settings: Settings) -> None:
        self.config = config
        self.spawner = Spawner(config)
        self.scheduler = Scheduler(settings, self._dispatch, self._evict)
        self.queue_timeout_s = settings.queue_timeout_s
        self.max_sessions, self.session_idle_s = settings.max_sessions, settings.session_idle_s
        self.sessions: set[LiveSession] = set()
        self.failure: str | None = None  # Why the last attempt to get an executor failed.
        self._failing_since = 0.0
        self._settings = settings
        self._running = collections.Counter[str]()  # By tenant.
        self._ready: collections.deque[Executor] = collections.deque()
        self._queue = Queue()
        self._leased: dict[Executor, asyncio.Event] = {}  # The event is set by `release`.
        self._alive = 0  # Starting, ready, leased or dying.
        self._starting = 0
        self._spares = SPARE_EXECUTORS  # How many are wanted.
        self._shrinking: asyncio.TimerHandle | None = None
        self._generation = 0  # An executor that was asked for in an earlier one is discarded.
        self._open = False
        self._tasks: set[asyncio.Task[None]] = set()
        metrics.RUNS_IN_FLIGHT.set_function(self._running.total)
        metrics.SESSIONS.set_function(lambda: len(self.sessions))
        metrics.RUNS_QUEUED.set_function(lambda: len(self._queue))
        metrics.EXECUTORS_READY.set_function(lambda: len(self._ready))

    async def start(self) -> None:
        """Raise the cause if a first executor cannot be confined. Call `stop` either way."""
        await self.spawner.start()
        first = await self.spawner.spawn(rehearse=False)
        if status := first.meter.status():
            self.scheduler.shared_bytes = status.held_bytes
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
        self.scheduler.close()

    @property
    def healthy(self) -> bool:
        return self._open and (self.failure is None or bool(self._ready))

    def count_sessions(self) -> collections.Counter[str]:
        return collections.Counter(session.tenant for session in self.sessions)

    def update_metrics(self, tenants: Iterable[str]) -> None:
        sessions = self.count_sessions()
        for tenant in {*tenants, *self._running}:  # With any that was revoked.
            metrics.TENANT_IN_FLIGHT.labels(tenant).set(self._running[tenant])
            metrics.TENANT_QUEUED.labels(tenant).set(self._queue.length(tenant))
            metrics.TENANT_SESSIONS.labels(tenant).set(sessions[tenant])

    def why_waiting(self, lease: Lease) -> str:
        if self.failure:
            return self.failure
        if self._running.total() >= self._settings.max_runs and not self._settings.reserves_memory:
            return "the server is busy with --max-runs others"
        if self._running[lease.tenant] >= lease.identity.max_runs:
            return f"tenant {lease.tenant} has its {lease.identity.max_runs} runs (max_runs)"
        return "other runs and idle sessions hold the server's memory"

    @contextlib.contextmanager
    def lease(
        self, identity: Identity | None = None, memory_mb: int = 0, kept: Executor | None = None
    ) -> Iterator[Lease]:
        """Join the queue. When the block ends, an executor that is not kept is killed."""
        identity = identity or self._settings.operator
        limit_mb = (memory_mb or identity.ceilings.memory_mb) + self._settings.workspace_mb
        self._queue.add(lease := Lease(identity, limit_mb * MB, kept))
        try:
            self._dispatch()
            yield lease
        finally:
            self._queue.remove(lease)
            if lease.executor and lease.activity:
                self._running[lease.tenant] -= 1
                self.scheduler.finish(lease.activity)
                if not lease.kept:
                    self.release(lease.executor)
            self._dispatch()

    async def wait(self, lease: Lease, timeout_s: float | None) -> Executor | None:
        """Return None if the queue is full, the time runs out, or `withdraw` is called first."""
        if not lease.settled.is_set():
            places, max_queue = self._places(lease, first=True), self._settings.max_queue
            if self.scheduler.is_low:
                max_queue = min(max_queue, _MAX_QUEUE_WHEN_LOW)
            if len(self._queue) > places + max_queue:
                self._queue.refuse_one(lease)
            elif places and not self._ready and len(self._queue) > 1:
                self._want_another_spare()
            self._refill()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await lease.settled.wait()
            self._queue.remove(lease)
        return lease.executor

    def withdraw(self, lease: Lease) -> None:
        self._queue.remove(lease)

    def hurry(self, lease: Lease) -> None:
        """Let a session that must leave begin its save, whatever the queue and the limits."""
        if lease.kept and not lease.settled.is_set():
            self._grant(lease, lease.kept)
        if lease.activity:
            lease.activity.is_leaving = True

    def release(self, executor: Executor) -> None:
        executor.meter.kill()
        self.scheduler.forget(executor.meter)
        if released := self._leased.pop(executor, None):
            released.set()
            self._dispatch()

    def discard_ready(self) -> None:
        """See to it that no executor which exists now, or is on its way, serves a later run."""
        self._generation += 1
        while self._ready:
            self._ready.pop().meter.kill()

    def _places(self, lease: Lease, *, first: bool) -> int:
        """Return how many like this one could start now, if executors were ready."""
        counts = [
            self._settings.max_runs - self._running.total(),
            self._quota_left(lease),
        ]
        if not lease.kept:  # Idle sessions hold some.
            counts.append(self._settings.max_leases - len(self._leased))
        if min(counts) <= 0:
            return 0
        kept = lease.kept.meter if lease.kept else None
        return min(
            *counts, self.scheduler.places(lease.tenant, lease.limit_bytes, kept, first=first)
        )

    def _quota_left(self, lease: Lease) -> int:
        left = lease.identity.max_runs - self._running[lease.tenant]
        if lease.kept or not (self._settings.tenants and self._settings.reserves_memory):
            return left
        kept_free = left_for_others(self.scheduler.executors[lease.tenant])
        return min(left, self._settings.max_leases - len(self._leased) - kept_free)

    def _next_lease(self) -> Lease | None:
        # A session's step does not wait behind runs for which there is no executor.
        has_spare = self._ready and len(self._leased) < self._settings.max_leases
        first = True
        for lease in self._queue.heads(only_steps=not has_spare):
            if self._quota_left(lease) > 0:
                if self._places(lease, first=first):
                    return lease
                first = False  # Or small runs would keep a large one waiting for ever.
        return None

    def _dispatch(self) -> bool:
        """Start what can start. Return whether any run still waits."""
        while self._queue and (lease := self._next_lease()):
            if not (executor := lease.kept):
                executor = self._ready.popleft()
                if self.spawner.workspace_is_lost(executor):
                    executor.meter.kill()
                    continue
                self._leased[executor] = asyncio.Event()
            self._grant(lease, executor)
        return bool(self._queue)

    def _grant(self, lease: Lease, executor: Executor) -> None:
        self._running[lease.tenant] += 1
        lease.executor = executor
        lease.activity = self.scheduler.begin(executor.meter, lease.tenant, lease.limit_bytes)
        self._queue.remove(lease)

    def _evict(self, worthwhile_bytes: int, room_bytes: int) -> None:
        """Ask the largest idle session to leave whose save, about its own size, has room."""
        room_bytes -= sum(it.own_bytes for it in self.sessions if it.ending)
        idle = {it: it.own_bytes for it in self.sessions if it.is_idle}
        fitting = [session for session, size in idle.items() if size < room_bytes]
        if fitting and sum(idle.values()) >= worthwhile_bytes:
            max(fitting, key=idle.__getitem__).ask_to_leave("idle")

    def _want_another_spare(self) -> None:
        self._spares = min(self._spares + 1, _MAX_SPARES)
        if self._shrinking:
            self._shrinking.cancel()
        self._shrinking = asyncio.get_running_loop().call_later(_SHRINK_AFTER_S, self._shrink)

    def _shrink(self) -> None:
        self._spares = SPARE_EXECUTORS
        while len(self._ready) > self._spares:
            self._ready.pop().meter.kill()

    def _refill(self) -> None:
        max_alive = self._settings.max_leases + 2 * SPARE_EXECUTORS
        while (
            self._open
            and len(self._ready) + self._starting < self._spares
            and self._alive < max_alive
        ):
            self._starting += 1
            self._alive += 1
            self._start_task(self._add_executor())

    async def _add_executor(self) -> None:
        spawner, generation = self.spawner, self._generation
        try:
            executor = await spawner.spawn(rehearse=not self._queue and self.scheduler.is_idle)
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
