"""The broker's end of an executor's socket. Writing never waits, and little is read ahead."""

import asyncio
import collections
import contextlib
import socket
from typing import Any

_READ_AHEAD_BYTES = 2**18
_MAX_DISCARDED_READS = 16  # More than the socket holds. Only a process that still runs adds more.


class Channel(asyncio.Protocol):
    """Unlike `asyncio.StreamReader`, it copies nothing, and can discard what has arrived."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._pieces: collections.deque[bytes] = collections.deque()
        self._held_bytes = 0
        self._changed = asyncio.Event()
        self._closed = self._paused = False
        self._error: Exception | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self._pieces.append(data)
        self._held_bytes += len(data)
        self._changed.set()
        self._regulate()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed, self._error = True, exc
        self._changed.set()

    async def read(self) -> bytes:
        """Return the next bytes, or none at the end. Raise the error that ended the socket."""
        while not self._pieces:
            if self._error:
                raise self._error
            if self._closed:
                return b""
            self._changed.clear()
            await self._changed.wait()
        self._held_bytes -= len(data := self._pieces.popleft())
        self._regulate()
        return data

    def discard(self) -> None:
        """Drop all that the executor has sent so far, whether it is here or in the kernel."""
        self._pieces.clear()
        self._held_bytes = 0
        self._regulate()
        with contextlib.suppress(OSError):  # There is no more, or the socket has closed.
            for _ in range(0 if self.transport.is_closing() else _MAX_DISCARDED_READS):
                self._socket.recv(2**16)

    def write(self, frame: bytes) -> None:
        """What the socket does not take is counted by `unread_bytes`."""
        if not self.transport.is_closing():
            self.transport.write(frame)

    def unread_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def _regulate(self) -> None:
        full = self._held_bytes > _READ_AHEAD_BYTES
        if full != self._paused and not self.transport.is_closing():
            self._paused = full
            (self.transport.pause_reading if full else self.transport.resume_reading)()
