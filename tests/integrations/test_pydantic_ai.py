"""Tools, variables and plots in a pydantic-ai agent."""

import asyncio
import datetime
import json
import subprocess
import sys

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
    UsageLimits,
    capture_run_messages,
)
from pydantic_ai.capabilities import Hooks, ProcessHistory
from pydantic_ai.exceptions import ToolRetriesExceeded, UsageLimitExceeded
from pydantic_ai.messages import BinaryImage, ModelResponse, TextPart, sanitize_messages
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from tests.harness import ROOT, TOKEN
from tests.integrations.pydantic_ai_shop import NEXT, Shop, shown, stored
from toolcell import AsyncSandbox, Sandbox, ToolcellError
from toolcell.integrations.pydantic_ai import ToolcellCodeMode


class Order(BaseModel):
    day: datetime.date
    total: float


def get_orders(since: datetime.date) -> list[Order]:
    """Return the orders from a day onwards."""
    return [Order(day=since + datetime.timedelta(1), total=12.5)]


def whoami(ctx: RunContext[str]) -> str:
    return ctx.deps


def offered(shop):
    return {tool.name: tool for tool in shop.requests[-1][1].function_tools}


def test_model_sees_one_tool_that_describes_the_others(box):
    shop = Shop(box, get_orders)
    assert shop.run("get_orders('2026-03-01')").output == "[{'day': '2026-03-02', 'total': 12.5}]"
    (tool,) = offered(shop).values()
    assert (tool.name, tool.parameters_json_schema["required"]) == ("run_python", ["code"])
    assert "def get_orders(since: str) -> list[Order]:" in tool.description
    assert "def refund(order: int, amount: int) -> str:" in tool.description


@pytest.mark.parametrize("moved", [["refund"], lambda ctx, tool: tool.name != "whoami"])
def test_tool_that_is_not_chosen_stays_outside(box, moved):
    shop = Shop(box, whoami, moved=moved)
    inside, outside = shop.run(f"whoami(){NEXT}!whoami", deps="ann").output.split(NEXT)
    assert "NameError" in inside and outside == "ann"
    assert offered(shop).keys() == {"whoami", "run_python"}


def test_tool_gets_the_context_which_a_program_cannot_set(box):
    shop = Shop(box, whoami)
    assert shop.run("whoami()", deps="ann").output == "'ann'"
    assert "ToolError" in shop.run("whoami(ctx={'deps': 'bob'})", deps="ann").output
    assert "ToolError" in shop.run("call_tool('whoami', {'ctx': 'bob'})", deps="ann").output


def test_arguments_are_validated(box):
    def positive(ctx, count: int):
        if count < 0:
            raise ModelRetry("No negative counts")

    def order(count: int) -> int:
        return count

    shop = Shop(box, Tool(order, args_validator=positive))
    assert "valid integer" in shop.run("order('many')").output
    assert "No negative counts" in shop.run("order(-1)").output


def test_hooks_see_and_change_inner_calls(box):
    hooks, seen = Hooks(), []

    @hooks.on.before_tool_execute
    async def cap(ctx, *, call, tool_def, args):
        seen.append(call.tool_name)
        return args | {"amount": 5} if call.tool_name == "refund" else args

    shop = Shop(box, capabilities=[hooks])
    shop.run("refund(1, 50)")
    assert (seen, shop.paid) == (["run_python", "refund"], [(1, 5)])


def test_prepare_function_hides_a_tool_from_the_program(box):
    async def for_ann(ctx, tool_def):
        return tool_def if ctx.deps == "ann" else None

    shop = Shop(box, Tool(whoami, prepare=for_ann))
    assert shop.run("whoami()", deps="ann").output == "'ann'"
    assert "ToolError" in shop.run("call_tool('whoami', {})", deps="bob").output
    assert "whoami" not in offered(shop)["run_python"].description


