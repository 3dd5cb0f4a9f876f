"""One client's connection: it is always being read, and no bad message closes it."""

import asyncio
import contextlib
import time

from msgspec import Raw
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

import jsonrpc
from broker.executors.pool import Pool
from broker.front import info
from broker.front.peer import Peer, TooManyFragments
from broker.identity import Identity
from broker.protocol import CLIENT_METHODS, Info, NoParams
from broker.runs import request
from broker.runs.run import Run
from broker.runs.session import Session, no_session
from jsonrpc import Failure, Id, Read, Request, Response, RpcError
from toolcell._shared.protocol import NO_RUN_IN_FLIGHT, Code

_CLOSE_S = 2  # To send a close frame and get the client's.
_SEND_CLOSE_S = 0.05  # Only to send one.
_STEP_SHARE = 2 / 3  # Of a drain, for a session's step. The rest is for its save.


class Connection:
    def __init__(self, peer: Peer, identity: Identity, pool: Pool, server: Info) -> None:
        self.identity = identity
        self._peer, self._pool, self._info = peer, pool, server
        self._tasks = asyncio.TaskGroup()
        self._last_run: Run | None = None  # Only until its task ends: it holds the request.
        self._last_run_task: asyncio.Task[None] | None = None
        self._session: Session | None = None  # The latest, which may have ended.
        self._draining = self._closed = False

    async def serve(self) -> None:
        """Return when the connection has closed and its run and session have been killed."""
        async with self._tasks:
            try:
                while True:
                    self._on_message(await self._peer.receive())
                    await asyncio.sleep(0)  # A flood of messages must not block the event loop.
            except ConnectionClosed:
                pass
            except TooManyFragments:
                # Nothing more is read, so the client's answer to this would never be seen.
                closing = self._close(
                    CloseCode.MESSAGE_TOO_BIG, "too many fragments", _SEND_CLOSE_S
                )
                self._tasks.create_task(closing)
            finally:
                gone = RpcError(Code.CANCELLED, "The client disconnected.")
                ending = self._session.ending if self._session else None
                self._end_work(gone, ending or "disconnected")

    def _end_work(self, cause: RpcError, reason: str) -> None:
        """End the session and the run, and take no further message. `reason` is for the log."""
        self._closed = True
        if self._session:
            self._session.end(cause, reason)
        if self._last_run:
            self._last_run.end(cause)

    async def drain(self, timeout_s: float, min_save_s: float) -> None:
        """Start no more runs, allow `timeout_s` to finish one or to save a session, and close."""
        self._draining = True
        deadline = time.monotonic() + timeout_s
        if (session := self._session) and not session.cause:
            session.ask_to_leave("drain")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(timeout_s, min_save_s)):
                    if (run := self._run_in_flight) and run.step == "save":
                        run.hurry_save()
                    elif run:
                        await self._finish_run(timeout_s * (_STEP_SHARE if run.step else 1))
                    await session.ended.wait()
            session.end(_shutting_down(), "drain")
        await self._finish_run(max(0, deadline - time.monotonic()))
        await self._close(CloseCode.GOING_AWAY, NO_RUN_IN_FLIGHT)

    def revoke(self) -> None:
        """End the run and the session at once, with no save, and close."""
        if self._closed:
            return
        revoked = RpcError(Code.INTERRUPTED, "The program was stopped: its token was revoked.")
        self._end_work(revoked, "revoked")
        self._tasks.create_task(self._close_revoked())

    async def _close_revoked(self) -> None:
        if self._last_run_task:
            await asyncio.wait([self._last_run_task])
        await self._close(CloseCode.POLICY_VIOLATION, "the token was revoked")

    async def _finish_run(self, timeout_s: float) -> None:
        if (run := self._last_run) and (task := self._last_run_task):
            if run.driver is None:
                run.end(_not_started())
            await asyncio.wait([task], timeout=timeout_s)
            run.end(_shutting_down())
            await asyncio.wait([task])

    async def _close(self, code: CloseCode, reason: str, timeout_s: float = _CLOSE_S) -> None:
        try:
            await asyncio.wait_for(self._peer.close(code, reason), timeout_s)
        except TimeoutError:
            self._peer.transport.abort()

    @property
    def _run_in_flight(self) -> Run | None:
        return self._last_run if self._last_run and not self._last_run.answered else None

    def _on_message(self, data: bytes) -> None:
        if self._closed:
            return
        try:
            message = jsonrpc.parse(data)
        except RpcError as error:
            self._on_malformed(data, error)
            return
        if isinstance(message, Response):
            self._on_reply(message)
            return
        try:
            self._on_request(message)
        except RpcError as error:
            self._peer.post(jsonrpc.error(message.id, error.code, error.message))

    def _on_malformed(self, data: bytes, error: RpcError) -> None:
        """A malformed reply fails its call, or the program would wait for another.

        The error is then sent without the id, which the client could take for one of its own.
        """
        failure = Failure(message=f"The client's reply was malformed: {error}")
        as_reply = Response(error.id, Raw(), failure, None)
        was_reply = b'"method"' not in data and self._on_reply(as_reply)
        self._peer.post(jsonrpc.error(None if was_reply else error.id, error.code, error.message))

    def _on_reply(self, response: Response) -> bool:
        run = self._run_in_flight
        return bool(run and run.driver and run.driver.client_reply(response))

    def _on_request(self, message: Request) -> None:
        id, name, run = message.id, message.method, self._run_in_flight
        if (method := CLIENT_METHODS.get(name)) is None:
            if id is None:
                return  # A notification. An error without an id would look like a run's response.
            *others, last = CLIENT_METHODS
            raise RpcError(
                Code.METHOD_NOT_FOUND, f"no method {name!r}: use {', '.join(others)} or {last}"
            )
        if method.params is NoParams and bytes(message.params) not in (b"null", b"[]"):
            jsonrpc.convert(message.params, NoParams)
        if name == "cancel":
            cancelled = bool(run and run.end(RpcError(Code.CANCELLED, "The run was cancelled.")))
            if id is not None:
                self._peer.post(jsonrpc.result(id, cancelled))
        elif id is None:
            raise RpcError(Code.INVALID_REQUEST, f"`{name}` needs an id")
        elif name == "info":
            self._peer.post(jsonrpc.result(id, info.for_tenant(self._info, self.identity)))
        elif name == "execute":
            self._execute(id, message.params)
        elif run and run.driver:
            run.driver.client_read(id, jsonrpc.convert(message.params, Read))
        else:
            raise RpcError(Code.INVALID_PARAMS, "no run is in flight, so no blob is on offer")

    def _execute(self, id: Id, params: Raw) -> None:
        if self._run_in_flight:
            raise RpcError(
                Code.BUSY,
                "A run is in flight on this connection. Wait, cancel it, or open another.",
            )
        if self._draining and not self._session:
            raise _not_started()
        checked = request.check(params, self.identity, self._pool.config.sizes)
        if self._draining and checked.job.session not in ("save", "end"):
            raise _not_started()
        self._last_run = Run(id, checked, self._peer, self._pool, self._session_for(checked))
        self._last_run_task = self._tasks.create_task(self._perform(self._last_run))

    def _session_for(self, checked: request.CheckedRequest) -> Session | None:
        step, session = checked.job.session, self._session
        if step is None:
            return None
        is_live = session and not session.cause
        if step == "start":
            if is_live:
                raise RpcError(Code.BUSY, "This connection has a session. End it, or open another.")
            session = self._session = Session(self._pool, self._peer, self.identity, checked.limits)
            self._tasks.create_task(session.watch())
        elif not session or not is_live:
            raise no_session(session)
        session.note_request(step)
        return session

    async def _perform(self, run: Run) -> None:
        await run.perform()
        if self._last_run is run:
            self._last_run = self._last_run_task = None


def _shutting_down() -> RpcError:
    message = "The program was stopped because the server is shutting down or suspending."
    return RpcError(Code.INTERRUPTED, message)


def _not_started() -> RpcError:
    return RpcError(Code.NOT_STARTED, "Not started: the server is draining. Connect again.")
