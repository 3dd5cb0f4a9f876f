"""Connections to web servers: made only to an address that was checked, and kept for reuse.

This is httpx's own transport layer, httpcore, without a client above it. So there is no cookie jar,
no proxy from the environment, no following of redirects, and no log line with a URL in it.
"""

import contextvars
import io
import logging
import socket
import ssl
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import httpcore

from toolcell._http import addresses
from toolcell._http.errors import RequestError, refused
from toolcell._http.outgoing import Outgoing
from toolcell._http.responses import Received
from toolcell._http.rules import Hosts
from toolcell._http.transfer import Transfer
from toolcell._http.urls import Origin
from toolcell._shared import forks
from toolcell._shared.http_messages import SAFE_METHODS

_MAX_IDLE = 64
_KEEP_ALIVE_S = 5
_ADDRESSES_IN_TIME = 4
_WRITE_BYTES = 2**18  # httpcore copies the rest of a buffer after each partial write.
_UNUSED_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

# At DEBUG, httpcore logs a response's headers, whose secrets have yet to be hidden.
_is_ours = contextvars.ContextVar("toolcell_request", default=False)
logging.getLogger("httpcore.http11").addFilter(lambda _: not _is_ours.get())


def resolve(host: str, port: int) -> list[str]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def connect(address: str, port: int, timeout_s: float) -> httpcore.NetworkStream:
    return httpcore.SyncBackend().connect_tcp(address, port, timeout_s)


class _Connection(NamedTuple):
    origin: Origin
    http: httpcore.HTTP11Connection
    socket: socket.socket


class _NoAnswerError(RequestError):
    """The connection ended before a response began."""


class Connections:
    """For any number of threads. Each has its connection to itself until it gives that back.

    httpcore's own pool lets one thread close an idle connection that another is about to use.
    """

    def __init__(self, context: ssl.SSLContext, private: Sequence[Hosts], timeout_s: float) -> None:
        self._context, self._private, self._timeout_s = context, private, timeout_s
        self._lock = threading.Lock()
        self._idle: list[_Connection] = []  # The most recently used is last.
        forks.register(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().http.close()

    def send(self, outgoing: Outgoing, transfer: Transfer) -> Received:
        """Return the whole response, or raise `RequestError`."""
        request = outgoing.request
        if kept := self._take(request.url.origin):
            try:
                return self._exchange(kept, outgoing, transfer)
            except _NoAnswerError:  # The server may have closed it just as the request left.
                if request.method not in SAFE_METHODS:
                    raise
        timeout_s = self._within_limit(request.connect_timeout_s)
        return self._exchange(
            self._open(request.url.origin, timeout_s, transfer), outgoing, transfer
        )

    def _within_limit(self, timeout_s: float | None) -> float:
        return min(timeout_s or self._timeout_s, self._timeout_s)

    def _take(self, origin: Origin) -> _Connection | None:
        """By name, not by address: TLS has checked one name, and `private` may list only one."""
        with self._lock:
            for connection in self._idle[::-1]:
                if connection.origin == origin:
                    self._idle.remove(connection)
                    if not connection.http.has_expired():
                        return connection
                    connection.http.close()
        return None

    def _give_back(self, connection: _Connection) -> None:
        with self._lock:
            self._idle.append(connection)
            while self._idle[1:] and (self._idle[_MAX_IDLE:] or self._idle[0].http.has_expired()):
                self._idle.pop(0).http.close()

    def _checked_addresses(self, origin: Origin) -> list[str]:
        try:
            found = resolve(origin.host, origin.port)
        except OSError as error:
            raise RequestError("ResolveError", f"{origin.host} was not found: {error}") from None
        may_be_private = any(origin.host in hosts for hosts in self._private)
        if not may_be_private and not all(map(addresses.is_public, found)):
            raise refused(
                f"The request is not allowed: {origin.host} has an address that is not on the "
                "public internet, and is not among the hosts in `private`."
            )
        return found

    def _open(self, origin: Origin, timeout_s: float, transfer: Transfer) -> _Connection:
        failure = RequestError("ResolveError", f"{origin.host} has no address.")
        found = self._checked_addresses(origin)
        # One address that is silent, as with a broken route for IPv6, must leave time for the next.
        timeout_s = min(timeout_s, self._timeout_s / max(1, min(len(found), _ADDRESSES_IN_TIME)))
        for address in found:
            transfer.check_running()
            try:
                stream = connect(address, origin.port, timeout_s)
                if origin.scheme == "https":
                    stream = stream.start_tls(self._context, origin.host, timeout_s)
            except httpcore.ConnectTimeout:
                message = f"Connecting to {origin.authority} timed out after {timeout_s:g} s."
                failure = RequestError("ConnectTimeout", message)
            except httpcore.ConnectError as error:
                message = f"The connection to {origin.authority} failed: {error}"
                if isinstance(error.__cause__, ssl.SSLError):
                    raise RequestError("TLSError", message) from None
                failure = RequestError("ConnectError", message)
            else:
                name = httpcore.Origin(origin.scheme.encode(), origin.host.encode(), origin.port)
                http = httpcore.HTTP11Connection(name, stream, _KEEP_ALIVE_S)
                return _Connection(origin, http, stream.get_extra_info("socket"))
        raise failure

    def _exchange(
        self, connection: _Connection, outgoing: Outgoing, transfer: Transfer
    ) -> Received:
        timeout_s = self._within_limit(outgoing.request.read_timeout_s)
        token = _is_ours.set(True)
        try:
            with transfer.using(connection.socket):
                received = _round_trip(connection, outgoing, transfer, timeout_s)
        except BaseException:
            connection.http.close()
            raise
        finally:
            _is_ours.reset(token)
            if connection.origin.scheme == "https":
                _clear_tls_errors()
        # What a server has sent beyond its response would be taken for the next one, another run's.
        if connection.http.is_idle() and not connection.http._h11_state.trailing_data[0]:
            self._give_back(connection)
        else:
            connection.http.close()
        return received


def _clear_tls_errors() -> None:
    """OpenSSL keeps errors for each thread, and CPython can leave one there when a connection ends.

    It would fail this thread's next read on any connection. Making a TLS object clears them.
    """
    _UNUSED_CONTEXT.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_side=True)