def test_tools_of_toolsets_and_of_a_fastmcp_client_work(box):
    # scripts/test-lowest runs the other tests before it installs FastMCP.
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    upstream = StdioTransport(sys.executable, ["-c", MCP_SERVER], keep_alive=False)
    toolsets = [
        FunctionToolset([whoami]).prefixed("my"),
        MCPToolset(upstream).approval_required(lambda ctx, tool, args: args["a"] > 10),
    ]
    shop = Shop(box, toolsets=toolsets)

    async def converse():
        async with shop.agent:
            paused = await shop.agent.run("my_whoami(), add(1, 2), add(20, 1) + 1", deps="ann")
            assert shown(paused) == [("add", {"a": 20, "b": 1})]
            results = paused.output.build_results(approve_all=True)
            return await shop.agent.run(
                message_history=stored(paused), deferred_tool_results=results, deps="ann"
            )

    assert asyncio.run(converse()).output == "('ann', 3, 22)"


MCP_SERVER = """
from mcp.server import MCPServer
server = MCPServer("sums", log_level="ERROR")
@server.tool()
def add(a: int, b: int) -> int:
    return a + b
server.run()
"""


def test_tool_failure_can_be_caught_and_counts_as_a_retry(box):
    def flaky() -> None:
        raise ModelRetry("Try later")

    def broken() -> None:
        raise ValueError("No such order")

    caught = "try: {}()\nexcept ToolError as error: print(error)"
    shop = Shop(box, flaky, broken)
    assert shop.run(caught.format("flaky")).output == "Try later"
    assert shop.run(caught.format("broken")).output == "No such order"
    with pytest.raises(ToolRetriesExceeded):
        Shop(box, Tool(flaky, max_retries=0)).run(caught.format("flaky"))


@pytest.mark.parametrize(
    "code",
    [
        "for n in range(9):\n try: refund(n, 1)\n except BaseException: pass",
        "import asyncio\nawait asyncio.gather(*(refund(n, 1) for n in range(9)))",
    ],
    ids=["caught", "together"],
)
def test_usage_limit_ends_the_run_and_the_model_later_hears_what_was_paid(box, code):
    shop = Shop(box)
    with capture_run_messages() as messages, pytest.raises(UsageLimitExceeded):
        shop.run(code, usage_limits=UsageLimits(tool_calls_limit=3))
    assert len(shop.paid) == 2  # With `run_python` itself, that is three calls.
    shop.agent.run_sync("1", message_history=messages)
    told = shop.requests[-1][0][2].parts[0].content
    assert all(f"refund(order={order}, amount=1): succeeded" in told for order, _ in shop.paid)


def test_exception_that_ends_a_run_is_found_in_a_group(box):
    def delegate() -> None:
        raise ExceptionGroup("tasks", [ValueError(), UsageLimitExceeded("too many")])

    shop = Shop(box, delegate)
    with pytest.raises(UsageLimitExceeded):
        shop.run("try: delegate()\nfinally: refund(1, 1)")
    assert shop.paid == []


def test_calls_overlap_unless_a_tool_is_sequential(box):
    barrier, running = asyncio.Barrier(3), []

    async def meet() -> None:
        await barrier.wait()

    async def alone() -> int:
        running.append(None)
        await asyncio.sleep(0.01)
        count = len(running)
        running.pop()
        return count

    shop = Shop(box, meet, Tool(alone, sequential=True))
    code = "import asyncio\nawait asyncio.gather(meet(), meet(), meet(), alone(), alone(), alone())"
    assert shop.run(code).output == "[None, None, None, 1, 1, 1]"


def test_variables_last_within_a_response_and_across_runs(box):
    shop = Shop(box)
    first = shop.run(f"x = 1{NEXT}x += 1{NEXT}x")
    assert first.output.split(NEXT)[-1] == "2"
    assert shop.run("x + 1", after=first).output == "3"
    assert shop.agent.run_sync("x + 2", conversation=first.conversation).output == "4"
    assert "NameError" in shop.run("x").output


def test_variables_last_when_a_stream_has_text_before_its_program(box):
    async def stream(messages, info):
        yield "Let me see."
        args = json.dumps({"code": messages[-1].parts[-1].content})
        yield {1: DeltaToolCall("run_python", args, tool_call_id="always the same")}

    agent = Agent(FunctionModel(stream_function=stream), capabilities=[ToolcellCodeMode(box)])

    async def converse():
        history = []
        for code in "x = 1", "x += 1", "x += 1", "x":
            async with agent.run_stream(code, message_history=history) as result:
                await result.get_output()
            history = stored(result)
        return history[-1].parts[0].content

    assert asyncio.run(converse()) == "3"


