"""The SDK's exceptions.

Users' pickles name this module and its classes, so neither can be renamed or moved.
"""

from toolcell._result import Call
from toolcell._shared.protocol import Code


class ToolcellError(Exception):
    """A problem with the connection, the token or the request.

    A program's own failure is not raised: it is reported in the `Result`.

    `code` is the JSON-RPC error code or the HTTP status, if there was one. `retryable` is true
    when the program did not start and the same request may work later. `calls` lists the tool
    calls of a run that was cut off, and `checkpoint` resumes it if it was pausable.
    """

    checkpoint: bytes | None = None

    def __init__(self, message: str, code: int | None = None, retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable
        self.calls: list[Call] = []


class Defer(Exception):
    """Raise it in a tool whose result comes later, as `resume(..., results={call.id: value})`.

    With `needs_approval`, the tool has not acted yet, and is called again once it is approved.
    """

    def __init__(self, *args: object, needs_approval: bool = False) -> None:
        super().__init__(*args)
        self.needs_approval = needs_approval


class TryAgainError(ToolcellError):
    """The server refused a run before it started, so it is safe to send again."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message, code, retryable=True)


class ConnectionLostError(ToolcellError):
    """The connection ended while we were waiting for a response."""


class RefusedError(ToolcellError):
    """AWS answered with the error that `kind` names."""

    kind = ""


class VMEndedError(ToolcellError):
    """The MicroVM will never serve again."""


def bad_request(message: str) -> ToolcellError:
    return ToolcellError(message, Code.INVALID_PARAMS.value)  # A public code is a plain int.


def bad_server(cause: str) -> ToolcellError:
    return ToolcellError(f"the server broke toolcell's protocol: {cause}")


def missing_feature(feature: str) -> ToolcellError:
    message = f"this server has no {feature}: upgrade toolcell on the server"
    return ToolcellError(message, Code.METHOD_NOT_FOUND.value)


def closed_error() -> ToolcellError:
    return ToolcellError("the sandbox is closed")
