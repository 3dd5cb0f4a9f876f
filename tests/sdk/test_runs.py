import asyncio
import concurrent.futures
import contextvars
import datetime
import os
import signal
import subprocess
import sys
import threading

import pytest

import toolcell
from tests.harness import PATIENCE_S, TOKEN, until
from toolcell import AsyncSandbox, Sandbox, Tool, ToolcellError


def add(a: int, b: int = 1) -> int:
    return a + b


def outcome(server, run_id=None):
    events = server.events("run_finished")
    return [event["outcome"] for event in events if run_id in (None, event["run_id"])]


def test_result_has_output_value_and_usage(run):
    code = "import sys\nprint(add(year, b=2))\nprint('careful', file=sys.stderr)\n{'day': day}"
    result = run(code, [add], inputs={"year": 2026, "day": datetime.date(2026, 1, 2)})
    assert (result.ok, result.status, result.error) == (True, "completed", None)
    assert (result.stdout, result.stderr, result.truncated) == ("2028\n", "careful\n", False)
    assert result.value == {"day": "2026-01-02"}
    assert result.run_id and result.usage.tool_calls == 1 and result.usage.peak_memory_mb > 0
    assert result.calls == [toolcell.Call("add", {"a": 2026, "b": 2}, "succeeded")]
    assert result.text() == "2028\n{'day': '2026-01-02'}\nstderr:\ncareful"


def test_failure_lists_the_calls_that_already_ran(run):
    def refund(order: int):
        return "paid"

    result = run("for i in range(40): add(i)\nrefund(7)\n1 / 0", [add, refund])
    assert (result.ok, result.status) == (False, "error")
    assert (result.error.type, result.error.line) == ("ZeroDivisionError", 3)
    assert "ZeroDivisionError" in result.text()
    assert "- refund(order=7): succeeded" in result.text()
    assert "- 30 more of add: succeeded" in result.text()


def test_model_can_tell_which_of_thirty_refunds_were_made(box):
    refund = toolcell.Tool("refund", lambda note, order: None)
    text = box.run("for n in range(30): refund('sorry ' * 99, f'A{n}')\n1 / 0", [refund]).text()
    assert all(f"order='A{n}'" in text for n in range(30))


def test_list_of_calls_is_bounded_and_shows_how_far_they_got():
    def text(calls):
        return toolcell.Result(status="error", calls=calls).text()

    lookups = [toolcell.Call("find", {"id": n}, "succeeded") for n in range(9000)]
    refunds = [toolcell.Call("refund", {"order": n}, "succeeded") for n in range(200)]
    shown = text(lookups + refunds)
    assert len(shown) < 10_000 and "not shown, (id=8999)" in shown
    assert all(f"(order={n})" in shown for n in range(200))
    shown = text([toolcell.Call(f"t{n % 4096}", {"a": "x" * 999}, "failed") for n in range(10**4)])
    assert len(shown) < 40_000 and "Other calls" in shown


@pytest.mark.parametrize("name", ["add", "call_tool", "class", "not a name", 1])
def test_input_with_a_bad_name_is_refused_alike_at_any_size(box, client, name):
    tools = [{"name": "add", "input_schema": {}}]
    expected = client.error("1", inputs={name: "x"}, tools=tools)
    for size in 1, 100_000:
        with pytest.raises(toolcell.ToolcellError) as caught:
            box.run("1", [add], inputs={name: "x" * size})
        assert (caught.value.code, str(caught.value)) == (expected["code"], expected["message"])


@pytest.mark.parametrize(
    ("status", "code", "options"),
    [
        ("timeout", "while True: pass", {"timeout_s": 0.3}),
        ("memory", "a = []\nwhile True: a.append('x' * 10**6)", {"memory_mb": 100}),
        ("tool_limit", "while True: add(1)", {"tool_calls": 3}),
        ("crashed", "import os; os._exit(3)", {}),
        ("forbidden", "import ctypes; ctypes.CDLL(None).fork()", {}),
    ],
)
def test_kill_is_a_result_with_the_state_that_went_in(servers, status, code, options):
    with Sandbox(servers("--policy", "full").url, token=TOKEN) as box:
        state = box.run("x = 5", keep_state=True).state
        result = box.run(f"print(x)\nx = 6\n{code}", [add], state=state, keep_state=True, **options)
        assert (result.status, result.stdout, result.state) == (status, "5\n", state)
        assert result.error.message in result.text()
        assert box.run("x", state=result.state).value == 5


