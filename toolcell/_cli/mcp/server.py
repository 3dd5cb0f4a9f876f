"""The MCP server's life: it starts the upstreams, serves on stdio, and stops them on any exit.

The host's handshake is answered at once, while the upstreams are still connecting.
"""

import asyncio
import contextlib
import signal
from collections.abc import AsyncIterator
from typing import Any

import anyio
from mcp import stdio_server
from mcp.server import Server

from toolcell import AsyncSandbox, Http, __version__
from toolcell._cli.mcp.catalog import discover
from toolcell._cli.mcp.config import UpstreamConfigs
from toolcell._cli.mcp.run_python import Folders, RunPython
from toolcell._cli.mcp.upstream import Timeouts


@contextlib.asynccontextmanager
async def open_server(
    box: AsyncSandbox,
    config: UpstreamConfigs,
    timeouts: Timeouts,
    folders: Folders,
    http: Http | None,
) -> AsyncIterator[Server[Any]]:
    """Yield a server that has no transport yet. On exit, end its session and its upstreams."""
    async with anyio.create_task_group() as upstreams:
        catalog = asyncio.create_task(discover(config, timeouts, upstreams))
        handlers = RunPython(box, catalog, folders, http)
        try:
            yield Server(
                "toolcell",
                version=__version__,
                on_list_tools=handlers.list_tools,
                on_call_tool=handlers.call_tool,
            )
        finally:
            catalog.cancel()
            try:
                await handlers.end_session()
            finally:
                upstreams.cancel_scope.cancel()


async def serve(
    box: AsyncSandbox,
    config: UpstreamConfigs,
    timeouts: Timeouts,
    folders: Folders,
    http: Http | None,
) -> None:
    """Serve on stdio until the host closes it, or sends a signal."""
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()
    signals: list[int] = []

    def on_signal(number: int, _: object) -> None:
        signals.append(number)
        loop.call_soon_threadsafe(ended.set)

    async with box, open_server(box, config, timeouts, folders, http) as server:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, on_signal)
        serving = asyncio.create_task(_run_on_stdio(server))
        serving.add_done_callback(lambda _: ended.set())
        await ended.wait()
    if not serving.done():
        # Nothing can cancel the thread that reads stdin, so the signal itself ends the process.
        signal.signal(signals[0], signal.SIG_DFL)
        signal.raise_signal(signals[0])
    await serving


async def _run_on_stdio(server: Server[Any]) -> None:
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())
