"""Code mode for the OpenAI Agents SDK: `Agent(..., tools=code_mode([...]))`.

The model gets `run_python`, whose programs call the agent's tools. The tools run in this process,
through the framework's own `Runner`, and a call that needs approval interrupts the agent's run.
"""

import copy
import dataclasses
import json
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Unpack

from toolcell import AsyncSandbox, Sandbox, ToolcellError
from toolcell.integrations._code_mode import CodeModeOptions, Runner
from toolcell.integrations._extras import needs_extra

with needs_extra("openai-agents"):
    from agents import (
        AgentBase,
        FunctionTool,
        RunContextWrapper,
        RunHooks,
        Tool,
        ToolOriginType,
        Trace,
        UserError,
        get_current_trace,
    )
    from agents.mcp import MCPServer
    from agents.tool_context import ToolContext

    from toolcell.integrations._openai_agents_calls import Dispatcher, is_enabled, origin
    from toolcell.integrations._openai_agents_program import Answer, Program, program_tool
    from toolcell.integrations._openai_agents_schemas import describe
    from toolcell.integrations._openai_agents_variables import (
        TOOL_NAME,
        MemoryStore,
        Store,
        Variables,
    )

__all__ = ["code_mode"]

_RESERVED_NAMES = ("call_tool", "ToolError")
_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The Python program."}},
    "required": ["code"],
    "additionalProperties": False,
}
_PLAIN_DESCRIPTION = "Run a Python program in a sandbox."
_RULES = (
    "\n\nA program can call no other tools than these: call any others that you have directly. "
    "A call that needs a person's approval waits for it, and raises ToolError if it is denied."
)
_BEHIND_A_PAUSE = (
    "This program was not run, because the one before it had to wait for an approval. "
    "Send it again if you still need it."
)

_default_store = MemoryStore()


def code_mode(
    tools: Iterable[Tool] = (),
    *,
    sandbox: Sandbox | AsyncSandbox | None = None,
    select: Collection[str] | Callable[[FunctionTool], bool] | None = None,
    mcp_servers: Sequence[MCPServer] = (),
    hooks: RunHooks[Any] | None = None,
    store: Store | None = None,
    **options: Unpack[CodeModeOptions],
) -> list[Tool]:
    """Return `run_python`, and those of `tools` that stay outside it.

    `select` chooses the tools that move into the sandbox, by name or with a predicate. By default
    all do that can. So do all the tools of `mcp_servers`.

    `hooks` are told of the calls that programs make, since the framework does not let a tool reach
    the hooks that `Runner.run` was given. `store` holds variables between a conversation's turns.

    `options` are the limits, `policy`, `tool_style`, `check` and `http` of each program's run,
    and the `max_chars` of the description.
    """
    tools = list(tools)
    if any(tool.name == TOOL_NAME for tool in tools):
        raise UserError(f"code_mode adds a tool named {TOOL_NAME}: rename yours")
    inside = [tool for tool in tools if isinstance(tool, FunctionTool) and _can_move(tool)]
    if callable(select):
        inside = [tool for tool in inside if select(tool)]
    elif select is not None:
        names = {select} if isinstance(select, str) else set(select)
        if unknown := names - {tool.name for tool in inside}:
            raise UserError(f"select names no tool that a program can call: {sorted(unknown)}")
        inside = [tool for tool in inside if tool.name in names]
    runner = Runner(sandbox, options, added_chars=len(_RULES))
    run_python = _RunPython(
        inside, mcp_servers, runner, hooks, _default_store if store is None else store
    )
    return [run_python, *(tool for tool in tools if not any(tool is it for it in inside))]


def _can_move(tool: FunctionTool) -> bool:
    return (
        origin(tool) is not ToolOriginType.AGENT_AS_TOOL  # Its run may pause half-way.
        and not tool.defer_loading
        and tool.qualified_name == tool.name
        and (tool.allowed_callers is None or "direct" in tool.allowed_callers)
        and tool.name not in _RESERVED_NAMES
    )


class _RunPython(FunctionTool):
    """The tool of the nested agent that runs programs, with its own schema and description."""

    def __init__(
        self,
        tools: Sequence[FunctionTool],
        servers: Sequence[MCPServer],
        runner: Runner,
        hooks: RunHooks[Any] | None,
        store: Store,
    ) -> None:
        self._tools, self._servers, self._runner = tools, servers, runner
        self._hooks, self._store = hooks, store
        self._descriptions: weakref.WeakKeyDictionary[Trace, str] = weakref.WeakKeyDictionary()
        self._program_tool = tool = program_tool()
        fields = {field.name: getattr(tool, field.name) for field in dataclasses.fields(tool)}
        fields |= {"description": _PLAIN_DESCRIPTION, "params_json_schema": _SCHEMA}
        fields |= {"on_invoke_tool": self._invoke, "is_enabled": self._prepare}
        super().__init__(**fields)

    @property
    def description(self) -> str:
        """Runs share this object, and each may have other tools. Its trace tells which asks."""
        trace = get_current_trace()
        return (trace and self._descriptions.get(trace)) or self._plain_description

    @description.setter
    def description(self, text: str) -> None:
        self._plain_description = text

    async def _prepare(self, context: RunContextWrapper[Any], agent: AgentBase[Any]) -> bool:
        """As `is_enabled`, this gets the run's own wrapper before each request and each call."""
        Variables.attach(context)
        if trace := get_current_trace():
            tools = [describe(tool, _never_called) for tool in await self._enabled(context, agent)]
            try:
                definition = await self._runner.definition(tools)
            except ToolcellError:
                if trace not in self._descriptions:
                    raise
                # The sandbox has gone during the run. The model must still hear what was done.
            else:
                self._descriptions[trace] = definition["description"] + _RULES
        return True

    async def _enabled(
        self, context: RunContextWrapper[Any], agent: AgentBase[Any]
    ) -> list[FunctionTool]:
        tools = [tool for tool in self._tools if await is_enabled(tool, context, agent)]
        if self._servers:
            agent = copy.copy(agent)
            agent.mcp_servers = list(self._servers)
            tools += [
                it for it in await agent.get_mcp_tools(context) if isinstance(it, FunctionTool)
            ]
        return tools

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Answer | None:
        if (code := _code(arguments)) is None:
            return f'{TOOL_NAME} takes one argument: {{"code": "the program"}}'
        assert context.agent
        variables = Variables.of(context)
        async with variables.lock:  # Each program of a response starts from the one before it.
            if variables.paused_call_id not in (None, context.tool_call_id):
                return _BEHIND_A_PAUSE
            dispatcher = Dispatcher(context, self._hooks)
            tools = [dispatcher.tool(tool) for tool in await self._enabled(context, context.agent)]
            program = Program(
                code, context, tools, dispatcher, self._runner, variables, self._store
            )
            answer = await program.run(self._program_tool)
            variables.paused_call_id = context.tool_call_id if answer is None else None
            return answer


def _code(arguments: str) -> str | None:
    try:
        code = json.loads(arguments)["code"]
    except (ValueError, TypeError, KeyError):
        return None
    return code if isinstance(code, str) else None


async def _never_called(**args: Any) -> None:
    raise NotImplementedError
