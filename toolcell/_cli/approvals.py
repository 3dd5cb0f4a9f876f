"""Asks a person at the terminal about the calls at which a run has paused."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TextIO

from toolcell import Call
from toolcell._cli.terminal import Terminal

_DENIED = "The user denied the call."
_NO_TERMINAL = "The call needs approval, and there is no terminal at which to ask for it."
_DEFERRED = "The tool has deferred its result, which `toolcell run` cannot wait for."


def ask(pending: list[Call], terminal: Terminal) -> tuple[list[str], dict[str, str]]:
    """Return the ids that are approved, and the message for each of the others."""
    approved, denied = [], {}
    with _keyboard() as keyboard:
        for call in pending:
            if call.approval != "needed" or not keyboard:
                denied[call.id] = _NO_TERMINAL if call.approval == "needed" else _DEFERRED
                terminal.note(f"{call}: {denied[call.id]}")
                continue
            # Whole, unlike `str(call)`, which could cut off what matters.
            arguments = (f"{name}={value!r}" for name, value in (call.args or {}).items())
            terminal.note(f"The program wants to call {call.tool}({', '.join(arguments)})")
            terminal.prompt("Approve? [y/N] ")
            if keyboard.readline().strip().lower() in ("y", "yes"):
                approved.append(call.id)
            else:
                denied[call.id] = _DENIED
    return approved, denied


@contextlib.contextmanager
def _keyboard() -> Iterator[TextIO | None]:
    """A pipe is never an answer, since it may be the one that the program came from."""
    with contextlib.ExitStack() as stack:
        keyboard = sys.stdin if sys.stdin and sys.stdin.isatty() else None
        if not keyboard and sys.stderr.isatty():
            with contextlib.suppress(OSError):  # There is no controlling terminal.
                keyboard = stack.enter_context(open("/dev/tty", errors="replace"))
        yield keyboard
