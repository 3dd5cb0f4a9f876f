"""What the relay asks its driver to do. The relay itself does no I/O."""

from typing import Literal

from msgspec import Struct

from jsonrpc import Outcome, RpcError

# How a run ends: with the program's own outcome, or with the broker's reason for stopping it.
Verdict = Outcome | RpcError
CallOutcome = Literal["succeeded", "failed", "held", "unlisted", "unanswered"]


class SendToClient(Struct, frozen=True):
    message: bytes


class SendToExecutor(Struct, frozen=True):
    frame: bytes


class FlushOutput(Struct, frozen=True):
    """Stream what the program has printed so far, ahead of the next message."""


class RecordCall(Struct, frozen=True):
    """Log and count a tool call that has ended."""

    tool: str
    outcome: CallOutcome
    args_bytes: int
    result_bytes: int
    wait_s: float


class EndRun(Struct, frozen=True):
    """The relay has closed, or has been interrupted if the run is a session's step."""

    verdict: Verdict


Action = SendToClient | SendToExecutor | FlushOutput | RecordCall | EndRun
