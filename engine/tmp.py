"""In landlock mode, leads `/tmp` to the workspace, which it is in namespaces mode.

The path of an earlier run's workspace leads there too, since state may hold it. This is a
convenience and never a boundary: what it does not reach meets the kernel's refusal.
"""

import functools
import gc
import io
import os
import re
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

_ONE_PATH = (
    "access chdir chmod chown lchown listdir lstat mkdir mkfifo open pathconf readlink remove "
    "rmdir scandir stat statvfs truncate unlink utime"
)
_TWO_PATHS = "link rename replace symlink"
_KEYWORDS = frozenset({"path", "file", "src", "dst", "database"})
# A workspace of any server, or else /tmp. The scheme is for SQLite's URIs.
_LED = re.compile(
    r"(?P<scheme>file:(?://)?)?"
    r"(?:(?:/[^/]+)*/toolcell-[0-9a-f]{16}/\d+|/tmp(?=/*(?P<top>[^/]*)))(?=/|\Z)"
)

_real_tops: set[str] = set()  # The names in the host's /tmp that a program has a use for.
_workspace: str | None = None


def lead(path: Any) -> Any:
    """Return where `path` leads. Anything that is not such a path comes back as it is."""
    if _workspace is None or not isinstance(path, str | bytes | os.PathLike):
        return path
    given = os.fspath(path)
    text = os.fsdecode(given)
    found = _LED.match(text)
    if not found or found["top"] in _real_tops:
        return path
    led = f"{found['scheme'] or ''}{_workspace}{text[found.end() :]}"
    return led if isinstance(given, str) else os.fsencode(led)


class _Leading:
    """Stands in for a built-in function. A Python function would bind as a method in a class."""

    __name__: str

    def __init__(self, function: Callable[..., Any], paths: int = 1) -> None:
        functools.update_wrapper(self, function)
        self._function, self._paths = function, paths

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        given = arguments[: self._paths]
        led = [*map(lead, given)]
        if options:
            options.update({key: lead(options[key]) for key in _KEYWORDS.intersection(options)})
        try:
            return self._function(*led, *arguments[self._paths :], **options)
        except OSError as error:
            for field, path, to in zip(("filename", "filename2"), given, led, strict=False):
                if to is not path and getattr(error, field) == to:
                    setattr(error, field, os.fspath(path))
            raise

    def __repr__(self) -> str:
        return repr(self._function)

    def __reduce__(self) -> str:
        return self.__name__  # As the function itself, so that state opens in either mode.


def install() -> None:
    """In the zygote, whose working directory has the mounts. Nothing is led before `enter`."""
    needed = [os.getcwd(), *os.listdir(), sys.prefix, sys.base_prefix, *sys.path]
    for path in (*needed, *map(os.path.realpath, needed)):
        if path.startswith("/tmp/"):
            _real_tops.add(path.split("/")[2])
    holders = gc.get_objects()  # Before there is a stand-in, which must keep the original.
    stand_ins = {id(io.open): _Leading(io.open)}
    for paths, names in ((1, _ONE_PATH), (2, _TWO_PATHS)):
        for function in map(vars(os).__getitem__, names.split()):
            stand_ins[id(function)] = _Leading(function, paths)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        able.update([stand_ins.get(id(function), function) for function in able])
    # Modules have already taken these functions under other names, and as default arguments.
    for holder in holders:
        if type(holder) is dict:
            holder.update({k: stand_ins[id(v)] for k, v in holder.items() if id(v) in stand_ins})
        elif type(holder) is staticmethod and id(holder.__func__) in stand_ins:
            staticmethod.__init__(holder, stand_ins[id(holder.__func__)])
        elif type(holder) is FunctionType and stand_ins.keys() & map(id, holder.__defaults__ or ()):
            holder.__defaults__ = tuple(stand_ins.get(id(v), v) for v in holder.__defaults__ or ())


def watch_sqlite(sqlite3: ModuleType) -> None:
    connect = _Leading(sqlite3.connect)
    for module in (sqlite3, sqlite3.dbapi2, sys.modules["_sqlite3"]):
        vars(module)["connect"] = connect


def enter(workspace: str | None) -> None:
    """Lead paths there from now on or, with None, nowhere."""
    global _workspace  # noqa: PLW0603  The stand-ins belong to the whole process.
    _workspace = workspace if isinstance(io.open, _Leading) else None
