"""Latency. The subjects take turns, so that a change in the machine's speed affects them all."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping

import pydantic_monty

from bench import report, subjects
from bench.subjects import RawClient, Server
from toolcell import AsyncSandbox, Sandbox

Subject = Callable[..., str | Awaitable[str]]

SMALLEST = "print(1+1)"
IDLE_S = 0.05
_WARM_UP_TURNS = 3
_CALLS = 500
_GROUP_BY = """\
import pandas
frame = pandas.DataFrame({'key': [n % 10 for n in range(1000)], 'amount': range(1000)})
print(frame.groupby('key')['amount'].sum().max())
"""
_LOOP = """\
total = 0
for n in range(1_000_000):
    total += n * n % 7
print(total)
"""
_LINES = "for n in range(100_000):\n    print('line', n)\n"


@dataclasses.dataclass(frozen=True)
class Setup:
    """The servers and connections that stay open while the benchmark runs."""

    servers: Mapping[str, Server]  # By isolation mode.
    clients: Mapping[str, RawClient]
    echo: RawClient
    monty: pydantic_monty.Monty
    effort: float

    def count(self, usual: int) -> int:
        """Scale a number of samples by `--effort`."""
        return max(2, round(usual * self.effort))

    @property
    def toolcell(self) -> dict[str, Subject]:
        return {f"toolcell, {mode}": client.run for mode, client in self.clients.items()}

    @property
    def interpreters(self) -> dict[str, Subject]:
        return {
            "Monty": functools.partial(subjects.monty, self.monty),
            "smolagents": subjects.smolagents,
        }


async def _awaited(result: str | Awaitable[str]) -> str:
    return await result if inspect.isawaitable(result) else result


async def measure_in_turns(
    runners: Mapping[str, Subject], code: str, turns: int, expected_end: str
) -> dict[str, list[float]]:
    """Time `code` on each runner in turn, after a pause. Negative turns warm up, unrecorded."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for turn in range(-min(_WARM_UP_TURNS, turns), turns):
        for name, run in runners.items():
            await asyncio.sleep(IDLE_S)
            started = time.perf_counter()
            printed = await _awaited(run(code))
            elapsed_ms = (time.perf_counter() - started) * 1000
            expected = code if name == "echo" else expected_end
            assert printed.endswith(expected), (name, printed[-200:])
            if turn >= 0:
                samples[name].append(elapsed_ms)
    return samples


async def smallest_program(setup: Setup) -> report.Samples:
    runners: dict[str, Subject] = {"echo": setup.echo.echo, **setup.toolcell, **setup.interpreters}
    runners |= {"CPython, new process": subjects.cpython, "spawn per run": subjects.spawn_per_run}
    samples = await measure_in_turns(runners, SMALLEST, setup.count(200), "2\n")
    report.latencies("`print(1+1)` after 50 ms idle", samples, "echo")
    return samples


async def sdk(setup: Setup) -> None:
    mode, server = next(iter(setup.servers.items()))

    def tool() -> None: ...

    with Sandbox(server.url, token=subjects.TOKEN) as box:
        async with AsyncSandbox(server.url, token=subjects.TOKEN) as async_box:

            async def run_async(code: str) -> str:
                return (await async_box.run(code, [tool])).stdout

            runners: dict[str, Subject] = {
                "raw client": setup.clients[mode].run,
                "`AsyncSandbox`": run_async,
                "`Sandbox`": lambda code: box.run(code, [tool]).stdout,
            }
            samples = await measure_in_turns(runners, SMALLEST, setup.count(200), "2\n")
    raw_ms = report.p50(samples["raw client"])
    report.table(
        f"What the SDK adds to that, in {mode} mode",
        ["", "p50, ms", "p99, ms", "added to p50, ms"],
        [
            (name, report.p50(s), report.p99(s), report.p50(s) - raw_ms)
            for name, s in samples.items()
        ],
    )


async def rehearsal(setup: Setup) -> None:
    mode, client = next(iter(setup.clients.items()))
    script = subjects.HERE / "without_rehearsal.py"
    with contextlib.closing(Server("--isolation", mode, script=script)) as server:
        async with subjects.raw_client(server.url) as without:
            runners: dict[str, Subject] = {"with": client.run, "without": without.run}
            samples = await measure_in_turns(runners, SMALLEST, setup.count(200), "2\n")
    report.latencies(f"The same with and without the rehearsal, in {mode} mode", samples, "with")


async def tool_call(setup: Setup) -> None:
    """Measure the time between the arrivals of consecutive tool calls."""

    async def echoes(code: str, tool: subjects.Tool) -> str:
        for _ in range(_CALLS):
            tool()
            await setup.echo.echo(code)
        return ""

    runners: dict[str, Subject] = {"echo": echoes, **setup.toolcell, **setup.interpreters}
    samples: dict[str, list[float]] = {name: [] for name in runners}
    arrivals: list[float] = []
    for _, (name, run) in itertools.product(range(setup.count(20)), runners.items()):
        await asyncio.sleep(IDLE_S)
        arrivals.clear()
        code = f"for _ in range({_CALLS}):\n    tool()"
        await _awaited(run(code, lambda: arrivals.append(time.perf_counter())))
        assert len(arrivals) == _CALLS, name
        samples[name] += [(b - a) * 1000 for a, b in itertools.pairwise(arrivals)]
    report.latencies("One tool call, back to back", samples, "echo")


async def group_by(setup: Setup) -> None:
    async with contextlib.AsyncExitStack() as stack:
        runners: dict[str, Subject] = {"CPython, new process": subjects.cpython}
        for mode in setup.servers:
            server = Server("--isolation", mode, "--preload", "pandas")
            stack.callback(server.close)
            client = await stack.enter_async_context(subjects.raw_client(server.url))
            runners[f"toolcell, {mode}"] = client.run
        samples = await measure_in_turns(runners, _GROUP_BY, setup.count(40), "50400\n")
    cold_ms = report.p50(samples["CPython, new process"])
    report.table(
        "A pandas group-by, with `--preload pandas`",
        ["", "p50, ms", "p99, ms", "times faster"],
        [
            (name, report.p50(s), report.p99(s), cold_ms / report.p50(s))
            for name, s in samples.items()
        ],
    )


async def heavy_programs(setup: Setup) -> None:
    """toolcell's time is from request to response. CPython's leaves out its start and exit."""
    for title, code, expected_end in (
        ("A CPU-bound loop", _LOOP, "1999998\n"),
        ("Printing 100,000 lines", _LINES, "line 99999\n"),
    ):
        timed = f"import sys, time\nt = time.perf_counter()\n{code}"
        timed += "sys.stdout.flush()\nprint(time.perf_counter() - t)"
        inside_ms: list[float] = []

        def cpython(_: str, timed: str = timed, inside_ms: list[float] = inside_ms) -> str:
            printed, _, seconds = subjects.cpython(timed).rstrip().rpartition("\n")
            inside_ms.append(float(seconds) * 1000)
            return f"{printed}\n"

        runners = {"CPython": cpython, **setup.toolcell, "Monty": setup.interpreters["Monty"]}
        samples = await measure_in_turns(runners, code, turns := setup.count(50), expected_end)
        report.paired(title, samples | {"CPython": inside_ms[-turns:]}, "CPython")
