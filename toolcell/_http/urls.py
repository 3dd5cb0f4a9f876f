"""A URL, parsed once by httpx. Rules are matched against the very parts that are then sent."""

import dataclasses
import functools
import re
import string
import unicodedata
from typing import NamedTuple
from urllib.parse import unquote, unquote_to_bytes

import httpx

from toolcell._http import addresses

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"\d+|0x[0-9a-f]*")  # A resolver takes `127.1` or `0x7f000001` for an address.
_MAX_HOST_CHARS = 253
_DOT_SEGMENT = re.compile(rb"(?<=/)(\.|%2e){1,2}(?=/|$)", re.IGNORECASE)
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_UNRESERVED = frozenset(string.ascii_letters + string.digits + "-._~")
_MAX_DECODINGS = 4
_MAX_TARGET_BYTES = 65536
_SLASH = re.compile(r"[/\\]")
_CUT = re.compile(r"[;?#\0]")
_SPACE = re.compile(r"[\x01-\x20]")


class Origin(NamedTuple):
    scheme: str
    host: str  # In lower-case ASCII, without a trailing dot or brackets.
    port: int

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


class LoosePath(NamedTuple):
    segments: tuple[str, ...]
    may_skip: bool  # It has a `;` or the like, after which a server may ignore some segments.


@dataclasses.dataclass(frozen=True)
class Url:
    origin: Origin
    path: str  # As it is sent: escaped, and with `.` and `..` resolved.
    query: str | None

    def __str__(self) -> str:
        """With escapes such as `%61` undone, so that a search of the text finds what it names."""
        target = self.path if self.query is None else f"{self.path}?{self.query}"
        return f"{self.origin}{_ESCAPE.sub(_unless_reserved, target)}"

    @functools.cached_property
    def segments(self) -> tuple[bytes, ...]:
        return tuple(map(unquote_to_bytes, self.path.split("/")[1:]))

    @functools.cached_property
    def loose_path(self) -> LoosePath | None:
        """The path as the most lenient server would read it, or None if that may lead upwards.

        Servers and their proxies variously decode more than once, take `%2F` or a backslash for a
        slash, merge slashes, cut a segment at `;`, and ignore case.
        """
        path = self.path.encode()
        for _ in range(_MAX_DECODINGS):
            path = unquote_to_bytes(path)
        if unquote_to_bytes(path) != path or b"\xc0" in path or b"\xc1" in path:  # Overlong UTF-8.
            return None
        text = path.decode(errors="replace")
        if not text.isascii():  # Normalising it all at once can take quadratic time.
            text = "".join(unicodedata.normalize("NFKD", char) for char in text)
        text, cuts = _CUT.subn("/", _SPACE.sub("", text.casefold()))
        parts = tuple(part for part in _SLASH.split(text) if part not in ("", "."))
        return None if ".." in parts else LoosePath(parts, may_skip=cuts > 0)


def parse(text: str) -> Url:
    """Raise ValueError, whose message completes "the URL ..." and quotes none of it."""
    try:
        url = httpx.URL(text)
        path, has_query, query = url.raw_path.partition(b"?")
        if b"%2e" in path.lower():
            plain = _DOT_SEGMENT.sub(lambda match: unquote_to_bytes(match[0]), path)
            path = url.copy_with(raw_path=plain).raw_path
    except (httpx.InvalidURL, UnicodeError):
        raise ValueError("is too long, or has a bad host, port or character") from None
    if len(path) + len(query) > _MAX_TARGET_BYTES:
        raise ValueError(f"is over the limit of {_MAX_TARGET_BYTES} bytes")
    if url.scheme not in _DEFAULT_PORTS:
        raise ValueError("must begin with https:// or http://")
    if url.userinfo:
        raise ValueError("cannot have a user name or a password before its host")
    port = _DEFAULT_PORTS[url.scheme] if url.port is None else url.port
    if not 0 < port < 2**16:
        raise ValueError("has a port that is out of range")
    origin = Origin(url.scheme, _host(url.raw_host.decode()), port)
    return Url(origin, path.decode(), query.decode() if has_query else None)


@functools.lru_cache(maxsize=64)
def _host(text: str) -> str:
    if "%" not in text and (address := addresses.parse(text)):
        return str(address)
    name = text.lower().removesuffix(".")
    is_name = len(name) <= _MAX_HOST_CHARS and _HOST_NAME.fullmatch(name)
    if not is_name or _NUMBER.fullmatch(name.rpartition(".")[2]):
        raise ValueError("needs a host name, or an IP address in its standard form")
    return name


def _unless_reserved(escape: re.Match[str]) -> str:
    char = unquote(escape[0])
    return char if char in _UNRESERVED else escape[0]
