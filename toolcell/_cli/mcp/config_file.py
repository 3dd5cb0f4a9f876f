"""Reads an MCP host's config file: JSON that may have comments and trailing commas.

A file that cannot be used raises `ConfigError`, with advice for the common mistakes.
"""

import collections
import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from toolcell._cli.config_text import read_text

# Each pattern also matches strings, in a group, so that nothing inside a string is removed.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT = re.compile(rf"({_STRING})|//[^\r\n]*|/\*(?s:.*?)(?:\*/|(\Z))")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
# Members that only Gemini CLI and its forks write: of the file, of its "mcp", and of an entry.
_GEMINI_MEMBERS = {
    "allowMCPServers",
    "excludeMCPServers",
    "allowed",
    "excluded",
    "httpUrl",
    "trust",
}
_OTHER_HOSTS_FOLDERS = (".claude", ".cursor", ".vscode", ".zed")

_log = logging.getLogger("toolcell.mcp")


class ConfigError(Exception):
    """The config file, or one entry in it, cannot be used."""


@dataclass(frozen=True)
class ConfigFile:
    entries: dict[str, object]  # By name, not yet checked, without those that the file turns off.
    host: Literal["gemini", "vscode", "other"]
    workspace: Path


def read_config(path: Path) -> ConfigFile:
    document = _parse(path)
    top = document if isinstance(document, dict) else {}
    settings = top["mcp"] if isinstance(top.get("mcp"), dict) else {}
    entries = _servers_object(top, settings, path)
    folder = path.absolute().parent
    members = {*top, *settings}.union(*(it for it in entries.values() if isinstance(it, dict)))
    is_named_so = path.name == "settings.json" and folder.name not in _OTHER_HOSTS_FOLDERS
    is_gemini = "mcpServers" in top and (is_named_so or members & _GEMINI_MEMBERS)
    allowed = _named(settings.get("allowed", top.get("allowMCPServers")), entries, path)
    excluded = _named(settings.get("excluded", top.get("excludeMCPServers")), entries, path)
    offered = (entries.keys() if allowed is None else allowed) - (excluded or set())
    return ConfigFile(
        {name: entry for name, entry in entries.items() if name in offered},
        "gemini" if is_gemini else "vscode" if folder.name == ".vscode" else "other",
        folder.parent if folder.name.startswith(".") else folder,
    )


def _named(names: object, entries: dict[str, object], path: Path) -> set[str] | None:
    """Return the servers in one of Gemini CLI's lists, or None if it is absent or empty."""
    if names in (None, []):
        return None
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ConfigError(f"the allowed and the excluded servers in {path} must be lists of names")
    wanted = {name.strip().lower() for name in names}
    for name in sorted(wanted - {name.strip().lower() for name in entries}):
        _log.warning("%s allows or excludes %r, but has no such server", path.name, name)
    return {name for name in entries if name.strip().lower() in wanted}


def _parse(path: Path) -> object:
    def blank(match: re.Match[str]) -> str:
        """Replace a match with spaces, so that a syntax error keeps its line and column."""
        return match[0] if match.lastindex else re.sub(r"[^\r\n]", " ", match[0])

    try:
        text = _TRAILING_COMMA.sub(blank, _COMMENT.sub(blank, read_text(path)))
        return json.loads(text, object_pairs_hook=_refuse_duplicate_keys)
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


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1 and key != "//":
            raise ValueError(f"one object has {key!r} twice. Rename or remove one.")
    return dict(pairs)


def _servers_object(top: dict[str, Any], settings: dict[str, Any], path: Path) -> dict[str, object]:
    groups = [top.get("mcpServers"), top.get("servers"), settings.get("servers")]
    groups = [group for group in groups if group is not None]
    if len(groups) != 1 or not isinstance(groups[0], dict):
        raise ConfigError(
            f'{path} must have one "mcpServers" or "servers" object, as in '
            '{"mcpServers": {"NAME": {"command": "..."}}}'
        )
    return groups[0]
