"""A request as `Result.calls` and a checkpoint keep it: as JSON, whichever way its body came."""

import hashlib
from typing import Any

import msgspec

from toolcell._shared import http_messages, program_json
from toolcell._shared.decoding import DECODE_ERRORS
from toolcell._shared.protocol import HTTP_TOOL
from toolcell._shared.redaction import HIDDEN

# What the program itself has put there may be a token from an earlier response.
_SECRET_HEADERS = ("authorization", "proxy-authorization", "cookie")


def whole(data: bytes, max_bytes: int) -> bytes:
    """Return a request that has been decoded once, as JSON unless it is over `max_bytes` anyway."""
    if len(data) > max_bytes or b"\n" not in data:
        return data
    head, body = http_messages.split(data)
    members = program_json.decode_checked(head)
    if body:
        try:
            members["body"] = str(body, "utf-8")
        except UnicodeDecodeError:
            members["body_base64"] = body
    return _encode(members)


def brief(data: bytes, max_bytes: int) -> bytes:
    """As `whole`, but a body that does not fit gives way to its size."""
    if len(record := whole(data, max_bytes)) <= max_bytes:
        return record
    head, body = http_messages.split(data)
    if len(head) > 16 * max_bytes:  # No library sends so much in the JSON.
        return data
    members = program_json.decode_checked(head)
    text = members.pop("body", "")
    return _encode(members | {"body_bytes": len(body) or len(str(text).encode())})


def _encode(members: dict[str, Any]) -> bytes:
    """The headers go last, as they matter least to a reader."""
    last = {name: members.pop(name) for name in ["headers"] if name in members}
    return msgspec.json.encode(members | last)


def identity(data: bytes) -> bytes | None:
    """Return what a client's retry of this request shares with it, or None if a retry is harmless.

    Its headers may differ, and so may a multipart body, whose boundary is random.
    """
    head, raw_body = http_messages.split(data)
    try:
        request = msgspec.json.decode(head, type=http_messages.Request)
    except DECODE_ERRORS:
        return None
    if (method := request.method.upper()) in http_messages.SAFE_METHODS:
        return None
    body = raw_body or request.body_base64 or request.body.encode()
    digest = hashlib.sha256(f"{method} {request.url} {len(body)}".encode())
    if "multipart/" not in str(request.headers).lower():
        digest.update(body)
    return digest.digest()


def shown(tool: str, args: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return any call's arguments, without the values of a request's secret headers."""
    if tool != HTTP_TOOL or not args:
        return args
    if isinstance(headers := args.get("headers"), dict):
        return args | {"headers": dict(_masked([*pair]) for pair in headers.items())}
    return args | {"headers": list(map(_masked, headers))} if isinstance(headers, list) else args


def _masked(pair: Any) -> Any:
    is_secret = isinstance(pair, list) and pair and str(pair[0]).lower() in _SECRET_HEADERS
    return [pair[0], HIDDEN] if is_secret else pair
