"""A pool of connections for any number of callers on one event loop, and the rule for retries.

A connection serves one caller at a time, and is reused only after an exchange that ended cleanly.
Work is retried only when the server has said that it did not start it.
"""

import asyncio
import collections
import contextlib
import os
import random
from collections.abc import Awaitable, Callable
from typing import TypeVar

from toolcell._client.connection import SandboxConnection
from toolcell._client.endpoint import Address
from toolcell._client.patience import Patience, Progress
from toolcell._client.workers import in_thread
from toolcell._errors import ToolcellError, TryAgainError, closed_error
from toolcell._shared.protocol import Code

T = TypeVar("T")

MAX_CONNECTIONS = 1024  # Half of the default of --max-connections. Further callers wait.
_MAX_HANDSHAKES = 128  # A server drops the oldest when too many are under way.
_IDLE_TIMEOUT_S = 10  # Idle connections but one are then closed, to free the server's slots.
_FIRST_BACKOFF_S = 0.02
_MAX_BACKOFF_S = 1
# Using `random` itself would disturb a sequence that the user seeded.
_jitter = random.SystemRandom()


def _connections_that_fit() -> int:
    """Leave half of the process's descriptors to the application."""
    descriptors = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(MAX_CONNECTIONS, descriptors // 2) if descriptors > 0 else MAX_CONNECTIONS


class ConnectionPool:
    def __init__(self, address: Callable[[], Address], retry_s: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.closed = False
        self._address = address
        self._retry_s = retry_s
        self.progress = Progress()
        self.max_connections = _connections_that_fit()
        self._slots = asyncio.Semaphore(self.max_connections)
        self._handshakes = asyncio.Semaphore(_MAX_HANDSHAKES)
        # `address` blocks a thread, so a burst of callers take turns instead of using one each.
        self._address_lock = asyncio.Lock()
        self._busy: set[SandboxConnection] = set()
        self._held: set[SandboxConnection] = set()  # By sessions.
        # Each with the time since which it has been idle, oldest first.
        self._idle: collections.deque[tuple[SandboxConnection, float]] = collections.deque()
        self._idle_closer: asyncio.Task[None] | None = None

    async def use(
        self,
        work: Callable[[SandboxConnection], Awaitable[T]],
        *,
        nested: bool = False,
        patient: bool = False,
    ) -> T:
        """Return `work(connection)`. After a refusal, try new connections: see `Patience`.

        `nested` work is for a caller that has a connection, and so must not wait for a free one.
        `patient` work has been refused already.
        """
        patience = self.patience(nested=nested) if patient else None
        backoff_s = _FIRST_BACKOFF_S
        needs_new = False
        async with contextlib.nullcontext() if nested else self._slots:
            while True:
                try:
                    return await self._attempt(work, needs_new)
                except ToolcellError as error:
                    # Only a refusal starts the retries, so an unreachable server fails at once.
                    # After a refusal it is retried too, since the server may be restarting.
                    if patience is None and isinstance(error, TryAgainError):
                        patience = self.patience(nested=nested)
                    if not error.retryable or patience is None or patience.has_run_out():
                        raise
                    # A new connection may reach another replica. But if connections are what is
                    # being refused, use one of ours that has become idle.
                    needs_new = error.code not in (429, 503)
                await asyncio.sleep(backoff_s * _jitter.uniform(0.5, 1))
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    def patience(self, *, nested: bool) -> Patience:
        return Patience(self._retry_s, None if nested else self.progress)

    async def _attempt(
        self, work: Callable[[SandboxConnection], Awaitable[T]], needs_new: bool
    ) -> T:
        connection = (not needs_new and self._take_idle()) or await self._open()
        self._busy.add(connection)
        try:
            return await work(connection)
        except BaseException as error:
            # Only a rejected request is known to leave the connection fit for another run.
            if not (isinstance(error, ToolcellError) and error.code == Code.INVALID_PARAMS):
                connection.abort()
                self._busy.remove(connection)
            if self.closed and isinstance(error, ToolcellError):
                closed = closed_error()
                closed.calls = error.calls
                raise closed from None
            raise
        finally:
            if connection in self._busy:
                self._release(connection)

    def hold(self, connection: SandboxConnection) -> None:
        """In the `work` of `use`: keep its connection from other callers until `let_go`."""
        self._busy.remove(connection)
        self._held.add(connection)

    def let_go(self, connection: SandboxConnection) -> None:
        self._held.discard(connection)
        connection.abort()

    def _release(self, connection: SandboxConnection) -> None:
        self._busy.remove(connection)
        self._idle.append((connection, self.loop.time()))
        if len(self._idle) > 1 and not self._idle_closer and not self.closed:
            self._idle_closer = asyncio.create_task(self._close_idle())

    def _take_idle(self) -> SandboxConnection | None:
        while self._idle:
            connection, _ = self._idle.pop()
            if connection.is_open:
                return connection
            connection.abort()
        return None

    async def _open(self) -> SandboxConnection:
        async with self._handshakes:
            async with self._address_lock:
                address = await in_thread(self._address)
            connection = await SandboxConnection.open(address)
        if self.closed:
            connection.abort()
            raise closed_error()
        return connection

    async def _close_idle(self) -> None:
        while len(self._idle) > 1:
            connection, since = self._idle[0]
            if (left_s := since + _IDLE_TIMEOUT_S - self.loop.time()) > 0:
                await asyncio.sleep(left_s)
            else:
                self._idle.popleft()
                await connection.close()
        self._idle_closer = None

    async def close(self) -> None:
        """Close every connection, which ends its run and its session."""
        self.closed = True
        if self._idle_closer:
            self._idle_closer.cancel()
        connections = [*self._busy, *self._held, *(connection for connection, _ in self._idle)]
        self._idle.clear()
        await asyncio.gather(*(connection.close() for connection in connections))
