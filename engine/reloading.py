"""Has a session's `import` statement load a module of the workspace again, once its file changes.

A model edits its helper and imports it again. In a fresh process that works, and so it must here.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from engine import originals

Import = Callable[..., ModuleType]


class Reloader:
    def __init__(self, workspace: str) -> None:
        self._prefix = f"{workspace}/"
        self._seen = set(sys.modules)
        self._sources: dict[str, tuple[str, bytes | None]] = {}  # By module: its file, as it was.

    def wrap(self, original: Import) -> Import:
        def reloading_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> ModuleType:
            # In a function it may run very often. C code passes a list, and expects no change.
            if globals is None or locals is not globals or fromlist == []:
                return original(name, globals, locals, fromlist, level)
            self.note_new_modules()
            if name.partition(".")[0] in self._sources or name in self._sources:
                self._forget_if_changed()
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
        self._seen = set(modules)

    def _forget_if_changed(self) -> None:
        """Forget them all, since any may have imported the one that has changed."""
        if any(_read(file) != source for file, source in self._sources.values()):
            for name in self._sources:
                sys.modules.pop(name, None)
            self._seen -= self._sources.keys()
            self._sources.clear()


def _read(path: str) -> bytes | None:
    try:
        with originals.open_file(path, "rb") as file:
            return file.read()
    except OSError:
        return None