def test_policy_and_tool_style_reach_the_server(box):
    assert box.run("import os", policy="strict").error.type == "ImportError"
    code = "pending = add(1)\nimport asyncio\nasyncio.iscoroutine(pending), await pending"
    assert box.run(code, [add], tool_style="async").value == [True, 2]


def test_output_arrives_while_the_program_runs(run):
    seen, printed = [], threading.Event()

    def on_output(stream, text):
        seen.append((stream, text))
        printed.set()

    def wait():
        return printed.wait(PATIENCE_S)

    result = run("print('early')\nwait()", [wait], on_output=on_output)
    assert result.value is True
    assert "".join(text for _, text in seen) == "early\n" and seen[0][0] == "stdout"


def test_calls_are_reported_as_they_start_and_end_on_the_callers_thread(run):
    seen = []
    run("add(1)", [add], on_call=lambda call: seen.append((call.status, threading.get_ident())))
    assert seen == [("running", threading.get_ident()), ("succeeded", threading.get_ident())]


def test_async_callback_is_awaited(server):
    seen = []

    async def on_output(stream, text):
        await asyncio.sleep(0)
        seen.append(text)

    async def main():
        async with AsyncSandbox(server.url, token=TOKEN) as box:
            await box.run("print(1)", on_output=on_output)

    asyncio.run(main())
    assert "".join(seen) == "1\n"


def test_async_callback_is_refused_where_nothing_would_await_it(box):
    async def on_output(stream, text): ...

    with pytest.raises(ToolcellError, match=r"on_output is async.*AsyncSandbox"):
        box.run("print(1)", on_output=on_output)


@pytest.mark.parametrize("error", [ValueError("mine"), ToolcellError("mine", -32602)], ids=repr)
def test_callbacks_exception_ends_the_run_and_reaches_the_caller(run, error):
    def on_call(call):
        raise error

    with pytest.raises(type(error), match="mine"):
        run("add(1)\nwhile True: pass", [add], on_call=on_call)
    assert run("2").value == 2


@pytest.mark.slow
def test_200_threads_share_a_sandbox_with_their_own_tools(box):
    caller, everyone = contextvars.ContextVar("caller"), threading.Barrier(200)

    def ask(n):
        caller.set(n)
        everyone.wait(PATIENCE_S)
        return box.run(
            "mine(), n", [Tool("mine", lambda: [n, caller.get()])], inputs={"n": n}
        ).value

    with concurrent.futures.ThreadPoolExecutor(200) as threads:
        assert list(threads.map(ask, range(200))) == [[[n, n], n] for n in range(200)]


@pytest.mark.slow
def test_more_tasks_than_connections_share_a_sandbox_with_their_own_tools(server):
    caller = contextvars.ContextVar("caller")

    async def ask(box, n):
        async def mine():
            return [n, caller.get()]

        caller.set(n)
        return (await box.run("mine()", [mine])).value

    async def main():
        async with AsyncSandbox(server.url, token=TOKEN) as box:
            return await asyncio.gather(*(ask(box, n) for n in range(300)))

    assert asyncio.run(main()) == [[n, n] for n in range(300)]


def test_blocking_sandbox_works_inside_a_running_loop(box):
    async def twice(x):
        return 2 * x

    async def cell():
        return box.run("twice(add(1))", [add, twice]).value

    assert asyncio.run(cell()) == 4


def test_async_sandbox_outlives_a_loop(server):
    box = AsyncSandbox(server.url, token=TOKEN)
    assert [asyncio.run(box.run(code)).value for code in "12"] == [1, 2]


def test_tool_can_run_another_program(box):
    def inner():
        return box.run("add(1)", [add]).value

    assert box.run("inner() + 1", [inner]).value == 3


def test_cancelling_the_task_cancels_the_run(server):
    before = outcome(server).count("cancelled")

    async def main():
        started = asyncio.Event()
        async with AsyncSandbox(server.url, token=TOKEN) as box:
            code = "add(1)\nwhile True: pass"
            task = asyncio.create_task(box.run(code, [add], on_call=lambda _: started.set()))
            await started.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            until(lambda: outcome(server).count("cancelled") == before + 1)
            assert (await box.run("1")).ok

    asyncio.run(main())


