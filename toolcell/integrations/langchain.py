"""toolcell as the code mode of a LangChain agent.

The model gets `run_python`, and its programs call the agent's tools through the agent's own tool
node. Variables are in the agent's state and paused programs in its checkpointer, so one middleware
can serve any number of conversations.
"""

import asyncio
import contextvars
import hashlib
import json
import uuid
from collections.abc import Awaitable, Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, NotRequired, TypeVar, Unpack

from toolcell import AsyncSandbox, Sandbox
from toolcell.integrations._code_mode import HTTP_TOOL, CodeModeOptions, Runner
from toolcell.integrations._extras import needs_extra

with needs_extra("langchain"):
    from langchain.agents import middleware as builtin
    from langchain.agents.middleware.types import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ModelRequest,
        ModelResponse,
        PrivateStateAttr,
    )
    from langchain.tools import ToolRuntime
    from langchain_core.messages import AIMessage, ToolMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langgraph.config import get_config
    from langgraph.types import Command

    from toolcell.integrations._langchain_graph import GraphTask, Middleware, middleware_behind
    from toolcell.integrations._langchain_program import Program
    from toolcell.integrations._langchain_tools import program_tool, steers_agent

__all__ = ["ToolcellMiddleware"]

T = TypeVar("T")

_NAME = "run_python"
_MAX_THREADS = 72  # A program's 64 calls at a time, and writes to the checkpointer.
_SENT_TOGETHER = (
    "Programs that are sent together start from the same variables, and only those of the last one "
    "are kept. Send one at a time if it needs another's."
)
# Their `after_model` and `wrap_model_call` neither check a tool call nor choose among the tools.
_NOT_GUARDS = (
    builtin.ContextEditingMiddleware,
    builtin.ModelCallLimitMiddleware,
    builtin.ModelFallbackMiddleware,
    builtin.ModelRefusalMiddleware,
    builtin.ModelRetryMiddleware,
    builtin.ModelRouterMiddleware,
    builtin.PIIMiddleware,
    builtin.TodoListMiddleware,
)


def _last(old: bytes, new: bytes) -> bytes:
    """Several programs may end in one step. LangGraph applies them in the model's order."""
    return new


class _State(AgentState[Any]):
    """`Command(update=...)` can set even private keys. They are bytes, so that JSON cannot."""

    toolcell_variables: NotRequired[Annotated[bytes, PrivateStateAttr, _last]]
    # JSON for the latest model call: a random `id`, and the `tools` that programs may call.
    toolcell_step: NotRequired[Annotated[bytes, PrivateStateAttr]]


