"""How a tool finds the call that it is serving."""

import contextlib
import contextvars
from collections.abc import Iterator

from toolcell._result import Call

_current: contextvars.ContextVar[Call | None] = contextvars.ContextVar(
    "toolcell_call", default=None
)


def current_call() -> Call | None:
    """Inside a tool, return its `Call`, whose `id` is an idempotency key. Elsewhere, None."""
    return _current.get()


@contextlib.contextmanager
def serving(call: Call) -> Iterator[None]:
    token = _current.set(call)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # An abandoned task is closed in another context.
            _current.reset(token)
