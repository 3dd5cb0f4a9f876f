"""The arguments of `Http`, checked, and what is done with them for each request."""

import contextlib
import inspect
import math
import os
import ssl as tls
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import httpx

from toolcell._errors import bad_request
from toolcell._http import addresses, credentials, outgoing, responses, rules
from toolcell._http.connections import Connections
from toolcell._http.credentials import Credential, Place
from toolcell._http.errors import refused
from toolcell._http.outgoing import Outgoing
from toolcell._http.rules import Hosts, Rule
from toolcell._http.transfer import Transfer
from toolcell._shared.fitting import short_list
from toolcell._shared.http_messages import Request, Response
from toolcell._shared.limits import MB
from toolcell._shared.redaction import Redactor

T = TypeVar("T")

_QUESTION_PARAMETERS = ("method", "url", "headers", "body")
_MAX_TIMEOUT_S = 86400


class Gateway:
    def __init__(
        self,
        allow: object,
        headers: object,
        params: object,
        public: object,
        private: object,
        needs_approval: object,
        max_response_mb: object,
        timeout_s: object,
        ssl: object,
    ) -> None:
        with _argument("allow"):
            self.allowed = list(dict.fromkeys(_each(allow, rules.parse)))
            if not self.allowed:
                raise ValueError("needs at least one rule")
        self._headers = self._credentials("headers", headers)
        self._params = self._credentials("params", params)
        with _argument("public"):
            self.redactor = _redactor(self._headers + self._params, public)
        self._credential_rules = list(dict.fromkeys(it.rule for it in self._headers + self._params))
        with _argument("private"):
            private_hosts = self._private_hosts(private)
        self.question = needs_approval if callable(needs_approval) else None
        with _argument("needs_approval"):
            self.approval_rules = self._approval_rules(needs_approval)
        with _argument("max_response_mb"):
            self.max_response_bytes = int(_positive(max_response_mb, math.inf) * MB)
        with _argument("timeout_s"):
            self.timeout_s = _positive(timeout_s, _MAX_TIMEOUT_S)
        with _argument("ssl"):
            context = _context(ssl)
        self.connections = Connections(context, private_hosts, self.timeout_s)

    @property
    def summary(self) -> dict[str, list[str]]:
        """What a model may be told: the rules that allow, and those that have credentials."""
        listed = {"allow": self.allowed, "credentials": self._credential_rules}
        return {name: list(map(str, each)) for name, each in listed.items()}

    def _check_allowed(self, rule: Rule) -> Rule:
        if not any(map(rule.overlaps, self.allowed)):
            listed = short_list(map(str, self.allowed))
            raise ValueError(f"the rule {str(rule)!r} matches nothing in `allow`: {listed}")
        return rule

    def _credentials(self, place: Place, given: object) -> list[Credential]:
        with _argument(place):
            found = credentials.parse(place, {} if given is None else given)
            for credential in found:
                self._check_allowed(credential.rule)
            return found

    def _private_hosts(self, given: object) -> list[Hosts]:
        listed = _each(() if given is None else given, rules.parse_hosts)
        allowed = [rule.hosts for rule in self.allowed]
        for hosts in listed:
            if not any(map(hosts.overlaps, allowed)):
                raise ValueError(f"no rule in `allow` is for {hosts}")
        return listed + [
            hosts
            for hosts in allowed
            if hosts == Hosts("localhost", is_wildcard=False) or addresses.parse(hosts.name)
        ]

    def _approval_rules(self, given: object) -> list[Rule]:
        if callable(given):
            _check_question(given)
            return []
        if isinstance(given, bool | None):
            return self.allowed if given else []
        return [self._check_allowed(rule) for rule in _each(given, rules.parse)]

    def prepare(self, request: Request, raw_body: bytes | memoryview) -> Outgoing:
        """Return what would be sent, or raise `RequestError`. This does no I/O."""
        checked = outgoing.check(request, raw_body)
        method, url = checked.method, checked.url
        if not any(rule.matches(method, url) for rule in self.allowed):
            raise refused(rules.explain_refusal(self.allowed, method, url))
        headers = credentials.applying(self._headers, method, url)
        params = credentials.applying(self._params, method, url)
        # Otherwise `/v1//orders` would have the key, and not what confines it on `/v1/orders`.
        for rule in self._credential_rules if headers or params else ():
            if rule.method in (None, method) and rule.may_match(method, url) != rule.matches(
                method, url
            ):
                raise refused(f"The request's path could be taken for that of {rule}: spell it so.")
        return outgoing.add_credentials(checked, headers, params)

    def send(
        self, prepared: Outgoing, transfer: Transfer, other_secrets: Redactor
    ) -> tuple[Response, bytes]:
        """Make the request, and return the response and its body, or raise `RequestError`."""

        def hide(data: bytes) -> bytes:
            return other_secrets.redact_bytes(self.redactor.redact_bytes(data))

        try:
            return responses.clean(self.connections.send(prepared, transfer), hide, transfer)
        finally:
            transfer.finish()


@contextlib.contextmanager
def _argument(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise bad_request(f"{name}: {error}") from None


def _each(given: object, parse: Callable[[object], T], example: str = "api.example.com") -> list[T]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise ValueError(f'must be a list, as in ["{example}"]')
    return [parse(item) for item in given]


def _redactor(added: list[Credential], public: object) -> Redactor:
    names = _each(() if public is None else public, lambda name: str(name).lower(), "X-Account")
    if not set(names) <= {it.name.lower() for it in added}:  # It may be a value, so is not quoted.
        raise ValueError("must list names that are in `headers` or `params`")
    return Redactor(each for it in added if it.name.lower() not in names for each in it.secrets())


def _positive(value: object, limit: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < limit:
        below = f" and below {limit:g}" if limit < math.inf else ""
        raise ValueError(f"must be a finite number above 0{below}")
    return value


def _check_question(question: Callable[..., object]) -> None:
    for name, it in inspect.signature(question).parameters.items():
        is_required = it.default is it.empty and it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL)
        if is_required and name not in _QUESTION_PARAMETERS:
            known = ", ".join(_QUESTION_PARAMETERS)
            raise ValueError(f"the function takes `{name}`, but can be given only {known}")


def _context(given: object) -> tls.SSLContext:
    if isinstance(given, tls.SSLContext):
        return given
    if given is None:
        return httpx.create_ssl_context()
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise ValueError("must be an ssl.SSLContext, or the path of a PEM file of authorities")
    try:
        return tls.create_default_context(cafile=given)
    except OSError as error:
        raise ValueError(f"{os.fspath(given)!r} is no PEM file of authorities: {error}") from None