class ToolcellMiddleware(AgentMiddleware[_State, Any, Any]):
    """Pass it as `create_agent(model, tools, middleware=[ToolcellMiddleware()])`."""

    state_schema = _State

    def __init__(
        self,
        sandbox: Sandbox | AsyncSandbox | None = None,
        *,
        tools: Collection[str] | Callable[[BaseTool], bool] | None = None,
        top_level_only: Collection[Middleware] = (),
        **options: Unpack[CodeModeOptions],
    ) -> None:
        """Without `sandbox`, programs run on a local one that the process shares.

        `tools` chooses those that move into the sandbox, by name or with a predicate. The default
        is all that can. `top_level_only` lists middleware whose `after_model` or `wrap_model_call`
        need not apply to a program's calls: any other that would miss them is an error.

        `options` are the limits, `policy`, `tool_style`, `check` and `http` of each program's run,
        and the `max_chars` of the description.
        """
        if isinstance(tools, str):
            raise TypeError(f"tools must be a list of names or a predicate, as in [{tools!r}]")
        self._runner = Runner(sandbox, options)
        self._chosen, self._top_level_only = tools, list(top_level_only)
        self._needs_event_loop = isinstance(sandbox, AsyncSandbox)

        def run_python(
            code: Annotated[str, "The Python program."], runtime: ToolRuntime[Any, Any]
        ) -> Command[Any]:
            """Run a Python program in a sandbox."""
            return self._wait_for(lambda: self._run(code, runtime, blocking=True))

        async def run_python_async(code: str, runtime: ToolRuntime[Any, Any]) -> Command[Any]:
            return await self._run(code, runtime, blocking=False)

        self.tools = [StructuredTool.from_function(run_python, run_python_async, _NAME)]

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ExtendedModelResponse[Any]:
        changed, step = self._wait_for(lambda: self._move_tools(request, handler))
        return ExtendedModelResponse(handler(changed), step)

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ExtendedModelResponse[Any]:
        changed, step = await self._move_tools(request, handler)
        return ExtendedModelResponse(await handler(changed), step)

    async def _move_tools(
        self, request: ModelRequest[Any], handler: object
    ) -> tuple[ModelRequest[Any], Command[Any]]:
        task = GraphTask(get_config())
        self._check_guards(task, handler)
        offered = {tool.name: tool for tool in request.tools if isinstance(tool, BaseTool)}
        moved = {}
        if _NAME in offered:
            moved = {name: tool for name, tool in offered.items() if self._moves(tool, task)}
            stubs = [program_tool(tool, _never_called) for tool in moved.values()]
            description = (await self._runner.definition(stubs))["description"]
            run_python = offered[_NAME].model_copy(update={"description": description})
            others = [
                tool
                for tool in request.tools
                if not isinstance(tool, BaseTool) or tool.name not in (_NAME, *moved)
            ]
            request = request.override(tools=[run_python, *others])
        step = {"id": uuid.uuid4().hex, "tools": list(moved)}
        return request, Command(update={"toolcell_step": json.dumps(step).encode()})

    def _moves(self, tool: BaseTool, task: GraphTask) -> bool:
        registered = task.tool_node.tools_by_name.get(tool.name)
        if not registered or registered.args_schema is not tool.args_schema:
            return False  # Another middleware supplies it for this request.
        limited = [_limited_tool(it) for it in task.after_model if it not in self._top_level_only]
        if tool.name in (_NAME, *limited) or steers_agent(registered):
            return False
        if callable(self._chosen):
            return self._chosen(registered)
        return self._chosen is None or tool.name in self._chosen

    def _check_guards(self, task: GraphTask, handler: object) -> None:
        """Refuse an agent in which a program could get past another middleware."""

        def may_guard(other: Middleware) -> bool:
            return type(other) not in _NOT_GUARDS and other not in self._top_level_only

        for other in filter(may_guard, task.after_model):
            if not (isinstance(other, builtin.HumanInTheLoopMiddleware) or _limited_tool(other)):
                raise ValueError(
                    f"{other.name}.after_model would not see the tool calls that programs make. "
                    "Check them in wrap_tool_call, or if it need not see them, pass that "
                    "middleware in ToolcellMiddleware(top_level_only=[...])"
                )
            if HTTP_TOOL in getattr(other, "interrupt_on", ()) or _limited_tool(other) == HTTP_TOOL:
                raise ValueError(
                    f"{other.name} names {HTTP_TOOL}, but no middleware sees a program's web "
                    "requests. Use Http(needs_approval=...), or the option tool_calls"
                )
        for other in filter(may_guard, middleware_behind(handler)):
            raise ValueError(
                f"{other.name}.wrap_model_call would not see the tools that programs can call. "
                "List it before ToolcellMiddleware, or if it need not see them, pass it in "
                "ToolcellMiddleware(top_level_only=[...])"
            )

    async def _run(
        self, code: str, runtime: ToolRuntime[Any, Any], *, blocking: bool
    ) -> Command[Any]:
        task, state = GraphTask(get_config()), dict(runtime.state)
        variables, stored = _take(state, "toolcell_variables"), _take(state, "toolcell_step")
        step: dict[str, Any] = json.loads(stored) if stored else {"id": task.namespace, "tools": []}
        registered = task.tool_node.tools_by_name
        tools = [registered[name] for name in step["tools"] if name in registered]
        tools = [tool for tool in tools if self._moves(tool, task)]
        key = hashlib.sha256(json.dumps([step["id"], runtime.tool_call_id, code]).encode())
        program = Program(self._runner, task, key.hexdigest()[:32], state, blocking=blocking)
        outcome = await program.run(code, tools, variables)

        text = outcome["text"]
        if _programs_in_last_response(state) > 1:
            text += f"\n{_SENT_TOGETHER}"
        images = [
            {"type": "image", "base64": image, "mime_type": "image/png"}
            for image in outcome["images"]
        ]
        message = ToolMessage(
            [{"type": "text", "text": text}, *images] if images else text,
            tool_call_id=runtime.tool_call_id,
            name=_NAME,
            status="success" if outcome["ok"] else "error",
        )
        update: dict[str, Any] = {"messages": [message]}
        if outcome["variables"] is not None:
            update["toolcell_variables"] = outcome["variables"]
        return Command(update=update)

    def _wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `work` on an event loop of its own, for `invoke` and `stream`."""
        if self._needs_event_loop:
            raise TypeError("an AsyncSandbox needs ainvoke or astream: give invoke a Sandbox")

        async def main() -> T:
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
            return await work()

        def run() -> T:
            with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
                return runner.run(main())

        if not _is_on_event_loop():
            return run()
        with ThreadPoolExecutor(1) as thread:  # As in a notebook.
            return thread.submit(contextvars.copy_context().run, run).result()


async def _never_called(**args: Any) -> Any:
    raise NotImplementedError


def _take(state: dict[str, Any], key: str) -> bytes | None:
    """Remove one of our keys, which a program's tools have no use for, and return its value."""
    value = state.pop(key, None)
    return value if value and isinstance(value, bytes) else None


def _is_on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _limited_tool(other: Middleware) -> str | None:
    return other.tool_name if isinstance(other, builtin.ToolCallLimitMiddleware) else None


def _programs_in_last_response(state: dict[str, Any]) -> int:
    last = next((it for it in reversed(state["messages"]) if isinstance(it, AIMessage)), None)
    return sum(call["name"] == _NAME for call in last.tool_calls) if last else 0
