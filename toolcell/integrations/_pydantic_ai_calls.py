"""Makes a program's tool calls through pydantic-ai's own tool manager.

No call made here is an approved one. One that needs approval pauses the program, and the agent
then makes it as it would a model's own.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import (
    AgentRunError,
    ApprovalRequired,
    CallDeferred,
    FallbackExceptionGroup,
    RunCancelled,
    ToolFailedError,
    ToolRetryError,
    UserError,
)
from pydantic_ai.messages import ToolCallPart, ToolReturn, UserContent
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_jsonable_python

from toolcell import Call, Defer, Result, RunError, Tool, current_call
from toolcell.integrations._code_mode import call_failed, lax
from toolcell.integrations._pydantic_ai_history import Waiting, error_type, last_response

_MCP_METADATA = frozenset({"meta", "annotations", "task"})


class CallDispatcher:
    """The calls of one attempt at a program."""

    def __init__(self, ctx: RunContext[Any], failures: Mapping[str, str]) -> None:
        """`failures` has the message of each call that was approved, and then failed."""
        assert ctx.tool_manager
        self.made: dict[str, Call] = {}
        self.waiting: dict[str, Waiting] = {}
        self.content: list[UserContent] = []  # What tools have addressed to the model.
        self.fatal: Exception | None = None  # What must end the agent's run.
        self._ctx, self._manager, self._failures = ctx, ctx.tool_manager, failures
        self._counted = ctx.usage.tool_calls  # With our calls that are running.
        self._reserved = _calls_left(ctx)
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._entrance = asyncio.Lock()

    def function(self, name: str) -> Callable[..., Coroutine[Any, Any, object]]:
        async def call_tool(**args: Any) -> object:
            call = current_call()
            assert call
            if call.id in self._failures:
                raise call_failed(self._failures[call.id], error_type(self._ctx.messages, call.id))
            part = ToolCallPart(name, args, call.id)
            async with self._turn(part):
                return await self._call(call, part)

        return call_tool

    async def note_request(self, call: Call) -> None:
        if call.status != "pending":
            self.made[call.id] = call

    def report(self, error: BaseException) -> str:
        """Return what to tell the model about a program that was stopped from outside."""
        cause = RunError("The program was stopped", str(error) or type(error).__name__)
        return Result(status="cancelled", error=cause, calls=list(self.made.values())).text()

    async def _call(self, call: Call, part: ToolCallPart) -> object:
        if self.fatal:
            raise Defer
        try:
            value = await self._dispatch(call, part)
        except (ApprovalRequired, CallDeferred) as deferral:
            shown = part.args_as_dict()
            metadata = to_jsonable_python(
                deferral.metadata, serialize_unknown=True, bytes_mode="base64"
            )
            if isinstance(deferral, CallDeferred):
                self.waiting[call.id] = Waiting(call.tool, shown, deferral.kind, metadata)
                raise Defer from None
            self.made.pop(call.id, None)
            self.waiting[call.id] = Waiting(call.tool, shown, "approval", metadata)
            raise Defer(needs_approval=True) from None
        except Exception as error:
            if call.id in self.made:
                self.made[call.id] = replace(call, status="failed")
            if fatal := ends_run(error):
                self.fatal = self.fatal or fatal
                raise Defer from None  # The program could catch an error, but not a pause.
            if isinstance(error, ToolRetryError | ToolFailedError):
                raise call_failed(str(error), type_name(error)) from error
            raise
        self.made[call.id] = replace(call, status="succeeded")
        if not isinstance(value, ToolReturn):
            return value
        self.content += [value.content] if isinstance(value.content, str) else value.content or []
        return value.return_value

    async def _dispatch(self, call: Call, part: ToolCallPart) -> object:
        validated = await self._manager.validate_tool_call(part)
        if validated.deferral:
            raise validated.deferral
        if validated.validation_error:
            raise validated.validation_error
        if validated.tool and validated.tool.tool_def.defer:
            raise ApprovalRequired if validated.tool.tool_def.kind == "unapproved" else CallDeferred
        if limits := self._ctx.usage_limits:
            count = max(self._counted, self._ctx.usage.tool_calls) + self._reserved + 1
            limits.check_before_tool_call(replace(self._ctx.usage, tool_calls=count))
        self.made[call.id] = replace(call, status="running")
        self._counted += 1
        try:
            return await self._manager.execute_tool_call(validated)
        except Exception:
            self._counted -= 1
            raise

    @contextlib.asynccontextmanager
    async def _turn(self, part: ToolCallPart) -> AsyncIterator[None]:
        """Let calls overlap, except that a sequential tool runs alone."""
        manager = self._manager
        if manager.is_sequential(part) or manager.get_parallel_execution_mode() == "sequential":
            async with self._entrance:
                await self._idle.wait()
                yield
            return
        async with self._entrance:
            self._running += 1
            self._idle.clear()
        try:
            yield
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()


def program_tool(
    name: str, function: Callable[..., Any], schema: dict[str, Any], known: ToolDefinition | None
) -> Tool:
    """`known` is None for a paused program's tool that the agent no longer has."""
    if known is None:
        return Tool(name, function, lax(schema), "")
    returns = _return_schema(known)
    return Tool(name, function, lax(schema), known.description or "", output_schema=returns)


def _return_schema(tool: ToolDefinition) -> dict[str, Any] | None:
    """An MCP server wraps a list or a number as `{"result": ...}`, which pydantic-ai unwraps."""
    schema = tool.return_schema
    is_from_mcp = (tool.metadata or {}).keys() >= _MCP_METADATA
    if not (schema and is_from_mcp and list(schema.get("properties", ())) == ["result"]):
        return schema
    inner = schema["properties"]["result"]
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    return inner | definitions if isinstance(inner, dict) else None


def type_name(error: BaseException) -> str:
    """Name the class of what a tool raised, which pydantic-ai may have wrapped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if not isinstance(error, ToolRetryError | ToolFailedError):
        return type(error).__name__
    if cause := error.__cause__:
        return type_name(cause)
    if isinstance(error, ToolFailedError):
        return "ToolFailed"
    return "ValidationError" if isinstance(error.tool_retry.content, list) else "ModelRetry"


def ends_run(error: Exception) -> Exception | None:
    """Return the exception in `error` with which pydantic-ai ends a run, if there is one."""
    if isinstance(error, RunCancelled):  # In a tool it is a sub-agent's, and only fails the call.
        return None
    if isinstance(error, AgentRunError | UserError | FallbackExceptionGroup):
        return error
    members = error.exceptions if isinstance(error, ExceptionGroup) else ()
    return next(filter(None, map(ends_run, members)), None)


def _calls_left(ctx: RunContext[Any]) -> int:
    """Count this call of `run_python` and the response's later calls, which usage has yet to."""
    response = last_response(ctx.messages)
    calls = response.tool_calls if response else []
    ids = [call.tool_call_id for call in calls]
    later = calls[ids.index(ctx.tool_call_id) + 1 :] if ctx.tool_call_id in ids else []
    return 1 + sum(call.tool_name not in ctx.output_tools for call in later)
