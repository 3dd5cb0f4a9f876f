"""What an `http.client` connection has in place of a socket.

It collects a request as the library writes it, and makes the call when the library first reads the
response. Only by then has urllib3 set the timeout for reading. A failure is raised there, as the
`OSError` that a real socket would have raised at some point.
"""

import collections
import io
import re
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from engine.language import network
from engine.language.network import FailedRequest
from engine.tools.http import HTTP, Response, seconds
from toolcell._shared.http_messages import Headers, Request

_END_OF_HEAD = b"\r\n\r\n"
_FOLD = re.compile(r"\r?\n[ \t]+")
_ABSOLUTE_URL = re.compile(r"[a-zA-Z][\w+.-]*://")
_STATUSES_WITHOUT_BODY = (204, 304)


class ToolSocket:
    def __init__(self, origin: str, timeout_s: float | None) -> None:
        self._origin, self._timeout_s = origin, timeout_s
        self._connect_timeout_s = timeout_s
        self._head = b""
        self._body: list[bytes] | None = None  # None until the head is complete.

    def settimeout(self, timeout_s: float | None) -> None:
        self._timeout_s = timeout_s

    def gettimeout(self) -> float | None:
        return self._timeout_s

    def sendall(self, data: Any) -> None:
        piece = data if type(data) is bytes else bytes(memoryview(data))
        if self._body is not None:
            self._body.append(piece)
            return
        self._connect_timeout_s = self._timeout_s
        self._head, is_complete, rest = (self._head + piece).partition(_END_OF_HEAD)
        if is_complete:
            self._body = [rest] if rest else []

    def makefile(self, *_: object) -> io.BufferedReader:
        head, body, self._head, self._body = self._head, self._body or [], b"", None
        return io.BufferedReader(_ResponseFile(lambda: self._exchange(head, body)))

    def _do_nothing(self, *_: object) -> None:
        pass

    close = shutdown = setsockopt = _do_nothing

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle 'socket' object")

    def _exchange(self, head: bytes, body: list[bytes]) -> list[memoryview]:
        first, *lines = _FOLD.sub(" ", head.decode("latin-1")).split("\r\n")
        method, _, target = first.rpartition(" ")[0].partition(" ")
        fields = (line.partition(":") for line in lines)
        headers = [(name, value.strip(" \t")) for name, _, value in fields]
        if not _ABSOLUTE_URL.match(target):  # As it is in a request that is meant for a proxy.
            target = f"{self._origin}/{target.removeprefix('/')}"
        request = Request(
            method,
            target,
            headers=headers,
            connect_timeout_s=seconds(self._connect_timeout_s),
            read_timeout_s=seconds(self._timeout_s),
        )
        if _is_chunked(headers):
            _remove_chunking(body)
        outcome = HTTP.send(request, body)
        if isinstance(outcome, FailedRequest):
            raise network.mark(_socket_error(outcome), outcome)
        return _serialize(outcome, method)


class _ResponseFile(io.RawIOBase):
    def __init__(self, exchange: Callable[[], list[memoryview]]) -> None:
        self._exchange: Callable[[], list[memoryview]] | None = exchange
        self._parts: collections.deque[memoryview] = collections.deque()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if exchange := self._exchange:
            self._exchange = None
            self._parts += filter(None, exchange())
        if not self._parts:
            return 0
        part = self._parts.popleft()
        size = min(len(part), len(buffer))
        buffer[:size] = part[:size]
        if size < len(part):
            self._parts.appendleft(part[size:])
        return size

    def close(self) -> None:
        self._parts.clear()
        super().close()


def _is_chunked(headers: Headers) -> bool:
    return any(
        name.lower() == "transfer-encoding" and value.lower() == "chunked"
        for name, value in headers
    )


def _remove_chunking(body: list[bytes]) -> None:
    """A body that only claims to be chunked is kept from the point where it stops being so."""
    stream = io.BytesIO(b"".join(body))
    body.clear()
    while line := stream.readline():
        if not (size := re.fullmatch(rb"([0-9a-fA-F]{1,15})(;.*)?\r\n", line)):
            body += line, stream.read()
        elif chunk := stream.read(int(size[1], 16)):
            body.append(chunk)
            stream.readline()
        else:
            return


def _serialize(response: Response, method: str) -> list[memoryview]:
    lines = [f"{response.version} {response.status} {response.reason}"]
    lines += [f"{name}: {value}" for name, value in response.headers]
    head = "\r\n".join(lines).encode("latin-1", "replace") + _END_OF_HEAD
    has_body = method != "HEAD" and response.status not in _STATUSES_WITHOUT_BODY
    end = b""
    if has_body and _is_chunked(response.headers):  # The library goes by that header.
        head += b"%x\r\n" % len(response.body)
        end = b"\r\n0\r\n\r\n" if response.body else b"\r\n"
    return [memoryview(head), response.body, memoryview(end)]


def _socket_error(failure: FailedRequest) -> OSError:
    import http.client  # These are imported already, but must not be in every zygote.
    import ssl

    match failure.type:
        case "ResolveError":
            return socket.gaierror(socket.EAI_NONAME, failure.message)
        case "TLSError":
            return ssl.SSLError(ssl.SSL_ERROR_SSL, failure.message)
        case "ConnectTimeout" | "ReadTimeout":
            return TimeoutError(failure.message)
        case "ProtocolError":
            return http.client.RemoteDisconnected(failure.message)
    return ConnectionError(failure.message)
