"""Throughput, idle cost, start-up time, and how the time grows with the amount of work."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import psutil

from bench import cpu, report, subjects
from bench.latency import SMALLEST, Setup
from toolcell import AsyncSandbox

_Runner = Callable[[str], Awaitable[str]]

_MB = 2**20
_CONNECTIONS = 4
_IDLE_S = 3
_SETTLE_S = 0.5  # For the last executors to be reaped and replaced.


async def _keep_busy(runners: list[_Runner], seconds: float) -> tuple[int, float]:
    """Return the number of runs, and how many that is in a second."""
    started, runs = time.perf_counter(), 0

    async def repeat(run: _Runner) -> None:
        nonlocal runs
        while time.perf_counter() - started < seconds:
            assert await run(SMALLEST) == "2\n"
            runs += 1

    await asyncio.gather(*map(repeat, runners))
    return runs, runs / (time.perf_counter() - started)


async def throughput(setup: Setup) -> None:
    """The baseline runs before and after each mode, since a machine's speed drifts."""
    seconds = setup.count(30)

    async def spawn(code: str) -> str:
        return await asyncio.to_thread(subjects.spawn_per_run, code)

    async def baseline() -> float:
        return (await _keep_busy([spawn] * _CONNECTIONS, seconds / 2))[1]

    rows, cpu_rows, before = [], [], await baseline()
    for mode, server in setup.servers.items():
        async with contextlib.AsyncExitStack() as stack:
            opening = (subjects.raw_client(server.url) for _ in range(_CONNECTIONS))
            clients = [await stack.enter_async_context(client) for client in opening]
            split = cpu.Split(server)
            runs, rate = await _keep_busy([client.run for client in clients], seconds)
            await asyncio.sleep(_SETTLE_S)
            each_ms = [1000 * used_s / runs for used_s in split.seconds()]
        cpu_rows.append((mode, *each_ms, sum(each_ms)))
        after = await baseline()
        rows.append((mode, rate, mean := (before + after) / 2, rate / mean))
        before = after
    report.table(
        f"Runs a second over {_CONNECTIONS} connections, for {seconds} s",
        ["", "toolcell", "spawn per run", "ratio"],
        rows,
    )
    report.table("CPU time for one of those runs, ms", ["", *cpu.Shares._fields, "all"], cpu_rows)


async def footprint(setup: Setup) -> None:
    rows = []
    for mode, server in setup.servers.items():
        await setup.clients[mode].run(SMALLEST)
        await asyncio.sleep(1)
        processes = [server.process, *server.process.children(recursive=True)]
        before_s = cpu.used_s(processes)
        await asyncio.sleep(_IDLE_S)
        idle_ms = (cpu.used_s(processes) - before_s) * 1000
        private: str | float = "needs root"
        with contextlib.suppress(psutil.AccessDenied):
            executors = [p for p in processes if not p.children() and p.num_fds()]
            private = max(p.memory_full_info().uss for p in executors) / _MB
        starts = [await _start_ms(mode) for _ in range(setup.count(10))]
        rows.append(
            (mode, private, server.process.memory_info().rss / _MB, idle_ms, report.p50(starts))
        )
    header = ["", "waiting executor, private MB", "broker, resident MB"]
    header += [f"CPU in {_IDLE_S} idle seconds, ms", "start to first result, ms"]
    report.table("At rest, and starting", header, rows)


async def _start_ms(mode: str) -> float:
    started = time.perf_counter()
    with contextlib.closing(subjects.Server("--isolation", mode)) as server:
        async with subjects.raw_client(server.url) as client:
            await client.run(SMALLEST)
            return (time.perf_counter() - started) * 1000


async def _connections(url: str, count: int) -> None:
    async def one() -> None:
        async with subjects.raw_client(url) as client:
            await client.run(SMALLEST)

    await asyncio.gather(*(one() for _ in range(count)))


async def _calls(url: str, count: int) -> None:
    async with subjects.raw_client(url) as client:
        await client.run(f"for _ in range({count}): tool()")


async def _payload(url: str, megabytes: int) -> None:
    def tool() -> str:
        return "x" * megabytes * _MB

    async with AsyncSandbox(url, token=subjects.TOKEN) as box:
        assert (await box.run("len(tool())", [tool])).value == megabytes * _MB


async def scaling(setup: Setup) -> None:
    rows = []
    for what, work, small in (
        ("connections, a run on each", _connections, 20),
        ("tool calls", _calls, 1000),
        ("MB in a tool's result", _payload, 5),
    ):
        for mode, server in setup.servers.items():
            samples: dict[int, list[float]] = {small: [], 10 * small: []}
            for size in [*samples] * setup.count(5):
                await asyncio.sleep(0.2)
                started = time.perf_counter()
                await work(server.url, size)
                samples[size].append((time.perf_counter() - started) * 1000)
            small_ms, large_ms = map(report.p50, samples.values())
            title = f"{small:,} and {10 * small:,} {what}"
            rows.append((title, mode, small_ms, large_ms, large_ms / small_ms))
    report.table("Ten times the work", ["", "mode", "smaller, ms", "larger, ms", "ratio"], rows)
