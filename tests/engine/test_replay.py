"""A program, as models write them, repeats itself when it is resumed on another server."""

import textwrap
import time

import pytest

from tests.engine.conftest import PRELOADED, completed, sandbox
from tests.harness import MODES
from tests.ledger import Ledger

IMPORTS = """
import asyncio, concurrent.futures, datetime, glob, os, pathlib, queue, random, secrets, tempfile
import threading, time, uuid
from concurrent.futures import ThreadPoolExecutor
"""
# Each differs from one run to the next, or from one server to another.
VALUES = [
    "str(uuid.uuid4())",
    "str(uuid.uuid1())",
    "secrets.token_hex()",
    "os.urandom(8).hex()",
    "os.getrandom(8).hex()",
    "random.random()",
    "random.sample(range(10**6), 3)",
    "random.Random().random()",
    "random.SystemRandom().random()",
    "random.seed() or random.gauss()",
    "os.path.basename(tempfile.mkdtemp())",
    "__import__('numpy').random.rand(2).tolist()",
    "__import__('numpy').random.default_rng().random()",
    "time.time()",
    "time.time_ns()",
    "time.monotonic()",
    "[time.clock_gettime(time.CLOCK_REALTIME), time.clock_gettime_ns(time.CLOCK_MONOTONIC)]",
    "time.perf_counter_ns()",
    "datetime.datetime.now().isoformat()",
    "datetime.datetime.now(datetime.UTC).isoformat()",
    "datetime.datetime.utcnow().isoformat()",
    "datetime.datetime.today().isoformat()",
    "str(__import__('pandas').Timestamp.now())",
    "sum(time.time_ns() % 7919 for _ in range(50_000))",
    "[time.time() for _ in range(3000)][-1]",
]
# Each calls `look` and `pay` from several tasks or threads, and leaves what it saw in `seen`.
ORDERS = {
    "gather": """
        async def one(n):
            await look(n, random.random() / 50)
            seen.append(await pay([n, str(uuid.uuid4()), len(seen)]))
        await asyncio.gather(*map(one, range(6)))""",
    "as_completed": """
        async def one(n):
            return await look([n, random.random()], random.random() / 50)
        for done in asyncio.as_completed([one(n) for n in range(6)]):
            seen.append(await done)
            await pay(seen)""",
    "wait": """
        left = {asyncio.create_task(look(n, n % 2 / 50)) for n in range(12)}
        while left:
            done, left = await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
            seen.append(await pay([task.result() for task in done]))""",
    "wait_for": """
        for n in range(6):
            try:
                seen.append(await asyncio.wait_for(look(n, random.random() / 25), 0.02))
            except TimeoutError:
                seen.append("late")
        await asyncio.wait_for(pay(seen), 30)""",
    "cancelled_in_the_queue": """
        tasks = [asyncio.create_task(look(n, 0.02)) for n in range(150)]
        await asyncio.sleep(0.03)
        seen += [task.cancel() for task in tasks]
        await pay(seen)""",
    "to_thread": """
        def one(n):
            seen.append([look(n, random.random() / 50), time.time()])
            return pay(seen)
        await asyncio.gather(*(asyncio.to_thread(one, n) for n in range(5)))""",
    "pool_map": """
        def one(n):
            look(n, random.random() / 50)
            seen.append(pay([n, str(uuid.uuid4()), random.random(), len(seen)]))
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(one, range(7)))""",
    "pool_as_completed": """
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(look, n, n % 2 / 50) for n in range(12)]
            time.sleep(0.01)
            seen += [future.result() for future in concurrent.futures.as_completed(futures)]
        pay(seen)""",
    "pool_timeouts": """
        pool = ThreadPoolExecutor(2)
        for future in [pool.submit(look, n, random.random() / 25) for n in range(9)][:4]:
            try:
                seen.append(future.result(0.01))
            except TimeoutError:
                seen.append("late")
        pool.shutdown(cancel_futures=True)
        pay(seen)""",
    "threads_and_a_lock": """
        lock = threading.Lock()
        def one(n):
            time.sleep(random.random() / 100)
            with lock:
                seen.append(pay([n, len(seen)]))
        threads = [threading.Thread(target=one, args=[n]) for n in range(5)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()""",
    "threads_and_a_queue": """
        jobs = queue.Queue()
        def work():
            while True:
                seen.append(pay([look(jobs.get(), random.random() / 100), len(seen)]))
                jobs.task_done()
        for _ in range(3): threading.Thread(target=work, daemon=True).start()
        for n in range(6): jobs.put(n)
        jobs.join()""",
    "lock_of_an_own_module": """
        open("own.py", "w").write("import threading\\nlock = threading.Lock()")
        import own
        def one(n):
            with own.lock:
                seen.append(look([n, len(seen)], 0.002))
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(one, range(20)))
        pay(seen)""",
    "long_native_wait": """
        seen.append(look(0))
        try: queue.SimpleQueue().get(timeout=2.3)
        except queue.Empty: look(1)
        pay(str(uuid.uuid4()))""",
    "thread_that_blocks_natively": """
        jobs = queue.SimpleQueue()
        threading.Thread(target=lambda: jobs.put(pay(str(uuid.uuid4())))).start()
        seen.append(pay(jobs.get()))""",
}


