"""A tool that uses its own sandbox finishes, or fails soon with the cause."""

import asyncio
import concurrent.futures
import threading

import pytest

from tests.harness import PATIENCE_S, TOKEN
from tests.sdk.scripted import INFO, LIMITS, Scripted
from toolcell import AsyncSandbox, Sandbox, Tool
from toolcell._client import nesting
from toolcell._client.connection import SandboxConnection

LIMIT = {"tool_wait_s": 20}  # So that a deadlock fails a test instead of hanging it.


@pytest.fixture
def two_runs(servers, monkeypatch):
    monkeypatch.setattr("toolcell._client.nesting._PROBE_TIMEOUT_S", 0.2)
    return servers("--max-runs", 2)


@pytest.fixture
def probe_timed_out(monkeypatch):
    """An event that is set when the SDK counts the waiting runs while it has a probe out."""
    event, probes = threading.Event(), []
    count, wait = nesting.NestedRuns._count_stuck, nesting.NestedRuns._wait_for_room

    def counting(self):
        stuck = count(self)
        if probes:
            event.set()
        return stuck

    def waiting(self, probe, *limits):
        probes.append(probe)
        return wait(self, probe, *limits)

    monkeypatch.setattr(nesting.NestedRuns, "_count_stuck", counting)
    monkeypatch.setattr(nesting.NestedRuns, "_wait_for_room", waiting)
    return event


@pytest.mark.parametrize("then", ["", "blocks()"], ids=["ends", "needs the blocked loop"])
def test_inner_run_waits_for_an_unrelated_run_unless_that_is_stuck(two_runs, probe_timed_out, then):
    started = threading.Event()

    def slow():
        started.set()
        probe_timed_out.wait(PATIENCE_S)

    async def blocks():
        return box.run("1 + 1").value

    with (
        Sandbox(two_runs.url, token=TOKEN) as box,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        other = threads.submit(box.run, f"slow(); {then}", [slow, blocks], **LIMIT)
        assert started.wait(PATIENCE_S)
        result = box.run("blocks()", [blocks], **LIMIT)
        other.result(PATIENCE_S)
    assert "full (--max-runs 2)" in result.error.message if then else result.value == 2


def test_run_that_its_tool_does_not_wait_for_starts_later(two_runs, probe_timed_out):
    async def main():
        jobs = []

        async def enqueue():
            jobs.append(asyncio.create_task(box.run("40 + 2")))
            await asyncio.sleep(0)  # The run begins while this call is still pending.

        def slow():
            probe_timed_out.wait(PATIENCE_S)

        async def middle():
            await box.run("enqueue(); slow()", [enqueue, slow], **LIMIT)

        async with AsyncSandbox(two_runs.url, token=TOKEN) as box:
            await box.run("middle()", [middle], **LIMIT)
            return (await jobs[0]).value

    assert asyncio.run(main()) == 42


def test_run_that_is_still_connecting_may_come_to_need_the_blocked_loop(two_runs, monkeypatch):
    in_tool, connecting, asked, took_the_place = (threading.Event() for _ in range(4))
    real_open, opened = SandboxConnection.open, []

    async def open_in_turn(address):
        opened.append(address)
        if len(opened) == 2:  # The other run's. It waits until the inner run has been asked for.
            connecting.set()
            await asyncio.to_thread(asked.wait, PATIENCE_S)
        elif len(opened) == 3:
            asked.set()
            await asyncio.to_thread(took_the_place.wait, PATIENCE_S)
        return await real_open(address)

    async def blocks():
        in_tool.set()
        connecting.wait(PATIENCE_S)
        return box.run("1 + 1").value

    monkeypatch.setattr(SandboxConnection, "open", open_in_turn)
    tools = [blocks, Tool("arrive", took_the_place.set)]
    with (
        Sandbox(two_runs.url, token=TOKEN) as box,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        first = threads.submit(box.run, "blocks()", tools, **LIMIT)
        assert in_tool.wait(PATIENCE_S)
        box.run("arrive(); blocks()", tools, **LIMIT)
        assert "full (--max-runs 2)" in first.result(PATIENCE_S).error.message


def test_tool_can_start_a_run(two_runs):
    with Sandbox(two_runs.url, token=TOKEN) as box:
        tool = Tool("tool", lambda: [box.run("1 + 1").value, box.info()["protocol"]])
        assert box.run("tool()", [tool], **LIMIT).value == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_256_callers_whose_tool_starts_a_run_each_finish_or_are_told_why(two_runs, is_async):
    def inner():
        return box.run("1 + 1").value

    async def blocks_its_loop():
        return inner()

    tool = Tool("tool", blocks_its_loop if is_async else inner)
    with (
        concurrent.futures.ThreadPoolExecutor(256) as threads,
        Sandbox(two_runs.url, token=TOKEN) as box,
    ):
        runs = [threads.submit(box.run, "tool()", [tool], **LIMIT) for _ in range(256)]
        for run in runs:
            result = run.result(PATIENCE_S)
            assert result.value == 2 or "full (--max-runs 2)" in result.error.message


def test_runs_nested_deeper_than_the_server_has_room_for_fail_with_the_cause(two_runs):
    async def main():
        async def deeper():
            return (await box.run("deeper()", [deeper], **LIMIT)).text()

        async with AsyncSandbox(two_runs.url, token=TOKEN) as box:
            return await deeper()

    assert "a tool started this run, but the server is full" in asyncio.run(main())


def test_inner_run_needs_no_free_connection_and_may_go_to_another_replica(monkeypatch):
    monkeypatch.setattr("toolcell._client.pool.MAX_CONNECTIONS", 2)
    together = threading.Barrier(2)

    def script(exchange):
        if exchange.params["code"] != "outer":
            return exchange.complete(value=2)
        together.wait(PATIENCE_S)
        exchange.send(id=1, method="call_tool", params={"tool": "tool"})
        return exchange.complete(value=exchange.receive()["result"])

    with Scripted(script, info=INFO | {"limits": LIMITS | {"max_runs": 1}}) as server:
        with Sandbox(server.url) as box, concurrent.futures.ThreadPoolExecutor(2) as threads:
            tool = Tool("tool", lambda: box.run("inner").value)
            assert list(threads.map(lambda _: box.run("outer", [tool]).value, "12")) == [2, 2]


def test_async_tool_that_blocks_in_run_is_told_why_async_tools_cannot_run(box):
    async def inner():
        return 2

    async def blocks():
        return box.run("print(plain()); inner()", [inner, Tool("plain", lambda: 1)], **LIMIT).text()

    async def awaits():
        return (await asyncio.to_thread(box.run, "inner()", [inner], **LIMIT)).value

    told, value = box.run("blocks(), awaits()", [blocks, awaits], **LIMIT).value
    assert told.startswith("1\n") and "asyncio.to_thread(box.run" in told and value == 2
