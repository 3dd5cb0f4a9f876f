"""From what a server sent to what a program gets: bounded once decompressed, and without secrets.

A compressed body is passed on as it came, unless something in it must go. It is then compressed
again, so that a program always gets the coding that the headers name.
"""

import io
import zlib
from collections.abc import Callable
from typing import NamedTuple

from toolcell._http.errors import RequestError
from toolcell._http.transfer import Transfer
from toolcell._shared.http_messages import Response

Hide = Callable[[bytes], bytes]  # Returns the very same object if it has no secret.

_GZIP, _ZLIB, _RAW_DEFLATE = 31, 15, -15  # As zlib's `wbits`.
DECODED_CODINGS = {"gzip": _GZIP, "x-gzip": _GZIP, "deflate": _ZLIB}
# Any other word, such as the `UTF-8` that some servers put there, is no compression at all.
_UNDECODED_CODINGS = ("br", "zstd", "compress", "x-compress", "dcb", "dcz", "bzip2", "xz", "lzma")
_MAX_CODINGS = 3
_INPUT_BYTES = 16384  # zlib copies what is left of its input after each call.
_OUTPUT_BYTES = 2**20
_FAST = 1


class Received(NamedTuple):
    status: int
    reason: bytes
    version: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes


def clean(received: Received, hide: Hide, transfer: Transfer) -> tuple[Response, bytes]:
    body = received.body and _clean_body(received.body, _codings(received), hide, transfer)
    transfer.check_size(len(body))  # A secret may be shorter than its blank.
    headers = []
    for name, value in received.headers:
        if name.lower() == b"content-length":
            shown = value if body is received.body else b"%d" % len(body)
        else:
            shown = hide(value)
        if hide(name) is name:
            headers.append((name.decode(), shown.decode("latin-1")))
    reason = hide(received.reason).decode("latin-1")
    return Response(received.status, reason, headers, version=received.version.decode()), body


def _codings(received: Received) -> list[int]:
    values = (value for name, value in received.headers if name.lower() == b"content-encoding")
    names = [it.strip() for it in b",".join(values).decode("latin-1").lower().split(",")]
    codings = [DECODED_CODINGS[name] for name in names if name in DECODED_CODINGS]
    if unknown := [name for name in names if name in _UNDECODED_CODINGS]:
        raise _undecodable(f"it is compressed with {unknown[0]}, which was not asked for")
    if len(codings) > _MAX_CODINGS:
        raise _undecodable("it is compressed too many times")
    return codings


def _clean_body(body: bytes, codings: list[int], hide: Hide, transfer: Transfer) -> bytes:
    if not codings:
        return hide(body)
    *inner, coding = codings
    plain, is_whole = _decompress(body, coding, transfer)
    cleaned = _clean_body(plain, inner, hide, transfer)
    if cleaned is plain and is_whole and hide(body) is body:  # gzip's header can hold a name.
        return body
    return zlib.compress(cleaned, _FAST, coding)


def _decompress(body: bytes, coding: int, transfer: Transfer) -> tuple[bytes, bool]:
    """Return the data, and whether all of `body` went into it."""
    if coding == _ZLIB and (body[:1] and body[0] & 0x0F) != zlib.DEFLATED:
        coding = _RAW_DEFLATE  # Some servers leave out zlib's header.
    plain, stream, streams = io.BytesIO(), zlib.decompressobj(coding), 1
    for start in range(0, len(body), _INPUT_BYTES):
        data, has_more = body[start : start + _INPUT_BYTES], False
        while data or has_more:
            if stream.eof:  # gzip may have several members.
                stream, streams = zlib.decompressobj(coding), streams + 1
            try:
                piece = stream.decompress(data, _OUTPUT_BYTES)
            except zlib.error as error:
                if streams > 1:
                    return plain.getvalue(), False
                raise _undecodable(str(error)) from None
            transfer.grow_to(plain.tell() + len(piece))
            plain.write(piece)
            data = stream.unused_data if stream.eof else stream.unconsumed_tail
            has_more = len(piece) == _OUTPUT_BYTES and not stream.eof
    if not stream.eof and streams == 1:
        raise _undecodable("its compressed data is cut off")
    return plain.getvalue(), stream.eof


def _undecodable(cause: str) -> RequestError:
    message = f"The request was made, but its response cannot be decoded: {cause}."
    return RequestError("DecodingError", message, was_answered=True)