@pytest.fixture
def replicas(servers):
    """Two servers that differ in their mode and in what they have imported."""
    flags = ("--isolation", MODES[-1]), ("--isolation", MODES[0], *PRELOADED)
    with sandbox(servers(*flags[0])) as first, sandbox(servers(*flags[1])) as second:
        yield first, second


@pytest.mark.parametrize("expression", VALUES)
def test_value_is_the_same_in_a_replay(replicas, expression):
    ledger = Ledger()
    code = f"{IMPORTS}\n[pay({expression}) for _ in range(3)]"
    result = ledger.finish(replicas[0].run(code, ledger.tools), *reversed(replicas))
    assert result.value == ledger.of("pay") and ledger.pauses == 3
    assert len(set(map(str, result.value))) == 3


def test_clock_that_counts_whole_seconds_is_the_same_in_a_replay(box):
    ledger = Ledger()
    clocks = (
        "time.gmtime(), time.localtime(None), time.ctime(), time.asctime(), time.strftime('%T')"
    )
    paused = box.run(f"import time\npay(str([{clocks}]))", ledger.tools)
    time.sleep(1.1)
    ledger.finish(paused, box)


@pytest.mark.parametrize("name", ORDERS)
def test_order_is_the_same_in_a_replay(replicas, name):
    ledger = Ledger()
    code = f"{IMPORTS}\nseen = []\n{textwrap.dedent(ORDERS[name])}\nseen"
    result = ledger.finish(replicas[0].run(code, ledger.tools), *reversed(replicas), at_once=1)
    assert result.value and ledger.pauses


def test_set_of_strings_has_one_order_on_every_server(replicas):
    ledger = Ledger()
    code = "pay(list({f'order {n}' for n in range(50)}))"
    ledger.finish(replicas[0].run(code, ledger.tools), replicas[1])


@pytest.mark.parametrize(
    "expression",
    [
        "str(uuid.uuid4())",
        "random.random()",
        "np.random.rand()",
        "np.random.default_rng().random()",
    ],
)
def test_random_values_are_fresh_after_the_pause(data_box, expression):
    tools = Ledger().tools
    code = f"{IMPORTS}\nimport numpy as np\n[{expression}, pay(1), {expression}]"
    paused = data_box.run(code, tools)
    first, second = (
        data_box.resume(paused.checkpoint, tools, approve=[paused.pending[0].id]).value
        for _ in range(2)
    )
    assert first[0] == second[0] and first[2] != second[2]
    assert data_box.run(code, Ledger(False).tools, pausable=True).value[0] != first[0]


def test_seeded_generators_give_their_usual_sequence_across_pauses(replicas):
    ledger = Ledger()
    seed = "import random, numpy as np\nrandom.seed(1); np.random.seed(1)\n"
    draw = "[pay([random.random(), np.random.rand()]) for _ in range(2)]"
    usual = completed(replicas[0].run(f"{seed}{draw} + {draw}", Ledger(False).tools)).value
    assert ledger.finish(replicas[0].run(seed + draw, ledger.tools), *replicas).value == usual[:2]
    for setup, first_step in (seed, ""), (None, seed):
        ledger = Ledger()
        with replicas[0].session(ledger.tools, setup=setup) as session:
            drawn = ledger.finish(session.run(first_step + draw), session).value
            assert drawn + ledger.finish(session.run(draw), session).value == usual


