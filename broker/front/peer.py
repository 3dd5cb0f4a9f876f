"""A client's socket, on which sending never waits and nothing piles up without bound."""

import asyncio
import itertools
from collections.abc import Iterator
from typing import Any

from websockets.asyncio.server import ServerConnection, broadcast

from toolcell._shared.protocol import CHUNK_MARK

STALL_S = 30
MAX_FRAGMENTS = 4096  # Of one message. Empty ones take memory and add nothing to its size.


class TooManyFragments(Exception):
    """A message came in more than `MAX_FRAGMENTS` frames."""


class Peer(ServerConnection):
    """Drops a client that takes no bytes for `STALL_S`, or lets `max_unsent_bytes` pile up."""

    max_unsent_bytes = 2**16  # Until it has authenticated.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.request_ids: Iterator[int] = itertools.count(101)  # Never reused on a connection.
        self._stall_timer: asyncio.TimerHandle | None = None
        self.caught_up = asyncio.Event()
        self.caught_up.set()

    async def receive(self) -> bytes:
        """Return the next message. Older versions of the library do not count its fragments."""
        fragments: list[bytes] = []
        async for fragment in self.recv_streaming(decode=False):
            if len(fragments) == MAX_FRAGMENTS:
                raise TooManyFragments
            fragments.append(fragment)
        return b"".join(fragments)

    def post(self, message: bytes) -> None:
        # Unlike `send`, this never waits.
        broadcast([self], message if message.startswith(CHUNK_MARK) else message.decode())
        self._check_backlog()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._check_backlog()  # The library answers every ping, read or not.

    def pause_writing(self) -> None:
        super().pause_writing()
        self.caught_up.clear()
        self._watch_stall(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._end_stall()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._end_stall()

    def _check_backlog(self) -> None:
        if self.paused and self.transport.get_write_buffer_size() > self.max_unsent_bytes:
            self.transport.abort()

    def _watch_stall(self, unsent_bytes: int) -> None:
        def check() -> None:
            if (now_unsent := self.transport.get_write_buffer_size()) < unsent_bytes:
                self._watch_stall(now_unsent)
            else:
                self.transport.abort()

        self._stall_timer = self.loop.call_later(STALL_S, check)

    def _end_stall(self) -> None:
        self.caught_up.set()
        if self._stall_timer:
            self._stall_timer.cancel()
