"""The frames between broker and executor: `Content-Length: N`, a blank line, then N bytes.

The grammar is strict, a length is checked before its body is read, and bad bytes raise
`FrameError` and nothing else. `Decoder` does no I/O; the two readers drive it.
"""

import re
import socket
from collections.abc import Awaitable, Callable

_HEADER = re.compile(rb"Content-Length: (0|[1-9][0-9]{0,9})\r\n\r\n")
_MAX_HEADER_BYTES = len(b"Content-Length: 9999999999\r\n\r\n")
_READ_BYTES = 65536


class FrameError(Exception):
    """The bytes are not a frame, or the frame is over the limit."""


def encode(body: bytes, max_bytes: int) -> bytes:
    _check_length(len(body), max_bytes)
    return b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


def _check_length(length: int, max_bytes: int) -> None:
    if length > max_bytes:
        raise FrameError(
            f"a message of {length} bytes is over the limit of {max_bytes} (--max-message-bytes)"
        )


class Decoder:
    """Turns bytes into frame bodies, with the same result however the bytes are split."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def missing_bytes(self) -> int:
        """Return how much of the body that has begun is still to come."""
        header = _HEADER.match(self._buffer)
        return header.end() + int(header[1]) - len(self._buffer) if header else 0

    def next_body(self) -> bytes | None:
        """Return the next whole body, or None until more bytes are fed."""
        header = _HEADER.match(self._buffer)
        if header is None:
            if len(self._buffer) >= _MAX_HEADER_BYTES:
                raise FrameError("a frame does not begin with a Content-Length header")
            return None
        start, length = header.end(), int(header[1])
        _check_length(length, self._max_bytes)
        if len(self._buffer) < start + length:
            return None
        body = bytes(memoryview(self._buffer)[start : start + length])
        del self._buffer[: start + length]
        return body


def read_blocking(source: socket.socket, decoder: Decoder) -> bytes | None:
    """Return the next body, or None once the peer has closed, even in mid-frame."""
    while (body := decoder.next_body()) is None:
        if not (data := source.recv(max(_READ_BYTES, decoder.missing_bytes()))):
            return None
        decoder.feed(data)
    return body


async def read_async(read: Callable[[], Awaitable[bytes]], decoder: Decoder) -> bytes | None:
    """Return the next body, or None once the peer has closed, even in mid-frame."""
    while (body := decoder.next_body()) is None:
        if not (data := await read()):
            return None
        decoder.feed(data)
    return body
