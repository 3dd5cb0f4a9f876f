"""Fetches what a finished program offers in `deliver`: a large value, files, figures and state.

The server relays these without looking inside them, so each is bounded and checked here.
"""

import dataclasses
import functools
import io
from typing import Any

from toolcell._client import wire
from toolcell._client.blobs import BlobTransfers, TransferError
from toolcell._client.workers import in_thread
from toolcell._result import EncodedValue
from toolcell._shared import archive, json_cost, png, program_json
from toolcell._shared.limits import MAX_IMAGE_PIXELS, MAX_RUN_PIXELS, MB


@dataclasses.dataclass
class Delivered:
    value: Any = None
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    images: list[bytes] = dataclasses.field(default_factory=list)
    state: bytes | None = None
    state_dropped: list[str] = dataclasses.field(default_factory=list)
    state_dropped_reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    errors: list[str] = dataclasses.field(default_factory=list)  # These fail the run.
    notes: list[str] = dataclasses.field(default_factory=list)

    def note_lost(self, name: str, cause: object) -> None:
        self.errors.append(f"the run's {name} did not come back: {cause}")


class _FileReceiver:
    """Unpacks an archive as it arrives, so that no file is held twice."""

    def __init__(self, archive_bytes: int) -> None:
        self.files: dict[str, bytes] = {}
        self._archive_bytes = archive_bytes
        self._head = bytearray()
        self._entries: list[tuple[str, int]] | None = None  # Those to come, the next one last.
        self._file = io.BytesIO()

    async def write(self, chunk: bytes | memoryview) -> None:
        view = memoryview(chunk)
        if self._entries is None:
            self._head += view
            enough = min(self._archive_bytes, archive.MAX_INDEX_BYTES)
            if b"\n" not in bytes(view) and len(self._head) < enough:
                return
            entries, start = await in_thread(archive.read_index, self._head, self._archive_bytes)
            self._entries, view = entries[::-1], memoryview(self._head)[start:]
        while self._entries:
            name, size = self._entries[-1]
            view = view[self._file.write(view[: size - self._file.tell()]) :]
            if self._file.tell() < size:
                return
            self.files[name], self._file = self._file.getvalue(), io.BytesIO()
            self._entries.pop()


async def _fetch_files(
    blobs: BlobTransfers, blob: wire.BlobHandle, limit_bytes: int, flag: str
) -> dict[str, bytes]:
    if not blob.size:
        return archive.unpack(b"")  # It has no chunk in which to find the fault.
    receiver = _FileReceiver(blob.size)
    await blobs.stream(blob, limit_bytes, flag, receiver.write)
    return receiver.files


async def fetch(
    offer: wire.DeliveryOffer,
    blobs: BlobTransfers,
    limits: wire.AdvertisedLimits,
    max_decoded_bytes: int,
) -> Delivered:
    """Fetch every part. One that fails is named in `errors`, and the others still arrive."""
    delivered = Delivered(
        state_dropped=list(offer.state_dropped), state_dropped_reasons=offer.state_dropped_reasons
    )
    value_limit = limits.value_bytes, "--max-value-mb"
    files_limit = limits.workspace_bytes + archive.MAX_INDEX_BYTES, "--workspace-mb"
    images_limit = limits.value_bytes + archive.MAX_INDEX_BYTES, "--max-value-mb"
    for name, limit, unpack in (
        ("value", value_limit, functools.partial(_unpack_value, max_decoded_bytes)),
        ("files", files_limit, None),
        ("images", images_limit, functools.partial(_unpack_images, delivered.notes)),
        ("state", limits.state_limit, bytes),
    ):
        if blob := getattr(offer, name):
            try:
                if unpack is None:
                    delivered.files = await _fetch_files(blobs, blob, *limit)
                else:
                    data = await blobs.fetch(blob, *limit)
                    setattr(delivered, name, await in_thread(unpack, data))
            except (TransferError, ValueError) as error:
                delivered.note_lost(name, error)
    return delivered


async def add_value(delivered: Delivered, data: bytes, max_decoded_bytes: int) -> None:
    """Take a value that was small enough to come in the response itself."""
    try:
        if len(data) <= program_json.SMALL_BYTES:
            delivered.value = _unpack_value(max_decoded_bytes, data)
        else:
            delivered.value = await in_thread(_unpack_value, max_decoded_bytes, data)
    except ValueError as error:
        delivered.note_lost("value", error)


def _unpack_value(max_decoded_bytes: int, data: bytes) -> object:
    if not json_cost.fits(data, max_decoded_bytes):
        raise ValueError(
            f"it would take over {max_decoded_bytes / MB:g} MB once decoded (max_decoded_mb). "
            "Return fewer items, or write them to a file"
        )
    if len(data) <= program_json.SMALL_BYTES:
        return program_json.decode(data)
    program_json.check(data)
    return EncodedValue(data)


def _unpack_images(notes: list[str], data: bytes) -> list[bytes]:
    """Return the figures that fit the bounds on pixels, and add a note about any others."""
    images, kept, pixels_left = archive.unpack(data).values(), [], MAX_RUN_PIXELS
    for image in images:
        width, height = png.dimensions(image)
        if width * height <= min(MAX_IMAGE_PIXELS, pixels_left):
            kept.append(image)
            pixels_left -= width * height
    if left_out := len(images) - len(kept):
        notes.append(
            f"Figures left out: {left_out}. One may have {MAX_IMAGE_PIXELS:,} pixels, and all "
            f"together {MAX_RUN_PIXELS:,}. Use a smaller figsize or dpi."
        )
    return kept
