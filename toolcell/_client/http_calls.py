"""One run's calls of the tool `toolcell.http`. Each request is made on a worker thread.

A request that outlives `timeout_s`, or its run, has its connection shut down.
"""

import asyncio
import threading
from typing import TYPE_CHECKING, Any

import msgspec

from toolcell._client import tool_threads, tracing, wire
from toolcell._client.invoke import Failure, ResultWithBody, ToolInvoker
from toolcell._client.workers import in_thread
from toolcell._errors import ToolcellError
from toolcell._http.errors import RequestError, refused
from toolcell._http.options import Http
from toolcell._http.transfer import LARGE_AT_ONCE, Transfer
from toolcell._shared import http_messages
from toolcell._shared.protocol import HTTP_TOOL
from toolcell._shared.redaction import Redactor
from toolcell._tools.tool import Tool

if TYPE_CHECKING:  # It needs httpx.
    from toolcell._http.outgoing import CheckedRequest, Outgoing

_NOT_KEPT = "The request was not made: the run was cut off just as it arrived."


class HttpCalls:
    def __init__(
        self, http: Http, invoker: ToolInvoker, limits: wire.AdvertisedLimits, redactor: Redactor
    ) -> None:
        self.may_need_approval, self._gateway = http.needs_approval, http._gateway
        self._invoker, self._redactor = invoker, redactor
        self._value_bytes = limits.value_bytes
        self._limit = min(
            (self._gateway.max_response_bytes, "max_response_mb"),
            (limits.value_bytes, "--max-value-mb"),
            key=lambda limit: limit[0],
        )
        self._large_turns = threading.Semaphore(LARGE_AT_ONCE)

    async def needs_approval(self, args: dict[str, Any]) -> bool | Failure:
        """Nobody is asked about a request that is refused."""
        try:
            request = (await in_thread(self._prepare, args)).request
        except RequestError as error:
            return self._failure(error)
        if question := self._gateway.question:
            tool = Tool(HTTP_TOOL, _any_request, needs_approval=question)
            answer = await self._invoker.needs_approval(tool, _for_question(request))
            if isinstance(answer, Failure):
                return Failure(self._redact(answer.message), type=answer.type)
            return answer
        rules = self._gateway.approval_rules
        return any(rule.may_match(request.method, request.url) for rule in rules)

    async def invoke(self, args: dict[str, Any], span: tracing.Span) -> bytes | Failure:
        transfer, timeout_s = Transfer(*self._limit, self._large_turns), self._gateway.timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                return await tool_threads.call(HTTP_TOOL, self._send, args, transfer, span)
        except TimeoutError:
            transfer.stop()
            message = f"The request timed out at its limit of {timeout_s:g} s (timeout_s of Http)."
            return Failure(message, type="ReadTimeout" if transfer.was_sent else "ConnectTimeout")
        except ToolcellError as error:
            return Failure(f"The request was not made: {error}", type="Refused")
        finally:
            transfer.stop()

    def _prepare(self, args: dict[str, Any]) -> "Outgoing":
        members, raw_body = dict(args), b""
        if isinstance(members.get("body"), memoryview):
            raw_body = members.pop("body")
        if "body_bytes" in members:  # This is a record of a request, without its large body.
            raise refused(_NOT_KEPT)
        try:
            request = msgspec.convert(members, http_messages.Request)
        except msgspec.ValidationError as error:
            usage = "It has `method` and `url`, and may have `headers` and `body`"
            raise refused(f"The request cannot be read: {error}. {usage}.") from None
        return self._gateway.prepare(request, raw_body)

    def _send(
        self, args: dict[str, Any], transfer: Transfer, span: tracing.Span
    ) -> bytes | Failure:
        try:
            prepared = self._prepare(args)
            origin = prepared.request.url.origin
            span.record_request(prepared.request.method, origin.host, origin.port)
            response, body = self._gateway.send(prepared, transfer, self._redactor)
        except RequestError as error:
            return self._failure(error)
        span.record_response(response.status)
        data, rest = http_messages.encode(response, body)
        if len(data) + len(rest) >= self._value_bytes:
            message = "The request was made, but its response is over the limit (--max-value-mb)."
            return Failure(message, ran=True, type="ReadError")
        return ResultWithBody.of(data, rest)

    def _failure(self, error: RequestError) -> Failure:
        return Failure(self._redact(str(error)), error.was_answered, error.type)

    def _redact(self, text: str) -> str:
        return self._redactor.redact(self._gateway.redactor.redact(text))


def _any_request(**_: Any) -> None:
    """Stands for the request, so that `needs_approval` is called as any tool's is."""


def _for_question(request: "CheckedRequest") -> dict[str, Any]:
    headers: dict[str, str] = {}
    for name, value in request.headers:
        earlier = headers.get(name := name.lower())
        headers[name] = value if earlier is None else f"{earlier}, {value}"
    body = bytes(request.body)
    return {"method": request.method, "url": str(request.url), "headers": headers, "body": body}
