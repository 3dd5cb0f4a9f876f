"""An HTTP request and its response, as the arguments and the result of the tool `toolcell.http`.

Each is one line of JSON. A small body that is text is a member of it. Any other follows it as it
is, after a newline, and the whole then travels as a blob. Headers are Latin-1.
"""

import contextlib
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")  # Sending one twice does no harm.
_MAX_INLINE_BYTES = 32768

# The `type` of a call's failure. A call that a person has denied has none.
ErrorType = Literal[
    "Refused",  # By a rule or a limit.
    "ResolveError",
    "ConnectError",
    "TLSError",
    "ConnectTimeout",
    "ReadTimeout",
    "ProtocolError",  # The connection ended early, or the answer was not HTTP.
    "DecodingError",
    "ReadError",  # It was sent, or may have been, but its response is too large or has been lost.
]
Headers = list[tuple[str, str]]
_Seconds = Annotated[float, Meta(gt=0)]


class Request(Struct, omit_defaults=True, forbid_unknown_fields=True):
    method: str
    url: str
    body: str = ""
    body_base64: bytes = b""  # For a reader that needs the whole request as JSON.
    headers: Headers | dict[str, str] = []
    connect_timeout_s: _Seconds | None = None
    read_timeout_s: _Seconds | None = None


class Response(Struct, omit_defaults=True):
    """The body has no `Transfer-Encoding` left, but still has its `Content-Encoding`."""

    status: int
    reason: str = ""
    headers: Headers = []
    body: str = ""
    version: str = "HTTP/1.1"


Message = TypeVar("Message", Request, Response)


def encode(message: Message, body: bytes) -> tuple[bytes, bytes]:
    """Return the JSON, and what must follow it after a newline, which is nothing if it fits in."""
    if 0 < len(body) <= _MAX_INLINE_BYTES:
        with contextlib.suppress(UnicodeDecodeError):
            message, body = msgspec.structs.replace(message, body=body.decode()), b""
    return msgspec.json.encode(message), body


def split(data: bytes | bytearray) -> tuple[bytes, memoryview]:
    """Return the JSON, and the body that follows it."""
    if (end := data.find(b"\n")) < 0:
        return bytes(data), memoryview(b"")
    return bytes(data[:end]), memoryview(data)[end + 1 :]
