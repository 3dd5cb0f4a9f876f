"""The headers and parameters that are added to requests, and which parts of them are secret."""

import base64
import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from toolcell._http import fields, rules
from toolcell._http.rules import Rule
from toolcell._http.urls import Url

Place = Literal["headers", "params"]

# Hiding a value such as `metric` or `2022-11-28` would spoil the data in a response. So a value is
# secret if its name says so, or else if it is long enough and its name is not a public one.
_SECRET_NAME = re.compile(
    r"(key|token|secret|password|passwd|auth|authorization|cookie|sig|signature|appid)(?![a-z])"
)
_PUBLIC_NAME = re.compile(
    r"accept(-.*)?|content-type|user-agent|origin|(http-)?referer|x-title|.*(version|-beta)"
    r"|format|units|lang|language|locale|timezone"
)
_MIN_SECRET_CHARS = 8
_MIN_HIDDEN_CHARS = 3  # Any less, such as the password `x` beside a key as user name, is no secret.
_MIN_KEY_AS_USER_CHARS = 16
_ASSIGNED_VALUE = re.compile(r"=\s*\"?([^\s\";,=][^\s\";,]*)")  # In a cookie, or in `token="..."`.


@dataclasses.dataclass(frozen=True)
class Credential:
    rule: Rule
    name: str
    value: str = dataclasses.field(repr=False)

    def secrets(self) -> list[str]:
        name, value = self.name.lower(), self.value
        if _SECRET_NAME.search(name):
            return [part for part in _parts(value) if len(part) >= _MIN_HIDDEN_CHARS]
        if _PUBLIC_NAME.fullmatch(name):
            return []
        return [part for part in _parts(value) if len(part) >= _MIN_SECRET_CHARS]


def _parts(value: str) -> Iterator[str]:
    yield value
    scheme, _, token = value.partition(" ")
    if scheme.replace("-", "").isalnum():
        yield token.rstrip("=")
    yield from (it for it in _ASSIGNED_VALUE.findall(value) if len(it) >= _MIN_SECRET_CHARS)
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            yield from _basic_parts(base64.b64decode(token).decode())


def _basic_parts(pair: str) -> Iterator[str]:
    user, _, password = pair.partition(":")
    yield from (pair, password)
    if "@" not in user and (len(user) >= _MIN_KEY_AS_USER_CHARS or not password):
        yield user


def parse(place: Place, given: object) -> list[Credential]:
    """Return them with the most specific rule last. Raise ValueError, which quotes no value."""
    shape = 'must map each rule to names and values, as in {"api.example.com": {"X-Key": key}}'
    if not isinstance(given, Mapping) or not all(isinstance(it, Mapping) for it in given.values()):
        raise ValueError(shape)
    found = []
    for text, members in given.items():
        rule = rules.parse(text)
        found += [_credential(place, rule, name, value) for name, value in members.items()]
    return sorted(found, key=lambda credential: credential.rule.specificity)


def _credential(place: Place, rule: Rule, name: object, value: object) -> Credential:
    is_header = place == "headers"
    if not isinstance(name, str) or not (fields.is_token(name) if is_header else name.strip()):
        raise ValueError(f"{rule} has a name that cannot be sent")
    if is_header and fields.header_key(name) in fields.MANAGED_HEADERS:
        raise ValueError(f"{name} cannot be set, for {rule} or any other rule")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{name!r} for {rule} must be text, not {type(value).__name__}")
    text = str(value).strip()  # A key that was read from a file ends in a newline.
    if not text or (is_header and text.lower() in ("bearer", "basic", "token")):
        raise ValueError(f"{name!r} for {rule} is empty, or lacks its key")
    if not text.isprintable() or (is_header and not text.isascii()):
        raise ValueError(
            f"{name!r} for {rule} has a line break, or a character that cannot be sent"
        )
    return Credential(rule, name, text)


def applying(credentials: Sequence[Credential], method: str, url: Url) -> list[Credential]:
    return [credential for credential in credentials if credential.rule.matches(method, url)]
