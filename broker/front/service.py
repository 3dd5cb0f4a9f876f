"""Decides which HTTP requests become connections, and knows every open one."""

import asyncio
from http import HTTPStatus

import prometheus_client
from websockets.http11 import Request, Response

from broker import logs, metrics
from broker.executors.pool import Pool
from broker.front.auth import Authenticator, AuthError
from broker.front.connection import Connection
from broker.front.peer import Peer
from broker.identity import Identity
from broker.protocol import Info
from broker.settings import Settings

_MAX_UNSENT_MESSAGES = 8
_MAX_JSON_BYTES_PER_BYTE = 6  # A control character in the output becomes \u0000.


class Service:
    def __init__(self, settings: Settings, auth: Authenticator, pool: Pool, info: Info) -> None:
        self.accepting = True
        self.stopping = False
        self._settings, self._auth, self._pool, self._info = settings, auth, pool, info
        self._connections: set[Connection] = set()
        self._admitted: dict[Peer, Identity] = {}  # From before the handshake is answered.
        metrics.CONNECTIONS.set_function(lambda: len(self._admitted))

    def process_request(self, peer: Peer, request: Request) -> Response | None:
        """Answer an HTTP request, or return None to let it become a WebSocket."""
        path = request.path.partition("?")[0]
        if path == "/healthz":
            if self.accepting and self._pool.healthy:
                return peer.respond(HTTPStatus.OK, "ok\n")
            return peer.respond(HTTPStatus.SERVICE_UNAVAILABLE, "Runs cannot be served now.\n")
        if not self.accepting:
            return peer.respond(HTTPStatus.SERVICE_UNAVAILABLE, "The server is not serving.\n")
        try:
            identity = self._auth.identify(request.headers)
        except AuthError as error:
            return peer.respond(error.status, f"{error}\n")
        if path == "/metrics":
            return peer.respond(HTTPStatus.OK, prometheus_client.generate_latest().decode())
        if len(self._admitted) >= self._settings.max_connections:
            text = "--max-connections is reached, or the limit on descriptors.\n"
            return peer.respond(HTTPStatus.SERVICE_UNAVAILABLE, text)
        self._admitted[peer] = identity
        peer.connection_lost_waiter.add_done_callback(lambda _: self._admitted.pop(peer))
        return None

    async def serve(self, peer: Peer) -> None:
        if (identity := self._admitted.get(peer)) is None:
            return  # It is gone already.
        peer.max_unsent_bytes = (
            _MAX_UNSENT_MESSAGES * self._settings.max_message_bytes
            + _MAX_JSON_BYTES_PER_BYTE * identity.ceilings.output_bytes
        )
        connection = Connection(peer, identity, self._pool, self._info)
        self._connections.add(connection)
        try:
            await connection.serve()
        except Exception as error:
            logs.log_fault("connection", error)
            raise
        finally:
            self._connections.remove(connection)

    async def drain(self, timeout_s: float, min_save_s: float = 0) -> None:
        """Let nobody in, and close each connection once its run and its session have ended."""
        self.accepting = False
        await asyncio.gather(*(each.drain(timeout_s, min_save_s) for each in self._connections))
