"""Decides which HTTP requests become connections, and knows every open one."""

import asyncio
from http import HTTPStatus

from websockets.http11 import Request, Response

from broker import capacity, logs, metrics, tenants
from broker.executors.pool import Pool
from broker.front.auth import Authenticator, AuthError
from broker.front.connection import Connection
from broker.front.peer import Peer
from broker.identity import OPERATOR, Identity
from broker.protocol import Info
from broker.settings import Settings

_MAX_UNSENT_MESSAGES = 8
_MAX_JSON_BYTES_PER_BYTE = 6  # A control character in the output becomes \u0000.


class Service:
    def __init__(self, settings: Settings, auth: Authenticator, pool: Pool, info: Info) -> None:
        self.accepting = True
        self.stopping = False
        self._settings, self._auth, self._pool, self._info = settings, auth, pool, info
        self._connections: dict[Peer, Connection] = {}
        # From before the handshake is answered: the token's hashes, and who held it then.
        self._admitted: dict[Peer, tuple[list[bytes], Identity]] = {}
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
            hashes, identity = self._auth.authenticate(request.headers)
        except AuthError as error:
            return peer.respond(error.status, f"{error}\n")
        if path == "/metrics":
            self._pool.update_metrics(
                {OPERATOR, *(it.tenant for it in self._auth.tenants.values())}
            )
            return peer.respond(HTTPStatus.OK, metrics.report(identity.tenant))
        if self._settings.max_connections - len(self._admitted) <= self._kept_from(identity.tenant):
            text = "--max-connections is reached, or the limit on descriptors.\n"
            return peer.respond(HTTPStatus.SERVICE_UNAVAILABLE, text)
        self._admitted[peer] = hashes, identity
        peer.connection_lost_waiter.add_done_callback(lambda _: self._admitted.pop(peer))
        return None

    def _kept_from(self, tenant: str) -> int:
        """Return how many connections a tenant must leave free, so that others can get in."""
        if not self._auth.tenants:
            return 0
        held = sum(identity.tenant == tenant for _, identity in self._admitted.values())
        return capacity.left_for_others(held)

    async def serve(self, peer: Peer) -> None:
        if peer not in self._admitted:
            return  # It is gone already.
        peer.max_unsent_bytes = (
            _MAX_UNSENT_MESSAGES * self._settings.max_message_bytes
            + _MAX_JSON_BYTES_PER_BYTE * self._settings.limits.output_bytes
        )
        if not (identity := self._identity_now(peer)):  # It was revoked during the handshake.
            peer.transport.abort()
            return
        connection = self._connections[peer] = Connection(peer, identity, self._pool, self._info)
        try:
            await connection.serve()
        except Exception as error:
            logs.log_fault("connection", error)
            raise
        finally:
            del self._connections[peer]

    def _identity_now(self, peer: Peer) -> Identity | None:
        """Return None if the token is no longer that tenant's."""
        hashes, before = self._admitted[peer]
        now = before if before.tenant == OPERATOR else self._auth.find_tenant(hashes)
        return now if now and now.tenant == before.tenant else None

    def reload_tenants(self) -> None:
        """New limits hold from each connection's next run. A revoked token's are closed now."""
        assert self._settings.tenants
        try:
            self._auth.tenants = tenants.load(self._settings.tenants, self._auth.operator)
        except tenants.TenantsError as error:
            metrics.count(metrics.TENANTS_RELOADS, "failed")
            logs.log.error("tenants_not_reloaded", reason=str(error))
            return
        revoked = 0
        for peer in self._connections.keys() & self._admitted.keys():
            if identity := self._identity_now(peer):
                self._connections[peer].identity = identity
            else:
                self._connections[peer].revoke()
                revoked += 1
        metrics.count(metrics.TENANTS_RELOADS, "succeeded")
        count = len({identity.tenant for identity in self._auth.tenants.values()})
        logs.log.info("tenants_reloaded", tenants=count, connections_closed=revoked)

    async def drain(self, timeout_s: float, min_save_s: float = 0) -> None:
        """Let nobody in, and close each connection once its run and its session have ended."""
        self.accepting = False
        connections = self._connections.values()
        await asyncio.gather(*(each.drain(timeout_s, min_save_s) for each in connections))
