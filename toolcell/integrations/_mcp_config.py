"""The upstream servers in an MCP host's JSON config.

A fault in the file as a whole raises ConfigError. A fault in one entry costs only that server. No
message repeats a value from the file, since any of them may be a credential.
"""

import collections
import fnmatch
import itertools
import json
import os
import re
import urllib.parse
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

import msgspec

Transport = Literal["stdio", "http", "sse"]

# Set for each upstream, so that toolcell's own entry cannot recurse from behind a wrapper script.
NESTED = "TOOLCELL_MCP_UPSTREAM"

_MAX_BYTES = 32 * 2**20
_MIN_SECRET_CHARS = 8  # Hiding every "1" and "true" would leave nothing of a message.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*(?s:.*?)(?:\*/|(\Z))")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_VARIABLE = re.compile(r"\$\{(?:env:)?([^${}]+?)(?::-([^${}]*))?\}")
# In a command line or a URL: what follows a telling word, a password, and a query's values.
_CREDENTIAL = re.compile(
    r"(?:key|token|secret|password|bearer)[ =:]+([^\s&]+)|://[^\s:/]*:([^\s@]+)@|[?&]\w+=([^\s&]+)",
    re.IGNORECASE,
)
_TRANSPORTS: dict[str, Transport] = {
    "stdio": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "sse": "sse",
}
# What other hosts call the same things. To ignore a list would offer a tool that was turned off.
_SYNONYMS = {
    "serverUrl": "url",
    "httpUrl": "url",
    "transport": "type",
    "includeTools": "allow",
    "excludeTools": "deny",
    "disabledTools": "deny",
}


class ConfigError(Exception):
    pass


class _Entry(msgspec.Struct, frozen=True, rename="camel"):
    type: str | None = None
    command: str | None = None
    args: list[str | int] = []
    env: dict[str, str | int | float | bool | None] = {}
    env_file: str | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    allow: list[str] | None = None
    deny: list[str] = []
    disabled: bool = False
    enabled: bool = True


@dataclass(frozen=True, repr=False)
class ServerConfig:
    name: str
    transport: Transport
    target: str  # The command, or the URL.
    args: list[str]
    env: dict[str, str]
    cwd: str | None
    headers: dict[str, str]
    allow: list[str] | None
    deny: list[str]
    variables: list[str]  # The values that took the place of `${...}`.

    def matches(self, tool: str, pattern: str) -> bool:
        """A pattern may name the tool as its server does, or as a program does."""
        names = tool, re.sub(r"\W", "_", f"{self.name}_{tool}")
        return any(fnmatch.fnmatchcase(name, pattern) for name in names)

    def offers(self, tool: str) -> bool:
        allowed = self.allow is None or any(self.matches(tool, each) for each in self.allow)
        return allowed and not any(self.matches(tool, each) for each in self.deny)

    def redact(self, message: str) -> str:
        """Servers quote the request that failed, key and all."""
        values = [*self.variables, *self.env.values(), *self.headers.values()]
        values += [value.rpartition(" ")[2] for value in self.headers.values()]
        words = " ".join([self.target, *self.args, *self.env.values()])
        values += itertools.chain.from_iterable(_CREDENTIAL.findall(words))
        values += [self.target] if self.transport != "stdio" else []
        for value in sorted(values, key=len, reverse=True):
            if len(value) >= _MIN_SECRET_CHARS:
                message = message.replace(value, "[hidden]")
        return message


@dataclass(frozen=True)
class Config:
    servers: list[ServerConfig]
    faults: dict[str, str]  # Why each of the other servers cannot be used.


def load(path: Path) -> Config:
    """Leave out the entries that are turned off, and toolcell's own."""
    folder = path.absolute().parent
    workspace = folder.parent if folder.name.startswith(".") else folder
    known = {"userHome": os.path.expanduser("~"), "workspaceFolder": str(workspace)}
    config = Config([], {})
    for name, raw in _entries(_parse(path), path).items():
        try:
            entry = _entry(raw)
            if entry.enabled and not entry.disabled and not _is_toolcell(entry):
                config.servers.append(_server(name, entry, known))
        except (ConfigError, msgspec.ValidationError) as error:
            config.faults[name] = f"its entry in {path.name} is wrong: {error}"
    return config


