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


def header_key(name: str) -> str:
    """CGI and WSGI give `X_Key` and `X-Key` one name."""
    return name.lower().replace("_", "-").replace(".", "-")


@functools.lru_cache(maxsize=256)
def param_pattern(names: tuple[str, ...]) -> re.Pattern[bytes]:
    """Find a parameter of a query or a form that a server could take for one of `names`."""
    spelt = "|".join("".join(map(_spellings, name)) for name in names)
    pattern = rf"(?<![^&;])(?:[+ ]|%20)*+(?:{spelt})(?:[=&;\[]|%5b|%00|\Z)"
    return re.compile(pattern.encode(), re.IGNORECASE)


def _spellings(char: str) -> str:
    chars: Iterable[str] = _SEPARATORS if char in _SEPARATORS else {char.lower(), char.upper()}
    ways = [r"\+"] if char in _SEPARATORS else []
    for each in sorted(chars):
        ways += [re.escape(each), "".join(f"%{byte:02x}" for byte in each.encode())]
    return f"(?:{'|'.join(ways)})"
