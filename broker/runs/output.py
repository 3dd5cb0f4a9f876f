"""What a program printed: untrusted bytes, of which a bounded head and tail are kept."""

import asyncio
import codecs
import functools
import os
import select
from collections.abc import Callable
from typing import NamedTuple

from broker.executors.handle import PIPE_BYTES, Executor
from jsonrpc import STDOUT_BUFFER_BYTES, STDOUT_HEADER_BYTES
from toolcell._shared.protocol import Stream

_SLOW_CLIENT_PAUSE_S = 0.05

Forward = Callable[[Stream, str], bool]  # Returns whether the client is keeping up.


class Printed(NamedTuple):
    stdout: str
    stderr: str
    truncated: bool


def clip(data: bytes, max_bytes: int, missing_bytes: int = 0) -> str:
    """Fit UTF-8 into `max_bytes` by cutting out its middle, where `missing_bytes` already are."""
    if len(data) <= max_bytes and not missing_bytes:
        return data.decode()
    marker = "\n[... {} bytes cut ...]\n"
    room = max_bytes - len(marker.format(len(data) + missing_bytes))
    if room < 0:
        marker, room = "", max_bytes
    head, tail = data[: room - room // 2], data[len(data) - room // 2 :]
    cut = marker.format(len(data) + missing_bytes - room)
    return head.decode(errors="ignore") + cut + tail.decode(errors="ignore")


class _Pipe:
    """Keeps the first and the last `keep_bytes` of one stream."""

    def __init__(self, name: Stream, fd: int, keep_bytes: int) -> None:
        self.name, self.fd = name, fd
        self.decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self.missing_bytes = 0
        self._keep_bytes = keep_bytes
        self._head, self._tail = bytearray(), bytearray()

    def add(self, data: bytes) -> None:
        room = self._keep_bytes - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._keep_bytes) > 0:
            del self._tail[:excess]
            self.missing_bytes += excess

    def ends_with(self, data: bytes) -> bool:
        return (self._head + self._tail).endswith(data)

    def kept(self) -> bytes:
        return (self._head + self._tail).decode(errors="replace").encode()


class Output:
    """Reads an executor's pipes until `close`, and passes the first `max_bytes` to `forward`."""

    def __init__(self, executor: Executor, max_bytes: int, forward: Forward | None) -> None:
        self.total_bytes = 0
        self._executor, self._max_bytes, self._forward = executor, max_bytes, forward
        self._forwardable_bytes = max_bytes
        self._streams = (
            _Pipe("stdout", executor.stdout, max_bytes),
            _Pipe("stderr", executor.stderr, max_bytes),
        )
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._listen()

    def _listen(self) -> None:
        self._listening = True
        for stream in self._streams:
            self._executor.poller.add(stream.fd, functools.partial(self._read, stream))

    def read_now(self) -> None:
        for stream in self._streams:
            self._read(stream)

    def finish(self) -> None:
        """Add what the killed executor had not flushed."""
        self.read_now()
        shared = os.pread(self._executor.stdout_buffer, STDOUT_BUFFER_BYTES, 0)
        length, _, flushing = memoryview(shared)[:STDOUT_HEADER_BYTES].cast("I")
        text, stdout = shared[STDOUT_HEADER_BYTES:], self._streams[0]
        # A write of up to PIPE_BUF bytes is in the pipe whole or not at all: see pipe(7).
        if not length and 0 < flushing <= select.PIPE_BUF and not stdout.ends_with(text[:flushing]):
            length = flushing
        self._add(stdout, text[:length])

    def close(self) -> None:
        if self._pause:
            self._pause.cancel()
        if self._listening:  # Otherwise the descriptors may be another step's by now.
            self._listening = False
            for stream in self._streams:
                self._executor.poller.remove(stream.fd)

    def printed(self, max_bytes: int) -> Printed:
        """Fit both streams into `max_bytes`. Each is sure of half the room."""
        room = min(max_bytes, self._max_bytes)
        stdout, stderr = self._streams
        out, err = stdout.kept(), stderr.kept()
        err_room = min(len(err), max(room // 2, room - len(out)))
        missing = stdout.missing_bytes or stderr.missing_bytes
        return Printed(
            stdout=clip(out, room - err_room, stdout.missing_bytes),
            stderr=clip(err, err_room, stderr.missing_bytes),
            truncated=bool(missing) or len(out) + len(err) > room,
        )

    def _read(self, stream: _Pipe) -> None:
        try:
            data = os.read(stream.fd, PIPE_BYTES)
        except BlockingIOError:
            return
        if data:
            self._add(stream, data)
        else:
            self._executor.poller.remove(stream.fd)

    def _add(self, stream: _Pipe, data: bytes) -> None:
        self.total_bytes += len(data)
        stream.add(data)
        if self._forward and self._forwardable_bytes:
            sendable = stream.decode(data).encode()[: self._forwardable_bytes]
            self._forwardable_bytes -= len(sendable)
            if not self._forward(stream.name, sendable.decode(errors="ignore")):
                self.close()  # Let the pipes collect small writes into a few large messages.
                self._pause = self._loop.call_later(_SLOW_CLIENT_PAUSE_S, self._listen)
