"""The `--tenants` file: a TOML table for each tenant, with its tokens' hashes and its limits.

A file is taken whole or not at all. No message quotes a value, which might be a token.
"""

import hashlib
import re
import tomllib
import typing
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from broker.identity import OPERATOR, Identity
from toolcell._shared.limits import MB, Limits
from toolcell._shared.protocol import Policy

MAX_FILE_BYTES = MB

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_SHA256 = re.compile(r"[0-9a-fA-F]{64}")
_POLICIES = typing.get_args(Policy)
_LIMITS = {field.name: field.type for field in msgspec.structs.fields(Limits)}
_NUMBERS = {"max_runs": Annotated[int, Meta(gt=0)], "max_sessions": Annotated[int, Meta(ge=0)]}
_KEYS = ("token_sha256", "policy", *_NUMBERS, *_LIMITS)


class TenantsError(Exception):
    """The message is one line, with the cause and the fix."""


def digests(token: str) -> list[bytes]:
    """Return the hashes that stand for a token. `echo` and editors add a line end to it."""
    data = token.encode(errors="surrogateescape")
    return [hashlib.sha256(data + end).digest() for end in (b"", b"\n", b"\r\n")]


def load(path: Path, operator: Identity) -> dict[bytes, Identity]:
    """Return the tenants by their tokens' hashes. None may have more than `operator`."""
    found: dict[bytes, Identity] = {}
    for name, table in _read(path).items():
        if not isinstance(table, dict):
            raise TenantsError("every key belongs in a tenant's table. Begin each with [NAME].")
        if not _NAME.fullmatch(name) or name == OPERATOR:
            raise TenantsError(
                f"a tenant cannot be named {name[:70]!a}. Use up to 64 ASCII letters, digits and "
                f"_.-, but not `{OPERATOR}`, which is the tenant of the server's own token."
            )
        try:
            identity = _identity(name, table, operator)
            for digest in _hashes(table.get("token_sha256")):
                if (owner := found.setdefault(digest, identity)) is not identity:
                    raise TenantsError(f"has a token of [{owner.tenant}]. Give each its own.")
        except TenantsError as error:
            raise TenantsError(f"[{name}] {error}") from None
    return found


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise TenantsError(f"it is larger than {MAX_FILE_BYTES // MB} MB.")
        tables = tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise TenantsError(f"it cannot be read ({error.strerror}).") from None
    except UnicodeError:
        raise TenantsError("it is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise TenantsError(f"it is not valid TOML: {str(error)[:200]}.") from None
    if not tables:  # As a file is for a moment while it is being written.
        raise TenantsError("it has no tenant. To revoke the last token, set token_sha256 = [].")
    return tables


def _identity(name: str, table: dict[str, Any], operator: Identity) -> Identity:
    if unknown := [key for key in table if key not in _KEYS]:
        raise TenantsError(f"has no key {unknown[0][:70]!a}. The keys are {', '.join(_KEYS)}.")
    policy = table.get("policy", operator.loosest_policy)
    if policy not in (allowed := _POLICIES[: _POLICIES.index(operator.loosest_policy) + 1]):
        raise TenantsError(f"policy must be {' or '.join(allowed)}, given the server's --policy.")

    def number(key: str, kind: Any, default: float) -> Any:
        try:
            return msgspec.convert(table.get(key, default), kind)
        except msgspec.ValidationError as error:
            raise TenantsError(f"{key}: {error}.") from None

    ceilings = []
    for key, kind in _LIMITS.items():
        most = getattr(operator.ceilings, key)
        ceilings.append(number(key, kind, most))
        if ceilings[-1] > most:
            raise TenantsError(
                f"{key} is above the server's --{key.replace('_', '-')} {most:.15g}."
            )
    # The server's own figures depend on its machine, so one file must do for any.
    max_runs, max_sessions = (
        min(most := getattr(operator, key), number(key, kind, most))
        for key, kind in _NUMBERS.items()
    )
    return Identity(Limits(*ceilings), policy, name, max_runs, max_sessions)


def _hashes(value: object) -> list[bytes]:
    hashes = []
    for each in value if isinstance(value, list) else [value]:
        if not isinstance(each, str) or not _SHA256.fullmatch(each := each.strip()):
            raise TenantsError(
                "needs token_sha256: the 64 hex digits of its token's SHA-256 in quotes, or a list "
                "of such."
            )
        hashes.append(bytes.fromhex(each))
        if hashes[-1] in digests(""):
            raise TenantsError("has the hash of an empty token. Was a variable unset?")
    return hashes
