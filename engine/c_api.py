"""Functions of CPython's C API, which are called with the GIL held."""

import ctypes
from typing import Any


def function(name: str, result: Any, *arguments: Any) -> Any:
    """Return one with types of its own, since `ctypes.pythonapi` is shared with the program."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))
