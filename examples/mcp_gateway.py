"""Put two MCP servers behind `toolcell mcp`, and combine their tools in one program.

    python examples/mcp_gateway.py

The script plays the host. Given the name of a server, it plays that server.
"""

import asyncio
import json
import sys
import sysconfig
import tempfile
from pathlib import Path

from mcp import Client, StdioServerParameters
from mcp.server import MCPServer

shop, bank = MCPServer("shop"), MCPServer("bank")


@shop.tool()
def revenue() -> dict[str, float]:
    """Return this month's revenue in each currency."""
    return {"EUR": 1200.0, "GBP": 400.0}


@bank.tool()
def quote(currency: str) -> dict[str, float]:
    """Return what one unit of a currency is worth, as `usd`."""
    return {"usd": {"EUR": 1.1, "GBP": 1.25}[currency]}


SERVERS = {"shop": shop, "bank": bank}
PROGRAM = """
total = sum(amount * bank_quote(currency)["usd"] for currency, amount in shop_revenue().items())
print(f"Revenue: {total:.2f} USD")
"""


async def host(config: Path) -> None:
    servers = {name: {"command": sys.executable, "args": [__file__, name]} for name in SERVERS}
    await asyncio.to_thread(config.write_text, json.dumps({"mcpServers": servers}))
    toolcell = StdioServerParameters(
        command=f"{sysconfig.get_path('scripts')}/toolcell", args=["mcp", "--config", str(config)]
    )
    async with Client(toolcell) as client:
        for code in PROGRAM, 'print(f"A year of that: {total * 12:.2f} USD")':
            result = await client.call_tool("run_python", {"code": code})
            print(*(block.text for block in result.content if block.type == "text"))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        SERVERS[sys.argv[1]].run()
    else:
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(host(Path(folder, "servers.json")))
