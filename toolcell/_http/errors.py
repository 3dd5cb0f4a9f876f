"""Why a request has no response."""

from toolcell._shared.http_messages import ErrorType


class RequestError(Exception):
    """The message is for the model. With `was_answered`, the request has had its effect."""

    def __init__(self, type: ErrorType, message: str, *, was_answered: bool = False) -> None:
        super().__init__(message)
        self.type, self.was_answered = type, was_answered


def refused(message: str) -> RequestError:
    return RequestError("Refused", message)
