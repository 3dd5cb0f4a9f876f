"""Each way that a run is stopped: its own code, the output so far, and a connection that works."""

import time

import pytest

from tests.harness import Server, until

IN_ONE_C_CALL = "sum(range(10**14))"


@pytest.mark.parametrize(
    ("code", "limits", "expected"),
    [
        ("import time; time.sleep(600)", {"timeout_s": 0.5}, (-32002, "timeout_s")),
        (IN_ONE_C_CALL, {"timeout_s": 0.5}, (-32002, "timeout_s")),
        (IN_ONE_C_CALL, {"cpu_s": 0.2}, (-32002, "cpu_s")),
        (
            "import signal; signal.signal(15, signal.SIG_IGN)\nwhile True: pass",
            {"cpu_s": 0.2},
            (-32002, "cpu_s"),
        ),
        ("b'x' * 2**28", {"memory_mb": 64}, (-32003, "memory_mb")),
        ("import os; os._exit(3)", {}, (-32004, None)),
        ("import os; os.abort()", {}, (-32004, None)),
        ("while True: call_tool('t', {})", {"tool_calls": 3}, (-32009, None)),
    ],
)
def test_stopped_run_keeps_its_output_and_the_next_run_works(jailed, code, limits, expected):
    before = "import sys; print('out', end=''); print('err', end='', file=sys.stderr)\n"
    error = jailed.error(before + code, {"t": list}, limits=limits)
    data = error["data"]
    assert (error["code"], data.get("limit")) == expected
    assert data["stdout"] == "out" and data["stderr"].startswith("err")
    assert data["run_id"] and data["usage"]["tool_calls"] == limits.get("tool_calls", 0)
    assert jailed.value("1 + 1") == 2


def test_timeout_stands_still_while_a_tool_is_owed(client):
    slow = {"t": lambda: time.sleep(1.2)}
    result = client.result("call_tool('t', {})", slow, limits={"timeout_s": 1})
    assert result["status"] == "completed" and result["usage"]["wall_ms"] >= 1200


def test_cpu_time_never_stands_still(client):
    code = "import threading; threading.Thread(target=call_tool, args=['t', {}]).start()\n"
    client.pause(code + "while True: pass", limits={"cpu_s": 0.2})
    error = client.receive()["error"]
    assert error["data"]["limit"] == "cpu_s" and error["data"]["usage"]["cpu_ms"] >= 200


def test_wait_for_tools_has_a_limit_of_its_own(client):
    client.pause("call_tool('t', {})", limits={"tool_wait_s": 0.2})
    assert client.receive()["error"]["data"]["limit"] == "tool_wait_s"


def test_usage_is_measured_from_outside(client):
    code = "import time; kept = b'x' * 100 * 2**20\nwhile time.process_time() < 0.3: pass"
    usage = client.result(code)["usage"]
    assert 100 < usage["peak_memory_mb"] < 170
    assert 200 < usage["cpu_ms"] <= usage["wall_ms"] + 20


def test_runs_past_max_runs_wait_their_turn_and_past_the_queue_are_refused():
    with Server("--max-runs", 1, "--max-queue", 2) as server:
        with server.connect() as a, server.connect() as b, server.connect() as c:
            call = a.pause("call_tool('t', {})")
            for count, waiting in enumerate((b, c), 1):
                waiting.start("call_tool('t', {})")
                until(lambda count=count: server.metric("toolcell_runs_queued") == count)
            with server.connect() as late:
                error = late.error("1")
                assert (error["code"], "--max-queue" in error["message"]) == (-32010, True)
            assert "result" in a.resume(call)
            assert b.receive()["method"] == "call_tool"
            assert c.ask("cancel")["result"] is True
            error = c.receive()["error"]
            assert error["code"] == -32008 and "data" not in error


def test_run_that_waits_too_long_is_not_started():
    flags = ("--max-runs", 1, "--queue-timeout-s", 1)
    with Server(*flags) as server, server.connect() as a, server.connect() as b:
        call = a.pause("call_tool('t', {})")
        error = b.error("1")
        assert (error["code"], "--max-runs" in error["message"]) == (-32010, True)
        a.resume(call)
        assert b.value("1") == 1
