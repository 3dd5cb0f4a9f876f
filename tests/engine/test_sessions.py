"""What lives on from one step of a session to the next, and what belongs to one step."""

import threading
import time

import pytest

from tests.harness import PATIENCE_S, TOKEN, session_alive, until
from toolcell import Sandbox


def add(a: int, b: int) -> int:
    return a + b


@pytest.fixture
def session(box):
    with box.session([add]) as session:
        yield session


@pytest.fixture
def jailed_session(servers, mode):
    with Sandbox(servers("--isolation", mode).url, token=TOKEN) as box, box.session() as session:
        yield session


def value(session, code, **options):
    result = session.run(code, **options)
    assert result.ok and not result.restarted, result.text()
    return result.value


LIVES_ON = {
    "database": (
        "import sqlite3; db = sqlite3.connect(':memory:'); db.execute('create table t(a)')\n"
        "db.execute('insert into t values (7)')",
        "db.execute('select a from t').fetchone()[0] == 7",
    ),
    "generator": ("g = (n for n in range(9)); next(g)", "next(g) == 1"),
    "open file": (
        "f = open('a', 'w'); f.write('a')",
        "f.write('b'); f.close(); open('a').read() == 'ab'",
    ),
    "thread": (
        "import queue, threading; jobs, out = queue.Queue(), queue.Queue()\n"
        "threading.Thread(target=lambda: out.put(jobs.get() * 2)).start()",
        "jobs.put(4); out.get() == 8",
    ),
    "thread pool": (
        "import concurrent.futures as c; pool = c.ThreadPoolExecutor(); pool.submit(abs, 1)",
        "pool.submit(add, 1, 2).result() == 3",
    ),
    "task": (
        "import asyncio; go = asyncio.Event()\n"
        "async def work(): await go.wait(); return await add(1, 2)\n"
        "task = asyncio.create_task(work()); await asyncio.sleep(0)",
        "go.set(); await task == 3",
    ),
    "task made without await": (
        "import asyncio; task = asyncio.create_task(add(1, 2))",
        "await task == 3",
    ),
    "coroutine": ("async def f(): return await add(1, 1)\nlater = f()", "await later == 2"),
    "seed": ("import random; random.seed(1)", "random.random() == random.Random(1).random()"),
    "folder": ("import os; os.mkdir('d'); os.chdir('d')", "os.getcwd().endswith('/d')"),
    "context variable set under await": (
        "import asyncio, decimal; await asyncio.sleep(0); decimal.setcontext(decimal.Context(3))",
        "str(decimal.Decimal(1) / 3) == '0.333'",
    ),
    "recursion limit": ("import sys; sys.setrecursionlimit(777)", "sys.getrecursionlimit() == 777"),
    "default recursion limit": ("import sys", "sys.getrecursionlimit() == 1000"),
    "mocked builtin": (
        "from unittest import mock; mock.patch('builtins.divmod', lambda a, b: 5).start()",
        "import builtins; builtins.divmod(1, 1) == divmod(1, 1) == 5",
    ),
    "mocked module": (
        "import os; from unittest import mock; mock.patch('os.fstat', None).start()\n"
        "f = open('a', 'w')",
        "os.fstat is None",
    ),
    "timer": (
        "import signal; signal.signal(signal.SIGALRM, print); signal.alarm(500)",
        "signal.alarm(0) > 400",
    ),
    "object with a finaliser": (
        "gone = []\nclass A:\n    def __del__(self): gone.append(1)\na = A()",
        "not gone",
    ),
    "variable that hides a tool": ("add = 5", "add == 5"),
    "variable after an exception": ("x = 1; 1 / 0", "x == 1"),
    "variable after sys.exit": ("x = 1; exit(3)", "x == 1"),
    "pending DuckDB result": (
        "import duckdb; duckdb.execute('select 7')",
        "duckdb.fetchall() == [(7,)]",
    ),
}


@pytest.mark.parametrize("case", LIVES_ON)
def test_it_lives_through_a_step_and_a_save(session, case):
    before, after = LIVES_ON[case]
    assert session.run(before).ok or "after" in case
    assert value(session, "1") == 1
    session.save()
    assert value(session, after) is True


