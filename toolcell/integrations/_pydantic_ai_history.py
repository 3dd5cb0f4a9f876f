"""What the pydantic-ai adapter keeps in a message history, and what the model sees of it.

A program that pauses adds two turns that no model wrote. The first asks for the calls that wait, as
ordinary tool calls, and the second resumes the program with their outcomes:

    response  run_python(code)           request  "The program is paused at ..."
    response  refund(...), refund(...)   request  each call's result or denial      (asks)
    response  run_python(...)            request  the program's result              (resumes)

The model is sent only its own call, with the last result. Variables and checkpoints are in the part
of a message's metadata that pydantic-ai never sends to a browser and never accepts from one.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec
from pydantic_ai import RunContext
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolCallPart,
    ToolReturnPart,
)

from toolcell import Call
from toolcell.integrations._code_mode import HTTP_TOOL

_SERVER_ONLY = "__pydantic_ai__"
_SAVED = "toolcell_saved"  # A `Saved` as JSON text, whose keys no database can reorder.
_TURN = "toolcell_turn"  # On a turn that no model wrote: "asks" or "resumes".
_PROGRAM = "toolcell_program"  # On such a turn: the id of the model's own call.
_ASKED = "toolcell_asked"  # On the request before a turn of "asks": its calls, by id.
_REPORTS = "toolcell_reports"  # By call id: what a program had done when the agent's run ended.
_EDITS = "toolcell_edits"  # By call id: a note that it was approved with other arguments.
_ERROR_TYPES = "toolcell_error_types"  # By call id: the class of what an approved call raised.
_APPROVALS = "toolcell_approvals"  # Its keys are the ids of the web requests that were approved.
_MAX_OUTCOME_CHARS = 200

Turn = Literal["asks", "resumes"]


class Waiting(msgspec.Struct, frozen=True):
    """A program's call that needs an approval or a result."""

    tool: str
    args: dict[str, Any]
    kind: Literal["approval", "external", "question"]
    metadata: dict[str, Any] | None
    is_request: bool = False  # A web request, which the program makes and the agent does not.


class Pause(msgspec.Struct, frozen=True):
    call_id: str  # Of the call of `run_python` that ended in this pause.
    checkpoint: bytes
    schemas: dict[str, dict[str, Any]]  # The program's tools. The agent's may change meanwhile.
    waiting: dict[str, Waiting]


class Saved(msgspec.Struct, frozen=True):
    run_id: str | None = None  # Of the agent's run that wrote it.
    state: bytes | None = None
    pause: Pause | None = None


def last_response(messages: Sequence[ModelMessage]) -> ModelResponse | None:
    return next((it for it in reversed(messages) if isinstance(it, ModelResponse)), None)


def current(ctx: RunContext[Any]) -> ModelMessage:
    """Return the response whose call is running, or else the request that it answers.

    `run_stream` runs the calls that follow a final text before their response joins the history.
    """
    for message in reversed(ctx.messages):
        if isinstance(message, ModelResponse):
            if _has_call(message, ctx.tool_call_id):
                return message
            break
        if outcomes([message], [ctx.tool_call_id or ""]):  # A model may use an id again.
            break
    return ctx.messages[-1]


def holder(messages: Sequence[ModelMessage]) -> ModelMessage | None:
    """Return the message that holds the latest `Saved`."""
    return next((it for it in reversed(messages) if _SAVED in _entries(it)), None)


def saved_in(message: ModelMessage | None) -> Saved:
    text = _entries(message).get(_SAVED)
    return msgspec.json.decode(text, type=Saved) if text else Saved()


def asked(messages: Sequence[ModelMessage], call_id: str) -> Waiting | None:
    """Return the call with this id, if it is one that our latest turn of "asks" is for."""
    request = next((it for it in reversed(messages) if _ASKED in _entries(it)), None)
    calls = _entries(request).get(_ASKED, {})
    return msgspec.convert(calls[call_id], Waiting) if call_id in calls else None


def turn_of(message: ModelMessage | None) -> Turn | None:
    turn: Turn | None = _entries(message).get(_TURN)
    return turn


def save(ctx: RunContext[Any], state: bytes | None, pause: Pause | None = None) -> None:
    """Put these on the current message, in place of any earlier ones."""
    _drop_saved(ctx)
    _update(ctx, current(ctx), {_SAVED: _encode(Saved(ctx.run_id, state, pause))})


