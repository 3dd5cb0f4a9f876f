"""Turns the pickles of `pickles.py` back into values."""

import pickle
from collections.abc import Iterable, Mapping
from typing import Any

from engine.state import set_order
from engine.state.scope import Scope
from engine.state.streams import Block, open_blocks

# cloudpickle's functions that make a class or a TypeVar, and the place of their tracking id.
_TRACKING_ID = {"_make_skeleton_class": 4, "_make_skeleton_enum": 5, "_make_typevar": 5}


class Loader:
    """Loads pickles in the order in which they were made."""

    def __init__(self, scope: Scope, *, is_trial: bool = False) -> None:
        self.retained: list[object] | None = None  # If a list, nothing that is loaded is freed.
        self._scope = scope
        self._kind = _TrialUnpickler if is_trial else _Unpickler
        self._exports: dict[int, list[object]] = {}

    def load(self, number: int, blocks: Iterable[Block]) -> object:
        """Raise anything if the pickle, or one that it refers to, cannot be loaded."""
        unpickler = self._kind(open_blocks(blocks))
        unpickler.named, unpickler.exports = self._scope.named, self._exports
        if self.retained is not None:
            self.retained.append(unpickler)
        value = unpickler.load()
        self._exports[number] = unpickler.load()
        return value

    def restore_set_order(self, number: int) -> None:
        tables: Any = self._exports[number].pop()
        for table in tables:
            set_order.restore(table)


class _Unpickler(pickle.Unpickler):
    named: Mapping[str, object]
    exports: Mapping[int, list[object]]

    def persistent_load(self, key: Any) -> object:
        if isinstance(key, str):
            return self.named[key]
        if key[0] not in self.exports:
            raise pickle.UnpicklingError("it shares a part with a variable that was not restored")
        return self.exports[key[0]][key[1]]


class _TrialUnpickler(_Unpickler):
    """By its tracking id, cloudpickle would find the program's own class and overwrite it."""

    def find_class(self, module: str, name: str, /) -> Any:
        found = super().find_class(module, name)
        if not module.startswith("cloudpickle") or (place := _TRACKING_ID.get(name)) is None:
            return found
        return lambda *arguments: found(*arguments[:place], None, *arguments[place + 1 :])