def test_output_value_and_images_are_one_steps(session):
    first = session.run("import matplotlib.pyplot as p; f = p.figure(); p.plot([1]); print(1); 2")
    second = session.run("x = 1")
    assert (first.stdout, first.value, len(first.images)) == ("1\n", 2, 1)
    assert (second.stdout, second.value, second.images) == ("", None, [])
    assert session.run("f").images == first.images


def test_nothing_that_a_thread_prints_is_lost_or_repeated_between_steps(box):
    start = """
import threading
def count():
    for n in range(30_000): print(n)
(thread := threading.Thread(target=count)).start()
"""
    steps = [start, *["pass"] * 10, "thread.join()"]
    with box.session(autosave=True) as session:
        printed = "".join(session.run(code).stdout for code in steps)
    assert printed.split() == [str(n) for n in range(30_000)]


def test_traceback_shows_the_lines_of_the_step_that_defined_the_function(session):
    session.run("def f():\n    return 1 / 0")
    error = session.run("\n\nf()").error
    assert error.line == 3 and "return 1 / 0" in error.traceback


def test_each_step_has_its_own_tools_and_policy(session):
    def divmod(n: int) -> int:
        return -n

    value(session, "kept = add")
    assert value(session, "divmod(2)", tools=[divmod]) == -2
    assert session.run("add(1, 2)", []).error.type == "NameError"
    assert session.run("kept(1, 2)", []).error.type == "ToolError"
    assert value(session, "[add(1, 2), kept(1, 2), divmod(7, 2)]") == [3, 3, [3, 1]]
    assert session.run("import os", policy="strict").error.type == "ImportError"
    assert value(session, "import os; add(1, 1)") == 2


def test_saved_reference_to_a_steps_tool_follows_that_tool_after_a_restart(box):
    with box.session(autosave=True) as session:
        value(session, "kept = add", tools=[add])
        session.run("import os; os._exit(1)")
        assert session.run("kept(1, 2)", [add]).value == 3


def test_exit_work_happens_even_if_an_autosave_is_under_way(box):
    code = """
import atexit, time; atexit.register(print, 'bye')
class Slow:
    def __reduce__(self): time.sleep(60)
slow = Slow()
"""
    session = box.session(autosave=True)
    session.run(code)
    until(session._session._lock.locked)
    assert session.close().stdout == "bye\n"


def test_forgotten_await_is_an_error_of_its_own_step_only(session):
    error = session.run("import asyncio; await asyncio.sleep(0); x = add(1, 2)").error
    assert "never awaited" in error.message
    assert value(session, "1") == 1


def test_step_waits_for_a_threads_call_and_the_next_call_waits_for_the_next_step(box):
    entered = threading.Event()

    def slow(n: int) -> int:
        entered.set()
        return n

    def has_entered() -> bool:
        return entered.wait(PATIENCE_S)

    start = """
import threading; got = []
def work():
    while len(got) < 500: got.append(slow(len(got)))
(thread := threading.Thread(target=work)).start(); has_entered()
"""
    with box.session([slow, has_entered]) as session:
        first = session.run(start)
        session.save()
        second = session.run("thread.join(); got")
    made = [call for call in first.calls + second.calls if call.tool == "slow"]
    assert second.value == [call.args["n"] for call in made] == list(range(500))
    assert {call.status for call in made} == {"succeeded"}


LEFT_RUNNING = {
    "tasks": "async def one(n): await look_up(n); await pay(n)\n"
    "await asyncio.gather(*map(one, range(4)))",
    "queued calls": "await asyncio.gather(look_up(0), *map(look_up, range(1, 99)), pay(1))",
    "threads": "for n in 1, 2: threading.Thread(target=lambda: [look_up(1), pay(1)]).start()\n"
    "look_up(0)",
    "pool": "list(pool.map(lambda n: [look_up(n), pay(n)], range(9)))",
    "submit": "[pool.submit(lambda: [look_up(1), pay(1)]) for _ in range(9)]\nlook_up(0)",
}


