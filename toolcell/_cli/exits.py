"""How a command ends: its exit statuses, and errors that take one line."""

import contextlib
import enum
from collections.abc import Iterator

import click

from toolcell._cli.terminal import one_line
from toolcell._errors import ToolcellError


class Exit(enum.IntEnum):
    COMPLETED = 0
    PROGRAM_FAILED = 1
    BAD_USAGE = 2  # As click has it.
    KILLED = 3
    TROUBLE = 4
    INTERRUPTED = 130


class CommandError(click.ClickException):
    def __init__(self, message: str, status: Exit) -> None:
        super().__init__(one_line(message))
        self.exit_code = status  # type: ignore[misc]


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turn the SDK's errors and Ctrl-C into a line and a status."""
    try:
        yield
    except ToolcellError as error:
        raise CommandError(str(error), Exit.TROUBLE) from None
    except KeyboardInterrupt:
        raise CommandError("interrupted", Exit.INTERRUPTED) from None
