"""Blanks out secrets in text that is about to reach a program, a model or a log.

A secret is found as it is written, and as a URL, JSON, HTML or `repr` would escape it. Hide secrets
before cutting text short, since half of one is not found.
"""

import html
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any, AnyStr

import msgspec

HIDDEN = "[hidden]"


class Redactor:
    """False if it has no secrets. Its repr does not show them."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # A key that was read from a file may be given with its newline, and quoted without.
        distinct = {secret.strip() for secret in secrets} - {""}
        self._patterns = [re.compile("".join(map(_spellings, secret))) for secret in distinct]
        # Letters and digits have one spelling, so a plain search for some rules most data out.
        self._byte_patterns = [
            (
                max(re.split("[^A-Za-z0-9]", secret), key=len).encode(),
                re.compile(pattern.pattern.encode(errors="surrogatepass")),
            )
            for secret, pattern in zip(distinct, self._patterns, strict=True)
        ]

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def redact(self, text: str) -> str:
        """Return `text` with `HIDDEN` for each secret, or for each group of them that overlap."""
        return _replace(text, self._patterns, HIDDEN)

    def redact_bytes(self, data: bytes) -> bytes:
        """As `redact`, for secrets in UTF-8. Without any, return `data` itself."""
        patterns = [pattern for part, pattern in self._byte_patterns if part in data]
        return _replace(data, patterns, HIDDEN.encode()) if patterns else data

    def redact_json(self, data: bytes) -> bytes:
        """Hide the secrets in JSON's strings, numbers and keys. Without any, return `data`."""
        if not self._patterns:
            return data
        text = data.decode(errors="replace")
        if not any(pattern.search(text) for pattern in self._patterns):
            return data
        return msgspec.json.encode(self._redact_value(msgspec.json.decode(data)))

    def _redact_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.redact(value)
        if isinstance(value, list):
            return [self._redact_value(item) for item in value]
        if isinstance(value, dict):
            members, numbers = {}, itertools.count(2)
            for key, item in value.items():
                name = hidden = self.redact(key)
                while name != key and (name in members or name in value):
                    name = f"{hidden} {next(numbers)}"
                members[name] = self._redact_value(item)
            return members
        if type(value) in (int, float):
            text = msgspec.json.encode(value).decode()
            return value if (hidden := self.redact(text)) == text else hidden
        return value


def _replace(text: AnyStr, patterns: Iterable[re.Pattern[AnyStr]], blank: AnyStr) -> AnyStr:
    spans = sorted(match.span() for each in patterns for match in each.finditer(text))
    parts: list[AnyStr] = []
    position = 0
    for start, end in spans:
        if start >= position:
            parts += [text[position:start], blank]
        position = max(position, end)
    parts.append(text[position:])
    return blank[:0].join(parts) if spans else text


def _spellings(char: str) -> str:
    """Return a pattern for the ways to write one character. Escapes may be escaped again."""
    if char.isascii() and char.isalnum():
        return char
    encoded = char.encode(errors="surrogatepass")
    escapes = {html.escape(char), json.dumps(char)[1:-1], ascii(char)[1:-1], repr(encoded)[2:-1]}
    ways = [
        "(?i:{})".format("".join(f"%(?:25){{0,2}}{byte:02x}" for byte in encoded)),
        f"&(?:amp;)?#(?:0*{ord(char)}|(?i:x0*{ord(char):x}));",
        *(re.escape(each).replace(r"\\", r"\\{1,4}") for each in sorted(escapes - {char})),
        rf"\\{{1,4}}u(?i:{ord(char):04x})",
        rf"\\{{0,3}}{re.escape(char)}",
    ]
    if char == "'":
        ways.append("&apos;")
    if char == " ":
        ways += [r"\+", "%2[bB]"]
    return f"(?:{'|'.join(ways)})"
