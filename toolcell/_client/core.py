"""What `Sandbox` and `AsyncSandbox` share: an endpoint, and the pool of connections to it.

The endpoint is started at most once, when it is first needed, and is stopped once. A forked child
shares the endpoint, and opens connections of its own.
"""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from toolcell._client import nesting, pausing, wire
from toolcell._client.connection import SandboxConnection
from toolcell._client.endpoint import Address, Endpoint
from toolcell._client.invoke import StartTask
from toolcell._client.pool import ConnectionPool
from toolcell._client.request import PreparedRun
from toolcell._client.run import ClientRun
from toolcell._client.settings import ClientSettings
from toolcell._errors import ToolcellError, closed_error
from toolcell._result import Result
from toolcell._shared import forks
from toolcell._shared.protocol import SessionStep

T = TypeVar("T")


async def notice_closed_sockets() -> None:
    """If the caller has been blocking the loop, the server may have closed a connection unnoticed.

    Yielding twice makes the loop poll its sockets.
    """
    await asyncio.sleep(0)
    await asyncio.sleep(0)


class ClientCore:
    """`address` and `stop` block, and are for any thread. The coroutines are for one event loop."""

    def __init__(self, endpoint: Endpoint, settings: ClientSettings) -> None:
        self._endpoint, self.settings = endpoint, settings
        self._started = self.closed = False
        self._start_error: tuple[str, int | None] | None = None  # Its message and its code.
        self.reset_after_fork()
        forks.register(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self._nested_runs = nesting.NestedRuns()
        self.pool: ConnectionPool | None = None

    def address(self) -> Address:
        """Return where to connect, after starting the endpoint if this is the first time."""
        with self._lock:
            self._check_open()
            if not self._started:
                try:
                    self._endpoint.start()
                except BaseException as error:
                    if isinstance(error, ToolcellError):
                        self._start_error = str(error), error.code
                    self.closed = True
                    self._endpoint.stop()
                    raise
                self._started = True
            return self._endpoint.address()

    def stop(self) -> None:
        self.closed = True
        with self._lock:
            if self._started:
                self._started = False
                self._endpoint.stop()

    async def run(self, prepared: PreparedRun, start_task: StartTask) -> Result:
        async with pausing.checkpoint_on_error(prepared):
            return await self.request(self._run_on_pool(prepared, start_task), start_task)

    async def request(self, work: Callable[[bool], Awaitable[T]], start_task: StartTask) -> T:
        """Return `work(nested)`, which needs a place on the server. `nested` is true in a tool."""
        if not (outer := nesting.callers(self.current_pool())):
            return await self._counted(work, nested=False)
        probe = self._run_on_pool(PreparedRun("", (), {}), start_task)
        return await self._nested_runs.run(
            outer,
            lambda: self._counted(work, nested=True),
            lambda: self._counted(probe, nested=True),
        )

    async def _counted(self, work: Callable[[bool], Awaitable[T]], nested: bool) -> T:
        self._nested_runs.requested += 1
        try:
            return await work(nested)
        finally:
            self._nested_runs.requested -= 1

    def _run_on_pool(
        self, prepared: PreparedRun, start_task: StartTask
    ) -> Callable[[bool], Awaitable[Result]]:
        pool = self.current_pool()

        async def attempt(connection: SandboxConnection) -> Result:
            with self.client_run(pool, connection, prepared, start_task) as run:
                return await run.execute()

        return lambda nested: pool.use(attempt, nested=nested)

    @contextlib.contextmanager
    def client_run(
        self,
        pool: ConnectionPool,
        connection: SandboxConnection,
        prepared: PreparedRun,
        start_task: StartTask,
        step: SessionStep | None = None,
    ) -> Iterator[ClientRun]:
        """Yield one attempt at a run, to be executed within the block."""
        with (
            pool.progress.attempt(),
            self._nested_runs.running(pool, connection, start_task, prepared.owner) as start,
        ):
            yield ClientRun(prepared, connection, start, self.settings, step)

    async def info(self) -> dict[str, Any]:
        """Return the server's whole answer to `info`, with members that the SDK does not know."""
        pool = self.current_pool()
        if outer := nesting.callers(pool):  # There may be no other connection to be had.
            raw = outer[-1].run.connection.raw_info
        else:
            raw = await pool.use(lambda connection: asyncio.sleep(0, connection.raw_info))
        return wire.convert(raw, dict)

    async def disconnect(self) -> None:
        if self.pool and self.pool.loop is asyncio.get_running_loop():
            await self.pool.close()

    def _check_open(self) -> None:
        # The first run may be what starts the endpoint. Later runs need to know why that failed.
        if self._start_error:
            raise ToolcellError(*self._start_error)
        if self.closed:
            raise closed_error()

    def current_pool(self) -> ConnectionPool:
        self._check_open()
        if self.pool is None or self.pool.loop.is_closed():
            self.pool = ConnectionPool(self.address, self.settings.retry_s)
        elif self.pool.loop is not asyncio.get_running_loop():
            raise ToolcellError("an AsyncSandbox serves one event loop at a time: share a Sandbox")
        return self.pool
