"""One run's blobs: byte strings that are too large for a message, and so travel in chunks.

The sender offers a handle, and the receiver asks for each chunk with a `read` request. At most
`WINDOW` reads are pending, each chunk must have the size that was asked for, and the bytes held for
the server to read are bounded.
"""

import asyncio
import bisect
import collections
import io
import itertools
from collections.abc import Awaitable, Callable

import msgspec

from toolcell._client import wire
from toolcell._client.connection import SandboxConnection
from toolcell._client.options import Direction
from toolcell._shared import allocator
from toolcell._shared.decoding import DECODE_ERRORS
from toolcell._shared.limits import MAX_COUNT
from toolcell._shared.protocol import WINDOW, Code, pack_chunk

OnProgress = Callable[[Direction, int, int], Awaitable[None]]

# Offers are capped at this many times --max-value-mb, plus the run's files and state. Without a
# cap, a program could fill our memory by calling tools and never reading their results.
_MAX_OFFERED_VALUES = 16


class TransferError(Exception):
    """A blob was refused, or did not arrive whole."""


class _Offer:
    """The bytes of one blob, in parts that are never joined: that copy would be slow."""

    def __init__(self, parts: tuple[bytes, ...]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        self.size = self._starts[-1]

    def read(self, start: int, end: int) -> bytes | memoryview:
        pieces = []
        number = bisect.bisect_right(self._starts, start) - 1
        while start < end:
            first = self._starts[number]
            pieces.append(memoryview(self._parts[number])[start - first : end - first])
            start, number = self._starts[number + 1], number + 1
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)


class BlobTransfers:
    def __init__(
        self, connection: SandboxConnection, max_receive_bytes: int, on_progress: OnProgress
    ) -> None:
        self._connection = connection
        self._limits = connection.info.limits
        self.max_receive_bytes = max_receive_bytes
        self.binary = "binary" in connection.info.features
        self._chunk_bytes = self._limits.binary_chunk_bytes or self._limits.chunk_bytes
        self._on_progress = on_progress
        self._ids = itertools.count()
        self._offers: dict[int, _Offer] = {}
        self._pending_reads: dict[wire.Id | None, asyncio.Future[wire.ServerMessage]] = {}
        self._fetching = asyncio.Lock()  # One blob at a time, as each uses the whole window.

    def offer(self, *parts: bytes) -> wire.BlobHandle:
        """Hold these bytes, as one blob, until the server has read its last chunk."""
        offer = _Offer(parts)
        room = self._limits.workspace_bytes + self._limits.state_limit[0]
        room += _MAX_OFFERED_VALUES * self._limits.value_bytes
        if offer.size + sum(each.size for each in self._offers.values()) > room:
            raise TransferError("too many large results are waiting: make fewer calls at once")
        blob = wire.BlobHandle(next(self._ids), offer.size)
        self._offers[blob.id] = offer
        allocator.keep_freed_chunks()
        return blob

    async def send_chunk(self, request: wire.ServerMessage) -> None:
        """Answer a `read` request from the server."""
        read = wire.convert(request.params, wire.ChunkRequest)
        offer = self._offers.get(read.blob)
        if offer is None or read.length > self._chunk_bytes:
            await self._connection.send(
                wire.error(request.id, Code.INVALID_PARAMS, "no such chunk")
            )
            return
        end = min(read.offset + read.length, offer.size)
        if end == offer.size:
            del self._offers[read.blob]
        id, chunk = request.id, offer.read(read.offset, end)
        if self.binary and isinstance(id, int) and 0 <= id < MAX_COUNT:
            await self._connection.send(pack_chunk(id, chunk))
        else:
            await self._connection.send(wire.result(id, chunk))
        await self._on_progress("sent", end, offer.size)

    def accept_chunk(self, response: wire.ServerMessage) -> None:
        """Take the response to one of our `read`s. A late one from an earlier run is dropped."""
        future = self._pending_reads.pop(response.id, None)
        if future and not future.done():
            future.set_result(response)

    async def fetch(self, blob: wire.BlobHandle, limit_bytes: int, flag: str) -> bytes:
        """Read a whole blob from the server. `flag` names `limit_bytes` in the error."""
        data = io.BytesIO()  # Unlike a bytearray, this becomes bytes without a second copy.

        async def write(chunk: bytes | memoryview) -> None:
            data.write(chunk)

        await self.stream(blob, limit_bytes, flag, write)
        return data.getvalue()

    async def stream(
        self,
        blob: wire.BlobHandle,
        limit_bytes: int,
        flag: str,
        write: Callable[[bytes | memoryview], Awaitable[None]],
    ) -> None:
        """As `fetch`, but pass each chunk to `write`, which may refuse it with ValueError."""
        for limit, name in (limit_bytes, flag), (self.max_receive_bytes, "max_receive_mb"):
            if blob.size > limit:
                raise TransferError(f"{blob.size} bytes are over the limit of {limit} ({name})")
        allocator.keep_freed_chunks()
        done, step = 0, self._chunk_bytes
        pending: collections.deque[asyncio.Future[wire.ServerMessage]] = collections.deque()
        offsets = iter(range(0, blob.size, step))
        async with self._fetching:
            while done < blob.size:
                for offset in itertools.islice(offsets, WINDOW - len(pending)):
                    pending.append(
                        await self._request_chunk(blob, offset, min(step, blob.size - offset))
                    )
                chunk = _chunk_bytes(await pending.popleft())
                try:
                    if len(chunk) != min(step, blob.size - done):
                        raise TransferError("the transfer was cut off")
                    await write(chunk)
                except (TransferError, ValueError):
                    # Reads left pending would count against the next blob's window.
                    await asyncio.gather(*pending)
                    raise
                done += len(chunk)
                await self._on_progress("received", done, blob.size)

    async def _request_chunk(
        self, blob: wire.BlobHandle, offset: int, length: int
    ) -> asyncio.Future[wire.ServerMessage]:
        id = next(self._connection.request_ids)
        future = self._pending_reads[id] = asyncio.get_running_loop().create_future()
        await self._connection.send(
            wire.request(id, "read", wire.ChunkRequest(blob.id, offset, length))
        )
        return future


def _chunk_bytes(response: wire.ServerMessage) -> bytes | memoryview:
    """Return the bytes in the response to a `read`, or none if it is an error or malformed."""
    if isinstance(response, wire.ChunkMessage):
        return response.chunk
    try:
        return msgspec.json.decode(response.result, type=bytes)
    except DECODE_ERRORS:
        return b""
