"""What a server costs to keep and to start, and how it behaves as the work grows."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable

import psutil

from bench import report, subjects
from bench.latency import SMALLEST, Field
from toolcell import AsyncSandbox

_MB = 2**20
_CONNECTIONS = 4
_IDLE_S = 3


async def _rate(runners: list[Callable[[], Awaitable[str]]], seconds: float) -> float:
    started, runs = time.perf_counter(), 0

    async def keep_busy(run: Callable[[], Awaitable[str]]) -> None:
        nonlocal runs
        while time.perf_counter() - started < seconds:
            assert await run() == "2\n"
            runs += 1

    await asyncio.gather(*map(keep_busy, runners))
    return runs / (time.perf_counter() - started)


async def throughput(field: Field) -> None:
    """The baseline runs before and after each mode, since a machine's speed drifts."""
    seconds = field.count(30)
    spawn = functools.partial(asyncio.to_thread, subjects.spawn_per_run, SMALLEST)
    baseline = functools.partial(_rate, [spawn] * _CONNECTIONS, seconds / 2)
    rows, before = [], await baseline()
    for mode, server in field.servers.items():
        async with contextlib.AsyncExitStack() as stack:
            opening = (subjects.wire(server.url) for _ in range(_CONNECTIONS))
            wires = [await stack.enter_async_context(wire) for wire in opening]
            rate = await _rate([functools.partial(wire.run, SMALLEST) for wire in wires], seconds)
        after = await baseline()
        rows.append((mode, rate, mean := (before + after) / 2, rate / mean))
        before = after
    report.table(
        f"Runs a second over {_CONNECTIONS} connections, for {seconds} s",
        ["", "toolcell", "spawn per run", "ratio"],
        rows,
    )


async def footprint(field: Field) -> None:
    rows = []
    for mode, server in field.servers.items():
        await field.wires[mode].run(SMALLEST)
        await asyncio.sleep(1)
        family = [server.process, *server.process.children(recursive=True)]
        before_s = _cpu_s(family)
        await asyncio.sleep(_IDLE_S)
        idle_ms = (_cpu_s(family) - before_s) * 1000
        private: str | float = "needs root"
        with contextlib.suppress(psutil.AccessDenied):
            private = max(p.memory_full_info().uss for p in family if not p.children()) / _MB
        starts = [await _start_ms(mode) for _ in range(field.count(10))]
        rows.append(
            (mode, private, server.process.memory_info().rss / _MB, idle_ms, report.p50(starts))
        )
    header = ["", "waiting executor, private MB", "broker, resident MB"]
    header += [f"CPU in {_IDLE_S} idle seconds, ms", "start to first result, ms"]
    report.table("At rest, and starting", header, rows)


def _cpu_s(processes: list[psutil.Process]) -> float:
    """By each process's CPU clock, which counts nanoseconds where /proc counts ticks."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


async def _start_ms(mode: str) -> float:
    started = time.perf_counter()
    with contextlib.closing(subjects.Server("--isolation", mode)) as server:
        async with subjects.wire(server.url) as wire:
            await wire.run(SMALLEST)
            return (time.perf_counter() - started) * 1000


async def _connections(url: str, count: int) -> None:
    async def one() -> None:
        async with subjects.wire(url) as wire:
            await wire.run(SMALLEST)

    await asyncio.gather(*(one() for _ in range(count)))


async def _calls(url: str, count: int) -> None:
    async with subjects.wire(url) as wire:
        await wire.run(f"for _ in range({count}): tool()")


async def _payload(url: str, megabytes: int) -> None:
    def tool() -> str:
        return "x" * megabytes * _MB

    async with AsyncSandbox(url, token=subjects.TOKEN) as box:
        assert (await box.run("len(tool())", [tool])).value == megabytes * _MB


async def scaling(field: Field) -> None:
    rows = []
    for what, work, small in (
        ("connections, a run on each", _connections, 20),
        ("tool calls", _calls, 1000),
        ("MB in a tool's result", _payload, 5),
    ):
        for mode, server in field.servers.items():
            samples: dict[int, list[float]] = {small: [], 10 * small: []}
            for size in [*samples] * field.count(5):
                await asyncio.sleep(0.2)
                started = time.perf_counter()
                await work(server.url, size)
                samples[size].append((time.perf_counter() - started) * 1000)
            less, more = map(report.p50, samples.values())
            rows.append((f"{small:,} and {10 * small:,} {what}", mode, less, more, more / less))
    report.table("Ten times the work", ["", "mode", "smaller, ms", "larger, ms", "ratio"], rows)
