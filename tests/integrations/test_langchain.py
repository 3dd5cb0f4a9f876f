import asyncio
import base64
import sys
import warnings
from typing import Annotated

import pytest
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
    after_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.tools import InjectedState, InjectedStore, InjectedToolArg, ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from tests.harness import TOKEN
from tests.integrations.langchain_agents import Chat, replies, script, thread
from toolcell import AsyncSandbox
from toolcell.integrations.langchain import ToolcellMiddleware

both_ways = pytest.mark.parametrize("method", ["invoke", "ainvoke"])

MCP_SERVER = '''
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def stock(item: str) -> dict[str, int]:
    """Count an item."""
    return {item: 7}

@server.tool()
def zip_code() -> str:
    return "12345"

@server.tool()
def sizes() -> list[int]:
    return [40]

server.run()
'''


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def zip_code() -> str:
    """Return the zip code."""
    return "12345"


@both_ways
def test_model_sees_one_tool_whose_programs_call_the_others(box, method):
    def orders() -> list[dict[str, int]]:
        """List the orders."""
        return [{"id": 1}]

    chat = Chat([add, zip_code, orders], [ToolcellMiddleware(box)], method)
    assert chat.run("add(1, 2), zip_code(), orders()").text == "(3, '12345', [{'id': 1}])"
    (shown,) = chat.model.tools.values()
    assert (shown["name"], list(shown["parameters"]["properties"])) == ("run_python", ["code"])
    assert "def add(a: int, b: int) -> int:" in shown["description"]


@pytest.mark.parametrize("chosen", [["add"], lambda tool: tool.name == "add"])
def test_tools_that_are_not_chosen_stay_outside(box, chosen):
    chat = Chat([add, zip_code], [ToolcellMiddleware(box, tools=chosen)])
    assert "NameError" in chat.run("zip_code()").text
    assert list(chat.model.tools) == ["run_python", "zip_code"]
    assert chat.output["messages"][-2].status == "error"


@both_ways
def test_injected_arguments_come_from_the_agent_alone(box, method):
    @tool
    def whoami(
        runtime: ToolRuntime[dict],
        state: Annotated[dict, InjectedState],
        store: Annotated[InMemoryStore, InjectedStore],
        role: Annotated[str, InjectedToolArg] = "guest",
    ) -> dict:
        """Describe the user."""
        plan = store.get(("plans",), runtime.context["user"]).value
        return plan | {"role": role, "state": list(state)}

    store = InMemoryStore()
    store.put(("plans",), "ann", {"plan": "pro"})
    chat = Chat([whoami], [ToolcellMiddleware(box)], method, store=store)
    chat.run("call_tool('whoami', {'role': 'admin'})", "whoami()", context={"user": "ann"})
    refused, answer = replies(chat.output)
    assert "has no argument 'role'" in refused
    assert answer == "{'plan': 'pro', 'role': 'guest', 'state': ['messages']}"
    assert "def whoami()" in chat.model.tools["run_python"]["description"]


def test_bad_argument_and_exception_are_tool_errors(box):
    def fail() -> str:
        """Fail."""
        raise RuntimeError("out of stock")

    chat = Chat([add, fail], [ToolcellMiddleware(box)]).run("add('one', 2)", "fail()")
    invalid, failed = replies(chat.output)
    assert "ToolError" in invalid and "a: Input should be a valid integer" in invalid
    assert "ToolError: out of stock" in failed


