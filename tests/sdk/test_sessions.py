"""`box.session()`: its options, its turns, and its end."""

import asyncio
import concurrent.futures
import gc
import gzip
import pickle
import threading

import pytest

from tests.harness import PATIENCE_S, TOKEN, Server, until
from toolcell import AsyncSandbox, Sandbox, ToolcellError

CRASH = "import os; os._exit(1)"


@pytest.fixture
def own_server():
    with Server("--max-sessions", 2, "--max-runs", 1) as server:
        yield server


def test_async_session_starts_in_any_of_three_ways(server):
    async def main():
        async with AsyncSandbox(server.url, token=TOKEN) as box:
            async with box.session(setup="x = 1") as entered:
                sessions = [entered, await box.session(setup="x = 1"), box.session(setup="x = 1")]
                for session in sessions:
                    await session.run("x += 1")
                    assert (await box.run("x", state=await session.save())).value == 2
                    assert (await session.close()).ok

    asyncio.run(main())


def test_sessions_and_runs_share_nothing(box):
    with box.session() as one, box.session() as other:
        one.run("x = 1; open('a', 'w').close()")
        for run in (other.run, box.run):
            assert run("import os; ['x' in globals(), os.listdir()]").value == [False, []]


def test_state_moves_between_sessions_and_runs_and_a_branch_is_apart(box):
    first = box.run("x = [1]\ndef f(): return x\nopen('a', 'w').write('1')", keep_state=True)
    with box.session(state=first.state) as session:
        assert session.run("x.append(2)").files == {}
        saved = session.save()
        with box.session(state=saved) as branch:
            assert branch.run("x.append(3); f()").value == [1, 2, 3]
        assert session.run("f()").value == [1, 2]
        kept = session.run("x.append(4)", keep_state=True).state
    assert saved.startswith(b"toolcell-state 1 ")
    assert box.run("[f(), open('a').read()]", state=kept).value == [[1, 2, 4], "1"]


def test_state_overrides_the_setup_and_inputs_override_the_state(box):
    state = box.run("a = b = 'state'", keep_state=True).state
    options = {"setup": "a = c = 'setup'; seen = b", "inputs": {"b": "input"}, "state": state}
    with box.session(autosave=True, **options) as session:
        assert session.run("[a, b, c, seen]").value == ["state", "input", "setup", "input"]
        session.run("b = 'step'")
        assert session.run("b").value == "step"
        session.run(CRASH)
        assert session.run("[a, b]").value == ["state", "step"]


def test_failed_setup_and_damaged_state_are_errors_and_leave_no_session(own_server):
    with Sandbox(own_server.url, token=TOKEN) as box:
        with pytest.raises(ToolcellError, match=r"(?s)setup failed.*ZeroDivisionError"):
            box.session(setup="1 / 0")
        with pytest.raises(ToolcellError, match=r"(?s)state could not be loaded.*damaged"):
            box.session(state=b"nonsense")
        until(lambda: own_server.metric("toolcell_sessions") == 0)


def test_first_step_names_what_the_state_did_not_restore(box):
    code = "class A:\n    def __reduce__(self): return divmod, (1, 0)\na = A()"
    with box.session(state=box.run(code, keep_state=True).state) as session:
        first, second = session.run("1"), session.run("1")
    assert "Not restored: a (" in first.text() and not first.restarted
    assert second.text() == "1"


def test_options_of_the_session_are_the_defaults_of_its_steps(box):
    printed = []
    with box.session(output_bytes=50, on_output=lambda _, text: printed.append(text)) as session:
        assert session.run("print('x' * 60)", output_bytes=None).truncated
        assert not session.run("print('y' * 60)", output_bytes=99).truncated
    assert "".join(printed) == "x" * 50 + "y" * 60 + "\n"


def test_bad_request_leaves_the_session_as_it_was(box):
    with pytest.raises(TypeError, match=r"session.*autosafe"):
        box.session(autosafe=True)
    with box.session() as session:
        session.run("x = 1")
        for options in ({"timeout_s": 1e8}, {"state": b""}, {"files": {"../a": ""}}):
            with pytest.raises(ToolcellError) as caught:
                session.run("x = 2", **options)
            assert caught.value.code == -32602
        result = session.run("x")
    assert (result.value, result.restarted) == (1, False)


def test_tool_definition_describes_the_session(box):
    def lookup(key: str) -> str: ...

    with box.session([lookup], timeout_s=7) as session:
        text = session.tool_definition()["description"]
        assert "def lookup" in text and "7 s" in text and "one live process" in text
        assert "def lookup" not in session.tool_definition([])["description"]


