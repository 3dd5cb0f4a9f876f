"""The headers and parameters that a program may not choose, under any spelling."""

import functools
import re
from collections.abc import Iterable

# The sender's business. A program's libraries send them unasked, so they are dropped, not refused.
# `Connection` could also have a proxy remove an injected header.
MANAGED_HEADERS = frozenset(
    {"host", "content-length", "transfer-encoding", "accept-encoding", "expect", "te", "trailer"}
    | {"connection", "keep-alive", "upgrade", "proxy-connection", "proxy-authorization"}
)
# Some servers act on these in place of the request's own line, which is what the rules have seen.
OVERRIDING_HEADERS = {
    name: part
    for part, names in {
        "method": "x-http-method-override x-http-method x-method-override x-forwarded-method",
        "host": "x-forwarded-host x-forwarded-server x-host x-original-host x-http-host-override "
        "forwarded",
        "path": "x-original-url x-original-uri x-rewrite-url x-forwarded-uri x-forwarded-prefix",
    }.items()
    for name in names.split()
}
METHOD_PARAMS = ("_method", "_HttpMethod", "x-http-method-override", "$httpMethod")
# A secret in a response would not be recognised if it were fetched in pieces.
RANGE_HEADERS = frozenset({"range", "request-range", "x-ms-range"})

is_token = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+").fullmatch
_SEPARATORS = "_. -["  # PHP reads most of these as `_`.
_SLICE_BYTES = 65536
_OVERLAP_BYTES = 4096


def header_key(name: str) -> str:
    """CGI and WSGI give `X_Key` and `X-Key` one name."""
    return name.lower().replace("_", "-").replace(".", "-")


def query_has(query: bytes, names: tuple[str, ...]) -> bool:
    """Whether it has a parameter that a server could take for one of `names`."""
    return bool(_pattern(names, r"|[&;]|\Z").search(query))


def form_has(form: bytes | memoryview, names: tuple[str, ...]) -> bool:
    """The same, for one with a value. A search holds the GIL, so each covers only a slice."""
    pattern, starts = _pattern(names, ""), range(0, len(form), _SLICE_BYTES)
    return any(pattern.search(form, at, at + _SLICE_BYTES + _OVERLAP_BYTES) for at in starts)


@functools.lru_cache(maxsize=256)
def _pattern(names: tuple[str, ...], other_ends: str) -> re.Pattern[bytes]:
    """Servers skip spaces and brackets around a name. So many as to leave a slice are a match."""
    spelt = "|".join("".join(map(_spellings, name)) for name in names)
    padding, end = r"(?:[+ \[\]]|%20|%5[bd])", rf"(?:[=\[\]]|%5[bd]|%00{other_ends})"
    pattern = rf"(?<![^&;])(?:{padding}{{256}}|{padding}{{0,255}}+(?:{spelt}){end})"
    return re.compile(pattern.encode(), re.IGNORECASE)


def _spellings(char: str) -> str:
    chars: Iterable[str] = _SEPARATORS if char in _SEPARATORS else {char.lower(), char.upper()}
    ways = [r"\+"] if char in _SEPARATORS else []
    for each in sorted(chars):
        ways += [re.escape(each), "".join(f"%{byte:02x}" for byte in each.encode())]
    return f"(?:{'|'.join(ways)})"
