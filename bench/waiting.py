"""What runs that wait for a tool, and idle sessions, cost the broker and another client."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from bench import cpu, report, subjects
from bench.latency import SMALLEST, Setup, measure_in_turns
from toolcell import AsyncSandbox

_PARKED = 200  # So many runs, and as many sessions.
_PARKING_S = 120
_SETTLE_S = 3
_WATCH_S = 10


@contextlib.asynccontextmanager
async def _parked(url: str) -> AsyncIterator[None]:
    """Hold the runs and sessions, and then check that every one of them was there throughout."""
    arrived, released = asyncio.Semaphore(0), asyncio.Event()

    async def tool() -> None:
        arrived.release()
        await released.wait()

    async with AsyncSandbox(url, token=subjects.TOKEN) as box, asyncio.TaskGroup() as group:

        async def waiting_run() -> None:
            assert subjects.printed(await box.run(f"tool()\n{SMALLEST}", [tool])) == "2\n"

        async def idle_session() -> None:
            async with box.session() as session:
                subjects.printed(await session.run("kept = 2"))
                await tool()
                assert subjects.printed(await session.run("print(kept)")) == "2\n"

        async with asyncio.timeout(_PARKING_S):
            for park in [waiting_run, idle_session] * _PARKED:
                group.create_task(park())
                await arrived.acquire()
        yield
        released.set()


async def _share_of_a_core(server: subjects.Server, seconds: float) -> float:
    started, before_s = time.perf_counter(), cpu.used_s([server.process])
    await asyncio.sleep(seconds)
    return (cpu.used_s([server.process]) - before_s) / (time.perf_counter() - started)


async def parked_work(setup: Setup) -> None:
    """The full server takes turns with an empty one, since a machine's speed drifts."""
    rows = []
    for mode, empty in setup.clients.items():
        with contextlib.closing(subjects.Server("--isolation", mode)) as server:
            async with _parked(server.url), subjects.raw_client(server.url) as other:
                await asyncio.sleep(_SETTLE_S)
                share = await _share_of_a_core(server, setup.count(_WATCH_S))
                runners = {"empty": empty.run, "full": other.run}
                samples = await measure_in_turns(runners, SMALLEST, setup.count(200), "2\n")
        empty_ms, full_ms = map(report.p50, samples.values())
        tails_ms = report.p99(samples["empty"]), report.p99(samples["full"])
        rows.append((mode, 100 * share, empty_ms, full_ms, full_ms / empty_ms, *tails_ms))
    header = ["", "broker, % of a core", "p50 when empty, ms", "p50, ms", "ratio"]
    header += ["p99 when empty, ms", "p99, ms"]
    title = f"`print(1+1)` beside {_PARKED} runs that wait for a tool and {_PARKED} idle sessions"
    report.table(title, header, rows)
