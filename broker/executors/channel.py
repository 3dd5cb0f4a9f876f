"""The broker's end of an executor's socket. Writing never waits, and nothing is read ahead."""

import _socket
import asyncio

from broker.executors import poller

_READ_BYTES = 2**18
_MAX_DISCARDED_READS = 4  # More than the socket holds. Only a process that still runs adds more.


class Channel:
    """Has one reader at a time. Unlike an asyncio transport, it costs next to nothing to make."""

    def __init__(self, sock: _socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        self._socket, self._fd = sock, sock.fileno()
        self._loop, self._poller = loop, poller.for_loop(loop)
        self._unsent = bytearray()
        self._readable: asyncio.Future[None] | None = None
        self._can_read = self._can_write = True
        self._error: Exception | None = None

    def is_closing(self) -> bool:
        """Whether the socket is known to have ended, so that what is written is dropped."""
        return not self._can_write

    async def read(self) -> bytes:
        """Return the next bytes, or none at the end. Raise the error that ended the socket."""
        while self._can_read:
            self._readable = self._loop.create_future()
            self._poller.add(self._fd, self._wake_reader, once=True)
            await self._readable
            if data := self._receive():
                return data
        if self._error:
            raise self._error
        return b""

    def discard(self) -> None:
        """Drop all that the executor has sent so far."""
        for _ in range(_MAX_DISCARDED_READS):
            if not self._receive():
                break

    def write(self, frame: bytes) -> None:
        """What the socket does not take is counted by `unread_bytes`."""
        if self._unsent:
            self._unsent += frame
        elif self._can_write and (sent := self._send(frame)) < len(frame) and self._can_write:
            self._unsent += memoryview(frame)[sent:]
            self._loop.add_writer(self._fd, self._send_more)

    def unread_bytes(self) -> int:
        return len(self._unsent)

    def close(self, error: Exception | None = None) -> None:
        """Drop what is unsent and unread. From now on `read` raises `error`, if there is one."""
        if self._can_read:
            self._can_read, self._error = False, error
            self._stop_writing()
            self._poller.remove(self._fd)
            self._socket.close()
            self._wake_reader()

    def _wake_reader(self) -> None:
        if self._readable and not self._readable.done():
            self._readable.set_result(None)

    def _receive(self) -> bytes:
        """Return what has arrived, if anything. Close at the end of the socket."""
        try:
            if self._can_read and (data := self._socket.recv(_READ_BYTES, _socket.MSG_DONTWAIT)):
                return data
            self.close()
        except BlockingIOError:
            pass
        except OSError as error:
            self.close(error.with_traceback(None))
        return b""

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data, _socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except OSError:
            self._stop_writing()
            self._socket.shutdown(_socket.SHUT_RDWR)  # `read` gets what was sent, and then the end.
        return 0

    def _send_more(self) -> None:
        sent = self._send(self._unsent)
        del self._unsent[:sent]
        if sent and not self._unsent:
            self._loop.remove_writer(self._fd)

    def _stop_writing(self) -> None:
        self._can_write = False
        if self._unsent:
            self._unsent = bytearray()
            self._loop.remove_writer(self._fd)
