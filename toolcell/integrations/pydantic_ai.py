"""toolcell as the code mode of a pydantic-ai agent.

The agent keeps all its tools, and those that move into the sandbox are only hidden from the model.
So a program's call passes every toolset, wrapper and hook that the model's own would.
"""

import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from toolcell import AsyncSandbox, Result, Sandbox, ToolcellError
from toolcell.integrations._code_mode import HTTP_TOOL, CodeModeOptions, Runner, plots
from toolcell.integrations._extras import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic_ai import (
        AbstractToolset,
        CombinedToolset,
        FunctionToolset,
        RunContext,
        exceptions,
    )
    from pydantic_ai.capabilities import (
        AbstractCapability,
        CapabilityOrdering,
        Instrumentation,
        WrapModelRequestHandler,
        WrapToolExecuteHandler,
    )
    from pydantic_ai.messages import BinaryImage, ModelResponse, ToolCallPart, ToolReturnPart
    from pydantic_ai.models import ModelRequestContext
    from pydantic_ai.tools import AgentDepsT, ToolDefinition, ToolSelector, matches_tool_selector

    from toolcell.integrations import _pydantic_ai_history as history
    from toolcell.integrations import _pydantic_ai_requests as requests
    from toolcell.integrations._pydantic_ai_calls import (
        CallDispatcher,
        ends_run,
        program_tool,
        type_name,
    )

__all__ = ["ToolcellCodeMode"]

_TOOLSET_ID = "toolcell"
# Not the program itself: a history that has lost its checkpoint would run that from its start.
_RESUME_CODE = "# The paused program goes on."
_NOT_RUN = "This program was not run, as the one before it had to wait. Send it again if need be."
_NOT_RESUMABLE = "The program cannot go on, as its checkpoint is no longer in the history."
_UNREACHABLE = "Runs Python. Its sandbox cannot be reached at the moment."
# With these a tool or a hook gives its call an outcome, which pydantic-ai records.
_OUTCOMES = (
    exceptions.ApprovalRequired,
    exceptions.CallDeferred,
    exceptions.ModelRetry,
    exceptions.SkipToolExecution,
    exceptions.ToolFailed,
    exceptions.ToolFailedError,
    exceptions.ToolRetryError,
)


