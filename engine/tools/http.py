"""An HTTP request as one call of the tool `toolcell.http`, for the patched libraries.

Nothing here decides what may be sent: the orchestrator does. A call's arguments depend only on the
request, so a pausable run repeats them.
"""

import contextlib
import sys
import traceback
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

import jsonrpc
from engine import output
from engine.calls import CallQueue, Reply
from engine.interrupts import INTERRUPTS
from engine.language.network import HTTP_PACKAGES, FailedRequest
from engine.language.source import FILENAME_PREFIX
from toolcell._shared import http_messages
from toolcell._shared.decoding import DECODE_ERRORS
from toolcell._shared.http_messages import Headers, Request
from toolcell._shared.limits import MB
from toolcell._shared.protocol import HTTP_TOOL

_SHORTEST_TIMEOUT_S = 0.001  # The libraries accept zero, and the tool does not.
_KEEP_MESSAGES = ("engine", "httpcore", "httpcore2", *HTTP_PACKAGES)
_MAX_NOTES = 3

_decode_response = msgspec.json.Decoder(http_messages.Response).decode


class Response(NamedTuple):
    status: int
    reason: str
    version: str
    headers: Headers
    body: memoryview


class HttpTool:
    """A failure is returned, so that each library can raise an error of its own for it."""

    calls: CallQueue  # Set for each job.

    def __init__(self) -> None:
        self._refusals: dict[str, None] = {}

    def send(self, request: Request, body: list[bytes]) -> Response | FailedRequest:
        """This empties `body`, so that its pieces can be freed."""
        if isinstance(args := self._encode(request, body), FailedRequest):
            return self._remember(args)
        return self._remember(_unpack(self.calls.call(HTTP_TOOL, args)))

    async def send_async(self, request: Request, body: list[bytes]) -> Response | FailedRequest:
        if isinstance(args := self._encode(request, body), FailedRequest):
            return self._remember(args)
        return self._remember(_unpack(await self.calls.call_async(HTTP_TOOL, args)))

    def note_refusals(self, error_text: str) -> None:
        """After a program. One that prints a vendor's error shows only "Connection error."."""
        refusals, self._refusals = self._refusals, {}
        for message in list(refusals):
            if message not in error_text:
                output.note(f"A client's request failed. {message}")

    def _remember(self, outcome: Response | FailedRequest) -> Response | FailedRequest:
        if isinstance(outcome, Response) or len(self._refusals) >= _MAX_NOTES:
            return outcome
        if outcome.is_final and _is_called_by_a_client():
            self._refusals[outcome.message] = None
        return outcome

    def _encode(self, request: Request, pieces: list[bytes]) -> bytes | FailedRequest:
        body = b"".join(pieces)
        pieces.clear()
        head, rest = http_messages.encode(request, body)
        if len(head) + 1 + len(rest) > (limit := self.calls.max_blob_bytes):
            message = (
                f"The request was not sent: it is over {limit / MB:g} MB (--max-value-mb). "
                "Send less in each request."
            )
            return FailedRequest("Refused", message)
        return b"\n".join((head, rest)) if rest else head


HTTP = HttpTool()


def seconds(timeout: float | None) -> float | None:
    return None if timeout is None else max(float(timeout), _SHORTEST_TIMEOUT_S)


def origin(scheme: str, host: str, port: int | None) -> str:
    host = f"[{host}]" if ":" in host and not host.startswith("[") else host
    is_default = port in (None, 443 if scheme == "https" else 80)
    return f"{scheme}://{host}" if is_default else f"{scheme}://{host}:{port}"


def _is_called_by_a_client() -> bool:
    """Whether a package that may drop the error's message is between the program and here."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_filename.startswith(FILENAME_PREFIX):
            break
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _KEEP_MESSAGES and package not in sys.stdlib_module_names:
            return True
    return False


def _unpack(reply: Reply) -> Response | FailedRequest:
    if isinstance(reply, jsonrpc.Failure):
        INTERRUPTS.check()  # An interrupt fails every call.
        data = jsonrpc.failure_data(reply)
        return FailedRequest(data.type if data else None, reply.message)
    try:
        return _decode(reply)
    except DECODE_ERRORS as error:
        return FailedRequest(None, f"The result of {HTTP_TOOL} is not a response: {error}")


def _decode(reply: msgspec.Raw | bytearray) -> Response:
    """Only a blob has a raw body. In a result that is JSON, a newline is white space."""
    head, body = http_messages.split(reply) if isinstance(reply, bytearray) else (reply, None)
    it = _decode_response(head)
    return Response(
        it.status, it.reason, it.version, it.headers, body or memoryview(it.body.encode())
    )


def direct_args(args: Mapping[str, object]) -> dict[str, object]:
    """For `call_tool`. As JSON, bytes are base64, which would be sent as it is in `body`."""
    is_binary = isinstance(args.get("body"), bytes | bytearray | memoryview)
    return {"body_base64" if is_binary and k == "body" else k: v for k, v in args.items()}


def direct_result(reply: msgspec.Raw | bytearray) -> dict[str, object]:
    """For `call_tool`. The body is text if it is UTF-8, whatever its size, and otherwise bytes."""
    response = _decode(reply)
    result = response._asdict() | {"headers": [list(pair) for pair in response.headers]}
    with contextlib.suppress(UnicodeDecodeError):
        return result | {"body": str(response.body, "utf-8")}
    return result | {"body": bytes(response.body)}
