"""What a program prints arrives, however it ends."""

import pytest

from jsonrpc import STDOUT_BUFFER_BYTES
from toolcell._shared.protocol import Code

PRINTING = "import sys\nprint('a line')\nprint('no newline', end='')\nsys.stderr.write('warned')\n"


@pytest.mark.parametrize(
    ("ending", "limits", "code"),
    [
        ("sum(range(10**13))", {"cpu_s": 0.2}, Code.TIMEOUT),
        ("b'x' * 2**28; sum(range(10**13))", {"memory_mb": 64, "cpu_s": 5}, Code.MEMORY),
        ("import os; os._exit(0)", {}, Code.CRASHED),
        ("import os; os.abort()", {}, Code.CRASHED),
    ],
)
def test_output_survives_an_end_inside_one_c_call(jailed, ending, limits, code):
    error = jailed.error(PRINTING + ending, limits=limits)
    assert error["code"] == code
    assert (error["data"]["stdout"], error["data"]["stderr"]) == ("a line\nno newline", "warned")


@pytest.mark.parametrize("first", ["None", "os.write(descriptor, data)"])
def test_kill_in_the_middle_of_a_flush_neither_loses_nor_doubles_text(servers, first):
    code = f"""
import os, sys
print("earlier", flush=True)
def write_all(descriptor, data):
    {first}
    os._exit(0)
sys.stdout.buffer._spill.__globals__["_write_all"] = write_all
print("a line", flush=True)
"""
    with servers("--policy", "full").connect() as client:
        assert client.error(code)["data"]["stdout"] == "earlier\na line\n"


def test_no_length_loses_text_at_the_edge_of_the_buffer(client):
    for size in range(STDOUT_BUFFER_BYTES - 8, STDOUT_BUFFER_BYTES + 2):
        assert client.result(f"print('x' * {size})\nprint('é')")["stdout"] == "x" * size + "\né\n"


def test_flood_keeps_its_head_and_tail(client):
    result = client.result("for n in range(100_000): print(n)", limits={"output_bytes": 200})
    assert result["truncated"]
    assert result["stdout"].startswith("0\n1\n") and result["stdout"].endswith("\n99999\n")


def test_streamed_line_arrives_while_the_program_runs(client):
    client.start("print('started')\nimport time\ntime.sleep(60)", stream=True)
    assert client.receive()["params"] == {"stream": "stdout", "text": "started\n"}
    client.send(method="cancel")
    assert client.finish()["error"]["data"]["stdout"] == "started\n"


def test_warnings_and_logs_go_to_stderr_and_fail_nothing(client):
    result = client.result("import logging, warnings\nwarnings.warn('stale')\nlogging.error('odd')")
    assert (result["status"], result["stdout"]) == ("completed", "")
    assert result["stderr"] == (
        "<program>:2: UserWarning: stale\n  warnings.warn('stale')\nERROR:root:odd\n"
    )