def test_runs_from_one_history_do_not_see_each_other(box):
    shop = Shop(box)
    history = shop.run("x = 1").all_messages()
    for _ in range(2):
        assert shop.agent.run_sync("x += 1\nx", message_history=history).output == "2"


def test_concurrent_conversations_of_one_agent_stay_apart(server):
    barrier = asyncio.Barrier(3)

    async def meet() -> None:
        await barrier.wait()

    async def converse(agent, user):
        first = await agent.run("me = whoami(); meet()", deps=user)
        return (await agent.run("meet(); me", message_history=stored(first))).output

    async def main():
        async with AsyncSandbox(server.url, token=TOKEN) as box:
            agent = Shop(box, whoami, meet).agent
            return await asyncio.gather(*(converse(agent, user) for user in "abc"))

    assert asyncio.run(main()) == ["'a'", "'b'", "'c'"]


def test_history_holds_one_copy_of_the_variables(box):
    shop = Shop(box)
    result = shop.run("import random; data = random.randbytes(300_000)")
    size = len(result.all_messages_json())
    for _ in range(3):
        result = shop.run(f"n = 1{NEXT}len(data)", after=result)
    assert result.output.endswith("300000")
    assert 300_000 < size < len(result.all_messages_json()) < size * 1.2


def test_variables_outlast_a_trimmed_history(box):
    def last_turn(messages):
        return messages[-1:] if messages[-1].parts[-1].part_kind == "user-prompt" else messages

    shop = Shop(box, capabilities=[ProcessHistory(last_turn)])
    assert shop.run("x", after=shop.run("x = 7")).output == "7"


def test_variables_outlast_a_program_that_is_killed(box):
    shop = Shop(box)
    assert shop.run(f"x = 7{NEXT}import os; os.abort(){NEXT}x").output.endswith(f"{NEXT}7")


def test_damaged_variables_fail_only_one_program(box):
    shop = Shop(box)
    history = stored(shop.run("x = 7"))
    history[1].metadata["__pydantic_ai__"]["toolcell_saved"] = '{"state": "AAAA"}'
    first, second = shop.agent.run_sync(f"1{NEXT}2", message_history=history).output.split(NEXT)
    assert "StateError" in first and second == "2"


def test_variables_are_not_taken_from_a_browser(box):
    shop = Shop(box)
    with pytest.warns(UserWarning, match="metadata was dropped"):
        history = sanitize_messages(stored(shop.run("x = 7")))
    assert "NameError" in shop.agent.run_sync("x", message_history=history).output


def test_plots_and_a_tools_content_reach_the_model(box):
    def lookup() -> ToolReturn:
        return ToolReturn(5, content="The figures are provisional.")

    shop = Shop(box, lookup)
    shop.run("import matplotlib.pyplot as plt\nplt.plot([1, 2])\nprint(lookup() + 1)")
    text, content, image = shop.requests[-1][0][-1].parts[0].content
    assert text.startswith("6\n") and content == "The figures are provisional."
    assert isinstance(image, BinaryImage) and image.data.startswith(b"\x89PNG")


def test_sandbox_that_refuses_us_raises_before_the_model_is_asked(server):
    with Sandbox(server.url, token="wrong" * 8) as box, pytest.raises(ToolcellError):
        (shop := Shop(box)).run("1")
    assert shop.requests == []


def test_agent_without_the_capability_can_take_over_a_history(box):
    other = Agent(FunctionModel(lambda messages, info: ModelResponse([TextPart("Hello")])))
    shop = Shop(box)
    between = other.run_sync("Hi", message_history=stored(shop.run("x = 7")))
    assert shop.run("x", after=between).output == "7"


@pytest.mark.slow
def test_example_pauses_and_finishes():
    command = [sys.executable, ROOT / "examples" / "pydantic_ai_agent.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "Paid 20 USD for order 1",
        "Approving refund {'order': 2, 'amount': 900}",
        "Paid 900 USD for order 2",
        "Refunded 920 USD in all",
    ]
