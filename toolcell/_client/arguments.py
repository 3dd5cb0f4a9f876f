"""Fetches and decodes the arguments of one run's tool calls, within a bound on memory and time.

The bounds are on all the calls in flight together, and on all that `Result.calls` keeps.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from toolcell._client import wire
from toolcell._client.blobs import BlobTransfers
from toolcell._client.workers import in_thread
from toolcell._shared import json_cost, program_json
from toolcell._shared.limits import MB
from toolcell._tools.tool import Tool

# How much of the arguments `Result.calls` keeps: as JSON for one call, and for a whole run as JSON
# and once decoded.
MAX_RECORDED_CALL_BYTES = 65536
_MAX_RECORDED_RUN_BYTES = 8 * MB
_MAX_RECORDED_DECODED_BYTES = 128 * MB
_UNSCANNED_RECORDS_BYTES = 16 * MB  # Until then, records are counted at their worst, which is free.
# A run's decoding, which holds the GIL, is followed by a rest of this many times its length.
_REST_FACTOR = 2


@dataclass
class Reservation:
    """What one call holds of the run's bounds, until it is released."""

    blob_bytes: int = 0
    decoded_bytes: int = 0


class ArgumentReader:
    def __init__(
        self,
        tools: Mapping[str, Tool],
        blobs: BlobTransfers,
        value_bytes: int,
        max_decoded_bytes: int,
    ) -> None:
        self._tools, self._blobs = tools, blobs
        self._value_bytes, self._max_decoded_bytes = value_bytes, max_decoded_bytes
        self._blob_bytes = self._decoded_bytes = 0  # Of all the calls in flight.
        self._decoding = asyncio.Lock()
        self._rest_until = 0.0

    async def fetch(self, request: wire.CallRequest, held: Reservation) -> bytes:
        """Return the JSON or raise `TransferError`. Either way, the caller must release `held`."""
        if not (blob := request.args_blob):
            return bytes(request.args) or b"{}"
        room = self._value_bytes - self._blob_bytes
        held.blob_bytes = blob.size
        self._blob_bytes += blob.size
        return await self._blobs.fetch(blob, room, "--max-value-mb")

    async def decode(self, name: str, data: bytes, held: Reservation) -> dict[str, Any]:
        """Return the arguments for the tool of that name, or raise ValueError."""
        worst = len(data) * json_cost.MAX_COST_PER_BYTE
        room = self._max_decoded_bytes - self._decoded_bytes
        if is_small := len(data) <= program_json.SMALL_BYTES and worst <= room:
            self._reserve(held, worst)
            args = program_json.decode(data)
        else:
            args = await self._decode_large(data, held)
        if not isinstance(args, dict):
            raise ValueError("they are not an object")
        if tool := self._tools.get(name):
            estimate = tool._signature.conversion_bytes
            self._reserve(held, estimate(args) if is_small else await in_thread(estimate, args))
        return args

    def release(self, held: Reservation) -> None:
        self._blob_bytes -= held.blob_bytes
        self._decoded_bytes -= held.decoded_bytes

    def _reserve(self, held: Reservation, cost: int) -> None:
        if self._decoded_bytes + cost > self._max_decoded_bytes:
            alone = held.decoded_bytes + cost > self._max_decoded_bytes
            raise ValueError(
                f"{'they' if alone else 'with those of the other calls in flight, they'} would "
                f"take over {self._max_decoded_bytes / MB:g} MB once decoded (max_decoded_mb): "
                f"{'pass fewer items in each call' if alone else 'make fewer calls at once'}"
            )
        held.decoded_bytes += cost
        self._decoded_bytes += cost

    async def _decode_large(self, data: bytes, held: Reservation) -> object:
        async with self._decoding:
            if (rest_s := self._rest_until - time.monotonic()) > 0:
                await asyncio.sleep(rest_s)
            self._reserve(held, await in_thread(json_cost.count, data, self._max_decoded_bytes))
            return await in_thread(self._decode_and_rest, data)

    def _decode_and_rest(self, data: bytes) -> object:
        started = time.thread_time()
        try:
            return program_json.decode(data)
        finally:
            self._rest_until = time.monotonic() + _REST_FACTOR * (time.thread_time() - started)


class ArgumentRecords:
    """Makes the copies for `Result.calls`. The tool may change the objects that it gets."""

    def __init__(self) -> None:
        self._recorded_bytes = self._recorded_decoded_bytes = 0

    def copy(self, data: bytes) -> dict[str, Any] | None:
        """Decode arguments that have been checked, or return None if they are too large to keep."""
        room = _MAX_RECORDED_RUN_BYTES - self._recorded_bytes
        if len(data) > min(MAX_RECORDED_CALL_BYTES, room):
            return None
        cost = len(data) * json_cost.MAX_COST_PER_BYTE
        if self._recorded_decoded_bytes + cost > _UNSCANNED_RECORDS_BYTES:
            cost = json_cost.count(data)
        if self._recorded_decoded_bytes + cost > _MAX_RECORDED_DECODED_BYTES:
            return None
        self._recorded_bytes += len(data)
        self._recorded_decoded_bytes += cost
        copy: dict[str, Any] = program_json.decode_checked(data)
        return copy
