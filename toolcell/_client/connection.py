"""One WebSocket connection to a server, with that server's answer to `info`.

Nothing here waits forever for a server that has died or frozen, and no error or log line holds the
token.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import ssl
from socket import SHUT_RDWR
from typing import Self

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import (
    ConcurrencyError,
    ConnectionClosed,
    InvalidStatus,
    WebSocketException,
)
from websockets.frames import Close, CloseCode
from websockets.protocol import State
from websockets.typing import Subprotocol

from toolcell._client import wire
from toolcell._client.endpoint import Address
from toolcell._errors import (
    ConnectionLostError,
    ToolcellError,
    TryAgainError,
    bad_server,
    missing_feature,
)
from toolcell._shared.limits import MB
from toolcell._shared.protocol import CHUNK_MARK, NO_RUN_IN_FLIGHT, PROTOCOL

_TIMEOUT_S = 30  # For a handshake, a pong, or space in the write buffer.
_PING_INTERVAL_S = 20
_CLOSE_TIMEOUT_S = 2
_WRITE_BUFFER_BYTES = 32768
_MAX_MESSAGE_BYTES = 64 * MB  # Set before the server's own limit is known.
_MAX_FRAGMENTS = 4096  # Of one message. Empty ones take memory without adding to its size.
# How a server that shuts down closes an idle connection. The code alone would prove nothing, since
# a proxy that restarts sends the same one in the middle of a run.
_CLOSED_WHILE_IDLE = Close(CloseCode.GOING_AWAY, NO_RUN_IN_FLIGHT)
_HTTP_STATUS_CAUSES = {
    401: "the token is missing or wrong",
    403: "access is forbidden",
    429: "its proxy is limiting the rate of connections",
    502: "its proxy cannot reach it",
    503: "it is not serving, or is at --max-connections",
}

_log = logging.getLogger("toolcell.websocket")
_log.setLevel(logging.INFO)  # At DEBUG, websockets logs headers and messages.


class _ConnectWithoutRedirects(connect):
    def process_redirect(self, exc: Exception) -> Exception:
        return exc  # Following a redirect could hand the token to another host.


class SandboxConnection:
    """An open connection. It carries one run at a time."""

    info: wire.ServerInfo
    raw_info: msgspec.Raw

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        self._pid = os.getpid()
        self.request_ids = itertools.count(1)
        self.session_ending: str | None = None  # The reason in the server's notice.

    @classmethod
    async def open(cls, address: Address) -> Self:
        connection = cls(await _handshake(address))
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await connection._fetch_info()
        except BaseException as error:
            connection.abort()
            if isinstance(error, ConnectionLostError | TimeoutError):
                cause = str(error) or "it does not answer"
                raise ToolcellError(f"cannot use {address}: {cause}", retryable=True) from None
            raise
        return connection

    async def _fetch_info(self) -> None:
        await self.send(wire.request(next(self.request_ids), "info", {}))
        response = await self.receive()
        if response.error or not response.result:
            raise bad_server("it did not answer `info`")
        self.raw_info, self.info = response.result, wire.convert(response.result, wire.ServerInfo)
        if self.info.protocol != PROTOCOL:
            raise ToolcellError(
                f"the server speaks protocol {self.info.protocol} and this SDK speaks "
                f"{PROTOCOL}: install the same version of toolcell on both sides"
            )

    def require(self, feature: str) -> None:
        if feature not in self.info.features:
            raise missing_feature(feature)

    @property
    def is_open(self) -> bool:
        return self._socket.state is State.OPEN and not self._socket.transport.is_closing()

    async def send(self, message: bytes) -> None:
        """Send `message`, or else abort the connection.

        This does not raise. `receive` reports the loss, after the messages that came before it.
        """
        unsent = len(message) + self._socket.transport.get_write_buffer_size()
        # A send that leaves the buffer half empty cannot block, so it is spared a timer.
        may_wait = unsent > _WRITE_BUFFER_BYTES // 2
        try:
            async with asyncio.timeout(_TIMEOUT_S) if may_wait else contextlib.nullcontext():
                await self._socket.send(message, text=not message.startswith(CHUNK_MARK))
        except (TimeoutError, ConnectionClosed):
            self.abort()

    async def receive(self) -> wire.ServerMessage:
        """Return the next message, or raise `ToolcellError`."""
        fragments: list[bytes] = []
        try:
            # `recv` would join them, but before websockets 17 it does not limit their number.
            async for fragment in self._socket.recv_streaming(decode=False):
                if len(fragments) == _MAX_FRAGMENTS:
                    raise ConnectionLostError("the connection was lost (too many fragments)")
                fragments.append(fragment)
        except ConcurrencyError:  # An earlier call was cancelled between two fragments.
            raise ConnectionLostError("the connection was lost (a message was cut off)") from None
        except ConnectionClosed as closed:
            if closed.rcvd == _CLOSED_WHILE_IDLE:
                raise TryAgainError("the server is shutting down") from None
            raise ConnectionLostError(f"the connection was lost ({closed})") from None
        message = wire.parse(b"".join(fragments))
        if message.method == "session_ending":
            self.session_ending = wire.convert(message.params, wire.SessionEnding).reason
        return message

    async def close(self) -> None:
        try:
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await self._socket.close()
        except TimeoutError:
            pass
        finally:
            self.abort()

    def abort(self) -> None:
        transport = self._socket.transport
        sock = None if transport.is_closing() else transport.get_extra_info("socket")
        if sock and os.getpid() == self._pid:
            # Closing alone would not reach the server while a forked child holds a copy.
            with contextlib.suppress(OSError, TypeError):  # uvloop raises the latter.
                sock.shutdown(SHUT_RDWR)
        transport.abort()


async def _handshake(address: Address) -> ClientConnection:
    try:
        return await _ConnectWithoutRedirects(
            address.url,
            additional_headers=address.headers,
            subprotocols=[Subprotocol(name) for name in address.subprotocols] or None,
            ssl=address.ssl or (address.url.lower().startswith("wss:") or None),
            proxy=None if address.is_loopback else True,
            compression=None,
            open_timeout=_TIMEOUT_S,
            ping_interval=_PING_INTERVAL_S,
            ping_timeout=_TIMEOUT_S,
            close_timeout=_CLOSE_TIMEOUT_S,
            max_size=_MAX_MESSAGE_BYTES,
            write_limit=(_WRITE_BUFFER_BYTES, _WRITE_BUFFER_BYTES // 2),
            logger=_log,
        )
    except InvalidStatus as error:
        status = error.response.status_code
        cause = _HTTP_STATUS_CAUSES.get(status, "is a toolcell server at that URL?")
        kind = TryAgainError if status in (429, 502, 503) else ToolcellError
        raise kind(f"{address} answered HTTP {status}: {cause}", status) from None
    except ssl.SSLError as error:
        raise ToolcellError(f"TLS with {address} failed: {error}") from None
    except (OSError, WebSocketException, ImportError) as error:
        # The ImportError comes from a SOCKS proxy in the environment, which needs python-socks.
        cause = str(error) or type(error).__name__
        raise ToolcellError(f"cannot connect to {address}: {cause}", retryable=True) from None
