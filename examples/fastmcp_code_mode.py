"""A FastMCP server in code mode, with toolcell as its sandbox.

python examples/fastmcp_code_mode.py
"""

import asyncio

from fastmcp import Client, FastMCP
from fastmcp.experimental.transforms.code_mode import CodeMode

from toolcell.integrations.fastmcp import ToolcellProvider

server = FastMCP("warehouse", transforms=[CodeMode(sandbox_provider=ToolcellProvider())])
STOCK = {"bolts": 12, "nuts": 340, "washers": 45}


@server.tool
def stock() -> dict[str, int]:
    """Return how many of each item are in stock."""
    return STOCK


@server.tool
def reorder(item: str, count: int) -> None:
    """Add to the stock of an item."""
    STOCK[item] += count


PROGRAM = """
for item, count in (await call_tool("stock", {})).items():
    if count < 100:
        await call_tool("reorder", {"item": item, "count": 100 - count})
return await call_tool("stock", {})
"""


async def main() -> None:
    async with Client(server) as client:
        print((await client.call_tool("execute", {"code": PROGRAM})).data)


if __name__ == "__main__":
    asyncio.run(main())
