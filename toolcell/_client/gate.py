"""The tool calls of one attempt at a pausable run. Nothing that the executor says is trusted.

A call that is in the journal never reaches its tool again, one that needs approval runs only with
the arguments that were shown, and no tool runs until the program has repeated every earlier call.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from msgspec import Raw

from toolcell._client import http_records, tracing, wire
from toolcell._client.arguments import Reservation
from toolcell._client.blobs import BlobTransfers
from toolcell._client.call_ids import CallIds
from toolcell._client.calls import CallDispatcher
from toolcell._client.checkpoint import Entry
from toolcell._client.connection import SandboxConnection
from toolcell._client.http_calls import HttpCalls
from toolcell._client.invoke import Deferred, Failure, ResultWithBody, ToolInvoker
from toolcell._client.journal import Journal
from toolcell._client.workers import in_thread
from toolcell._errors import bad_server
from toolcell._result import Call
from toolcell._shared import program_json
from toolcell._shared.limits import MB
from toolcell._shared.protocol import Code

_MAX_SHOWN_CALL_BYTES = MB
_MAX_SHOWN_BYTES = 8 * MB  # Of the calls that one pause shows.
_FINISH_S = 5  # How long a run that was cut off waits for its tools, so as to record their results.
_OUTCOME_UNKNOWN = (
    "The call was started, but the run was cut off before it returned, so it may have taken "
    "effect. It has not been made again: check before you repeat it."
)
_CUT_OFF = "The call was not made: the run was cut off just as it arrived."


class Gate(CallDispatcher):
    def __init__(
        self,
        connection: SandboxConnection,
        invoker: ToolInvoker,
        http: HttpCalls | None,
        blobs: BlobTransfers,
        max_decoded_bytes: int,
        on_call: Callable[[Call], Awaitable[None]],
        journal: Journal,
    ) -> None:
        super().__init__(connection, invoker, http, blobs, max_decoded_bytes, on_call)
        self.difference: str | None = None  # The first, between this attempt and the journal.
        self._journal, self._ids = journal, CallIds(journal.run_key)
        self._unrepeated = dict(journal.entries)
        self._held: set[str] = set()  # The executor may ask for each once more.
        self._in_order = asyncio.Lock()  # Fetching arguments must not let a later call overtake.
        self._running: set[asyncio.Future[None]] = set()
        self._unknown_requests: set[bytes] = set()  # Cut off, so a library may try them again.
        self._closed = False
        waiting = (it for it in journal.entries.values() if it.stage in ("waiting", "deferred"))
        self._shown_bytes = sum(len(it.args) for it in waiting if it.approval != "granted")

    @property
    def records(self) -> list[Call]:
        return self._journal.calls()

    @property
    def expected(self) -> Call | None:
        """The first of the journal's calls that the program has yet to repeat."""
        entry = next(iter(self._unrepeated.values()), None)
        return self._journal.call(entry) if entry else None

    async def close(self) -> None:
        """Start no more tools, and wait a little for those that are running."""
        self._closed = True
        if self._running:
            await asyncio.wait(self._running, timeout=_FINISH_S)

    def _is_repeat(self, request: wire.CallRequest) -> bool:
        return request.held is not None

    async def _make_call(
        self, id: wire.Id, request: wire.CallRequest, reserved: Reservation
    ) -> bytes:
        data: bytes | Failure
        async with self._in_order:
            if request.held:
                if request.held not in self._held:
                    raise bad_server("it asked for a call that is not held")
                self._held.remove(request.held)
                entry = self._journal.entries[request.held]
                data = bytes(entry.args) or Failure(_CUT_OFF)
                if self._unrepeated:
                    return await self._diverge(id, "went on")
            else:
                call, data = await self._receive(request, reserved)
                if known := self._unrepeated.pop(call.id, None):
                    if known.stage == "running" and (
                        request_id := await self._identify(known, data)
                    ):
                        self._unknown_requests.add(request_id)
                    return self._replay(id, known)
                if self._unrepeated or self.difference:
                    return await self._diverge(id, f"called {_describe(call, data)}")
                self._journal.add(entry := Entry(call.id, call.tool, "waiting"))
        if self.difference or entry.stage != "waiting" or entry.approval == "needed":
            return _hold(id, entry)
        with self._span(entry.tool, entry.id) as span:
            reply = await self._decide(id, entry, data, reserved, span)
            if span is not tracing.UNTRACED:
                span.record_call(self._journal.call(entry), entry.error_type)
        return reply

    def _replay(self, id: wire.Id, entry: Entry) -> bytes:
        if entry.stage in ("succeeded", "failed"):
            failure = Failure(entry.error or "", type=entry.error_type)
            return self._reply(id, ResultWithBody.of(bytes(entry.result), entry.body) or failure)[0]
        if entry.stage == "running":
            return self._reply(id, self._outcome_unknown(entry))[0]
        self._held.add(entry.id)
        return _hold(id, entry)

    def _outcome_unknown(self, entry: Entry) -> Failure:
        return Failure(_OUTCOME_UNKNOWN, type="ReadError" if self._http_for(entry.tool) else None)

    async def _identify(self, entry: Entry, data: bytes | Failure) -> bytes | None:
        if not self._http_for(entry.tool) or isinstance(data, Failure):
            return None
        return await in_thread(http_records.identity, data)

    async def _diverge(self, id: wire.Id, what: str) -> bytes:
        if not self.difference:
            self.difference = f"It {what}, where before it had called {self.expected}."
            cancel = wire.request(next(self._connection.request_ids), "cancel", {})
            await self._connection.send(cancel)
        return wire.error(id, Code.HELD, "unknown")

    async def _decide(
        self,
        id: wire.Id,
        entry: Entry,
        data: bytes | Failure,
        reserved: Reservation,
        span: tracing.Span,
    ) -> bytes:
        """Run a call that is new or approved, unless it must wait or is wrong."""
        journal = self._journal
        args = await self._decode(journal.call(entry), data, reserved)
        if isinstance(args, Failure):
            return await self._answer(id, entry, args)
        assert isinstance(data, bytes)
        if journal.shown.get(entry.id) is None:
            record = self._as_recorded(entry.tool, data)
            journal.shown[entry.id] = shown = journal.copies.copy(record)
            if shown is not None and journal.count(len(record)):
                entry.args = Raw(record)
        if entry.approval != "granted":
            if (
                self._unknown_requests
                and await self._identify(entry, data) in self._unknown_requests
            ):
                return await self._answer(id, entry, self._outcome_unknown(entry))
            if (gated := await self._needs_approval(journal.call(entry), args)) is True:
                return await self._wait(id, entry, data, needs_approval=True)
            if gated:
                return await self._answer(id, entry, gated)
        if self._closed or self.difference or entry.stage != "waiting":
            return _hold(id, entry)
        entry.stage = "running"
        self._running.add(finished := asyncio.get_running_loop().create_future())
        try:
            await self._on_call(journal.call(entry))
            call, outcome = await self._invoke(journal.call(entry), args, span)
            entry.duration_ms = call.duration_ms
            if isinstance(outcome, Deferred):
                return await self._wait(id, entry, data, needs_approval=outcome.needs_approval)
            return await self._answer(id, entry, outcome)
        finally:
            self._running.remove(finished)
            finished.set_result(None)

    async def _wait(self, id: wire.Id, entry: Entry, data: bytes, *, needs_approval: bool) -> bytes:
        """Make the call a pending one, whose arguments are shown whole."""
        if self._http_for(entry.tool):
            data = http_records.whole(data, _MAX_SHOWN_CALL_BYTES)
        if len(data) > min(_MAX_SHOWN_CALL_BYTES, _MAX_SHOWN_BYTES - self._shown_bytes):
            message = (
                f"the call of {entry.tool} must wait, but its arguments are too large to show: "
                f"one call's may take {_MAX_SHOWN_CALL_BYTES // MB} MB, and those of all that wait "
                f"{_MAX_SHOWN_BYTES // MB} MB. "
            )
            message += (
                "Send less" if needs_approval else "The tool has run, so do not call it again"
            )
            return await self._answer(id, entry, Failure(message, ran=not needs_approval))
        self._shown_bytes += len(data)
        self._journal.count(len(data) - len(entry.args))
        entry.args, self._journal.shown[entry.id] = Raw(data), program_json.decode_checked(data)
        if needs_approval:
            entry.stage, entry.approval = "waiting", "needed"
        else:
            entry.stage = "deferred"
        self._held.add(entry.id)
        await self._on_call(self._journal.call(entry))
        return _hold(id, entry)

    async def _answer(self, id: wire.Id, entry: Entry, outcome: bytes | Failure) -> bytes:
        reply, outcome = self._reply(id, outcome)
        if isinstance(outcome, bytes):
            entry.stage = "succeeded"
            body = outcome.body if isinstance(outcome, ResultWithBody) else b""
            if self._journal.count(len(outcome) + len(body)):
                entry.result, entry.body = Raw(bytes(outcome)), body
        else:
            entry.stage = "succeeded" if outcome.ran else "failed"
            is_kept = self._journal.count(len(outcome.message))
            shortened = self._finished(self._journal.call(entry), outcome).error
            entry.error = outcome.message if is_kept else shortened
            entry.error_type = outcome.type
        await self._on_call(self._journal.call(entry))
        return reply


def _hold(id: wire.Id, entry: Entry) -> bytes:
    return wire.error(id, Code.HELD, entry.id)


def _describe(call: Call, data: bytes | Failure) -> str:
    args = None
    if isinstance(data, bytes) and len(data) <= program_json.SMALL_BYTES:
        with contextlib.suppress(ValueError):
            args = program_json.decode(data)
    return str(Call(call.tool, args if isinstance(args, dict) else None, call.status))
