"""The one exception that the SDK raises of its own accord."""

from toolcell._result import Call

INVALID_PARAMS = -32602


class ToolcellError(Exception):
    """Trouble with the connection, the token or the request. A program's own is in its `Result`.

    `code` is the JSON-RPC error code or the HTTP status, if there was one. `retryable` is true
    when the program did not start and the same request may work later. `calls` lists the tool
    calls of a run that was cut off.
    """

    def __init__(self, message: str, code: int | None = None, retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable
        self.calls: list[Call] = []


class TryAgainError(ToolcellError):
    """The server turned a run away before it started, and another connection may take it."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message, code, retryable=True)


def bad_request(message: str) -> ToolcellError:
    return ToolcellError(message, INVALID_PARAMS)


def bad_server(cause: str) -> ToolcellError:
    return ToolcellError(f"the server broke toolcell's protocol: {cause}")
