import hashlib
import os
import pty
import select

import pytest

from tests.harness import TOKEN, Server, until


def of_run(server, name, run_id):
    return until(lambda: [e for e in server.events(name) if e["run_id"] == run_id])


def test_run_and_call_are_logged_by_size_and_hash_never_by_content(server, client):
    code = "print(call_tool('lookup', {'q': 'private-argument'})); raise KeyError('private-text')"
    run_id = client.result(code, {"lookup": lambda q: "private-result"})["run_id"]
    (run,), (call,) = of_run(server, "run_finished", run_id), of_run(server, "tool_call", run_id)
    assert run["program_sha256"] == hashlib.sha256(code.encode()).hexdigest()
    assert (run["outcome"], run["program_bytes"], run["tool_calls"]) == ("error", len(code), 1)
    assert (call["tool"], call["outcome"], call["result_bytes"]) == ("lookup", "succeeded", 16)
    assert "private-" not in server.log() and TOKEN not in server.log()


def test_terminal_gets_readable_lines_and_no_escape_from_a_program():
    ours, theirs = pty.openpty()
    with open(ours, "rb", 0) as terminal, Server(stderr=theirs) as server:
        os.close(theirs)
        with server.connect() as client:
            client.result(r"call_tool('\x1b]0;title\x07\nforged', {})", {})
        shown = b""
        while b"run_finished" not in shown:
            assert select.select([terminal], [], [], 20)[0]
            shown += terminal.read(65536)
    assert b"tool_call" in shown and b'{"' not in shown
    assert b"\x1b]" not in shown and b"\nforged" not in shown


@pytest.mark.slow
def test_stalled_log_reader_stops_neither_runs_nor_deadlines_nor_the_exit():
    unread, stderr = os.pipe()
    with open(unread, "rb"), Server(stderr=stderr) as server, server.connect() as client:
        calls = "for _ in range(1000): call_tool('t' * 200, {})"
        assert client.result(calls, {"t" * 200: list})["status"] == "completed"
        until(lambda: not select.select([], [stderr], [], 0)[1])
        os.close(stderr)
        assert client.error("while True: pass", limits={"timeout_s": 0.1})["code"] == -32002
    assert server.process.returncode == 0


def test_metrics_count_outcomes_and_never_quote_a_program():
    with Server() as server, server.connect() as client:
        client.result("call_tool('planted', {})", {"planted": list})
        client.result("class planted(Exception): pass\nraise planted")
        client.error("import os; os._exit(1)")
        client.pause("call_tool('t', {})")
        for outcome in "completed", "error", "crashed":
            until(lambda o=outcome: server.metric(f'toolcell_runs_total{{outcome="{o}"}}') == 1)
        assert server.metric('toolcell_tool_calls_total{outcome="succeeded"}') == 1
        assert server.metric("toolcell_run_seconds_count") == 3
        assert (
            server.metric("toolcell_runs_in_flight") == server.metric("toolcell_connections") == 1
        )
        until(lambda: server.metric("toolcell_executors_ready"))
        assert "planted" not in server.get("/metrics", {"X-Toolcell-Token": TOKEN})[1]