def test_ctrl_c_cancels_the_run(server, box):
    before = outcome(server).count("cancelled")

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            box.run("interrupt()\nwhile True: pass", [interrupt])
    finally:
        signal.signal(signal.SIGINT, previous)
    until(lambda: outcome(server).count("cancelled") == before + 1)
    assert box.run("1").ok


def test_closing_ends_a_run_in_flight_and_refuses_the_next(box):
    started = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        code = "add(1)\nwhile True: pass"
        running = threads.submit(box.run, code, [add], on_call=lambda _: started.set())
        assert started.wait(PATIENCE_S)
        box.close()
        with pytest.raises(ToolcellError, match="closed") as caught:
            running.result()
    assert [call.tool for call in caught.value.calls] == ["add"]
    with pytest.raises(ToolcellError, match="closed"):
        box.run("1")


@pytest.mark.parametrize(
    ("code", "options", "cause"),
    [
        ("#" * 70_000, {}, "--max-message-bytes"),
        ("'\ud800'", {}, "JSON"),
        (b"1", {}, "must be a str"),
        ("1", {"timeout_s": 10**6}, "timeout_s"),
        ("1", {"inputs": {"x": object()}}, "no JSON form"),
        ("1", {"inputs": {"x": "x" * 2**20}}, "--max-value-mb"),
        ("1", {"state": b"x" * 2**21}, "--max-value-mb"),
        ("1", {"timeout_s": float("inf")}, "finite"),
        ("1", {"inputs": [1]}, "must map names"),
        ("1", {"tools": add}, "list of functions"),
        ("1", {"state": "text"}, "Result.state"),
        ("1", {"files": {"a": b"x" * 2**20, "b": "x" * 2**20, "c": "x"}}, "--workspace-mb"),
        ("1", {"files": {"../a": b""}}, "relative"),
        ("1", {"files": {"a": 5}}, "bytes, text or a Path"),
        ("1", {"files": ["a.csv"]}, "must map names"),
        ("1", {"tools": [add, Tool("add", add)]}, "two tools"),
        ("1", {"tools": [lambda: 1]}, "has no name"),
        ("1", {"tools": {"add": add}}, "list of functions"),
    ],
    ids=lambda value: str(value)[:24].encode("unicode_escape").decode(),
)
def test_bad_request_names_its_cause_and_loses_nothing(tight, code, options, cause):
    with pytest.raises(ToolcellError, match=cause) as caught:
        tight.run(code, **options)
    assert (caught.value.code, caught.value.retryable) == (-32602, False)
    assert tight.run("1 + 1").value == 2


def test_misspelt_option_is_refused(box):
    with pytest.raises(TypeError, match="'timeout'"):
        box.run("1", timeout=5)


def test_info_describes_the_server(box):
    assert box.info()["limits"]["max_message_bytes"] == 2**20
    assert {"chunks", "state", "stream"} <= set(box.info()["features"])


def test_importing_the_package_is_light_and_the_sdk_imports_nothing_of_the_server():
    code = """
import sys, toolcell
assert not {"asyncio", "websockets", "msgspec", "click"} & sys.modules.keys()
from toolcell import *
import toolcell._cli
server = {"server", "jsonrpc", "framing", "broker", "engine", "jail", "psutil", "structlog"}
assert not {*server, "pydantic"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sdk_works_without_what_only_unix_has(server, python):
    code = f"""
import asyncio, ctypes, os, signal, socket, ssl, subprocess, sys, uuid
for name in "fcntl", "resource", "pwd", "grp", "termios", "uvloop", "psutil", "pyseccomp":
    sys.modules[name] = None
del os.fork, os.register_at_fork, os.getuid, os.geteuid, os.killpg, signal.SIGKILL
import toolcell, toolcell._cli
with toolcell.Sandbox({server.url!r}, token={TOKEN!r}) as box:
    print(box.run("one() + 1", [toolcell.Tool("one", lambda: 1)]).value)
"""
    assert python(code) == "2\n"