def _round_trip(
    connection: _Connection, outgoing: Outgoing, transfer: Transfer, timeout_s: float
) -> Received:
    origin, method, response = connection.origin, outgoing.request.method, None
    request = httpcore.Request(
        method,
        httpcore.URL(
            scheme=origin.scheme, host=origin.host, port=origin.port, target=outgoing.target
        ),
        headers=outgoing.headers,
        content=_pieces(outgoing.request.body),
        extensions={"timeout": {"read": timeout_s, "write": timeout_s}},
    )
    try:
        response = connection.http.handle_request(request)
        body = _read_body(response, method, transfer)
    except httpcore.TimeoutException:
        message = f"{origin.authority} was silent for {timeout_s:g} s, so the request timed out."
        raise RequestError("ReadTimeout", message, was_answered=bool(response)) from None
    except (httpcore.NetworkError, httpcore.ProtocolError) as error:
        # h11 quotes the line that it could not parse, which may be cut off in a secret.
        cause = str(error).partition(": ")[0]
        message = f"{origin.authority} gave no complete response: {cause}"
        if not response and (isinstance(error, httpcore.NetworkError) or "disconnected" in cause):
            raise _NoAnswerError("ProtocolError", message) from None
        raise RequestError("ProtocolError", message, was_answered=bool(response)) from None
    details = response.extensions
    return Received(
        response.status, details["reason_phrase"], details["http_version"], response.headers, body
    )


def _pieces(body: bytes | memoryview) -> Iterator[bytes]:
    for start in range(0, len(body), _WRITE_BYTES):
        yield bytes(body[start : start + _WRITE_BYTES])


def _read_body(response: httpcore.Response, method: str, transfer: Transfer) -> bytes:
    if response.status < 200:
        raise httpcore.RemoteProtocolError("it switched to another protocol")
    if method != "HEAD" and response.status not in (204, 304):
        for name, value in response.headers:
            if name.lower() == b"content-length":  # h11 has checked that it is one number.
                transfer.check_size(int(value))
    body = io.BytesIO()
    for chunk in response.iter_stream():
        transfer.grow_to(body.tell() + len(chunk))
        body.write(chunk)
    response.close()
    return body.getvalue()
