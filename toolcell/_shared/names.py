"""The name under which a program finds a tool."""

import keyword
import unicodedata

RESERVED = frozenset({"call_tool", "ToolError"})


def identifier(name: str) -> str:
    """Return `name` as Python would read it in source: `get-weather` becomes `get_weather`."""
    if not (name.isascii() and name.isidentifier()):
        name = unicodedata.normalize("NFKC", name)  # As the parser does.
        name = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
    if not name.isidentifier():
        return f"_{name}"
    return f"{name}_" if keyword.iskeyword(name) else name