@pytest.mark.parametrize("case", LEFT_RUNNING)
def test_what_a_failed_step_left_running_calls_no_more_tools(box, case):
    paid = []

    def look_up(n: int) -> None:
        time.sleep(0.3 * (1 / n > 0))  # So the failure comes first.

    def pay(n: int) -> None:
        paid.append(n)

    setup = "import asyncio, threading, concurrent.futures as c; pool = c.ThreadPoolExecutor(2)"
    with box.session([look_up, pay], setup=setup) as session:
        assert session.run(LEFT_RUNNING[case]).error.type == "ToolError"
        assert session.run("await asyncio.sleep(0.5)").calls == []
        value(session, "[f.result() for f in [pool.submit(pay, 7) for _ in range(4)]]")
    assert paid == [7] * 4


WORKERS = """
import asyncio, threading, time, concurrent.futures as c
go, started, done, paid = threading.Event(), threading.Event(), threading.Event(), []
def work():
    started.set(); go.wait()
    try: paid.append(call_tool('add', {'a': 1, 'b': 2}))
    finally: done.set()
"""
REUSED = {
    "thread of to_thread": (
        "await asyncio.to_thread(int)",
        "asyncio.create_task(asyncio.to_thread(work)); await asyncio.sleep(0)",
    ),
    "pool": (
        "pool = c.ThreadPoolExecutor(1); pool.submit(int).result()",
        "jobs = [pool.submit(work) for _ in range(20)]",
    ),
    "thread id": (
        "end = threading.Event(); old = threading.Thread(target=end.wait); old.start()",
        "end.set(); old.join(); time.sleep(0.1)\n"  # Its stack is freed after `join` returns.
        "new = threading.Thread(target=work); new.start(); assert new.ident == old.ident",
    ),
}


@pytest.mark.parametrize("case", REUSED)
def test_failed_steps_work_loses_its_tools_in_a_thread_that_is_reused(box, case):
    earlier, failing = REUSED[case]
    with box.session([add], setup=WORKERS, tool_style="sync") as session:
        value(session, earlier)
        assert session.run(f"{failing}\nstarted.wait(); 1 / 0").error.type == "ZeroDivisionError"
        assert value(session, "go.set(); done.wait(); paid") == []
        if case == "pool":
            assert value(session, "sum(job.cancelled() for job in jobs)") == 19


def test_failed_step_spares_an_earlier_steps_jobs_in_a_pool_that_it_adds_a_thread_to(box):
    earlier = """
pool = c.ThreadPoolExecutor(1); jobs = [pool.submit(work) for _ in range(4)]; started.wait()
"""
    failing = "started.clear(); pool._max_workers = 2; own = pool.submit(work); started.wait(); 1/0"
    with box.session([add], setup=WORKERS) as session:
        value(session, earlier)
        assert session.run(failing).error.type == "ZeroDivisionError"
        assert value(session, "go.set(); c.wait(jobs); [paid, own.cancelled()]") == [[3] * 4, True]


def test_failed_step_spares_the_tasks_that_an_earlier_steps_task_starts(session):
    earlier = """
import asyncio; go, started, end = asyncio.Event(), asyncio.Event(), asyncio.Event()
async def child(): started.set(); return await end.wait()
async def parent(): await go.wait(); return await asyncio.gather(child(), child())
task = asyncio.create_task(parent())
"""
    value(session, earlier)
    failed = session.run("own = asyncio.create_task(end.wait()); go.set(); await started.wait(); x")
    assert "were cancelled: 1." in failed.stderr
    assert value(session, "end.set(); [await task, own.cancelled()]") == [[True, True], True]


def test_cancel_while_a_step_waits_for_a_threads_call_stops_that_thread(servers):
    code = """
import sys, threading, time
def work():
    for tool in 'first', 'second':
        try: call_tool(tool, {})
        except ToolError: pass
def report():
    while not calls._closed: time.sleep(0.01)
    print('waiting', flush=True)
calls = call_tool.__self__._calls
(thread := threading.Thread(target=work)).start()
while not calls._in_flight: time.sleep(0.01)
threading.Thread(target=report).start()
"""
    made = []
    with servers().session() as session:
        session.pause(code, stream=True)
        assert session.receive()["method"] == "output"
        session.send(method="cancel")
        assert session_alive(session.finish())
        session.value("thread.join()", {"second": lambda: made.append(1)})
    assert made == []


