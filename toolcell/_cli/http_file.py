"""Reads the TOML file of `--http` into an `Http`.

A file that cannot be used is a one-line error with its name, the cause and the fix. No message
repeats a header's or a parameter's value, or what a variable holds.
"""

import datetime
import difflib
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from toolcell import Http, ToolcellError
from toolcell._cli import host_files
from toolcell._cli.config_text import VARIABLE, read_text, variable_value
from toolcell._cli.exits import CommandError, Exit

_EXAMPLE = 'allow = ["api.github.com"]'
# As much of a rule as comes before its path.
_ORIGIN = re.compile(r"\s*(?:\S+\s+)?(?:\w+://)?[^/?#@\s]*/?")
# A variable in the syntax of a shell, alone or after a word such as "Bearer".
_SHELL_VARIABLE = re.compile(r"(?:\w+ )?(?:\$(?:env:)?[A-Z_][A-Z\d_]*|%\w+%|\$\(.*\))")
_LINE_OF_ERROR = re.compile(r"\(at line (\d+)")
# By what the line with a syntax error looks like. The first that matches is given.
_SYNTAX_ADVICE = {
    "\\s*```": "Remove the Markdown fence around it.",
    ".*[\u2018\u2019\u201c\u201d]": 'Use straight quotes: ".',
    ".*[\u00a0\u200b\u202f\ufeff]": "That line has a no-break or invisible space. Type it again.",
    r'\s*(?:\{|-|"?[\w-]+"?\s*:)': f"Write TOML, not JSON or YAML: {_EXAMPLE}.",
    r"\s*\[\w+\.[^\"']": 'Put the rule in quotes, as in [headers."api.github.com"].',
    r".*=\s*(?:True|False|TRUE|FALSE|yes|no)\b": "Write true or false, in lower case.",
    r'.*".*\\': "Write each backslash twice, or use 'single quotes'.",
    r"[^=]*=[\s\[]*[^\s\"'\[{]": "Put text in quotes.",
}


class _FileError(Exception):
    """The message follows the file's name."""


