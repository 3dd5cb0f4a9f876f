"""One run's tool calls: each is recorded, and gets exactly one reply.

Whatever is wrong with a call's arguments, its tool or its result fails that call alone.
"""

import dataclasses
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Raw

from toolcell._client import http_records, nesting, tracing, wire
from toolcell._client.arguments import (
    MAX_RECORDED_CALL_BYTES,
    ArgumentReader,
    ArgumentRecords,
    Reservation,
)
from toolcell._client.blobs import BlobTransfers, TransferError
from toolcell._client.call_ids import CallIds
from toolcell._client.connection import SandboxConnection
from toolcell._client.http_calls import HttpCalls
from toolcell._client.invoke import Failure, ResultWithBody, ToolInvoker
from toolcell._errors import bad_server
from toolcell._result import Call
from toolcell._shared import http_messages
from toolcell._shared.fitting import clip
from toolcell._shared.limits import MAX_CALLS_IN_FLIGHT
from toolcell._shared.protocol import HTTP_TOOL, Code
from toolcell._tools import context

_MAX_ERROR_CHARS = 4000
# Once a run's records hold this much of its calls' errors, they keep only the start of each.
_MAX_RECORDED_ERROR_CHARS = 4_000_000
_SHORT_ERROR_CHARS = 200
_CANNOT_ASK = "needs approval, which cannot be asked for here"
_ENVELOPE_BYTES = 1024  # Room for the JSON-RPC members around a result.


