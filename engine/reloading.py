"""Has a session's `import` statement load a module of the workspace again, once its file changes.

A model edits its helper and imports it again. In a fresh process that works, and so it must here.
Modules that the statement does not lead to stay loaded, as `importlib.reload` needs them to.
"""

import ast
import contextlib
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from engine import originals

Import = Callable[..., ModuleType]

_DYNAMIC_IMPORTS = (b"import_module", b"__import__")


class Reloader:
    def __init__(self, workspace: str) -> None:
        self._prefix = f"{workspace}/"
        self._seen = set(sys.modules)
        self._sources: dict[str, tuple[str, bytes | None]] = {}  # By module: its file, as it was.
        self._stale: set[str] = set()  # Those that have changed, or import one that has.

    def wrap(self, original: Import) -> Import:
        def reloading_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            # In a function it may run very often. C code passes a list, and expects no change.
            if globals is not None and locals is globals and fromlist != []:
                self.note_new_modules()
                self._forget_stale(self._names_in(name, fromlist or ()))
            try:
                return original(name, globals, locals, fromlist, level)
            finally:
                self.note_new_modules()

        return reloading_import

    def note_new_modules(self) -> None:
        if len(sys.modules) == len(self._seen):
            return
        modules = sys.modules.copy()
        for name in modules.keys() - self._seen:
            file = (
                vars(modules[name]).get("__file__") if type(modules[name]) is ModuleType else None
            )
            if isinstance(file, str) and file.startswith(self._prefix):
                self._sources[name] = file, _read(file)
                self._stale.discard(name)
        self._seen = set(modules)

    def _forget_stale(self, wanted: set[str]) -> None:
        """Unload the stale modules that importing `wanted` would lead to."""
        if not self._sources or not any(it in self._sources or self._is_new(it) for it in wanted):
            return
        sources = self._sources.copy()  # A thread may be importing.
        current = {name: _read(file) for name, (file, _) in sources.items()}
        self._stale |= {name for name, (_, source) in sources.items() if current[name] != source}
        if not self._stale:
            return
        imports = {name: self._imports_of(name, source) for name, source in current.items()}
        while more := {name for name in imports if imports[name] & self._stale} - self._stale:
            self._stale |= more
        while more := {it for name in wanted for it in imports.get(name, ())} - wanted:
            wanted |= more
        # A module that has not been loaded yet may import any of them.
        self._unload(self._stale.copy() if any(map(self._is_new, wanted)) else self._stale & wanted)

    def _unload(self, names: set[str]) -> None:
        """A package goes with all that is in it. One that stays loses the attribute."""
        packages = tuple(f"{name}." for name in names)
        names = names | {name for name in sys.modules.copy() if name.startswith(packages)}
        unloaded = {name: sys.modules.pop(name, None) for name in names}
        for name, module in unloaded.items():
            self._sources.pop(name, None)
            parent, _, child = name.rpartition(".")
            attributes = getattr(sys.modules.get(parent), "__dict__", {})
            if module and attributes.get(child) is module:
                del attributes[child]
        self._seen -= names
        self._stale -= names

    def _is_new(self, name: str) -> bool:
        """Whether the workspace has this module, and it is not loaded."""
        if name in sys.modules:
            return False
        parent = name.rpartition(".")[0]
        with contextlib.suppress(Exception):  # The parent is not loaded, or is no package.
            path = vars(sys.modules[parent])["__path__"] if parent else None
            if spec := PathFinder.find_spec(name, path):
                places = spec.submodule_search_locations or [spec.origin or ""]
                return any(place.startswith(self._prefix) for place in places)
        return False

    def _imports_of(self, name: str, source: bytes | None) -> set[str]:
        """Return the modules that its source names, and its packages. If in doubt, return all."""
        names = self._names_in(name, ())
        is_package = hasattr(sys.modules.get(name), "__path__")
        package = name if is_package else name.rpartition(".")[0]
        try:
            for node in ast.walk(ast.parse(source or b"")):
                if isinstance(node, ast.Import):
                    names.update(*(self._names_in(alias.name, ()) for alias in node.names))
                elif isinstance(node, ast.ImportFrom):
                    with contextlib.suppress(ImportError):  # It is relative to no package.
                        module = resolve_name("." * node.level + (node.module or ""), package)
                        names |= self._names_in(module, [alias.name for alias in node.names])
        except (SyntaxError, ValueError, RecursionError):
            return names | self._sources.keys()
        is_dynamic = source and any(word in source for word in _DYNAMIC_IMPORTS)
        return names | self._sources.keys() if is_dynamic else names

    def _names_in(self, module: str, members: Iterable[str]) -> set[str]:
        """Return the names that `from module import members` may load as modules."""
        parts = module.split(".")
        names = {".".join(parts[: n + 1]) for n in range(len(parts))}
        for member in members:
            if member == "*":
                names |= {it for it in self._sources.copy() if it.startswith(f"{module}.")}
            else:
                names.add(f"{module}.{member}")
        return names


def _read(path: str) -> bytes | None:
    try:
        with originals.open_file(path, "rb") as file:
            return file.read()
    except OSError:
        return None
