"""What a program, or a server that is not ours, can send to the SDK."""

import pytest

from tests.sdk.scripted import Scripted
from toolcell import Result, RunError, Sandbox, Tool, ToolcellError
from toolcell._shared import archive

ECHO = Tool("echo", lambda x=None: x)


def play(script, max_receive_mb=1024, **options):
    with Scripted(script) as server, Sandbox(server.url, max_receive_mb=max_receive_mb) as box:
        return box.run("1", [ECHO], **options)


BAD_JSON = {
    "deep": "[" * 300 + "]" * 300,
    "deeper than the stack": '["]",' * 50_000 + "1" + "]" * 50_000,
    "huge number": "1e999",
}


@pytest.mark.parametrize("json", BAD_JSON.values(), ids=BAD_JSON)
def test_unusable_json_costs_one_call_or_the_value(json):
    def script(exchange):
        call = '{"method": "call_tool", "params": {"args": {"x": %s}, "tool": "echo"}, "id": 5}'
        exchange.socket.send(call % json)
        assert "cannot be read" in exchange.receive()["error"]["message"]
        exchange.socket.send(call % "1")
        assert exchange.receive()["result"] == 1
        response = '{"id": %d, "result": {"value": %s, "repr": "kept"}}'
        exchange.socket.send(response % (exchange.id, json))

    result = play(script)
    assert (result.ok, result.value, result.repr) == (True, None, "kept")
    assert [call.status for call in result.calls] == ["failed", "succeeded"]


def test_call_to_a_tool_that_was_not_offered_fails():
    def script(exchange):
        exchange.send(id=5, method="call_tool", params={"tool": "other", "args": {}})
        exchange.complete(stdout=exchange.receive()["error"]["message"])

    assert play(script).stdout == "there is no tool 'other'. Tools: echo"


@pytest.mark.parametrize(
    ("blobs", "cause"),
    [
        ({"files": b'[["../up", 1]]\nx'}, "relative"),
        ({"files": b'[["/abs", 1]]\nx'}, "relative"),
        ({"files": b'[["a", 99]]\nx'}, "add up"),
        ({"images": archive.pack({"1.png": b"<svg onload=alert(1)>"})}, "PNG"),
        ({"value": b"0" * (4 * 2**20 + 1)}, "--max-value-mb"),
        ({"files": archive.pack({"a": bytes(2**21)})}, "max_receive_mb"),
    ],
    ids=range(6),
)
def test_bad_delivery_is_the_runs_error_and_spares_the_rest(blobs, cause):
    def script(exchange):
        exchange.deliver(**blobs, state=b"state")
        exchange.complete(stdout="kept")

    result = play(script, max_receive_mb=1)
    assert (result.status, result.error.type) == ("error", "DeliveryError")
    assert cause in result.error.message
    assert (result.stdout, result.state, result.files, result.images) == ("kept", b"state", {}, [])


def test_short_piece_is_not_taken_for_the_file():
    def script(exchange):
        exchange.send(id="d", method="deliver", params={"state": {"id": 0, "size": 10}})
        exchange.send(id=exchange.receive()["id"], result="AAAA")
        exchange.receive()
        exchange.complete()

    result = play(script)
    assert "cut off" in result.error.message and result.state is None


def test_delivery_before_a_kill_is_discarded():
    def script(exchange):
        exchange.deliver(files=archive.pack({"a": b"1"}), state=b"new")
        exchange.fail(-32003)

    result = play(script, state=b"old", keep_state=True)
    assert (result.status, result.files, result.state) == ("memory", {}, b"old")


def test_streamed_output_stops_at_the_limit():
    def script(exchange):
        for _ in range(5):
            exchange.send(method="output", params={"stream": "stdout", "text": "x" * 600})
        exchange.complete()

    seen = []
    play(script, on_output=lambda stream, text: seen.append(len(text)))
    assert seen == [600, 400]


def flood(exchange):
    for id in range(65):
        blob = {"id": id, "size": 10}  # Never served, so that each call stays pending.
        exchange.send(id=id, method="call_tool", params={"tool": "echo", "args_blob": blob})


@pytest.mark.parametrize(
    "script",
    [
        flood,
        lambda exchange: exchange.socket.send("not JSON"),
        lambda exchange: exchange.complete(stdout=5),
        lambda exchange: exchange.send(id=1, method="read", params={"blob": -1}),
    ],
)
def test_server_that_breaks_the_protocol_is_an_error(script):
    with pytest.raises(ToolcellError, match="protocol"):
        play(script)


def test_notebook_shows_text_as_text():
    attack = "</pre><script>alert(1)</script>"
    result = Result(
        status="error", stdout=attack, error=RunError(attack, attack), files={attack: b""}
    )
    html = result._repr_html_()
    assert "<script" not in html and html.count("&lt;script&gt;") == 4