def _parse(path: Path) -> object:
    def blank(match: re.Match[str]) -> str:
        """Keep the lines and columns, for the sake of a syntax error's position."""
        return match[0] if match.lastindex else re.sub(r"[^\r\n]", " ", match[0])

    try:
        with path.open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES // 2**20} MB")
        text = data.decode(json.detect_encoding(data))
        text = _TRAILING_COMMA.sub(blank, _COMMENT.sub(blank, text))
        return json.loads(text, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise ConfigError(f"{path} is not text in UTF-8 ({error}). Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.{_advice(error)}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be a config: {error}") from None


def _advice(error: json.JSONDecodeError) -> str:
    if not error.doc.strip():
        return " The file is empty."
    seen = error.doc[error.pos : error.pos + 1]
    if seen == "\\":
        return " Write each backslash of a path twice."
    if seen == "`":
        return " Remove the Markdown fence around it."
    if seen and seen in "'\u2018\u2019\u201c\u201d":
        return ' Use straight double quotes: ".'
    return ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1 and key != "//":
            raise ValueError(f"one object has {key!r} twice. Rename or remove one.")
    return dict(pairs)


def _entries(document: object, path: Path) -> dict[str, object]:
    top = document if isinstance(document, dict) else {}
    settings = top["mcp"] if isinstance(top.get("mcp"), dict) else {}
    groups = [top.get("mcpServers"), top.get("servers"), settings.get("servers")]
    groups = [group for group in groups if group is not None]
    if len(groups) != 1 or not isinstance(groups[0], dict):
        raise ConfigError(
            f'{path} must have one "mcpServers" or "servers" object, as in '
            '{"mcpServers": {"NAME": {"command": "..."}}}'
        )
    return groups[0]


def _entry(raw: object) -> _Entry:
    if isinstance(raw, dict):
        members: dict[str, object] = {}
        for key, value in raw.items():
            name: str = _SYNONYMS.get(key) or key
            if value is not None and members.setdefault(name, value) != value:
                raise ConfigError(f'"{key}" and another member both give its "{name}". Keep one.')
        raw = members
    return msgspec.convert(raw, _Entry, strict=False)


def _is_toolcell(entry: _Entry) -> bool:
    """Whether it runs `toolcell mcp`, by any path or launcher."""
    words = " ".join(map(str, [entry.command or "", *entry.args])).split()
    return any(
        re.match(r"toolcell($|[.\[@=])", PureWindowsPath(word).name) and following == "mcp"
        for word, following in itertools.pairwise(words)
    )


def _server(name: str, entry: _Entry, known: dict[str, str]) -> ServerConfig:
    variables = []

    def substitute(match: re.Match[str]) -> str:
        variable, default = match.groups()
        if variable in known:
            return known[variable]
        if variable.startswith("input:"):
            raise ConfigError(f"only an editor can ask for ${{{variable}}}. Use ${{VARIABLE}}.")
        value = os.environ.get(variable)
        if not value and default is not None:
            return default
        if value is None:
            raise ConfigError(f"{variable} is not set in the environment of `toolcell mcp`")
        variables.append(value)
        return value

    def expand(value: object) -> str:
        return _VARIABLE.sub(substitute, value if isinstance(value, str) else json.dumps(value))

    if entry.env_file:
        raise ConfigError('"envFile" is not supported. Put the variables in "env".')
    target = os.path.expanduser(expand(entry.command or entry.url or "").strip())
    return ServerConfig(
        name,
        _transport(entry, target),
        target,
        [expand(arg) for arg in entry.args],
        {key: expand(value) for key, value in entry.env.items() if value is not None},
        os.path.expanduser(expand(entry.cwd)) if entry.cwd else None,
        {key: _header(key, expand(value).strip()) for key, value in entry.headers.items()},
        entry.allow,
        entry.deny,
        variables,
    )


def _header(name: str, value: str) -> str:
    """The HTTP client would refuse it too, but would quote it."""
    for character in value:
        if not " " <= character <= "~":
            raise ConfigError(f"the header {name} cannot hold the character {character!a}")
    return value


def _transport(entry: _Entry, target: str) -> Transport:
    if bool(entry.command) == bool(entry.url):
        raise ConfigError('it needs either a "command" or a "url"')
    implied: Transport = "stdio"
    if entry.url:
        try:
            url = urllib.parse.urlsplit(target)
        except ValueError:
            raise ConfigError('its "url" is not a URL') from None
        if url.scheme not in ("http", "https"):
            raise ConfigError('its "url" must start with http:// or https://')
        implied = "sse" if url.path.rstrip("/").endswith("/sse") else "http"
    transport = _TRANSPORTS.get(re.sub("[-_]", "", entry.type or implied).lower())
    if transport is None or (transport == "stdio") != (implied == "stdio"):
        raise ConfigError('its "type" must be stdio with a "command", or http or sse with a "url"')
    return transport