def save_on(
    ctx: RunContext[Any], response: ModelResponse, state: bytes | None, pause: Pause | None = None
) -> None:
    """As `save`, for a response that is about to join the history."""
    _drop_saved(ctx)
    response.metadata = _metadata(response, {_SAVED: _encode(Saved(ctx.run_id, state, pause))})


def save_asked(ctx: RunContext[Any], pause: Pause) -> None:
    """Not on the turn itself, which under `run_stream` may join the history after its calls run."""
    _update(ctx, ctx.messages[-1], {_ASKED: msgspec.to_builtins(pause.waiting)})


def save_report(ctx: RunContext[Any], report: str) -> None:
    """Keep what to tell the model about a call that will have no result of its own."""
    _save_for_call(ctx, _REPORTS, ctx.tool_call_id, report)


def save_edit(ctx: RunContext[Any], asked: Waiting, call: ToolCallPart) -> None:
    """The checkpoint has the program's arguments, so the model must be told the real ones."""
    old, new = (Call(asked.tool, args, "pending") for args in (asked.args, call.args_as_dict()))
    note = f"{old} was changed when it was approved, to {new}."
    _save_for_call(ctx, _EDITS, call.tool_call_id, note)


def save_error_type(ctx: RunContext[Any], call_id: str, name: str) -> None:
    """The call's result has only the message."""
    _save_for_call(ctx, _ERROR_TYPES, call_id, name)


def error_type(messages: Sequence[ModelMessage], call_id: str) -> str:
    names = (_entries(it).get(_ERROR_TYPES, {}).get(call_id) for it in reversed(messages))
    return next(filter(None, names), "")


def save_approval(ctx: RunContext[Any]) -> None:
    """A successful result would not show one, since a hook can give that in a tool's place."""
    _save_for_call(ctx, _APPROVALS, ctx.tool_call_id, "")


def is_approved(messages: Sequence[ModelMessage], call_id: str) -> bool:
    return any(call_id in _entries(it).get(_APPROVALS, ()) for it in messages)


def new_turn(
    turn: Turn, calls: Sequence[ToolCallPart], after: ModelResponse, pause: Pause
) -> ModelResponse:
    program = _entries(after).get(_PROGRAM, pause.call_id)
    metadata = {_SERVER_ONLY: {_TURN: turn, _PROGRAM: program}}
    return ModelResponse(calls, model_name="toolcell", metadata=metadata)


def outcomes(messages: Sequence[ModelMessage], ids: Collection[str]) -> dict[str, ToolReturnPart]:
    return {
        part.tool_call_id: part
        for message in messages
        for part in message.parts
        if isinstance(part, ToolReturnPart) and part.tool_call_id in ids
    }


def for_model(messages: Sequence[ModelMessage]) -> list[ModelMessage]:
    """Return the history with each program as one call and one result, and nothing saved."""
    shown: list[ModelMessage] = []
    hidden: ModelResponse | None = None
    reports: dict[str, str] = {}
    edits: dict[str, str] = {}  # Those of the latest program.
    for stored in messages:
        message, entries = stored, _entries(stored)
        if isinstance(stored, ModelResponse) and not turn_of(stored):
            edits = {}
        edits |= entries.get(_EDITS, {})
        if private := entries.keys() & {_SAVED, _ASKED, _REPORTS, _EDITS, _ERROR_TYPES, _APPROVALS}:
            message = replace(stored, metadata=_metadata(stored, dict.fromkeys(private)))
        if isinstance(message, ModelRequest):
            request = _with_reports(message, reports) if reports else message
            if hidden:
                _fold(shown, hidden, request, edits)
            else:
                shown.append(request)
            continue
        reports = entries.get(_REPORTS, {})
        # If the model's own call has been trimmed away, only our turns can say what was done.
        hidden = message if _has_call(last_response(shown), entries.get(_PROGRAM)) else None
        if not hidden:
            shown.append(message)
    return [_with_valid_names(message) for message in shown]


def _with_valid_names(message: Any) -> Any:
    """Providers refuse a dot in a tool's name, even in an earlier turn."""
    parts = list(message.parts)
    for index, part in enumerate(parts):
        if isinstance(part, ToolCallPart | ToolReturnPart) and HTTP_TOOL in part.tool_name:
            parts[index] = replace(part, tool_name=part.tool_name.replace(".", "_"))
            message = replace(message, parts=parts)
    return message


