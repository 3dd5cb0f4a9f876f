"""Programs of random mixes of constructs, paused at every call, make each call exactly once.

`PAUSING_SEEDS=500 scripts/test tests/sdk/test_pausing_property.py` tries more of them.
"""

import os
import random
import textwrap

import pytest

from tests.harness import MODES, TOKEN
from tests.ledger import Ledger
from toolcell import Sandbox

SEEDS = int(os.environ.get("PAUSING_SEEDS", "24"))
EARLIER = """
import asyncio, concurrent.futures, datetime, os, random, secrets, threading, time, uuid
customers = {f"customer {n}" for n in range(11)} - {"customer 4"}
started, log = time.time(), []
for name in customers: open(name, "w").write(secrets.token_hex(2))
"""
VALUES = [
    "str(uuid.uuid4())",
    "random.random()",
    "secrets.token_hex(4)",
    "time.time()",
    "time.perf_counter()",
    "datetime.datetime.now().isoformat()",
    "list({'ada', 'bo', 'cy', 'di', str(uuid.uuid4())})",
    "list(customers)",
    "started",
    "len(log)",
    "[open(name).read() for name in os.listdir()]",
    "[open('notes', 'a').write(secrets.token_hex(2)), open('notes').read()]",
]
# In each, `one(n)` and `plain(n)` make one call, from a coroutine and from a thread.
BLOCKS = [
    "for n in range({count}): await one(n)",
    "await asyncio.gather(*map(one, range({count})))",
    """
    for done in asyncio.as_completed([one(n) for n in range({count})]):
        log.append(await done)""",
    "for n in range({count}): await asyncio.wait_for(one(n), 60)",
    """
    done, rest = await asyncio.wait(
        [asyncio.create_task(one(n)) for n in range({count})], return_when="FIRST_COMPLETED")
    log += [task.result() for task in done]
    await asyncio.gather(*rest)""",
    """
    async with asyncio.TaskGroup() as group:
        for n in range({count}): group.create_task(one(n))""",
    "await asyncio.gather(*(asyncio.to_thread(plain, n) for n in range({count})))",
    """
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        log += pool.map(plain, range({count}))""",
    """
    with concurrent.futures.ThreadPoolExecutor() as pool:
        futures = [pool.submit(plain, n) for n in range({count})]
        log += [future.result() for future in concurrent.futures.as_completed(futures)]""",
    """
    threads = [threading.Thread(target=plain, args=[n]) for n in range({count})]
    for thread in threads: thread.start()
    for thread in threads: thread.join()""",
]
DEFINITIONS = """
async def one(n):
    await asyncio.sleep(random.random() / 200)
    log.append(answer := await pay([{block}, n, {values}], random.random() / 100))
    print(answer[:2])
    return n
def plain(n):
    time.sleep(random.random() / 200)
    log.append(answer := pay([{block}, n, {values}], random.random() / 100))
    print(answer[:2])
    return n
"""


def generate(rng):
    """Return a program, and the block and number of each call that it makes."""
    parts, calls = [], []
    for block in range(rng.randint(2, 4)):
        count, values = rng.randint(1, 4), ", ".join(rng.sample(VALUES, 3))
        parts.append(DEFINITIONS.format(block=block, values=values))
        parts.append(textwrap.dedent(rng.choice(BLOCKS)).format(count=count))
        calls += [[block, n] for n in range(count)]
    return "\n".join([*parts, "[each for each in log if type(each) is list]"]), calls


@pytest.mark.parametrize("seed", range(SEEDS))
def test_each_call_is_made_once_with_the_arguments_that_were_shown(servers, seed):
    rng, ledger = random.Random(seed), Ledger()
    code, calls = generate(rng)
    first, second = (Sandbox(servers("--isolation", MODES[n]).url, token=TOKEN) for n in (0, -1))
    with first, second, first.session(ledger.tools, tool_style="async") as session:
        assert session.run(EARLIER).ok
        if rng.random() < 0.5:
            paused, resumers = session.run(code), [second, session]
        else:
            paused = first.run(code, ledger.tools, state=session.save(), tool_style="async")
            resumers = [second, first]
        result = ledger.finish(paused, *resumers, at_once=rng.choice([1, 1, None]))
    assert sorted(what[:2] for what in ledger.of("pay")) == calls, code
    assert sorted(result.value) == sorted(ledger.of("pay"))
    assert sorted(result.stdout.splitlines()) == list(map(str, calls))
    assert sorted(call.id for call in result.calls) == sorted(ledger.shown)
