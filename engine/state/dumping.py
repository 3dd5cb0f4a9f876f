"""Pickles a program's variables one by one, inside the run's limits, and says why any failed.

Plain data goes first and code last, so that the more portable never depends on the less.
"""

import contextlib
import sys
from collections.abc import Collection
from types import FunctionType
from typing import Any

from engine import budget
from engine.budget import Budget, OutOfTimeError
from engine.state import set_order
from engine.state.pickles import (
    ATOMS,
    EndsWithRunError,
    Needs,
    NeedsMoreError,
    Pickle,
    Pickler,
    TooLargeError,
)
from engine.state.scope import Scope
from toolcell._shared.limits import MB

_MANY_OBJECTS = 10_000


class _Dump:
    """One attempt at pickling a set of variables."""

    def __init__(self, scope: Scope, max_bytes: int, allowance: Budget) -> None:
        self.picklers: list[Pickler] = []
        # By id: the pickler that stores an object, or else the object's name in the scope.
        self.owners: dict[int, Any] = {id(value): name for name, value in scope.named.items()}
        self._scope, self._max_bytes, self._allowance = scope, max_bytes, allowance

    def add(self, value: object, names: list[str], needs: Needs) -> None:
        known = len(self.owners)

        def attempt() -> Pickler:
            out = Pickle(names, needs, self._max_bytes)
            pickler = Pickler(self._scope, out, len(self.picklers), self.owners, self._allowance)
            try:
                pickler.dump(value)
            except BaseException:
                pickler.withdraw()
                self._forget(known)  # Here, since the budget may try again.
                raise
            if isinstance(value, tuple | frozenset):
                pickler.own(value)
            return pickler

        try:
            is_small = type(value) in ATOMS or (type(value) is str and len(value) < MB // 16)
            self.picklers.append(attempt() if is_small else self._allowance.run(attempt))
        except BaseException:
            self._forget(known)  # The timer may have interrupted the first time.
            raise

    def _forget(self, known: int) -> None:
        """Remove the owners that a failed pickle has added, which are the last."""
        added = len(self.owners) - known
        while len(self.owners) > known:
            self.owners.popitem()
        if added > known + _MANY_OBJECTS:  # A dict's table does not shrink by itself.
            remaining = list(self.owners.items())
            self.owners.clear()
            self.owners.update(remaining)

    def finish(self, pickler: Pickler) -> None:
        """Add the second pickle, once it is known what later ones refer to."""
        pickler.out.max_bytes = sys.maxsize
        started, tables = False, []
        if pickler.sets:
            with contextlib.suppress(MemoryError, OutOfTimeError):
                tables = self._allowance.run(lambda: set_order.tables(pickler.sets.values()))
        pickler.out.has_set_tables = bool(tables)

        def attempt() -> None:
            nonlocal started
            if started:  # It has written a part, so it cannot begin again.
                raise MemoryError
            started = True
            parts = [value for _, value in pickler.exports.values()]
            pickler.dump([*parts, tables] if tables else parts)

        if len(pickler.exports) < _MANY_OBJECTS:
            attempt()
        else:
            self._allowance.run(attempt)


def dump(
    scope: Scope, names: Collection[str], max_bytes: int, allowance: Budget
) -> tuple[list[Pickle], dict[str, str | None]]:
    """Pickle the variables that can be. Give the reason for each other, or None if it is size."""
    aliases: dict[int, tuple[object, list[str]]] = {}
    for name in names:
        value = scope.namespace.get(name)
        aliases.setdefault(id(value), (value, []))[1].append(name)
    # Definitions first, so that none is stored inside an instance of it.
    waiting = sorted(
        aliases.values(), key=lambda each: not issubclass(type(each[0]), type | FunctionType)
    )
    attempt = _Dump(scope, max_bytes, allowance)
    failed: dict[str, str | None] = {}
    for needs in Needs:
        candidates, waiting = waiting, []
        for value, group in candidates:
            try:
                attempt.add(value, group, needs)
            except NeedsMoreError:
                waiting.append((value, group))
            except BaseException as error:  # A value's own `__reduce__` can raise anything.
                failed |= dict.fromkeys(group, _explain(error))
    for pickler in attempt.picklers:
        try:
            attempt.finish(pickler)
        except (MemoryError, OutOfTimeError) as error:  # Those that share its parts go instead.
            users = [each.out for each in attempt.picklers if pickler.number in each.out.uses]
            failed |= {name: _explain(error) for out in users for name in out.names}
            break
    else:
        attempt.owners.clear()  # The picklers and it refer to each other.
        return [pickler.out for pickler in attempt.picklers], failed
    attempt.owners.clear()
    del attempt, pickler, users
    pickled, more = dump(scope, [n for n in names if n not in failed], max_bytes, allowance)
    return pickled, failed | more


def _explain(error: BaseException) -> str | None:
    if isinstance(error, TooLargeError):
        return None
    if isinstance(error, EndsWithRunError):
        return f"{error} ends with its run"
    return f"it could not be saved: {budget.explain(error)}"