@pytest.mark.slow
def test_wall_clock_is_real_after_the_pause_and_the_monotonic_one_leaves_it_out(box):
    ledger = Ledger()
    code = """
        import time
        wall, steady = time.time(), time.monotonic()
        pay(1); time.sleep(0.05)
        [wall, time.time(), time.monotonic() - steady]"""
    paused = box.run(code, ledger.tools)
    time.sleep(2)
    resumed_at = time.time()
    before, after, elapsed_s = ledger.finish(paused, box).value
    assert before < resumed_at - 2 and after > resumed_at and 0.05 <= elapsed_s < 2


@pytest.mark.slow
def test_replay_skips_sleeps(box):
    tools = Ledger().tools
    code = "import asyncio, time\ntime.sleep(1); await asyncio.sleep(1); await pay(1)"
    paused = box.run(code, tools)
    completed(box.resume(paused.checkpoint, tools, approve=[paused.pending[0].id], timeout_s=0.9))


def test_folder_has_one_order_in_a_live_session_and_in_its_replay(jailed_box):
    ledger = Ledger()
    with jailed_box.session(ledger.tools, setup=IMPORTS) as session:
        completed(session.run("for name in 'qzamx': open(name, 'w').close()"))
        lists = "os.listdir(), glob.glob('*'), [p.name for p in pathlib.Path().iterdir()]"
        paused = session.run(f"pay([{lists}, next(os.walk('.'))[2]])")
        assert ledger.finish(paused, session).value == [list("amqxz")] * 4


def test_names_bound_in_earlier_steps_are_recorded_too(replicas):
    ledger = Ledger()
    earlier = """
        from dataclasses import dataclass, field
        from datetime import date, datetime
        from os import urandom
        from time import time
        now = datetime.now
        @dataclass
        class Order:
            at: datetime = field(default_factory=datetime.now)"""
    step = "pay([time(), urandom(4).hex(), now(), Order().at, date.today()])"
    with replicas[0].session(ledger.tools) as session:
        completed(session.run(earlier))
        state = session.save()
        assert not session.state_dropped
        ledger.finish(session.run(step), replicas[1])
    ledger.finish(replicas[0].run(step, ledger.tools, state=state), replicas[1])
    assert completed(replicas[1].run("type(now).__name__", state=state)).value.startswith("builtin")


@pytest.mark.parametrize("count", [10, 200])
@pytest.mark.parametrize(
    "code",
    [
        "await asyncio.gather(*(pay(n) for n in range(count)))",
        "list(ThreadPoolExecutor(count).map(pay, range(count)))",
    ],
    ids=["gather", "pool"],
)
def test_calls_made_together_are_one_pause(box, code, count):
    ledger = Ledger()
    paused = box.run(IMPORTS + code, ledger.tools, inputs={"count": count}, tool_calls=count)
    result = ledger.finish(paused, box)
    assert (ledger.pauses, result.value) == (1, list(range(count)))
    assert result.usage.tool_calls == count


def test_pause_waits_for_running_calls_and_short_sleeps(box):
    ledger = Ledger()
    code = """
        import asyncio
        async def later():
            await look("slow", 0.3); await asyncio.sleep(0.05); await pay(2)
        await asyncio.gather(pay(1), later())"""
    paused = box.run(code, ledger.tools)
    assert [call.status for call in paused.calls] == ["pending", "succeeded", "pending"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "task = asyncio.create_task(pay(1))\nwhile not task.done(): await asyncio.sleep(0.01)",
        "task = asyncio.create_task(pay(1))\nwhile not task.done(): await asyncio.sleep(0)",
        "future = ThreadPoolExecutor().submit(pay, 1)\nwhile not future.done(): pass",
        "task = asyncio.create_task(pay(1))\nwhile not task.done(): await look(0, 0.1)",
    ],
    ids=["sleeping", "yielding", "spinning", "calling"],
)
def test_program_that_polls_is_paused_all_the_same(box, code):
    ledger = Ledger()
    ledger.finish(box.run(IMPORTS + code, ledger.tools), box)
    assert ledger.of("pay") == [1]


