"""Runs a program as a nested agent, which is the one kind of tool that the framework can pause.

The framework shows the interruptions of an `Agent.as_tool` as its parent's, and saves the nested
run in the parent's `RunState`. Here the nested agent's model is the program. When the program
pauses, the model asks for each pending call, of a stand-in that always needs approval and does
nothing. When the framework has answered them all, the model resumes the program with the decisions.

The checkpoint is in the nested run's `tool_input`, so no real model can be sent it.
"""

import asyncio
import base64
import contextvars
import copy
import dataclasses
import secrets
import sys
from collections.abc import Awaitable, Sequence
from typing import Any, TypedDict

from agents import (
    Agent,
    FunctionTool,
    ModelBehaviorError,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    ToolErrorFormatterArgs,
    ToolOutputImage,
    ToolOutputText,
    Usage,
)
from agents import Tool as AgentTool
from agents.tool_context import ToolContext
from openai.types.responses import ResponseOutputMessage, ResponseOutputText

from toolcell import Call, Result, RunError, Tool, ToolcellError
from toolcell.integrations._code_mode import HTTP_TOOL, Runner, call_failed, plots
from toolcell.integrations._openai_agents_calls import (
    Dispatcher,
    LocalModel,
    function_call,
    inner_config,
)
from toolcell.integrations._openai_agents_variables import TOOL_NAME, Store, Variables

Answer = str | list[ToolOutputText | ToolOutputImage]

_INVALID_REQUEST = -32602
_LOST = "The variables and files of earlier runs are gone, so this program started without them."
_SPENT = (
    "This state's program was already resumed, and may have made calls before its run failed. "
    "Start a new run instead of retrying this state."
)
_DONE = ResponseOutputMessage(
    type="message",
    id="done",
    role="assistant",
    status="completed",
    content=[ResponseOutputText(type="output_text", text="Done.", annotations=[])],
)

_current: contextvars.ContextVar["Program"] = contextvars.ContextVar("toolcell_program")


class Pause(TypedDict):
    """What a `RunState` holds of a paused program. Later releases must read it."""

    checkpoint: str  # In base64. Empty once a resume has begun.
    tools: dict[str, dict[str, Any]]  # The schema of each tool that the program was given.
    pending: list[str]
    approved: str  # What a stand-in answers. It is random, so that no rejection can say the same.
    made: str  # The calls so far, for the model, in case the checkpoint cannot be resumed.
    note: str


