"""Resets objects in a forked child, which inherits locks but not the threads that hold them."""

import os
import weakref
from typing import Protocol


class Resettable(Protocol):
    def reset_after_fork(self) -> None: ...


_registered: weakref.WeakSet[Resettable] = weakref.WeakSet()


def register(target: Resettable) -> None:
    """Have each forked child call `target.reset_after_fork`, for as long as `target` lives."""
    _registered.add(target)


def _reset_all() -> None:
    for target in list(_registered):
        target.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)
