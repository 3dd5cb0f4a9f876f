"""A stand-in for `IPython.display`, where IPython is not installed.

Only a program's own `import` finds it. A library that looks for IPython still learns the truth.
"""

import importlib.util
import os
import sys
from types import ModuleType
from typing import Any, ClassVar

from engine.compat.display import display
from engine.compat.moments import JobStart, ZygoteStart
from engine.language import network

_PACKAGE = "_toolcell_ipython"  # Saved state has this name, and those of the classes.
_package, _module = ModuleType(_PACKAGE), ModuleType(f"{_PACKAGE}.display")
_STAND_INS = {
    "IPython": _package,
    "IPython.core": _package,
    "IPython.display": _module,
    "IPython.core.display": _module,
}


class DisplayObject:
    """Holds data, or reads it from the file that `data` or `filename` names."""

    mime: ClassVar[str] = "text/plain"

    def __init__(
        self, data: Any = None, url: str | None = None, filename: Any = None, **_: object
    ) -> None:
        if url:
            why = "download it, and show the data" if network.JOB.has_http else network.NO_NETWORK
            raise ValueError(f"a URL cannot be shown: {why}")
        if isinstance(data, os.PathLike) or (isinstance(data, str) and self._is_path(data)):
            filename = data
        if filename is not None:
            with open(filename, "rb") as file:  # The program's path, so the patched `open`.
                data = file.read()
        self.data = data.decode() if isinstance(data, bytes) and type(self) is not Image else data

    def _is_path(self, text: str) -> bool:
        return os.path.isfile(text)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {self.mime: self.data}


class Image(DisplayObject):
    mime = "image/png"  # Any other format is told by its content.

    def _is_path(self, text: str) -> bool:
        return "." in text  # Otherwise it is base64.


class SVG(DisplayObject):
    mime = "image/svg+xml"


class HTML(DisplayObject):
    mime = "text/html"


class Markdown(DisplayObject):
    mime = "text/markdown"


class Latex(DisplayObject):
    mime = "text/latex"


class Math(Latex):
    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {self.mime: f"$\\displaystyle {self.data.strip('$')}$"}


class JSON(DisplayObject):
    mime = "application/json"


class FileLink(DisplayObject):
    def __init__(self, path: Any, *_: object, **__: object) -> None:
        self.data = os.fspath(path)


def clear_output(wait: bool = False) -> None:
    """What was shown stays."""


def get_ipython() -> None:
    """There is no shell, as in any script."""


def make_stand_in(_: ZygoteStart) -> None:
    """It is there even beside IPython, for state that was saved without."""
    members: tuple[Any, ...] = (
        DisplayObject,
        Image,
        SVG,
        HTML,
        Markdown,
        Latex,
        Math,
        JSON,
        FileLink,
    )
    for member in (*members, clear_output, get_ipython):
        member.__module__ = _module.__name__
        setattr(_module, member.__name__, member)
    vars(_module).update(display=display, update_display=display)
    vars(_package).update(display=_module, core=_package, get_ipython=get_ipython)
    sys.modules.update({_PACKAGE: _package, _module.__name__: _module})
    if importlib.util.find_spec("IPython"):
        _STAND_INS.clear()


def offer_stand_in(start: JobStart) -> None:
    if not _STAND_INS or start.policy == "strict":
        return
    original = start.builtins.__import__

    def __import__(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if name in _STAND_INS and not level:
            # `get_ipython` is imported to find out whether this is a notebook.
            offered = {*vars(_STAND_INS[name]), "*"} - {"get_ipython"}
            if offered.issuperset(fromlist or ()):
                return _STAND_INS[name] if fromlist else _package
        return original(name, globals, locals, fromlist, level)

    vars(start.builtins)["__import__"] = __import__
