"""The response to `execute`, built by the broker and sure to fit one message."""

from msgspec import UNSET, Raw, UnsetType, structs

import jsonrpc
from broker.protocol import ExecuteResult, KillData, Usage
from broker.runs.actions import Verdict
from broker.runs.output import Output, Printed, clip
from jsonrpc import Id, Outcome, ProgramError, RpcError

_SMALL_VALUE_SHARE = 16  # Dropping a value this much smaller than a message would gain little.


def build(
    id: Id,
    verdict: Verdict,
    run_id: str,
    usage: Usage,
    output: Output,
    max_bytes: int,
    session_alive: bool | UnsetType,
) -> bytes:
    """If it is too large, the value is dropped first, and then the middle of each text."""
    value = jsonrpc.encode(verdict.value) if isinstance(verdict, Outcome) else b"null"
    text_bytes, note = max_bytes, ""
    while True:
        printed = output.printed(text_bytes)
        printed = printed._replace(stderr=printed.stderr + note)
        if isinstance(verdict, RpcError):
            data = KillData(
                limit=verdict.limit or UNSET,
                run_id=run_id,
                usage=usage,
                session_alive=session_alive,
                **printed._asdict(),
            )
            message = jsonrpc.error(id, verdict.code, verdict.message, data)
        else:
            result = _result(verdict, run_id, usage, printed, value, text_bytes)
            message = jsonrpc.result(id, structs.replace(result, session_alive=session_alive))
        if len(message) <= max_bytes:
            return message
        if len(value) > max_bytes // _SMALL_VALUE_SHARE:
            value, note = b"null", "The value is left out: it does not fit (--max-message-bytes).\n"
        else:
            text_bytes = int(text_bytes * min(0.9, max_bytes / len(message)))


def _result(
    outcome: Outcome, run_id: str, usage: Usage, printed: Printed, value: bytes, text_bytes: int
) -> ExecuteResult:
    def clipped(text: str) -> str:
        return clip(text.encode(), text_bytes)

    error = outcome.error
    if error:
        error = ProgramError(
            error.type, clipped(error.message), error.line, clipped(error.traceback)
        )
    return ExecuteResult(
        status="error" if error else "completed",
        run_id=run_id,
        usage=usage,
        stdout=printed.stdout,
        stderr=printed.stderr,
        truncated=printed.truncated,
        value=Raw(value),
        repr=outcome.repr and clipped(outcome.repr),
        error=error or UNSET,
    )