@pytest.mark.parametrize(
    "abandon",
    [
        "task = asyncio.create_task(pay('no')); await asyncio.sleep(0.05); task.cancel()",
        "try: await asyncio.wait_for(pay('no'), 0.05)\nexcept TimeoutError: pass",
    ],
)
def test_abandoned_call_never_runs(box, abandon):
    ledger = Ledger()
    result = ledger.finish(box.run(f"import asyncio\n{abandon}\nawait pay(1)", ledger.tools), box)
    assert ledger.of("pay") == [1]
    assert [call.status for call in result.calls] == ["failed", "succeeded"]


@pytest.mark.parametrize("in_session", [False, True])
def test_program_is_not_told_of_a_pause(box, in_session):
    ledger = Ledger()
    code = """
        import atexit
        atexit.register(print, "exit")
        try: pay(1)
        except BaseException: look("except")
        finally: print("finally"); look("finally")"""
    with box.session() as session:
        paused = (session if in_session else box).run(code, ledger.tools)
    assert (paused.status, paused.stdout, paused.stderr, ledger.made) == ("paused", "", "", [])


def test_steps_last_task_pauses_it(box):
    ledger = Ledger()
    with box.session(ledger.tools) as session:
        ledger.finish(session.run("import asyncio\nt = asyncio.create_task(pay(1))"), session)
        assert session.run("await t").value == 1


@pytest.mark.parametrize("code", ["time.sleep(60)", "await asyncio.sleep(60)", "while True: pass"])
def test_pausable_step_can_be_interrupted(box, code):
    ledger = Ledger()
    with box.session(ledger.tools, setup=IMPORTS) as session:
        assert session.run(f"x = 1\n{code}", timeout_s=0.2).status == "timeout"
        assert ledger.finish(session.run("pay(x)"), session).value == 1


def test_threads_outlive_a_pausable_step(box):
    with box.session(Ledger().tools, setup=IMPORTS) as session:
        start = """
            go, pool = threading.Event(), ThreadPoolExecutor(1)
            later = [pool.submit(go.wait), pool.submit(look, 2)]
            time.sleep(0.05)"""
        completed(session.run(start))
        assert session.run("go.set(); [each.result() for each in later]").value == [True, 2]


def test_sets_of_earlier_steps_have_one_order_in_a_step_and_in_its_replay(replicas):
    ledger = Ledger()
    earlier = """
        sets = [{f"order {n}" for n in range(size)} for size in range(1, 60, 3)]
        sets += [set(range(0, 4000, 16)) - set(range(3000)), sets[9] | sets[3], frozenset(sets[7])]
        for each in sets[:20:2]:
            each.pop(); each.discard("order 3")
        sets.append(emptied := set(range(100)))
        while emptied: emptied.pop()
        shared = {"again": sets[5], "objects": {object(), object()}}"""
    step = """
        sets[4].add("new"); sets[6].pop(); emptied.update("abcd")
        assert all(member in each for each in sets for member in list(each))
        pay([list(each) for each in [*sets, shared["again"]]] + [len(shared["objects"])])"""
    with replicas[0].session(ledger.tools) as session:
        completed(session.run(earlier))
        ledger.finish(session.run(step), replicas[1])


def test_replay_of_a_step_rounds_as_the_step_did_and_lost_caches_are_named(box):
    ledger = Ledger()
    earlier = """
        import decimal, functools
        decimal.getcontext().rounding = decimal.ROUND_DOWN
        rate = functools.cache(lambda name: look(name)); rate("eur")"""
    with box.session(ledger.tools) as session:
        completed(session.run(earlier))
        paused = session.run("pay(1); decimal.Decimal('2.999').quantize(decimal.Decimal('.01'))")
        assert "the cache of rate" in paused.state_dropped
        assert ledger.finish(paused, session).value == "2.99"
