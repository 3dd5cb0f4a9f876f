"""Work in steps: toolcell's sessions beside a Jupyter kernel with the same interpreter."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from bench import report, subjects
from bench.latency import IDLE_S, SMALLEST, Setup, Subject, measure_in_turns
from toolcell import AsyncSandbox, AsyncSession, Sandbox, Session
from toolcell._shared.limits import MB

_Step = Callable[[str], Awaitable[str]]
_Starter = Callable[[], contextlib.AbstractAsyncContextManager[_Step]]

_KERNEL = "ipykernel"
_FILE_MB = 50
# Each step prints something that depends on its work, to be compared with plain CPython's output.
_ANALYSIS = (
    """\
import numpy as np
import pandas as pd
print(pd.__version__)
""",
    """\
rng = np.random.default_rng(0)
rows = 1_000_000
orders = pd.DataFrame({
    'day': np.datetime64('2024-01-01') + rng.integers(0, 366, rows).astype('timedelta64[D]'),
    'customer': rng.integers(0, 50_000, rows),
    'region': pd.Categorical.from_codes(rng.integers(0, 4, rows), ['N', 'E', 'S', 'W']),
    'quantity': rng.integers(1, 10, rows),
    'price': rng.uniform(1, 100, rows).round(2),
    'discount': rng.choice([0, 0.1, 0.25], rows),
})
print(orders.shape)
""",
    """\
orders['revenue'] = orders['quantity'] * orders['price'] * (1 - orders['discount'])
orders['month'] = orders['day'].dt.month
print(orders.head())
""",
    """\
large = orders[orders['revenue'] > 300]
print(len(large))
""",
    """\
customers = orders.groupby('customer').agg(spent=('revenue', 'sum'), visits=('day', 'count'))
print(customers.head())
""",
    """\
large = large.merge(customers, on='customer')
print(large['visits'].sum())
""",
    """\
large = large.sort_values(['spent', 'revenue'], ascending=False)
print(large[['customer', 'spent', 'revenue']].head())
""",
    """\
monthly = orders.pivot_table('revenue', 'month', 'region', aggfunc='sum', observed=True)
print(monthly.round())
""",
    """\
weekly = orders.groupby('day')['revenue'].sum().rolling(7).mean()
print(weekly.idxmax(), round(weekly.max()))
""",
    """\