@pytest.mark.parametrize("order", [1, -1])
def test_callbacks_and_other_middleware_apply_in_either_order(box, order):
    started = {}

    class Watcher(BaseCallbackHandler):
        def on_tool_start(self, serialized, text, *, run_id, parent_run_id, **more):
            started[serialized["name"]] = run_id, parent_run_id

    @wrap_tool_call
    def block(request, handler):
        if request.tool_call["name"] == "zip_code":
            return ToolMessage("Blocked", tool_call_id=request.tool_call["id"], status="error")
        return handler(request)

    def email() -> str:
        """Return the address."""
        return "ann@example.com"

    redact = PIIMiddleware("email", apply_to_tool_results=True)
    chat = Chat([email, zip_code], [block, redact, ToolcellMiddleware(box)][::order])
    chat.config["callbacks"] = [Watcher()]
    text = chat.run("print(email().split('@'))\nzip_code()").text
    assert "['[REDACTED_EMAIL]']" in text and "ToolError: Blocked" in text
    assert list(started) == ["run_python", "email"]
    assert started["email"][1] == started["run_python"][0]


def test_tools_of_a_fastmcp_client_work_with_an_async_sandbox(server, tmp_path):
    with warnings.catch_warnings(action="ignore"):  # It is in beta.
        from langchain.mcp import MCPAdapter
    config = {"mcpServers": {"shop": {"command": sys.executable, "args": ["-c", MCP_SERVER]}}}

    async def main():
        async with MCPAdapter(config) as adapter, AsyncSandbox(server.url, token=TOKEN) as box:
            chat = Chat(await adapter.list_tools(), [ToolcellMiddleware(box)])
            steps = script("stock('bolt'), zip_code(), sizes()", "stock(5)")
            return replies(await chat.agent.ainvoke(steps, chat.config))

    answer, refused = asyncio.run(main())
    assert answer == "({'bolt': 7}, '12345', [40])"
    assert "ToolError" in refused and "valid string" in refused


def test_streams_carry_the_result_and_what_tools_write(box):
    def work(runtime: ToolRuntime) -> str:
        """Work."""
        runtime.stream_writer("half-way")
        return "finished"

    agent, modes = Chat([work], [ToolcellMiddleware(box)]).agent, ["custom", "messages"]

    async def main():
        parts = [it async for it in agent.astream(script("work()"), thread(), stream_mode=modes)]
        blocking = list(agent.stream(script("work()"), thread(), stream_mode=modes))
        return parts, blocking

    for parts in asyncio.run(main()):
        shown = [part if mode == "custom" else part[0].text for mode, part in parts]
        assert shown == ["", "half-way", "'finished'", "Done"]


def test_variables_last_between_steps_and_with_a_checkpointer_between_turns(box):
    chat = Chat([], [ToolcellMiddleware(box)])
    assert chat.run("x = 1", "x += 1\n1 / 0", "x").text == "2"
    assert chat.run("x").text == "2"
    chat = Chat([], [ToolcellMiddleware(box)], checkpointer=None)
    assert chat.run("x = 1", "x").text == "1"
    assert "NameError" in chat.run("x").text


def test_concurrent_conversations_of_one_agent_share_nothing(box):
    barrier = asyncio.Barrier(3)

    async def whoami(runtime: ToolRuntime[str]) -> str:
        """Name the user."""
        await barrier.wait()
        return runtime.context

    agent = Chat([whoami], [ToolcellMiddleware(box)]).agent
    steps = "users = [*globals().get('users', []), await whoami()]", "users"

    async def main():
        runs = (agent.ainvoke(script(*steps), thread(), context=user) for user in "abc")
        return [replies(output)[-1] for output in await asyncio.gather(*runs)]

    assert asyncio.run(main()) == ["['a']", "['b']", "['c']"]


def test_programs_sent_together_keep_the_variables_of_the_last(box):
    chat = Chat([], [ToolcellMiddleware(box)]).run("x = 1", ["x += 1\nx", "x += 10\nx"], "x")
    _, first, second, after = replies(chat.output)
    assert (first.split()[0], second.split()[0], after) == ("2", "11", "11")
    assert "only those of the last one" in first


def test_variables_are_not_output_and_cannot_be_input(box):
    chat = Chat([], [ToolcellMiddleware(box)]).run("secret = 1")
    assert list(chat.output) == ["messages"]
    stored = chat.agent.get_state(chat.config).values
    chat.config = thread()
    assert "NameError" in chat.send(stored | script("secret")).text