@dataclasses.dataclass
class Program:
    """One invocation of `run_python`, which starts a program or goes on with a paused one."""

    code: str
    context: ToolContext[Any]
    tools: list[Tool]
    dispatcher: Dispatcher
    runner: Runner
    variables: Variables
    store: Store
    nested: RunContextWrapper[Any] = dataclasses.field(init=False)
    answer: Answer | None = None

    async def run(self, agent_tool: FunctionTool) -> Answer | None:
        """Return the answer for the model, or None if the program is paused."""
        context = copy.copy(self.context)
        context.context = None  # Or a `RunState` would have to save and restore it a second time.
        context.run_config = inner_config(self.context, self._format_rejection)
        token = _current.set(self)
        try:
            await agent_tool.on_invoke_tool(context, '{"input": "Run."}')
        finally:
            _current.reset(token)
        return self.answer

    async def advance(self, items: Sequence[Any]) -> list[Call]:
        """Run until the program ends or pauses, and return the calls that wait."""
        pause: Pause | None = self.nested.tool_input
        state, note = None, pause["note"] if pause else ""
        try:
            if pause:
                result = await self._unless_failed(self._resume(pause, items))
            else:
                state, lost = await self.variables.load(self.context.turn_input, self.store)
                note = _LOST if lost else ""
                result = await self._unless_failed(self.runner.run(self.code, self.tools, state))
        except ToolcellError as error:
            if state and error.code == _INVALID_REQUEST:
                self.variables.forget()  # If it is the state that was refused, it always will be.
            cause = RunError("ToolcellError", str(error))
            text = Result(status="crashed", error=cause, calls=error.calls).text()
            self._finish([note, text, pause["made"] if pause and not error.calls else ""])
            return []
        if result.status == "paused":
            self.nested.tool_input = self._pause(result, note)
            return result.pending
        if result.state is not None:
            await self.variables.save(result.state, self.store)
        images, left_out = await asyncio.to_thread(plots, result)
        self._finish([note, result.text(), left_out], images)
        return []

    async def _resume(self, pause: Pause, items: Sequence[Any]) -> Result:
        # The framework refuses to retry a tool that began and did not end, unless it is an agent.
        if not pause["checkpoint"]:
            raise ModelBehaviorError(_SPENT)
        self.nested.tool_input = {**pause, "checkpoint": ""}
        self.dispatcher.decisions = self.nested
        outputs = {
            item["call_id"]: item["output"]
            for item in items
            if item.get("type") == "function_call_output" and item["call_id"] in pause["pending"]
        }
        approve = [call_id for call_id, text in outputs.items() if text == pause["approved"]]
        deny = {call_id: str(text) for call_id, text in outputs.items() if call_id not in approve}
        # A replay needs the tools that the program had, whichever are enabled now.
        enabled = {tool.name: tool for tool in self.tools}
        self.tools = [
            enabled.get(name) or _disabled(name, schema) for name, schema in pause["tools"].items()
        ]
        checkpoint = base64.b64decode(pause["checkpoint"])
        return await self.runner.resume(checkpoint, self.tools, approve=approve, deny=deny)

    async def _unless_failed(self, running: Awaitable[Result]) -> Result:
        """Stop the program when a tool raises what ends an agent's run, as a tripwire does."""
        task, failure = asyncio.ensure_future(running), self.dispatcher.failure
        either: list[asyncio.Future[Any]] = [task, failure]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if failure.done():
            raise failure.result()
        return task.result()

    def _pause(self, result: Result, note: str) -> Pause:
        assert result.checkpoint
        made = [call for call in result.calls if call.status != "pending"]
        return Pause(
            checkpoint=base64.b64encode(result.checkpoint).decode(),
            tools={tool.name: tool.input_schema for tool in self.tools},
            pending=[call.id for call in result.pending],
            approved=f"Approved ({secrets.token_hex(8)})",
            made=Result(status="crashed", calls=made).text() if made else "",
            note=note,
        )

    def _finish(self, parts: list[str], images: Sequence[bytes] = ()) -> None:
        text = "\n".join(filter(None, [*parts, self.variables.key_line(self.context.turn_input)]))
        urls = [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images]
        pictures = [ToolOutputImage(image_url=url) for url in urls]
        self.answer = [ToolOutputText(text=text), *pictures] if pictures else text

    def _format_rejection(self, args: ToolErrorFormatterArgs[Any]) -> Any:
        config = self.context.run_config
        if config is None or config.tool_error_formatter is None:
            return None
        return config.tool_error_formatter(dataclasses.replace(args, run_context=self.context))


class _ProgramModel(LocalModel, RunHooks[Any]):
    async def on_llm_start(self, context: RunContextWrapper[Any], *args: Any, **_: Any) -> None:
        _current.get().nested = context

    async def get_response(
        self, system_instructions: str | None, input: Any, *args: Any, **kwargs: Any
    ) -> ModelResponse:
        pending = await _current.get().advance(input)
        requests = [function_call(call.id, call.tool, call.args) for call in pending]
        return ModelResponse([*requests] if requests else [_DONE], Usage(), None)


class _ProgramAgent(Agent[Any]):
    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[AgentTool]:
        """Return the stand-ins. `RunState.from_string` asks too, when no program is running."""
        pause: Pause | None = run_context.tool_input
        names = pause["tools"] if pause else [tool.name for tool in _current.get().tools]
        return [_stand_in(name) for name in dict.fromkeys([*names, HTTP_TOOL])]


def program_tool() -> FunctionTool:
    """Return the tool that `Program.run` takes. It holds nothing about any run."""
    model = _ProgramModel()
    return _ProgramAgent(TOOL_NAME, model=model).as_tool(
        TOOL_NAME, "", hooks=model, max_turns=sys.maxsize, failure_error_function=None
    )


def _stand_in(name: str) -> FunctionTool:
    async def approved(context: ToolContext[Any], arguments: str) -> object:
        pause: Pause | None = context.tool_input
        assert pause
        return pause["approved"]

    schema = {"type": "object", "properties": {}}
    return FunctionTool(name, "", schema, approved, strict_json_schema=False, needs_approval=True)


def _disabled(name: str, schema: dict[str, Any]) -> Tool:
    async def refuse(**args: Any) -> None:
        raise call_failed(f"{name} is disabled")

    return Tool(name, refuse, schema)