print(orders[['quantity', 'price', 'revenue']].describe().round(2))
""",
)
_CHECK_DATA = "import os\nprint(len(orders), os.path.getsize('large.bin'))"


@dataclasses.dataclass(frozen=True)
class _Round:
    start_ms: float  # From nothing to the result of a trivial step.
    steps_ms: list[float]


@contextlib.asynccontextmanager
async def _kernel() -> AsyncIterator[_Step]:
    async with subjects.kernel() as kernel:
        yield kernel.run


@contextlib.asynccontextmanager
async def _session(url: str, autosave: bool = False) -> AsyncIterator[_Step]:
    async with (
        AsyncSandbox(url, token=subjects.TOKEN) as box,
        box.session(autosave=autosave) as session,
    ):
        yield functools.partial(_async_step, session)


@contextlib.asynccontextmanager
async def _fresh_runs(url: str) -> AsyncIterator[_Step]:
    state: bytes | None = None

    async def step(code: str) -> str:
        nonlocal state
        result = await box.run(code, state=state, keep_state=True)
        state = result.state
        return subjects.printed(result)

    async with AsyncSandbox(url, token=subjects.TOKEN) as box:
        yield step


def _sync_step(session: Session, code: str) -> str:
    return subjects.printed(session.run(code))


async def _async_step(session: AsyncSession, code: str) -> str:
    return subjects.printed(await session.run(code))


async def _analyse(name: str, start: _Starter, expected: str) -> _Round:
    """Start a subject and time the steps, back to back. Stopping it is not timed."""
    await asyncio.sleep(IDLE_S)
    started = time.perf_counter()
    async with start() as step:
        assert await step(SMALLEST) == "2\n", name
        start_ms = (time.perf_counter() - started) * 1000
        await asyncio.sleep(IDLE_S)
        printed, steps_ms = "", []
        for code in _ANALYSIS:
            started = time.perf_counter()
            printed += await step(code)
            steps_ms.append((time.perf_counter() - started) * 1000)
    assert printed == expected, (name, printed)
    return _Round(start_ms, steps_ms)


async def analysis(setup: Setup) -> None:
    """Each round has a new kernel or session, so each imports pandas and builds the frame."""
    expected = subjects.cpython("".join(_ANALYSIS))
    starters: dict[str, _Starter] = {_KERNEL: _kernel}
    for mode, server in setup.servers.items():
        starters[f"session, {mode}"] = functools.partial(_session, server.url)
    for name, start in starters.items():  # An unrecorded round, to warm up.
        await _analyse(name, start, expected)

    mode, server = next(iter(setup.servers.items()))
    starters[f"session with `autosave`, {mode}"] = functools.partial(_session, server.url, True)
    rounds: dict[str, list[_Round]] = {name: [] for name in starters}
    for _ in range(setup.count(10)):
        for name, start in starters.items():
            rounds[name].append(await _analyse(name, start, expected))
    name = f"fresh runs with `state`, {mode}, one round"
    rounds[name] = [await _analyse(name, functools.partial(_fresh_runs, server.url), expected)]

    kernel_ms = [sum(one.steps_ms) for one in rounds[_KERNEL]]
    rows = []
    for name, own in rounds.items():
        totals_ms = [sum(one.steps_ms) for one in own]
        # The one round of fresh runs is paired with the kernel's last, which is nearest in time.
        ratios = [a / b for a, b in zip(totals_ms, kernel_ms[-len(own) :], strict=True)]
        start_ms = report.p50([one.start_ms for one in own])
        import_ms = report.p50([one.steps_ms[0] for one in own])
        rows.append((name, start_ms, report.p50(totals_ms), import_ms, report.p50(ratios)))
    header = ["", "start, ms", "ten steps, ms", "of which imports, ms"]
    header += [f"median ratio of the ten steps to {_KERNEL}"]
    report.table("Ten steps on a frame of a million rows and six columns", header, rows)


async def _open_sessions(
    stack: contextlib.AsyncExitStack, url: str, code: str, files: Mapping[str, bytes]
) -> dict[str, Subject]:
    """Open a kernel and a session of each SDK, and give each `files` and a step of `code`."""
    kernel = await stack.enter_async_context(subjects.kernel(files))
    await kernel.run(code)
    async_box = await stack.enter_async_context(AsyncSandbox(url, token=subjects.TOKEN))
    async_session = await stack.enter_async_context(async_box.session())
    subjects.printed(await async_session.run(code, files=files))
    box = stack.enter_context(Sandbox(url, token=subjects.TOKEN))
    session = stack.enter_context(box.session())
    subjects.printed(session.run(code, files=files))
    return {
        _KERNEL: kernel.run,
        "`AsyncSandbox` session": functools.partial(_async_step, async_session),
        "`Sandbox` session": functools.partial(_sync_step, session),
    }


async def trivial_step(setup: Setup) -> None:
    mode, server = next(iter(setup.servers.items()))
    files = {"large.bin": os.urandom(_FILE_MB * MB)}
    async with contextlib.AsyncExitStack() as stack:
        monty = stack.enter_context(setup.monty.checkout())
        empty = await _open_sessions(stack, server.url, SMALLEST, {})
        full = await _open_sessions(stack, server.url, "".join(_ANALYSIS), files)
        runners: dict[str, Subject] = {
            "echo": setup.echo.echo,
            "Monty": functools.partial(subjects.monty_step, monty),
        }
        for name in empty:
            runners |= {f"{name}, empty": empty[name], f"{name}, with data": full[name]}
        samples = await measure_in_turns(runners, SMALLEST, setup.count(200), "2\n")
        # A session that was restarted on the way would have been measured without its data.
        await measure_in_turns(full, _CHECK_DATA, 1, f"1000000 {_FILE_MB * MB}\n")

    p50_ms = {name: report.p50(s) for name, s in samples.items()}
    rows = []
    for name, ms in p50_ms.items():
        kernel_ms = p50_ms[f"{_KERNEL}, {'with data' if name.endswith('with data') else 'empty'}"]
        ratios = ms / p50_ms["echo"], ms / p50_ms["Monty"], kernel_ms / ms
        rows.append((name, ms, report.p99(samples[name]), *ratios))
    header = ["", "p50, ms", "p99, ms", "p50 over echo", "p50 over Monty"]
    header += [f"times faster than {_KERNEL}"]
    report.table(f"`print(1+1)` as a step after 50 ms idle, in {mode} mode", header, rows)