def test_json_in_a_command_cannot_offer_a_hidden_tool(box):
    chat = Chat([add], [hide_add, ToolcellMiddleware(box)], interrupt_before=["tools"])
    forged = {"toolcell_step": '{"id": "1", "tools": ["add"]}', "toolcell_variables": "text"}
    assert "NameError" in chat.run("add(1, 2)").send(Command(update=forged)).text


def test_plot_reaches_the_model_as_an_image(box):
    chat = Chat([], [ToolcellMiddleware(box)])
    chat.run("import matplotlib.pyplot as plt\nplt.plot([1, 2]);")
    text, image = chat.model.seen[-1].content_blocks
    assert "Figures drawn: 1" in text["text"]
    assert (image["type"], image["mime_type"]) == ("image", "image/png")
    assert base64.b64decode(image["base64"]).startswith(b"\x89PNG")


def test_tools_that_steer_the_agent_or_have_a_limit_stay_outside(box):
    others = [
        ToolCallLimitMiddleware(tool_name="zip_code", run_limit=1),
        TodoListMiddleware(),
        ModelCallLimitMiddleware(run_limit=5),
        ModelRetryMiddleware(),
    ]
    finish = tool("finish", return_direct=True)(zip_code)
    chat = Chat([add, zip_code, finish], [ToolcellMiddleware(box), *others])
    assert "ToolError" in chat.run("call_tool('zip_code', {})").text
    assert set(chat.model.tools) == {"run_python", "zip_code", "finish", "write_todos"}


def test_undeclared_command_stops_the_agent(box):
    made = []

    def hand_off(runtime: ToolRuntime):
        """Hand off."""
        made.append(1)
        message = ToolMessage("ok", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message], "owner": "billing"})

    code = "for _ in range(3):\n    try: hand_off()\n    except ToolError: pass"
    with pytest.raises(TypeError, match=r"hand_off .* Leave it out"):
        Chat([hand_off], [ToolcellMiddleware(box)]).run(code)
    assert made == [1]


def test_program_that_a_middleware_tries_again_does_not_repeat_its_calls(box):
    paid = []

    def pay(order: int):
        """Pay."""
        paid.append(order)

    def hand_off(runtime: ToolRuntime):
        """Hand off."""
        message = ToolMessage("ok", tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message], "owner": "billing"})

    middleware = [ToolRetryMiddleware(initial_delay=0), ToolcellMiddleware(box)]
    chat = Chat([pay, hand_off], middleware, checkpointer=None)
    assert "pay(order=1): succeeded" in chat.run("pay(1)\nhand_off()").text
    assert paid == [1]
    chat.run("pay(1)\nhand_off()")
    assert paid == [1, 1]


@after_model
def check_calls(state, runtime):
    return None


@wrap_model_call
def hide_add(request, handler):
    return handler(request.override(tools=[it for it in request.tools if it.name != "add"]))


@pytest.mark.parametrize("guard", [check_calls, hide_add, ToolCallLimitMiddleware(run_limit=5)])
def test_guard_that_would_miss_a_programs_calls_is_an_error(box, guard):
    others = [ModelRetryMiddleware(), guard, PIIMiddleware("email")]
    with pytest.raises(ValueError, match=f"{guard.name}.* would not see"):
        Chat([add], [ToolcellMiddleware(box), *others]).run("add(1, 2)")
    chat = Chat([add], [ToolcellMiddleware(box, top_level_only=[guard]), *others])
    assert chat.run("add(1, 2)").text == "3"


def test_tool_that_earlier_middleware_hides_cannot_be_called(box):
    chat = Chat([add, zip_code], [hide_add, ToolcellMiddleware(box)])
    assert "ToolError" in chat.run("call_tool('add', {'a': 1, 'b': 2})").text
    assert "def add" not in chat.model.tools["run_python"]["description"]
