"""A batch of any size through one sandbox completes, at the server's pace."""

import asyncio

import pytest

from tests.harness import TOKEN, Server
from toolcell import AsyncSandbox, ToolcellError

SMALL = ("--max-runs", 1, "--max-queue", 2, "--queue-timeout-s", 0.05, "--max-connections", 8)


def gather(server, work, count, **options):
    async def main():
        async with AsyncSandbox(server.url, token=TOKEN, **options) as box:
            every = (work(box, n) for n in range(count))
            return await asyncio.gather(*every, return_exceptions=True)

    return asyncio.run(main())


async def sleep_and_return(box, n, seconds=0.05):
    return (await box.run(f"import time; time.sleep({seconds}); {n}")).value


def test_batch_outlasts_retry_s_the_queue_and_the_connections(servers, mode):
    server = servers("--isolation", mode, *SMALL)
    assert gather(server, sleep_and_return, 24, retry_s=1.1) == [*range(24)]


def test_batch_of_runs_that_each_outlast_retry_s_completes(servers, mode):
    server = servers("--isolation", mode, *SMALL)
    assert gather(server, lambda box, n: sleep_and_return(box, n, 2), 2, retry_s=1.1) == [0, 1]


def test_steps_wait_their_turn_too(servers, mode):
    async def converse(box, n):
        async with box.session() as session:
            await session.run("import time")
            return (await session.run(f"time.sleep(0.6); {n}")).value

    assert gather(servers("--isolation", mode, *SMALL), converse, 4, retry_s=1.1) == [*range(4)]


@pytest.mark.slow
def test_batch_larger_than_the_default_queue_and_connections_completes(mode):
    async def double(box, n):
        return (await box.run(f"{n} * 2")).value

    with Server("--isolation", mode) as server:
        assert gather(server, double, 1200) == [*range(0, 2400, 2)]


def test_batch_that_the_server_never_serves_gives_up():
    with Server(*SMALL) as server, server.connect() as other:
        other.pause("call_tool('wait', {})")
        errors = gather(server, sleep_and_return, 12, retry_s=0.2)
    assert all(isinstance(error, ToolcellError) and error.retryable for error in errors)


def test_retry_s_of_zero_never_waits(servers, mode):
    server = servers("--isolation", mode, *SMALL)
    outcomes = gather(server, lambda box, n: sleep_and_return(box, n, 1), 2, retry_s=0)
    assert sum(isinstance(outcome, ToolcellError) for outcome in outcomes) == 1
