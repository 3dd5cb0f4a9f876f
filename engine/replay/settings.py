"""Carries the decimal context that a session's earlier steps have set into a step's replay.

A save does not keep it, and a replay without it would round amounts of money differently.
"""

import decimal

from engine.replay.recording import Recording

_NAME = "decimal"
_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")


def record(recording: Recording) -> None:
    if (current := _describe(decimal.getcontext())) != _describe(decimal.Context()):
        recording.add_start(_NAME, current)


def restore(recording: Recording) -> None:
    if found := recording.start.get(_NAME):
        traps = [getattr(decimal, name) for name in found["traps"]]
        decimal.setcontext(decimal.Context(**found | {"traps": traps}))


def _describe(context: decimal.Context) -> dict[str, object]:
    traps = [signal.__name__ for signal, is_set in context.traps.items() if is_set]
    return {name: getattr(context, name) for name in _FIELDS} | {"traps": traps}
