"""The variables in a config's values, expanded as the host that owns the file would."""

import json
import logging
import os
import re
from pathlib import Path

from toolcell._cli.config_text import VARIABLE, read_text, variable_value
from toolcell._cli.mcp.config_file import ConfigError, ConfigFile

_VARIABLE = re.compile(rf"{VARIABLE.pattern}|\$(\w+)")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?([\w.-]+)[ \t]*=[ \t]*(?:"([^"]*)"|'([^']*)'|([^#\r\n]*))""",
    re.MULTILINE,
)

_log = logging.getLogger("toolcell.mcp")


class Variables:
    """For one server's entry."""

    def __init__(self, file: ConfigFile, server: str) -> None:
        self.used: list[str] = []  # The values that came from the environment.
        self._file, self._server = file, server
        self._of_editors = {
            "userHome": os.path.expanduser("~"),
            "workspaceFolder": str(file.workspace),
            f"workspaceFolder:{file.workspace.name}": str(file.workspace),
            "workspaceRoot": str(file.workspace),
            "workspaceFolderBasename": file.workspace.name,
            "pathSeparator": os.sep,
            "/": os.sep,
        }

    def expand(self, value: object) -> str:
        """A number or a boolean becomes its JSON."""
        return _VARIABLE.sub(self._value, value if isinstance(value, str) else json.dumps(value))

    def _value(self, match: re.Match[str]) -> str:
        name, default, bare = match.groups()
        if bare:
            return self._bare_value(match, bare)
        if name in self._of_editors:
            return self._of_editors[name]
        if name.startswith(("input:", "config:", "command:", "workspaceFolder:")):
            raise ConfigError(f"only an editor can give ${{{name}}}. Use ${{VARIABLE}}.")
        value = variable_value(name, default)
        if value is None:
            # The editors put nothing there, but "${env:PROJECT}/" must not become the root.
            raise ConfigError(f"{name} is not set in the environment of `toolcell mcp`")
        if os.environ.get(name):
            self.used.append(value)
        return value

    def _bare_value(self, match: re.Match[str], name: str) -> str:
        """Only Gemini CLI expands `$NAME`. Elsewhere it may be meant for a shell."""
        if name not in os.environ:
            return match[0]
        if self._file.host == "gemini":
            self.used.append(os.environ[name])
            return os.environ[name]
        if match.string in (match[0], f"Bearer {match[0]}"):
            _log.warning(
                "%s: $%s is passed as it is. Did you mean ${%s}?", self._server, name, name
            )
        return match[0]


def read_env_file(path: Path) -> dict[str, str]:
    """Return the variables of an `envFile`, which has lines of `NAME=value`."""
    try:
        text = read_text(path)
    except OSError as error:
        raise ConfigError(f'its "envFile" cannot be read: {error.strerror}') from None
    except ValueError:
        raise ConfigError('its "envFile" is too large, or is not text in UTF-8') from None
    return {
        name: double.replace("\\n", "\n") or single or plain.strip()
        for name, double, single, plain in _ASSIGNMENT.findall(text)
    }
