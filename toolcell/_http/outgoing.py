"""From what a program asks for to what is sent. Nothing here does any I/O."""

import dataclasses
import re
from collections.abc import Sequence
from urllib.parse import quote

from toolcell._http import fields, urls
from toolcell._http.credentials import Credential
from toolcell._http.errors import refused
from toolcell._http.responses import DECODED_CODINGS
from toolcell._http.urls import Url
from toolcell._shared.http_messages import Headers, Request

MAX_HEADER_BYTES = 65536
_MAX_METHOD_CHARS = 32
_NEVER_SENT = ("TRACE", "TRACK", "CONNECT")  # They echo a request's headers, or open a tunnel.
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")
_BYTES_PER_HEADER = 4
_NOT_A_FORM = "If its body is not a form, give that a Content-Type."


@dataclasses.dataclass(frozen=True)
class CheckedRequest:
    """As the program made it, without credentials."""

    method: str
    url: Url
    headers: Headers
    body: bytes | memoryview
    connect_timeout_s: float | None
    read_timeout_s: float | None


@dataclasses.dataclass(frozen=True, repr=False)
class Outgoing:
    """With its credentials."""

    request: CheckedRequest
    target: bytes
    headers: list[tuple[bytes, bytes]]


def check(request: Request, raw_body: bytes | memoryview) -> CheckedRequest:
    """Refuse what no rule can allow."""
    if len(request.method) > _MAX_METHOD_CHARS or not fields.is_token(request.method):
        raise refused("The request's method is not a method's name, such as GET.")
    if (method := request.method.upper()) in _NEVER_SENT:
        raise refused(f"{method} requests are never allowed.")
    try:
        url = urls.parse(request.url)
    except ValueError as error:
        raise refused(f"The request's URL {error}.") from None
    bodies = [it for it in (raw_body, request.body.encode(), request.body_base64) if it]
    if bodies[1:]:
        raise refused("The request has more than one body.")
    given = request.headers
    headers = _check_headers(list(given.items()) if isinstance(given, dict) else given, url)
    timeouts = request.connect_timeout_s, request.read_timeout_s
    checked = CheckedRequest(method, url, headers, bodies[0] if bodies else b"", *timeouts)
    names = fields.METHOD_PARAMS
    if fields.query_has((url.query or "").encode(), names) or _form_has(checked, names):
        raise refused(f"A parameter cannot override the request's method. {_NOT_A_FORM}")
    return checked


def _check_headers(headers: Headers, url: Url) -> Headers:
    size = sum(len(name) + len(value) + _BYTES_PER_HEADER for name, value in headers)
    if size > MAX_HEADER_BYTES:
        raise refused(f"The request's headers are over the limit of {MAX_HEADER_BYTES} bytes.")
    for name, value in headers:
        if not fields.is_token(name) or not _HEADER_VALUE.fullmatch(value):
            raise refused(f"The header {name[:100]!r} has a character that cannot be sent.")
        key = fields.header_key(name)
        if part := fields.OVERRIDING_HEADERS.get(key):
            raise refused(f"A program cannot send {name}, which overrides the request's {part}.")
        if key == "host" and value != url.origin.authority and not _is_own_host(value, url):
            raise refused("A program cannot set Host, which is always that of the URL.")
    return [(name, value.strip(" \t")) for name, value in headers]


def _is_own_host(value: str, url: Url) -> bool:
    try:
        return urls.parse(f"{url.origin.scheme}://{value.strip()}").origin == url.origin
    except ValueError:
        return False


def _form_has(request: CheckedRequest, names: tuple[str, ...]) -> bool:
    """Some servers also read a form from a POST that has no type."""
    if not request.body:
        return False
    given = [(name.lower(), value.lower()) for name, value in request.headers]
    types = [value for name, value in given if fields.header_key(name) == "content-type"]
    if any("x-www-form-urlencoded" in it for it in types):
        if any(name == "content-encoding" and value != "identity" for name, value in given):
            raise refused("A URL-encoded form cannot be compressed.")
    elif request.method != "POST" or (all(types) and "content-type" in dict(given)):
        return False
    return fields.form_has(request.body, names)


def add_credentials(
    request: CheckedRequest, headers: Sequence[Credential], params: Sequence[Credential]
) -> Outgoing:
    """They replace the program's own, since a vendor's client always sends some key."""
    added = {fields.header_key(it.name): (it.name, it.value) for it in headers}
    sent, codings = [("Host", request.url.origin.authority)], []
    for name, value in request.headers:
        key = fields.header_key(name)
        if key in fields.RANGE_HEADERS and (headers or params):
            raise refused(
                f"A program cannot send {name} where credentials are added. Get it whole."
            )
        if key == "accept-encoding":
            codings += [it.strip() for it in value.split(",")]
        elif key not in fields.MANAGED_HEADERS and key not in added:
            sent.append((name, value))
    codings = [it for it in codings if it.partition(";")[0].strip().lower() in DECODED_CODINGS]
    if request.method == "HEAD" and (headers or params):
        codings = []  # The compressed length would show how much of a guess at a secret is right.
    sent += [("Accept-Encoding", ", ".join(codings) or "identity"), *added.values()]
    if request.body or request.method in ("POST", "PUT", "PATCH"):
        sent.append(("Content-Length", str(len(request.body))))
    encoded = [(name.encode(), value.encode("latin-1")) for name, value in sent]
    return Outgoing(request, _target(request, params), encoded)


def _target(request: CheckedRequest, params: Sequence[Credential]) -> bytes:
    path, query = request.url.path.encode(), request.url.query
    if not params:
        return path if query is None else b"%s?%s" % (path, query.encode())
    added = {it.name: it.value for it in params}
    if _form_has(request, names := tuple(added)):
        raise refused(
            f"These parameters are added to the request, so leave them out: {', '.join(names)}. "
            f"{_NOT_A_FORM}"
        )
    given = filter(None, (query or "").encode().split(b"&"))
    kept = [pair for pair in given if not fields.query_has(pair, names)]
    pairs = [f"{quote(name, '')}={quote(value, '')}".encode() for name, value in added.items()]
    return b"%s?%s" % (path, b"&".join([*kept, *pairs]))
