"""What a pickle refers to by name, and gets from the run that loads it."""

import dataclasses
import functools
import importlib
import marshal
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from engine.tools.functions import Toolbox


def _assign(target: object, attributes: Mapping[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _dispatcher(registry: dict[type, Callable[..., object]]) -> object:
    function = functools.singledispatch(registry[object])
    for kind, variant in registry.items():
        function.register(kind, variant)
    return function


class Scope:
    """One run's variables, and the things of that run which a pickle refers to by name."""

    def __init__(
        self,
        namespace: dict[str, Any],
        initial: Mapping[str, Any],
        toolbox: Toolbox,
        submodules: set[str],
    ) -> None:
        """`initial` is the namespace as a program first finds it."""
        self.namespace, self._initial, self._toolbox = namespace, initial, toolbox
        self.is_for_replay = False  # Whether a paused step may be replayed from this save.
        self.submodules = submodules  # `import a.b` binds only `a`.
        # These names are part of the stored format.
        self.named: dict[str, Any] = {
            "globals": namespace,
            "builtins": initial["__builtins__"],
            "call_tool": initial["call_tool"],
            "tool": toolbox.find,
            "module": self._module,
            "code": marshal.loads,
            "function": functools.partial(FunctionType),
            "cell": functools.partial(CellType),
            "cached": _cached,
            "dispatcher": _dispatcher,
            "assign": _assign,
            "missing": dataclasses.MISSING,  # Fields are compared with it by identity.
        }

    def is_programs(self, kind: type) -> bool:
        """Whether the program defined this class, itself or in a module in its workspace."""
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        workspace = self._initial["__file__"].rpartition("/")[0]
        return kind.__module__ == "__main__" or str(file).startswith(f"{workspace}/")

    def for_trial(self) -> "Scope":
        """Return a scope with no variables, as a later run would begin."""
        return Scope(dict(self._initial), self._initial, self._toolbox, set())

    def _module(self, name: str, submodules: Iterable[str]) -> ModuleType:
        for submodule in submodules:
            importlib.import_module(submodule)
            self.submodules.add(submodule)
        return importlib.import_module(name)
