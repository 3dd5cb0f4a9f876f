import asyncio
import base64
import contextlib

import pytest
from fastmcp import Client, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.experimental.transforms.code_mode import CodeMode
from fastmcp.server.dependencies import get_context
from pydantic_ai.mcp import MCPToolset

from tests.harness import TOKEN
from tests.integrations.pydantic_ai_shop import Shop
from tests.integrations.test_code_mode import Invoice
from tests.integrations.test_mcp_images import NOISE, opened
from tests.integrations.web_api import KEY
from toolcell import AsyncSandbox
from toolcell.integrations.fastmcp import ToolcellProvider

pytestmark = pytest.mark.anyio


@pytest.fixture
async def provider(server):
    async with AsyncSandbox(server.url, token=TOKEN) as box:
        yield ToolcellProvider(box)


@pytest.fixture
def shop(provider):
    @contextlib.asynccontextmanager
    async def shop(*tools, **options):
        server = FastMCP("shop", transforms=[CodeMode(sandbox_provider=provider, **options)])
        for tool in price, *tools:
            server.tool(tool)
        async with Client(server) as client:
            yield client

    return shop


def price(item: str) -> dict[str, int]:
    """Return the price of an item."""
    if item not in ("tea", "cake"):
        raise ToolError(f"we have no {item}")
    return {"cents": len(item) * 100}


async def execute(client, code):
    return await client.call_tool("execute", {"code": code}, raise_on_error=False)


async def text(client, code):
    return (await execute(client, code)).content[0].text


async def test_client_finds_a_tool_and_chains_calls_of_it(shop):
    code = (
        "import statistics\n"
        "tea = await call_tool('price', {'item': 'tea'})\n"
        "cake = await call_tool(tool_name='price', params={'item': 'cake'})\n"
        "return {'mean': statistics.mean([tea['cents'], cake['cents']])}"
    )
    async with shop() as client:
        assert "price" in (await client.call_tool("search", {"query": "price"})).content[0].text
        assert (await execute(client, code)).data == {"mean": 350}


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("print('noise')\nreturn 0", 0),
        ("[1, 2]", [1, 2]),
        ("print('only this')", "only this\n"),
        ("return complex(1, 2)", "(1+2j)"),
        ("pass", None),
    ],
)
async def test_answer_is_the_value_or_else_the_output(provider, code, answer):
    assert await provider.run(code) == answer


async def test_long_output_keeps_its_ends(provider):
    answer = await provider.run("for n in range(30_000): print(n)")
    assert len(answer) <= 20_000 and answer.startswith("0\n1\n") and answer.endswith("29999")


async def test_inputs_and_any_functions_reach_the_program(provider):
    async def double(n):
        return 2 * n

    functions = {"double": double, "negate": lambda n: -n}
    code = "return await negate(await double(n))"
    assert await provider.run(code, inputs={"n": 4}, external_functions=functions) == -8


async def test_tool_failure_can_be_caught(shop):
    code = "try: await call_tool('price', {'item': 'gin'})\nexcept Exception as e: return str(e)"
    async with shop() as client:
        assert "we have no gin" in await text(client, code)


async def test_failure_shows_the_programs_line_output_and_calls(shop):
    async with shop() as client:
        result = await execute(
            client, "print('hi')\nawait call_tool('price', {'item': 'tea'})\n1/0"
        )
    assert result.is_error
    for part in "hi", "line 3", "ZeroDivisionError", "'price'":
        assert part in result.content[0].text


async def test_programs_share_nothing(shop):
    async with shop() as client:
        await execute(client, "secret = 1\ncall_tool = None")
        assert "NameError" in await text(client, "secret")
        assert "300" in await text(client, "await call_tool('price', {'item': 'tea'})")


async def test_code_modes_limit_on_calls_holds(shop):
    async with shop(max_tool_calls=2) as client:
        code = "for _ in range(3): await call_tool('price', {'item': 'tea'})"
        assert "Tool call limit exceeded" in await text(client, code)


