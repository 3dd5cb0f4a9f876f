"""Patches to the import system: the server's modules are hidden, and some libraries are watched."""

import contextlib
import functools
import os
import posix
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import engine
from engine.compat.moments import JobStart, PreloadStart, ZygoteStart
from engine.language import errors

_SERVER_FOLDER = os.path.dirname(engine.__path__[0])
_hidden_modules: list[ModuleType] = []  # Still in use, so they must not be freed.


def hide_server_modules(_: ZygoteStart) -> None:
    """Take the server out of `sys.modules` and `sys.path`, and out of tracebacks."""
    dependencies = set()
    with contextlib.suppress(OSError):  # The jail shows it only after `pip install --target`.
        listed = os.listdir(_SERVER_FOLDER)
        dependencies = {name.partition("-")[0] for name in listed if name.endswith("dist-info")}
    for name, module in list(sys.modules.items()):
        package, file = name.partition(".")[0], getattr(module, "__file__", None) or ""
        # The path must match the name, since the folder may also hold a virtual environment.
        stem = os.path.join(_SERVER_FOLDER, package)
        in_folder = file == f"{stem}.py" or file.startswith(f"{stem}/")
        # In a wheel, the package `toolcell` is around the server's folder instead of inside it.
        if package in ("__main__", "toolcell") or (in_folder and package not in dependencies):
            errors.SERVER_FILES.add(file)
            _hidden_modules.append(module)
            if name != "__main__":
                del sys.modules[name]
    sys.path[:] = [folder for folder in sys.path if folder != _SERVER_FOLDER]


def list_package_folders(start: PreloadStart) -> None:
    if not start.package_lists:
        return
    original = os.listdir

    @functools.wraps(original)
    def listdir(path: Any = None) -> Any:
        names = start.package_lists.get(path) if isinstance(path, str) else None
        return original(path) if names is None else list(names)

    for folder in start.package_lists:
        sys.path_importer_cache.pop(folder, None)  # It remembers the real listing.
    os.supports_fd.add(listdir)
    for module in (os, posix):  # importlib uses the name in `posix`.
        start.replacements.replace(module, "listdir", listdir)


def disable_bytecode_files(_: ZygoteStart) -> None:
    sys.dont_write_bytecode = True


def put_workspace_on_path(workspace: str) -> None:
    sys.path.insert(0, workspace)


def replace_main_module(start: JobStart) -> None:
    sys.modules["__main__"] = start.main


def watch_imports(start: ZygoteStart) -> None:
    sys.meta_path.insert(0, _WatchingFinder(start))


class _WatchingFinder:
    """Finds a watched module as Python would, and puts `_WatchingLoader` in front of its loader."""

    def __init__(self, start: ZygoteStart) -> None:
        self._start = start

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._start.watched_modules else None
        if spec and spec.loader:
            spec.loader = _WatchingLoader(spec, self._start)
        return spec


class _WatchingLoader(SourceFileLoader):
    def __init__(self, spec: ModuleSpec, start: ZygoteStart) -> None:
        super().__init__(spec.name, spec.origin or "")
        self._spec, self._start = spec, start
        self._loader: Any = spec.loader

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader  # The module sees only the real one.
        with self._start.around_import(self._spec.name, module):
            self._loader.exec_module(module)
