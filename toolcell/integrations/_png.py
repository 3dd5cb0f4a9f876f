"""Reads what a program's PNG will cost to decode, without decoding it.

A PNG of a few kilobytes can take gigabytes: by its dimensions, as frames of an animation, or as
compressed text. So the pixels are counted, and only the chunks of one still image are kept.
"""

import struct
from typing import NamedTuple

MAX_PIXELS = 32_000_000  # Pillow takes up to 4 bytes for each.

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_HEADER_BYTES = 33
_CHUNK_OVERHEAD_BYTES = 12  # Its length, its type and its checksum.
_KEPT_ONCE = frozenset([b"PLTE", b"tRNS", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"pHYs", b"IEND"])
_MAX_CHUNKS = 65536
_MAX_SIDE = 65535  # A decoder's buffers grow with the width.
# What is not pixels is counted as the pixels that would take as much memory or time.
_MIN_PIXELS = 4096
_MIN_ROW_PIXELS = 16
_PROFILE_PIXELS = 2**18  # Pillow inflates a colour profile to at most 1 MB.


class Png(NamedTuple):
    data: bytes
    pixels: int


def read(data: bytes) -> Png:
    """Return the first image in `data` and its cost, or raise ValueError."""
    if not data.startswith(_START) or len(data) < _HEADER_BYTES:
        raise ValueError("an image is not a PNG")
    width, height = struct.unpack_from(">II", data, len(_START))
    if max(width, height) > _MAX_SIDE:
        raise ValueError(f"an image of {width} x {height} pixels has a side over {_MAX_SIDE}")
    view, start = memoryview(data), _HEADER_BYTES
    kept, allowed = [view[:start]], {b"IDAT", *_KEPT_ONCE}
    for _ in range(_MAX_CHUNKS):
        if start + _CHUNK_OVERHEAD_BYTES > len(data):
            break
        size, kind = struct.unpack_from(">I4s", data, start)
        end = start + _CHUNK_OVERHEAD_BYTES + size
        if kind in allowed:
            kept.append(view[start:end])
            allowed -= {kind} & _KEPT_ONCE
        if kind == b"IEND":
            pixels = max(max(width, _MIN_ROW_PIXELS) * height, _MIN_PIXELS)
            return Png(b"".join(kept), pixels + (0 if b"iCCP" in allowed else _PROFILE_PIXELS))
        start = end
    raise ValueError(f"a PNG is cut short, or has over {_MAX_CHUNKS} chunks")


def fitting(images: list[bytes], max_pixels: int) -> tuple[list[bytes], str]:
    """Return the images that fit in `max_pixels` together, and why the last other one did not."""
    kept, room, cause = [], max_pixels, ""
    for image in images:
        try:
            png = read(image)
        except ValueError as error:
            cause = str(error)
            continue
        if png.pixels > room:
            cause = f"a program's plots may have {max_pixels} pixels in all (max_image_pixels)"
            continue
        room -= png.pixels
        kept.append(png.data)
    return kept, cause
