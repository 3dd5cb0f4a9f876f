"""What the config files that people type have in common: their encodings, and `${VAR}`."""

import json
import os
import re
from pathlib import Path

from toolcell._shared.limits import MB

# `${NAME}`, `${env:NAME}` or `${NAME:-default}`. The groups are the name and the default.
VARIABLE = re.compile(r"\$\{(?:env:)?([^${}]+?)(?::-([^${}]*))?\}")

_MAX_BYTES = 32 * MB


def read_text(path: Path) -> str:
    """Raise ValueError if the file is too large, or is not Unicode text."""
    with path.open("rb") as stream:
        data = stream.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is over {_MAX_BYTES // MB} MB")
    return data.decode(json.detect_encoding(data))


def variable_value(name: str, default: str | None) -> str | None:
    """As in a shell, the default also stands in for a variable that is empty."""
    value = os.environ.get(name)
    return value if value or default is None else default