class ToolcellCodeMode(AbstractCapability[AgentDepsT]):
    """Pass it as `Agent(model, tools=[...], capabilities=[ToolcellCodeMode()])`."""

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None = None,
        *,
        tools: ToolSelector[AgentDepsT] = "all",
        **options: Unpack[CodeModeOptions],
    ) -> None:
        """Without `sandbox`, programs run in a local one that the process shares.

        `tools` chooses which tools move into the sandbox: a list of names, or a function of the
        `RunContext` and a `ToolDefinition`. The model calls the others itself.

        `options` are the limits, `policy`, `tool_style`, `check` and `http` of each program's run,
        and the `max_chars` of the description.
        """
        super().__init__()
        self._runner, self._selector = Runner(sandbox, options), tools

    @classmethod
    def get_serialization_name(cls) -> None:
        """An agent's spec cannot hold a sandbox."""

    def get_ordering(self) -> CapabilityOrdering:
        """Outermost, so that no other capability takes one of our turns for a model's."""
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    def get_toolset(self) -> AbstractToolset[AgentDepsT]:
        async def run_python(ctx: RunContext[AgentDepsT], code: str) -> object:
            return await self._run_python(ctx, code)

        toolset = FunctionToolset[AgentDepsT](id=_TOOLSET_ID)
        # Sequential, so that each program in a response has the variables of the one before.
        toolset.add_function(run_python, takes_ctx=True, sequential=True)
        return CombinedToolset([toolset, requests.toolset()]) if self._runner.http else toolset

    async def prepare_model_request(
        self, ctx: RunContext[AgentDepsT], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Show the model `run_python` in place of the tools, and none of our turns."""
        parameters = request_context.model_request_parameters
        shown = [it for it in parameters.function_tools if it.toolset_id != requests.TOOLSET_ID]
        if any(it.toolset_id == _TOOLSET_ID for it in shown):
            moved = await self._moved_tools(ctx)
            described = await self._describe(ctx, moved)
            shown = [
                replace(it, **described) if it.toolset_id == _TOOLSET_ID else it
                for it in shown
                if it.name not in moved
            ]
        request_context.model_request_parameters = replace(parameters, function_tools=shown)
        request_context.messages = history.for_model(request_context.messages)
        return request_context

    async def wrap_model_request(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        """Answer in the model's place while a program is paused."""
        holder = history.holder(ctx.messages)
        saved = history.saved_in(holder)
        is_last = holder is history.last_response(ctx.messages)
        if saved.pause and is_last and (turn := _next_turn(ctx, saved.pause)):
            history.save_on(ctx, turn, saved.state, saved.pause)
            if history.turn_of(turn) == "asks":
                history.save_asked(ctx, saved.pause)
            ctx.usage.requests -= 1  # pydantic-ai is about to count one that was never sent.
            return turn
        response = await handler(request_context)
        if holder and saved.state:
            was_trimmed = not history.holder(ctx.messages)
            is_outside_new_messages = saved.run_id == ctx.run_id != holder.run_id
            if was_trimmed or is_outside_new_messages:
                history.save_on(ctx, response, saved.state)
        return response

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        """Make a call that a program waits for only once it is approved."""
        waiting = history.asked(ctx.messages, call.tool_call_id)
        if not waiting:
            return await handler(args)
        if not ctx.tool_call_approved:  # The tool has already been asked, and may have acted.
            if waiting.kind == "approval":
                raise exceptions.ApprovalRequired(waiting.metadata)
            raise exceptions.CallDeferred(waiting.metadata, kind=waiting.kind)
        if call.args_as_dict() != waiting.args and not waiting.is_request:
            history.save_edit(ctx, waiting, call)
        try:
            return await handler(args)
        except Exception as error:
            if not isinstance(error, exceptions.ApprovalRequired | exceptions.CallDeferred):
                history.save_error_type(ctx, call.tool_call_id, type_name(error))
            if isinstance(error, _OUTCOMES) or ends_run(error):
                raise
            # The program gets it as a `ToolError`, as it does from a call that needs no approval.
            raise exceptions.ToolFailed(str(error) or type(error).__name__) from error

    async def _moved_tools(self, ctx: RunContext[AgentDepsT]) -> dict[str, ToolDefinition]:
        return {
            name: it
            for name, it in ctx.tools.items()
            if _can_move(it) and await matches_tool_selector(self._selector, ctx, it)
        }

    async def _describe(
        self, ctx: RunContext[AgentDepsT], moved: Mapping[str, ToolDefinition]
    ) -> dict[str, Any]:
        tools = [
            program_tool(name, _never_called, it.parameters_json_schema, it)
            for name, it in moved.items()
        ]
        try:
            definition = await self._runner.definition(tools)
        except ToolcellError:
            # Once a program has run, the model must hear what it did.
            if history.saved_in(history.holder(ctx.messages)).run_id != ctx.run_id:
                raise
            return {"description": _UNREACHABLE}
        return {
            "description": definition["description"],
            "parameters_json_schema": definition["input_schema"],
        }

    async def _run_python(self, ctx: RunContext[AgentDepsT], code: str) -> object:
        current, holder = history.current(ctx), history.holder(ctx.messages)
        saved = history.saved_in(holder)
        pause = saved.pause if holder is current else None
        if history.turn_of(current) == "resumes":
            if not pause or pause.call_id == ctx.tool_call_id:
                raise exceptions.ToolFailed(_NOT_RESUMABLE)
            schemas = pause.schemas
        elif pause:
            return _NOT_RUN
        else:
            moved = await self._moved_tools(ctx)
            schemas = {name: it.parameters_json_schema for name, it in moved.items()}

        decisions, failures = _decisions(ctx, pause.waiting if pause else {})
        calls = CallDispatcher(ctx, failures)
        known = ctx.tools
        tools = [
            program_tool(name, calls.function(name), schema, known.get(name))
            for name, schema in schemas.items()
        ]
        try:
            if pause:
                result = await self._runner.resume(
                    pause.checkpoint, tools, calls.note_request, **decisions
                )
            else:
                result = await self._runner.run(code, tools, saved.state, calls.note_request)
            if calls.fatal:
                raise calls.fatal
        except BaseException as error:
            history.save(ctx, saved.state)
            if isinstance(error, ToolcellError) and not calls.fatal and (pause or calls.made):
                raise exceptions.ToolFailed(calls.report(error)) from error
            history.save_report(ctx, calls.report(error))
            if calls.fatal and isinstance(error, ToolcellError):
                raise calls.fatal from error
            raise

        calls.waiting |= {
            it.id: requests.waiting(ctx, it) for it in result.pending if it.tool == HTTP_TOOL
        }
        waiting = {it.id: calls.waiting[it.id] for it in result.pending if it.id in calls.waiting}
        if result.status == "paused" and result.checkpoint and waiting:
            pause = history.Pause(ctx.tool_call_id or "", result.checkpoint, schemas, waiting)
            history.save(ctx, saved.state, pause)
        elif result.error and result.error.type == "StateError":
            history.save(ctx, None)  # Kept, it would fail every later program too.
        else:
            history.save(ctx, result.state or saved.state)
        return _for_model(result, calls)


def _can_move(tool: ToolDefinition) -> bool:
    """Leave out the tools that pydantic-ai, a provider or a client must see the model call."""
    return (
        tool.kind in ("function", "unapproved")
        and tool.toolset_id not in (_TOOLSET_ID, requests.TOOLSET_ID)
        and not (tool.tool_kind or tool.defer_loading or tool.unless_native or tool.with_native)
    )


def _next_turn(ctx: RunContext[Any], pause: history.Pause) -> ModelResponse | None:
    """Return the turn that takes a paused program further, unless it has been abandoned."""
    answers = [it for it in ctx.messages[-1].parts if isinstance(it, ToolReturnPart)]
    last = history.last_response(ctx.messages)
    if not last or not answers or any(it.outcome == "interrupted" for it in answers):
        return None
    if history.turn_of(last) == "asks":
        names = (name for name, it in ctx.tools.items() if it.toolset_id == _TOOLSET_ID)
        if name := next(names, None):
            call = ToolCallPart(name, {"code": _RESUME_CODE}, uuid.uuid4().hex)
            return history.new_turn("resumes", [call], last, pause)
    elif any(call.tool_call_id == pause.call_id for call in last.tool_calls):
        calls = [ToolCallPart(it.tool, it.args, id) for id, it in pause.waiting.items()]
        return history.new_turn("asks", calls, last, pause)
    return None


def _decisions(
    ctx: RunContext[Any], waiting: Mapping[str, history.Waiting]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the arguments for `resume`, and by call id the errors of approved calls."""
    to_send: list[str] = []
    results: dict[str, object] = {}
    denials: dict[str, str] = {}
    failures: dict[str, str] = {}
    for id, part in history.outcomes(ctx.messages, waiting).items():
        if waiting[id].is_request:
            if part.outcome == "success" and history.is_approved(ctx.messages, id):
                to_send.append(id)
            else:
                denials[id] = part.model_response_str(wrap_if_error=False)
        elif part.outcome == "success":
            results[id] = part.content
        elif part.outcome in ("failed", "retried") and waiting[id].kind == "approval":
            failures[id] = part.model_response_str(wrap_if_error=False)
        else:
            denials[id] = part.model_response_str(wrap_if_error=False)
    return {"results": results, "deny": denials, "approve": [*failures, *to_send]}, failures


def _for_model(result: Result, calls: CallDispatcher) -> object:
    # A paused program draws its plots again when it is resumed.
    images, note = ([], "") if result.status == "paused" else plots(result)
    text = "\n".join(filter(None, [result.text(), note]))
    attached = [*calls.content, *(BinaryImage(it, media_type="image/png") for it in images)]
    return [text, *attached] if attached else text


def _never_called(**_: Any) -> Any:
    raise NotImplementedError