class CallDispatcher:
    """For a run that cannot pause, and so makes no call of a tool that needs approval."""

    def __init__(
        self,
        connection: SandboxConnection,
        invoker: ToolInvoker,
        http: HttpCalls | None,
        blobs: BlobTransfers,
        max_decoded_bytes: int,
        on_call: Callable[[Call], Awaitable[None]],
    ) -> None:
        self.count = 0
        self._connection, self._limits = connection, connection.info.limits
        self._invoker, self._blobs, self._on_call = invoker, blobs, on_call
        self._http = http
        self._arguments = ArgumentReader(
            invoker.tools, blobs, self._limits.value_bytes, max_decoded_bytes
        )
        self._ids = CallIds(os.urandom(16).hex())
        self._copies = ArgumentRecords()
        self._records: dict[str, Call] = {}
        self._in_flight = self._error_chars = 0

    @property
    def records(self) -> list[Call]:
        return list(self._records.values())

    def count_call(self, request: wire.CallRequest) -> None:
        """Count a new call. The server enforces these limits too, but is not trusted to."""
        self.count += not self._is_repeat(request)
        self._in_flight += 1
        if self._in_flight > MAX_CALLS_IN_FLIGHT or self.count > self._limits.tool_calls:
            raise bad_server("it sent more tool calls than its limits allow")

    def _is_repeat(self, request: wire.CallRequest) -> bool:
        if request.held:
            raise bad_server("it asked for a call that is not held")
        return False

    async def answer(self, id: wire.Id, request: wire.CallRequest) -> None:
        """Make a call that has been counted, and send its reply."""
        reserved = Reservation()
        try:
            reply = await self._make_call(id, request, reserved)
        finally:
            self._arguments.release(reserved)
            self._in_flight -= 1
        await self._connection.send(reply)

    async def _make_call(
        self, id: wire.Id, request: wire.CallRequest, reserved: Reservation
    ) -> bytes:
        call, data = await self._receive(request, reserved)
        with self._span(call.tool, call.id) as span:
            args = await self._decode(call, data, reserved)
            outcome: bytes | Failure
            if isinstance(args, Failure):
                outcome = args
            else:
                assert isinstance(data, bytes)
                copy = self._copies.copy(self._as_recorded(call.tool, data))
                call = dataclasses.replace(call, args=http_records.shown(call.tool, copy))
                self._records[call.id] = call
                await self._on_call(call)
                if gated := await self._needs_approval(call, args):
                    refusal = Failure(f"{call.tool} {_CANNOT_ASK}")
                    outcome = refusal if gated is True else gated
                else:
                    call, outcome = await self._invoke(call, args, span)
            reply, outcome = self._reply(id, outcome)
            call = self._records[call.id] = self._finished(call, outcome)
            span.record_call(call, outcome.type if isinstance(outcome, Failure) else None)
        await self._on_call(call)
        return reply

    def _span(self, tool: str, call_id: str) -> tracing.Span:
        is_http = self._http_for(tool) is not None
        if not is_http and tool not in self._invoker.tools:  # The program has made the name up.
            return tracing.UNTRACED
        return tracing.call_span(tool, call_id, is_http=is_http)

    async def _receive(
        self, request: wire.CallRequest, reserved: Reservation
    ) -> tuple[Call, bytes | Failure]:
        """Return the call with its id, and its arguments as JSON."""
        data: bytes | Failure
        try:
            data = await self._arguments.fetch(request, reserved)
        except (ValueError, TransferError) as error:
            data = _unreadable(request.tool, error)
        id = await self._ids.next(request.tool, data if isinstance(data, bytes) else b"")
        return Call(request.tool, None, "running", id=id), data

    async def _decode(
        self, call: Call, data: bytes | Failure, reserved: Reservation
    ) -> dict[str, Any] | Failure:
        if isinstance(data, Failure):
            return data
        data, body = http_messages.split(data) if self._http_for(call.tool) else (data, None)
        try:
            args = await self._arguments.decode(call.tool, data, reserved)
        except ValueError as error:
            return _unreadable(call.tool, error)
        if body and args.keys() & {"body", "body_base64"}:
            return _unreadable(call.tool, ValueError("they have more than one body"))
        return args | {"body": body} if body else args

    def _http_for(self, tool: str) -> HttpCalls | None:
        return self._http if tool == HTTP_TOOL else None

    def _as_recorded(self, tool: str, data: bytes) -> bytes:
        return http_records.brief(data, MAX_RECORDED_CALL_BYTES) if self._http_for(tool) else data

    async def _needs_approval(self, call: Call, args: dict[str, Any]) -> bool | Failure:
        if (http := self._http_for(call.tool)) and http.may_need_approval:
            with nesting.calling(), context.serving(call):
                return await http.needs_approval(args)
        if not ((tool := self._invoker.tools.get(call.tool)) and tool.needs_approval):
            return False
        with nesting.calling(), context.serving(call):
            return await self._invoker.needs_approval(tool, args)

    async def _invoke(
        self, call: Call, args: dict[str, Any], span: tracing.Span
    ) -> tuple[Call, bytes | Failure]:
        """Return the call with its duration, and the tool's result as JSON."""
        started, is_small = time.perf_counter(), call.args is not None
        if http := self._http_for(call.tool):
            outcome = await http.invoke(args, span)
        else:
            with nesting.calling(), context.serving(call):
                outcome = await self._invoker.invoke(call.tool, args, args_are_small=is_small)
        duration_ms = round((time.perf_counter() - started) * 1000, 3)
        return dataclasses.replace(call, duration_ms=duration_ms), outcome

    def _reply(self, id: wire.Id, outcome: bytes | Failure) -> tuple[bytes, bytes | Failure]:
        """Return the message, and the outcome as the program will get it."""
        if isinstance(outcome, bytes):
            rest = (b"\n", outcome.body) if isinstance(outcome, ResultWithBody) else ()
            if not rest and len(outcome) + _ENVELOPE_BYTES <= self._limits.max_message_bytes:
                return wire.result(id, Raw(outcome)), outcome
            try:
                return wire.result(id, None, result_blob=self._blobs.offer(outcome, *rest)), outcome
            except TransferError as error:
                outcome = Failure(f"the tool ran, but {error}", ran=True)
        # JSON spends up to 6 bytes on one character.
        message = clip(outcome.message, min(_MAX_ERROR_CHARS, self._limits.max_message_bytes // 8))
        message = message.encode(errors="replace").decode()
        extra = {"data": {"type": outcome.type}} if outcome.type else {}
        reply = wire.error(id, Code.TOOL_FAILED, message, **extra)
        return reply, Failure(message, outcome.ran, outcome.type)

    def _finished(self, call: Call, outcome: bytes | Failure) -> Call:
        if isinstance(outcome, bytes):
            return dataclasses.replace(call, status="succeeded")
        message = outcome.message
        self._error_chars += len(message)
        if self._error_chars > _MAX_RECORDED_ERROR_CHARS:
            message = clip(message, _SHORT_ERROR_CHARS)
        return dataclasses.replace(
            call, status="succeeded" if outcome.ran else "failed", error=message
        )


def _unreadable(tool: str, cause: Exception) -> Failure:
    return Failure(f"the arguments of {tool} cannot be read: {cause}")