async def test_concurrent_requests_call_tools_together_each_in_its_own_context(shop):
    barrier = asyncio.Barrier(4)

    async def meet() -> dict[str, str]:
        await barrier.wait()
        return {"id": get_context().request_id}

    code = (
        "import asyncio\n"
        "a, b = await asyncio.gather(call_tool('meet', {}), call_tool('meet', {}))\n"
        "return {'ids': sorted({a['id'], b['id']})}"
    )
    async with shop(meet) as client:
        results = await asyncio.gather(execute(client, code), execute(client, code))
    (first,), (second,) = (result.data["ids"] for result in results)
    assert first != second


async def test_cancelling_a_run_cancels_its_tool_call(provider):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def wait():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    run = asyncio.create_task(provider.run("await wait()", external_functions={"wait": wait}))
    await started.wait()
    run.cancel()
    await cancelled.wait()
    assert await provider.run("1") == 1


async def test_plot_follows_the_answer_as_an_image(shop):
    async with shop() as client:
        result = await execute(client, "import matplotlib.pyplot as p\np.plot([1])\nreturn 'done'")
    answer, image = result.content
    assert answer.text == "done"
    assert base64.b64decode(image.data).startswith(b"\x89PNG")


async def test_answer_with_too_many_items_is_abridged_and_says_so(provider):
    answer = await provider.run("{'a': [[]] * 2_100_000}")
    assert isinstance(answer, str) and len(answer) < 100_000
    assert answer.startswith("{'a': [[], ") and "max_answer_items" in answer


async def test_ordinary_rows_count_as_nine_items_each(server):
    code = "[{'a': 1, 'b': 'n', 'c': 1.5, 'd': True}] * "
    async with AsyncSandbox(server.url, token=TOKEN) as box:
        provider = ToolcellProvider(box, max_answer_items=10_000)
        assert len(await provider.run(code + "1000")) == 1000
        assert "over 10000 items" in await provider.run(code + "1200")


@pytest.mark.slow
async def test_fastmcp_scales_a_noisy_plot_and_says_so(server):
    async with AsyncSandbox(server.url, token=TOKEN) as box:
        small, large, note = await ToolcellProvider(box).run(NOISE + "None")
    assert 500_000 < len(small.data) + len(large.data) <= 700_000
    assert note.startswith("Figure 2") and f"shown at {opened(large.data).width} x" in note


def test_pydantic_ai_describes_an_mcp_result_as_it_arrives(box):
    def invoices() -> list[Invoice]:
        return [{"total": 3}]

    server = FastMCP("shop", tools=[invoices])
    shop = Shop(box, toolsets=[MCPToolset(server)], code_mode={"check": True})
    assert shop.run("invoices()[0]['total']").output == "3"
    assert "def invoices() -> list[" in shop.requests[-1][1].function_tools[0].description


async def test_program_reaches_the_api_that_the_description_names(server, api):
    code = (
        "import httpx\n"
        "tea = await call_tool('price', {'item': 'tea'})\n"
        f"return (await httpx.AsyncClient().post('{api.url}/a', json=tea)).text"
    )
    async with AsyncSandbox(server.url, token=TOKEN) as box:
        provider = ToolcellProvider(box, http=api.http())
        mode = CodeMode(sandbox_provider=provider, execute_description=provider.execute_description)
        async with Client(FastMCP("shop", tools=[price], transforms=[mode])) as client:
            shown = {tool.name: tool.description for tool in await client.list_tools()}["execute"]
            told = await text(client, code)
    assert api.sent == ["/a"] and "300" in told
    assert f"127.0.0.1:{api.port}" in shown and KEY not in shown + told


async def test_http_that_needs_approvals_is_refused_at_once(api):
    with pytest.raises(ValueError, match="has no way to ask"):
        ToolcellProvider(http=api.http(needs_approval=True))