def test_cancel_while_a_step_delivers_its_files_stops_its_thread(servers):
    code = f"{WORKERS}\nthreading.Thread(target=work).start(); open('a', 'w').write('1')"
    with servers().session() as session:
        session.start(code, chunks=True)
        assert "method" in session.receive()  # The offer of the file, which nobody reads.
        session.send(method="cancel")
        assert session_alive(session.finish())
        assert session.value("go.set(); done.wait(); paid", {"add": add}) == []


def test_model_is_told_of_tasks_that_a_step_leaves(session):
    assert "left running: 1" in session.run(LIVES_ON["task"][0]).text()
    assert session.run("await asyncio.sleep(0); 1").text() == "1"


def test_own_module_is_imported_again_only_once_it_has_changed(session):
    files = {"outer.py": "from inner import n\nseen = []", "inner.py": "n = 1"}
    assert value(session, "import outer; outer.seen.append(1); outer.n", files=files) == 1
    assert value(session, "import outer; outer.seen") == [1]
    assert value(session, "open('inner.py', 'w').write('n = 2')\nfrom outer import n; n") == 2
    assert value(session, "import outer; outer.n", files={"inner.py": "n = 3"}) == 3


EDITED = {  # The module that is edited, the other files, and the import before and after.
    "no __init__.py": ("p/a.py", {}, "from p import a", "from p import a; a.n"),
    "relative import": (
        "p/a.py",
        {"p/__init__.py": "from .a import n", "p/b.py": ""},
        "import p.b",
        "import p.b; p.b and p.n",
    ),
    "through a new module": ("a.py", {"b.py": "from a import n"}, "import a", "import b; b.n"),
    "through a new package": (
        "a.py",
        {"p/b.py": "from a import n"},
        "import a",
        "from p.b import n; n",
    ),
    "through import_module": (
        "a.py",
        {"b.py": "import importlib; n = importlib.import_module('a').n"},
        "import b",
        "import b; b.n",
    ),
    "importer after the edited one": (
        "a.py",
        {"b.py": "from a import n"},
        "import b",
        "import a; import b; b.n",
    ),
}


@pytest.mark.parametrize("case", EDITED)
def test_import_sees_an_edit(session, case):
    edited, others, before, after = EDITED[case]
    value(session, before, files={edited: "n = 1", **others})
    assert value(session, after, files={edited: "n = 2"}) == 2


def test_import_sees_an_edit_in_the_step_whose_function_first_imported_the_module(session):
    code = "def f(): import a\nf(); open('a.py', 'w').write('n = 2')\nimport a; a.n"
    assert value(session, code, files={"a.py": "n = 1"}) == 2


def test_import_of_an_edited_module_leaves_the_others_loaded(session):
    files = {"a.py": "n = 1", "b.py": "n = 0", "c.py": "from a import n"}
    value(session, "import importlib, a, b, c", files=files)
    code = "import a; [a.n, importlib.reload(b).n, importlib.reload(c).n]"
    assert value(session, code, files={"a.py": "n = 2"}) == [2, 0, 2]


@pytest.mark.parametrize("how", ["import a", "a = __import__('importlib').import_module('a')"])
def test_module_first_imported_in_a_function_is_imported_again_after_an_upload(session, how):
    assert value(session, f"def f():\n    {how}\n    return a.n\nf()", files={"a.py": "n = 1"}) == 1
    assert value(session, "import a; a.n", files={"a.py": "n = 2"}) == 2


@pytest.mark.parametrize("code", ["sys.stdout = io.StringIO(); 1 / 0", "sys.stdout.close()"])
def test_next_step_can_print_whatever_became_of_stdout(session, code):
    session.run(f"import io, sys; {code}")
    assert session.run("print(1)").stdout == "1\n"