def load_http(path: Path, readable: Mapping[Path, str], out: Path | None) -> Http:
    """Programs can read the paths in `readable`, each given with its flag, and write in `out`."""
    reader = _Reader(path.parent)
    try:
        for place, flag in readable.items():
            if host_files.contains(place, path):
                raise _FileError(
                    f"a program could read its keys, since {flag} gives it {place}. "
                    f"Move the file, or give {flag} less."
                )
        members = reader.members(_parse(path))
        for file in filter(None, [path, members.get("ssl")]):
            if out and host_files.contains(out, file):
                raise _FileError(
                    f"a program could rewrite {file.name}, which is inside {out} (--out). "
                    "Give --out a folder of its own."
                )
        return Http(**members)
    except (_FileError, ToolcellError, ImportError) as error:
        raise CommandError(f"{path} (--http): {reader.hide(str(error))}", Exit.BAD_USAGE) from None


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = "\n".join(re.split(r"\r\n?|\n", read_text(path)))
        return tomllib.loads(text, parse_float=str)  # A parameter of 1.10 must not become 1.1.
    except OSError as error:
        raise _FileError(f"it cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise _FileError("it is not text in UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise _FileError(f"it is not valid TOML: {error}. {_advice(str(error), text)}") from None
    except (ValueError, RecursionError) as error:
        raise _FileError(f"it cannot be read: {error}") from None


def _advice(error: str, text: str) -> str:
    if "twice" in error or "overwrite" in error:
        return "Give each name once."
    number = _LINE_OF_ERROR.search(error)
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    found = (advice for pattern, advice in _SYNTAX_ADVICE.items() if re.match(pattern, line))
    return next(found, "Check the quotes, commas and brackets there.")


class _Reader:
    """Turns the file's values into the arguments of `Http`, which checks the rest."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._used: dict[str, str] = {}  # How each variable was written, by its value.
        self._readers: dict[str, Callable[[str, object], object]] = {
            "allow": self._rules,
            "headers": self._tables,
            "params": self._tables,
            "public": self._names,
            "private": self._rules,
            "needs_approval": self._approval,
            "max_response_mb": self._number,
            "timeout_s": self._number,
            "ssl": self._path,
        }

    def members(self, document: dict[str, object]) -> dict[str, Any]:
        for name in (name for name in document if name not in self._readers):
            close = difflib.get_close_matches(name.lower(), self._readers, n=1)
            fix = f"Did you mean {close[0]}?" if close else f"Use {', '.join(self._readers)}."
            raise _FileError(f"there is no setting {name!r:.40}. {fix}")
        members = {name: self._readers[name](name, value) for name, value in document.items()}
        if not members.get("allow"):
            raise _FileError(f"it allows nothing. Begin it with a line such as {_EXAMPLE}")
        return members

    def hide(self, message: str) -> str:
        """Put each variable back in the place of its value, where `message` quotes that."""
        for value in sorted(self._used, key=len, reverse=True):
            quoted = rf"(?<!\w){re.escape(value)}(?!\w)"
            message = self._used[value].join(re.split(quoted, message, flags=re.IGNORECASE))
        return message

    def _rules(self, name: str, value: object) -> list[str]:
        rules = [value] if isinstance(value, str) else value
        if not (isinstance(rules, list) and all(isinstance(rule, str) for rule in rules)):
            raise _FileError(f'{name} must be a list, as in {name} = ["api.github.com"]')
        return [self._rule(name, rule) for rule in rules]

    def _names(self, _: str, value: object) -> object:
        return [value] if isinstance(value, str) else value

    def _rule(self, where: str, rule: str) -> str:
        expanded = self._expand(where, rule)
        for match in VARIABLE.finditer(rule):
            if not _ORIGIN.fullmatch(self._expand(where, rule[: match.end()])):
                raise _FileError(
                    f"${{{match[1]}}} in {where} gives more than a host and a port, and the model "
                    "is shown each rule. Write the path out, or end the rule before it."
                )
        return expanded.strip()

    def _approval(self, name: str, value: object) -> bool | list[str]:
        if isinstance(value, str):
            word = self._expand(name, value).strip().lower()
            if word.isalnum() and word != "localhost":  # As a rule, "yes" would match nothing.
                value = {"true": True, "false": False}.get(word)
        if not isinstance(value, bool | str | list):
            raise _FileError(f"{name} must be true, false or a list of rules")
        return value if isinstance(value, bool) else self._rules(name, value)

    def _number(self, name: str, value: object) -> float:
        try:
            return float(self._expand(name, str(value)))
        except ValueError:
            raise _FileError(f"{name} must be a number with no unit, as in {name} = 30") from None

    def _path(self, name: str, value: object) -> Path:
        if not (isinstance(value, str) and value.strip() and "\0" not in value):
            raise _FileError(
                f'{name} must name a PEM file of authorities, as in {name} = "ca.pem". '
                "Leave it out for the usual ones. Certificates are always checked."
            )
        return self._folder / os.path.expanduser(self._expand(name, value))

    def _tables(self, name: str, tables: object) -> dict[str, dict[str, str]]:
        if not (isinstance(tables, dict) and all(isinstance(it, dict) for it in tables.values())):
            self._refuse_settings(f"[{name}]", tables)
            raise _FileError(
                f'{name} must say where each is sent. Put them under a line such as [{name}."api.'
                'github.com"], as NAME = "value".'
            )
        found: dict[str, dict[str, str]] = {}
        for rule, table in tables.items():
            where = f'[{name}."{rule}"]'
            if any(isinstance(it, dict) for it in table.values()):
                raise _FileError(_about_dots(name, rule, table))
            self._refuse_settings(where, table)
            values = {key: self._value(f"{key!r:.40} in {where}", it) for key, it in table.items()}
            if found.setdefault(self._rule(name, rule), values) is not values:
                raise _FileError(f"{where} has the same rule as an earlier table. Join them.")
        return found

    def _refuse_settings(self, where: str, table: object) -> None:
        """In TOML a line belongs to the table above it, where it would be sent and not obeyed."""
        if isinstance(table, dict) and (misplaced := table.keys() & self._readers):
            raise _FileError(
                f"{min(misplaced)} comes after {where}, which makes it a part of that table. "
                "Move it above the first table."
            )

    def _value(self, where: str, value: object) -> str:
        if isinstance(value, list | datetime.datetime | datetime.time):
            raise _FileError(f"{where} must be one piece of text. Put it in quotes.")
        if not isinstance(value, str):  # A whole number, a boolean or a date.
            return str(value).lower()
        if _SHELL_VARIABLE.fullmatch(value):
            raise _FileError(f"{where} would be sent as it is. Write a variable as ${{NAME}}.")
        return self._expand(where, value).strip()

    def _expand(self, where: str, text: str) -> str:
        def replace(match: re.Match[str]) -> str:
            name, default = match.groups()
            value = variable_value(name, default)
            if value is None or not (value.strip() or value == default):
                raise _FileError(
                    f"{where} needs the environment variable {name}, which is "
                    f"{'not set' if value is None else 'empty'}. Set it where toolcell is started."
                )
            if value != default:
                self._used[value.strip()] = f"${{{name}}}"
            return value.strip()  # What a file or a secret store gives often ends in a newline.

        if "${" in VARIABLE.sub("", text):
            raise _FileError(f"{where} has a ${{ that is not a variable. Write one as ${{NAME}}.")
        return VARIABLE.sub(replace, text)


def _about_dots(name: str, rule: str, table: dict[str, object]) -> str:
    """TOML splits an unquoted name at its dots, so where the rule ends is not known."""
    if re.search(r"[.:]", rule):
        return f'a name in [{name}."{rule}"] has a dot. Put it in quotes: "page.size" = 10.'
    while inner := [(key, it) for key, it in table.items() if isinstance(it, dict)]:
        part, table = inner[0]
        rule += f".{part}"
    return f'a rule with dots needs quotes. Write [{name}."{rule}"].'
