"""One process of a session, and the connection that it lives and dies with."""

import asyncio
import contextlib
import os
from collections.abc import Sequence
from typing import Self

from toolcell._client import nesting
from toolcell._client.connection import SandboxConnection
from toolcell._client.core import ClientCore
from toolcell._client.invoke import StartTask
from toolcell._client.patience import Patience
from toolcell._client.pool import ConnectionPool
from toolcell._client.request import PreparedRun
from toolcell._errors import ToolcellError
from toolcell._result import Result
from toolcell._shared.protocol import Code, SessionStep

# A session that was closed a moment ago may still hold its place, and another replica may have one.
_AT_LIMIT_PAUSES_S = (0.02, 0.1)
_RETRY_PAUSE_S = 0.1


class SessionProcess:
    def __init__(
        self, core: ClientCore, pool: ConnectionPool, connection: SandboxConnection
    ) -> None:
        self.pool, self.connection = pool, connection
        self.lost: str | None = None  # Why it is gone. It completes "... because".
        self.may_have_run = False  # Whether the last job got as far as its program.
        self.results: list[Result] = []  # Of the jobs that started it.
        self._core, self._pid, self._has_started = core, os.getpid(), False

    @classmethod
    async def start(
        cls,
        core: ClientCore,
        jobs: Sequence[tuple[str, PreparedRun]],
        start_task: StartTask,
        *,
        nested: bool,
        patient: bool,
    ) -> Self:
        """Return a process that has run `jobs`. Each comes with what to say if it fails.

        If `patient`, a server that cannot be reached is tried again, as after a refusal.
        """
        pool = core.current_pool()

        async def attempt(connection: SandboxConnection) -> Self:
            connection.require("sessions")
            process = cls(core, pool, connection)
            await process.run_jobs(jobs, start_task)
            pool.hold(connection)
            return process

        for pause_s in _AT_LIMIT_PAUSES_S:
            try:
                return await pool.use(attempt, nested=nested, patient=patient)
            except ToolcellError as error:
                if error.code != Code.SESSION_LIMIT or patient:
                    raise
            await asyncio.sleep(pause_s)
        return await pool.use(attempt, nested=nested)

    async def run_jobs(
        self, jobs: Sequence[tuple[str, PreparedRun]], start_task: StartTask
    ) -> None:
        """Run jobs that prepare the process. If one fails, the process is ended."""
        try:
            for failure, job in jobs:
                step: SessionStep = "continue" if self._has_started else "start"
                self.results.append(result := await self.execute(job, step, start_task))
                self._has_started = True
                if not result.ok:
                    error = ToolcellError(f"{failure}:\n{result.text()}")
                    error.calls = result.calls
                    raise error
        except BaseException:
            self.drop("it could not be started")
            raise

    async def execute(self, job: PreparedRun, step: SessionStep, start_task: StartTask) -> Result:
        """Make one attempt at a job. However that ends, `lost` then says if the process is gone."""
        with self._core.client_run(self.pool, self.connection, job, start_task, step) as run:
            self.may_have_run = True
            try:
                result = await run.execute()
            except BaseException as error:
                code = error.code if isinstance(error, ToolcellError) else None
                refused = code == Code.INVALID_PARAMS or getattr(error, "retryable", False)
                self.may_have_run = run.was_sent and not (refused and not run.has_started)
                if code in (Code.NO_SESSION, Code.INTERNAL_ERROR):
                    self.drop("its process had ended")
                elif run.is_in_flight or not self.connection.is_open:
                    self.drop("the connection to the server was lost")
                raise
        if not run.session_alive:
            self.drop(f"its process was ended ({result.status})")
        return result

    def drop(self, cause: str) -> None:
        """End the process, by closing its connection."""
        if self.lost is None:
            self.lost = cause
            if os.getpid() == self._pid:  # A forked child leaves its parent's connection alone.
                with contextlib.suppress(RuntimeError):  # Its event loop has closed.
                    self.pool.let_go(self.connection)


class Retries:
    """For a job that the server has refused, because it is busy or the session must move."""

    def __init__(self) -> None:
        self._patience: Patience | None = None

    async def pause_or_raise(self, error: BaseException, process: SessionProcess) -> None:
        if not (isinstance(error, ToolcellError) and error.retryable):
            raise error
        if self._patience is None:
            self._patience = process.pool.patience(nested=bool(nesting.callers(process.pool)))
            if process.lost or process.connection.session_ending:
                return
        if self._patience.has_run_out():
            raise error
        await asyncio.sleep(_RETRY_PAUSE_S)
