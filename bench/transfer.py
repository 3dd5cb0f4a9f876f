"""A large file into the jail and out of it, beside binary messages on a bare WebSocket."""

import asyncio
import contextlib
import io
import time
from typing import Protocol

from websockets.asyncio.client import ClientConnection, connect

from bench import report, subjects
from bench.bare_files import BLOCK, BLOCK_BYTES, BLOCKS, TAIL_BYTES
from bench.latency import IDLE_S, SMALLEST, Setup
from toolcell import AsyncSandbox, AsyncSession

_BARE = "bare WebSocket"
_DISCARDING = "bare WebSocket, to a server that discards it"
_NAME = "large.bin"
_DESCRIBE = f"""\
with open({_NAME!r}, 'rb') as file:
    file.seek(-{TAIL_BYTES}, 2)
    tail = file.read()
    print(file.tell(), tail.hex())
"""
_WRITE = f"""\
import random
block = random.Random(0).randbytes({BLOCK_BYTES})
with open({_NAME!r}, 'wb') as file:
    for _ in range({BLOCKS}):
        file.write(block)
"""
_REMOVE = f"import pathlib\npathlib.Path({_NAME!r}).unlink(missing_ok=True)"


class _Route(Protocol):
    async def clear(self) -> None:
        """Remove the file that the last transfer left, so that the next one is of a new file."""

    async def send(self, content: bytes) -> str:
        """Return the size and the last bytes of what arrived, as a line of text."""

    async def fetch(self) -> bytes: ...


class _BareRoute:
    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def clear(self) -> None:
        """The server keeps no file."""

    async def send(self, content: bytes) -> str:
        for start in range(0, len(content), BLOCK_BYTES):
            await self._connection.send(memoryview(content)[start : start + BLOCK_BYTES])
        await self._connection.send("in")
        return str(await self._connection.recv())

    async def fetch(self) -> bytes:
        await self._connection.send("out")
        content = io.BytesIO()  # Faster than joining a list, which needs the memory twice.
        while isinstance(message := await self._connection.recv(), bytes):
            content.write(message)
        return content.getvalue()


class _ToolcellRoute:
    def __init__(self, runner: AsyncSandbox | AsyncSession) -> None:
        self._runner = runner

    async def clear(self) -> None:
        subjects.printed(await self._runner.run(_REMOVE))

    async def send(self, content: bytes) -> str:
        return subjects.printed(await self._runner.run(_DESCRIBE, files={_NAME: content}))

    async def fetch(self) -> bytes:
        result = await self._runner.run(_WRITE)
        subjects.printed(result)
        return result.files[_NAME]


async def _in_and_out_ms(name: str, route: _Route, content: bytes) -> tuple[float, float]:
    await route.clear()
    await asyncio.sleep(IDLE_S)
    started = time.perf_counter()
    described = await route.send(content)
    in_ms = (time.perf_counter() - started) * 1000
    assert described == f"{len(content)} {content[-TAIL_BYTES:].hex()}\n", (name, described)

    await route.clear()
    await asyncio.sleep(IDLE_S)
    started = time.perf_counter()
    fetched = await route.fetch()
    out_ms = (time.perf_counter() - started) * 1000
    assert fetched == content, (name, len(fetched))
    return in_ms, out_ms


async def large_file(setup: Setup) -> None:
    """The servers are new, so that no other part of the benchmark has raised their peak memory."""
    content = BLOCK * BLOCKS
    async with contextlib.AsyncExitStack() as stack:
        bare_url = stack.enter_context(subjects.bare_server("bare_files.py"))
        routes: dict[str, _Route] = {}
        for name, path in (_BARE, "/"), (_DISCARDING, "/discard"):
            bare = connect(bare_url + path, compression=None, proxy=None)
            routes[name] = _BareRoute(await stack.enter_async_context(bare))
        servers, before_mb = {}, {}
        for mode in setup.servers:
            servers[mode] = server = subjects.Server("--isolation", mode)
            stack.callback(server.close)
            box = await stack.enter_async_context(AsyncSandbox(server.url, token=subjects.TOKEN))
            session = await stack.enter_async_context(box.session())
            for kind, runner in ("fresh run", box), ("session step", session):
                subjects.printed(await runner.run(SMALLEST))
                routes[f"{kind}, {mode}"] = _ToolcellRoute(runner)
            before_mb[mode] = server.peak_mb()

        in_ms: dict[str, list[float]] = {name: [] for name in routes}
        out_ms: dict[str, list[float]] = {name: [] for name in routes}
        for turn in range(-1, setup.count(15)):  # The first turn warms up, unrecorded.
            for name, route in routes.items():
                sent_ms, fetched_ms = await _in_and_out_ms(name, route, content)
                if turn >= 0:
                    in_ms[name].append(sent_ms)
                    out_ms[name].append(fetched_ms)
        after_mb = {mode: server.peak_mb() for mode, server in servers.items()}

    del out_ms[_DISCARDING]  # It sends as the other does.
    report.paired(f"A file of {BLOCKS} MB, in", in_ms, _BARE)
    report.paired(f"A file of {BLOCKS} MB, out", out_ms, _BARE)
    report.table(
        "The broker's peak resident memory over those transfers",
        ["", "before, MB", "after, MB", "growth, MB"],
        [(mode, mb, after_mb[mode], after_mb[mode] - mb) for mode, mb in before_mb.items()],
    )
