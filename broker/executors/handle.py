"""One executor as the broker sees it: a socket, two pipes, a shared buffer and a meter."""

import asyncio
import contextlib
import os
import socket

import framing
from broker.executors.channel import Channel
from broker.executors.meter import Meter
from jail import libc
from jsonrpc import STDOUT_BUFFER_BYTES

PIPE_BYTES = 16 * os.sysconf("SC_PAGE_SIZE")  # What a pipe holds, so one read empties it.


class Executor:
    """Made before the process is forked. `close` releases all that it holds."""

    def __init__(self, id: int, max_message_bytes: int) -> None:
        self.id = id
        self.meter = Meter()
        self._max_message_bytes = max_message_bytes
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            ours.callback(self.meter.close)
            self._socket, their_socket = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(their_socket)
            self.channel = Channel(self._socket)
            self.stdout, their_stdout = _pipe(ours, theirs)
            self.stderr, their_stderr = _pipe(ours, theirs)
            self.stdout_buffer = _sealed_buffer(ours)
            # What the zygote is sent. Close `their_ends` once it has been.
            self.their_fds = [their_socket.fileno(), their_stdout, their_stderr, self.stdout_buffer]
            self._our_ends, self.their_ends = ours.pop_all(), theirs.pop_all()

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self.channel, sock=self._socket)
        self._our_ends.callback(self.channel.transport.abort)

    async def receive_only_message(self) -> bytes | None:
        """Return the one message that is expected, or None at EOF. Bytes after it are lost."""
        return await framing.read_async(self.channel.read, framing.Decoder(self._max_message_bytes))

    def send(self, message: bytes) -> None:
        """Raises `FrameError` if the message is over the limit."""
        self.channel.write(framing.encode(message, self._max_message_bytes))

    def discard_unread(self) -> None:
        """Drop what is in the socket and the pipes."""
        self.channel.discard()
        for pipe in (self.stdout, self.stderr):
            with contextlib.suppress(BlockingIOError):
                os.read(pipe, PIPE_BYTES)

    def close(self) -> None:
        self.their_ends.close()
        self._our_ends.close()


def _pipe(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[int, int]:
    read_end, write_end = os.pipe()
    ours.callback(os.close, read_end)
    theirs.callback(os.close, write_end)
    os.set_blocking(read_end, False)
    return read_end, write_end


def _sealed_buffer(owner: contextlib.ExitStack) -> int:
    buffer = libc.memfd_create("stdout")
    owner.callback(os.close, buffer)
    os.ftruncate(buffer, STDOUT_BUFFER_BYTES)
    libc.seal_size(buffer)
    return buffer