def test_thread_that_prints_under_a_lock_does_not_hold_up_a_save(session):
    code = """
import threading, time
lock = threading.Lock()
class Guarded:
    def __getstate__(self):
        time.sleep(0.05)
        with globals()['lock']: return {}
def report():
    while True:
        with lock: print(1, flush=True)
        time.sleep(0.01)
guarded = Guarded(); threading.Thread(target=report, daemon=True).start()
"""
    value(session, code)
    session.save()
    assert "guarded" not in session.state_dropped


def test_thread_that_floods_stdout_during_a_save_does_not_exhaust_memory(box):
    code = """
import threading
go, done = threading.Event(), threading.Event()
def flood():
    go.wait()
    for _ in range(300): print('y' * 1_000_000)
    done.set()
class Slow:
    def __reduce__(self): go.set(); done.wait(); return int, ()
slow = Slow(); threading.Thread(target=flood).start()
"""
    with box.session(memory_mb=150) as session:
        value(session, code)
        session.save()
        result = session.run("done.is_set()")
    assert result.value is True and not result.restarted
    assert result.stdout.startswith("yyy") and "were dropped" in result.stderr


def test_call_that_the_program_gave_up_on_does_not_hold_the_step(box):
    release = threading.Event()

    def stuck() -> bool:
        return release.wait(PATIENCE_S)

    code = "import asyncio\ntry: await asyncio.wait_for(stuck(), 0.2)\nexcept TimeoutError: pass"
    with box.session([stuck, add]) as session:
        assert [call.status for call in session.run(code).calls] == ["running"]
        release.set()
        assert value(session, "add(1, 2)") == 3


STUCK = {
    "loop": "while True: pass",
    "sleep": "import time; time.sleep(60)",
    "printing": "while True: print('x' * 5000)",
    "except Exception": "while True:\n    try: sum(range(99))\n    except Exception: pass",
    "lock": "import threading; threading.Event().wait()",
    "await": "import asyncio; await asyncio.sleep(60)",
    "loop under await": "import asyncio; await asyncio.sleep(0)\nwhile True: pass",
    "asyncio.run": "import asyncio; asyncio.run(asyncio.sleep(60))",
    "busy task": "import asyncio\nasync def f():\n    while True: pass\nawait asyncio.gather(f())",
    "calls": "while True:\n    try: add(1, 2)\n    except ToolError: pass",
    "awaited calls": "import asyncio\nwhile True: await asyncio.gather(add(1, 2), add(3, 4))",
}


@pytest.mark.parametrize("case", STUCK)
def test_timeout_interrupts_the_step_and_keeps_the_session(session, case):
    result = session.run(f"x = 1\n{STUCK[case]}", timeout_s=0.2)
    assert result.status == "timeout" and "lives on" in result.text()
    assert 'stopped at:\n  File "<program' in result.stderr
    assert value(session, "import asyncio; await asyncio.sleep(0); await add(x, 1)") == 2


def test_interrupt_runs_finally_blocks_but_no_tool(session):
    code = "try:\n    __import__('time').sleep(60)\nfinally:\n    x = 1; add(1, 2)"
    assert session.run(code, timeout_s=0.2).calls == []
    assert value(session, "x") == 1


def test_interrupt_spares_the_tasks_of_earlier_steps(session):
    value(session, LIVES_ON["task"][0])
    assert session.run("await asyncio.sleep(60)", timeout_s=0.2).status == "timeout"
    assert value(session, LIVES_ON["task"][1]) is True


def test_limit_on_tool_calls_keeps_the_session(session):
    result = session.run("n = 0\nwhile True: n = add(n, 1)", tool_calls=3)
    assert (result.status, value(session, "n")) == ("tool_limit", 3)


def test_cpu_time_of_earlier_steps_does_not_count_against_a_step(session):
    value(session, "import time\nwhile time.process_time() < 0.7: pass")
    result = session.run("{1: object()}", cpu_s=0.5)
    assert result.ok and "time left" not in result.stderr and result.usage.cpu_ms < 400