def test_concurrent_callers_take_turns(box):
    code = "import time; seen = n; time.sleep(0.005); n = seen + 1; n"
    with (
        box.session(setup="n = 0", autosave=True) as session,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        assert sorted(r.value for r in threads.map(session.run, [code] * 24)) == [*range(1, 25)]


def test_tool_cannot_use_its_own_session_but_can_use_another(box):
    def own() -> None:
        session.run("1")

    def another() -> int:
        return other.run("2").value

    with box.session([own, another]) as session, box.session() as other:
        assert "another session" in session.run("own()").error.message
        assert session.run("another()").value == 2


def test_cancel_interrupts_the_step_and_keeps_the_session(server):
    async def main():
        started = asyncio.Event()

        async def wait() -> None:
            started.set()
            await asyncio.Event().wait()

        async with AsyncSandbox(server.url, token=TOKEN) as box, box.session([wait]) as session:
            step = asyncio.create_task(session.run("x = 1; wait(); x = 2"))
            await started.wait()
            step.cancel()
            return await session.run("x")

    result = asyncio.run(main())
    assert (result.value, result.restarted) == (1, False)
    assert "previous step was stopped" in result.text()


def test_callback_that_raises_ends_the_step_and_keeps_the_session(server, box):
    def fail(*_):
        raise KeyError

    code = "x = 1; print(x)\nwhile True: pass"

    async def main():
        async with AsyncSandbox(server.url, token=TOKEN) as box, box.session() as session:
            with pytest.raises(KeyError):
                await session.run(code, on_output=fail)
            return await session.run("x")

    with box.session() as session:
        with pytest.raises(KeyError):
            session.run(code, on_output=fail)
        assert session.run("x").value == asyncio.run(main()).value == 1


def test_session_past_the_limit_is_refused_and_idle_ones_leave_room_for_runs(own_server):
    with Sandbox(own_server.url, token=TOKEN, retry_s=600) as box:
        first, second = box.session(), box.session()
        with pytest.raises(ToolcellError, match="--max-sessions") as caught:
            box.session()
        assert (caught.value.code, caught.value.retryable) == (-32012, True)
        assert box.run("1").ok and second.run("1").ok
        first.close()
        assert box.session().run("1").ok


def test_session_that_is_forgotten_or_whose_sandbox_closes_is_ended(own_server):
    with Sandbox(own_server.url, token=TOKEN) as box:
        kept = box.session()
        box.session().run("1")
        gc.collect()
        until(lambda: own_server.metric("toolcell_sessions") == 1)
    until(lambda: own_server.metric("toolcell_sessions") == 0)
    assert kept.close() is None
    with pytest.raises(ToolcellError, match="closed"):
        kept.run("1")


def test_session_keeps_its_sandbox_alive(server):
    session = Sandbox(server.url, token=TOKEN).session()
    gc.collect()
    assert session.run("1").ok


def test_close_ends_the_step_in_flight(box):
    started = threading.Event()
    session = box.session(on_output=lambda *_: started.set())
    with concurrent.futures.ThreadPoolExecutor() as threads:
        step = threads.submit(session.run, "print(1)\nwhile True: pass")
        assert started.wait(PATIENCE_S)
        assert session.close() is None
        with pytest.raises(ToolcellError, match="session is closed"):
            step.result()
    for use in (session.save, lambda: session.run("1")):
        with pytest.raises(ToolcellError, match="session is closed"):
            use()


def test_close_does_not_wait_for_a_thread_that_never_ends(box):
    session = box.session()
    session.run("import threading; threading.Thread(target=threading.Event().wait).start()")
    note = session.run("import gzip; f = gzip.open('a.gz', 'wt'); f.write('x')").stderr
    assert note == "The file 'a.gz' is still open, and incomplete until it is closed.\n"
    assert gzip.decompress(session.close().files["a.gz"]) == b"x"


def test_forked_child_gets_a_branch_and_leaves_the_parents_process_alone(server, python):
    code = f"""
import os, warnings
from toolcell import Sandbox
warnings.simplefilter('ignore')
with Sandbox({server.url!r}, token={TOKEN!r}) as box, box.session() as session:
    session.run('x = 1'); session.save(); session.run('x = 2')
    if not (child := os.fork()):
        result = session.run('x')
        print(result.value, result.restarted, flush=True)
        session.close(); os._exit(0)
    os.waitpid(child, 0)
    result = session.run('x')
    print(result.value, result.restarted)
"""
    assert python(code) == "1 True\n2 False\n"


def test_restarted_result_pickles_and_compares_as_before(box):
    with box.session() as session:
        session.run(CRASH)
        result = session.run("list(range(9999))")
    copy = pickle.loads(pickle.dumps(result))
    assert copy == result and copy.restarted and copy.text() == result.text()
    assert result.value == list(range(9999))