def _has_call(response: ModelResponse | None, call_id: str | None) -> bool:
    return bool(call_id and response and call_id in (it.tool_call_id for it in response.tool_calls))


def _fold(
    shown: list[ModelMessage], turn: ModelResponse, request: ModelRequest, edits: dict[str, str]
) -> None:
    """Merge the request that answers one of our turns into those that answer the model's."""
    parts: list[ModelRequestPart] = []
    while shown and isinstance(earlier := shown[-1], ModelRequest):
        parts[:0] = earlier.parts
        shown.pop()
    program = _entries(turn)[_PROGRAM]
    calls = {call.tool_call_id: call for call in turn.tool_calls}
    for part in request.parts:
        if not isinstance(part, ToolReturnPart) or part.tool_call_id not in calls:
            parts.append(part)
            continue
        for index, result in enumerate(parts):
            if isinstance(result, ToolReturnPart) and result.tool_call_id == program:
                parts[index] = _updated(result, turn, calls[part.tool_call_id], part, edits)
    shown.append(replace(request, parts=parts))


def _updated(
    result: ToolReturnPart,
    turn: ModelResponse,
    call: ToolCallPart,
    answer: ToolReturnPart,
    edits: dict[str, str],
) -> ToolReturnPart:
    """Return a program's result so far. Unless it has gone on, that lists all that was done."""
    text, *attached = result.content_items()
    if turn_of(turn) == "asks":
        outcome = "succeeded" if answer.outcome == "success" else answer.outcome
        detail = answer.model_response_str(wrap_if_error=False)[:_MAX_OUTCOME_CHARS]
        named = Call(call.tool_name, call.args_as_dict(), "pending")
        text = f"{text}\nSince then, {named}: {outcome} ({detail})"
        if call.tool_call_id in edits:
            text = f"{text}\n{edits[call.tool_call_id]}"
    elif answer.outcome == "success":
        text, *more = answer.content_items() or [""]
        text = "\n".join([str(text), *edits.values()]) if edits else text
        attached += more
    else:
        text = f"{text}\n{answer.model_response_str(wrap_if_error=False)}"
    return _with_content(result, [text, *attached] if attached else text)


def _with_reports(request: ModelRequest, reports: dict[str, str]) -> ModelRequest:
    parts = [
        _with_content(part, reports[part.tool_call_id])
        if isinstance(part, ToolReturnPart) and part.tool_call_id in reports
        else part
        for part in request.parts
    ]
    return replace(request, parts=parts)


def _with_content(part: ToolReturnPart, content: Any) -> ToolReturnPart:
    return replace(part, content=content)


def _encode(saved: Saved) -> str:
    return msgspec.json.encode(saved).decode()


def _entries(message: ModelMessage | None) -> dict[str, Any]:
    return message.metadata.get(_SERVER_ONLY, {}) if message and message.metadata else {}


def _metadata(message: ModelMessage, changes: dict[str, Any]) -> dict[str, Any] | None:
    """Return the message's metadata with these entries set, or removed where they are None."""
    merged = _entries(message) | changes
    entries = {key: it for key, it in merged.items() if it is not None or key not in changes}
    others = {key: it for key, it in (message.metadata or {}).items() if key != _SERVER_ONLY}
    return others | {_SERVER_ONLY: entries} if entries else others or None


def _save_for_call(ctx: RunContext[Any], key: str, call_id: str | None, text: str) -> None:
    message = current(ctx)
    _update(ctx, message, {key: {**_entries(message).get(key, {}), call_id: text}})


def _drop_saved(ctx: RunContext[Any]) -> None:
    while message := holder(ctx.messages):
        _update(ctx, message, {_SAVED: None})


def _update(ctx: RunContext[Any], message: ModelMessage, changes: dict[str, Any]) -> None:
    if message.run_id == ctx.run_id:
        message.metadata = _metadata(message, changes)
    else:  # It is the caller's, who may start other runs from it.
        index = next(index for index, it in enumerate(ctx.messages) if it is message)
        ctx.messages[index] = replace(message, metadata=_metadata(message, changes))