def test_peak_of_an_earlier_step_does_not_count_against_a_step(session):
    assert session.run("len(b'x' * 200_000_000)").usage.peak_memory_mb > 200
    result = session.run("list(range(100_000))", memory_mb=120)
    assert len(result.value) == 100_000 and result.usage.peak_memory_mb < 120


def test_files_are_those_that_the_step_changed(jailed_session):
    def files(code, **options):
        return jailed_session.run(code, **options).files

    assert files("open('b', 'w').write('1')", files={"a": "1"}) == {"b": b"1"}
    assert files("open('a').read() + open('b').read()") == {}
    for n in range(2, 10):  # Within one tick of the clock, and with the same size.
        assert files(f"open('b', 'w').write('{n}')") == {"b": b"%d" % n}
        assert files("open('a', 'w').write('x')", files={"a": "1"}) == {"a": b"x"}
    assert files("import os; os.rename('b', 'c')") == {"c": b"9"}
    assert files("os.remove('a'); os.remove('c')") == {}
    assert files("open('c', 'w').write('9')") == {"c": b"9"}


def test_file_left_open_is_flushed_after_each_step(jailed_session):
    assert jailed_session.run("f = open('a', 'w'); f.write('1')").files == {"a": b"1"}
    assert jailed_session.run("f.write('2')").files == {"a": b"12"}
    assert jailed_session.run("f.close(); g = open('a', 'a'); g.write('3')").files == {"a": b"123"}


def test_write_through_a_memory_map_is_noticed(jailed_session):
    code = "import mmap; f = open('a', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0]"
    jailed_session.run(code, files={"a": "00"})
    for n in b"12":
        assert jailed_session.run(f"m[0] = {n}").files == {"a": b"%c0" % n}
    assert jailed_session.run("m[0]").files == {}


def test_unchanged_files_are_not_read(session):
    value(session, "open('a', 'wb').write(bytes(1000))")
    watch = (
        "import sys; opened = []; sys.addaudithook(lambda e, a: e == 'open' and opened.append(1))"
    )
    value(session, watch)
    assert value(session, "len(opened)") == 0
    value(session, "open('b', 'w').write('x')")
    assert 1 < value(session, "len(opened)") <= 3


def test_files_of_an_interrupted_step_come_with_the_next_even_after_a_save(session):
    session.run("open('a', 'w').write('1')\nwhile True: pass", timeout_s=0.2)
    session.save()
    assert session.run("1").files == {"a": b"1"}


def test_program_that_holds_every_descriptor_keeps_them_and_gets_its_files(session):
    code = (
        "held = []\ntry:\n    while True: held.append(open(str(len(held)), 'w'))\nexcept OSError: 0"
    )
    result = session.run(code)
    assert result.ok and len(result.files) == value(session, "sum(f.write('x') for f in held)")


def test_exit_work_happens_at_the_end_and_calls_no_tool(box):
    code = """
import atexit, zipfile
atexit.register(print, 'bye'); atexit.register(add, 1, 2)
archive = zipfile.ZipFile('a.zip', 'w'); archive.writestr('b', 'c')
"""
    session = box.session([add])
    assert session.run(code).stdout == session.run("1").stdout == ""
    last = session.close()
    assert (last.stdout, last.calls) == ("bye\n", [])
    assert b"PK\x05\x06" in last.files["a.zip"]  # The record that ends a complete archive.


def test_save_that_meets_an_endless_reduce_drops_that_variable(box):
    code = "class A:\n    def __reduce__(self):\n        while True: pass\na, b = A(), 1"
    with box.session(timeout_s=1) as session:
        session.run(code)
        assert box.run("b", state=session.save()).value == 1
        assert list(session.state_dropped) == ["a"]
        assert value(session, "type(a).__name__") == "A"


def test_save_calls_no_tool(box):
    calls = []
    with box.session([add], on_call=calls.append) as session:
        session.run("class A:\n    def __reduce__(self): return int, (add(1, 2),)\na = A()")
        session.save()
        assert calls == [] and list(session.state_dropped) == ["a"]
