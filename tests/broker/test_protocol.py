"""The wire protocol as docs/protocol.md states it. A bad message never costs the connection."""

import json
import platform

import pytest
from websockets.exceptions import ConnectionClosed

from tests.harness import Server, patched

MB = 2**20


def test_smallest_exchange(client):
    code = "print(call_tool({'tool': 'add', 'args': {'a': 1, 'b': 2}}))"
    client.send(id=1, method="execute", params={"code": code})
    call = client.receive()
    params = {"tool": "add", "args": {"a": 1, "b": 2}}
    assert call == {"jsonrpc": "2.0", "id": 101, "method": "call_tool", "params": params}
    response = client.resume(call, 3)
    result = response.pop("result")
    assert response == {"jsonrpc": "2.0", "id": 1}
    assert result.pop("usage").keys() == {"wall_ms", "cpu_ms", "peak_memory_mb", "tool_calls"}
    assert result.pop("run_id")
    rest = {"stderr": "", "truncated": False, "value": None, "repr": None}
    assert result == {"status": "completed", "stdout": "3\n", **rest}


@pytest.mark.parametrize("id", [0, -5, 2**63 + 1, "", "é" * 256])
def test_id_comes_back_unchanged(client, id):
    client.send(id=id, method="execute", params={"code": "1"})
    assert client.receive()["id"] == id


def test_unknown_notification_gets_no_reply(client):
    client.send(method="$/progress", params={"done": 1})
    assert client.value("1") == 1


def execute(**params):
    return json.dumps({"id": 7, "method": "execute", "params": {"code": "1", **params}})


BAD = {
    "not JSON": ("{oops", -32700, "JSON"),
    "empty": ("", -32700, "JSON"),
    "not UTF-8": (b'{"id": 7, "method": "\xff"}', -32700, "JSON"),
    "deep": ('{"id": 7, "method": "info", "params": ' + "[" * 400_000, -32700, "deeply"),
    "batch": ('[{"id": 7, "method": "info"}]', -32600, "batches"),
    "a number": ("5", -32600, "object"),
    "no method": ('{"id": 7}', -32600, "method"),
    "old version": ('{"jsonrpc": "1.0", "id": 7, "method": "info"}', -32600, "jsonrpc"),
    "long id": (json.dumps({"id": "x" * 257, "method": "info"}), -32600, "256"),
    "float id": ('{"id": 1.5, "method": "info"}', -32600, "id"),
    "no id": ('{"method": "execute", "params": {"code": "1"}}', -32600, "needs an id"),
    "unknown method": ('{"id": 7, "method": "run"}', -32601, "execute"),
    "no code": ('{"id": 7, "method": "execute"}', -32602, "code"),
    "code is no text": (execute(code=5), -32602, "code"),
    "lone surrogate": (execute(code="\ud800"), -32700, "JSON"),
    "unknown param": (execute(timeout=5), -32602, "timeout"),
    "unknown limit": (execute(limits={"disk": 1}), -32602, "disk"),
    "negative limit": (execute(limits={"cpu_s": -1}), -32602, "cpu_s"),
    "above the ceiling": (execute(limits={"timeout_s": 61}), -32602, "--timeout-s 60"),
    "looser policy": (execute(policy="full"), -32602, "--policy standard"),
    "tools clash": (execute(tools=[{"name": "a-b"}, {"name": "a.b"}]), -32602, "`a_b`"),
    "input is no name": (execute(inputs={"a b": 1}), -32602, "a b"),
    "input hides a tool": (execute(tools=[{"name": "a"}], inputs={"a": 1}), -32602, "both"),
    "state without chunks": (execute(keep_state=True), -32602, "chunks"),
    "save without chunks": (execute(session="save"), -32602, "chunks"),
    "step with no session": (execute(session="continue"), -32013, "no live session"),
    "end with no session": (execute(session="end"), -32013, "no live session"),
    "chunk with half an id": (b"BLOB\0\0\0\0", -32700, "JSON"),
    "blob too large": (
        execute(chunks=True, files_blob={"id": 1, "size": 200 * MB}),
        -32602,
        "--workspace-mb",
    ),
    "params for info": ('{"id": 7, "method": "info", "params": {"a": 1}}', -32602, "`a`"),
    "read with no run": ('{"id": 7, "method": "read", "params": {}}', -32602, "no run"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_message_is_named_and_the_connection_still_works(client, case):
    message, code, cause = BAD[case]
    client.socket.send(message)
    error = client.receive()["error"]
    assert (error["code"], cause in error["message"]) == (code, True), error
    assert client.value("1 + 1") == 2


def test_binary_frame_is_a_message_like_any_other(client):
    client.socket.send(execute().encode())
    assert client.receive()["result"]["value"] == 1


def test_only_a_message_over_the_limit_closes_the_connection(client):
    client.socket.send(execute().ljust(MB))
    assert client.receive()["result"]["value"] == 1
    with pytest.raises(ConnectionClosed) as closed:
        client.socket.send(execute().ljust(MB + 1))
        client.receive()
    assert closed.value.rcvd.code == 1009


def test_info_describes_the_server(jailed, mode):
    info = jailed.ask("info")["result"]
    assert (info["protocol"], info["python"]) == (1, platform.python_version())
    assert (info["isolation"], info["policy"]) == (mode, "standard")
    assert ("private_root" in info["layers"]) == (mode == "namespaces")
    assert info["limits"]["max_message_bytes"] == MB
    assert "msgspec" in info["packages"]


def test_second_run_on_a_busy_connection_is_refused_and_the_first_goes_on(client):
    call = client.pause("call_tool('a', {})")
    assert client.error("2")["code"] == -32007
    assert client.resume(call, 5)["result"]["value"] == 5


def test_cancel_ends_the_run_and_says_whether_there_was_one(client):
    assert client.ask("cancel")["result"] is False
    client.pause("print('before'); call_tool('a', {})")
    assert client.ask("cancel")["result"] is True
    error = client.receive()["error"]
    assert (error["code"], error["data"]["stdout"]) == (-32008, "before\n")
    client.start("while True: pass")
    client.send(method="cancel")
    assert client.receive()["error"]["code"] == -32008
    assert client.value("1") == 1


def test_calls_are_answered_in_any_order(client):
    gather = "import asyncio; await asyncio.gather(*(call_tool('a', {'n': n}) for n in range(3)))"
    calls = [client.pause(gather), client.receive(), client.receive()]
    for call in reversed(calls):
        client.send(id=call["id"], result=call["params"]["args"]["n"] * 10)
    assert client.finish()["result"]["value"] == [0, 10, 20]


def test_duplicate_late_and_unasked_replies_are_dropped(client):
    first = client.pause("[call_tool('a', {}), call_tool('a', {})]")
    client.send(id=first["id"], result=1)
    second = client.receive()
    for id in first["id"], 9999, str(second["id"]), None:
        client.send(id=id, result="wrong")
    assert client.resume(second, 2)["result"]["value"] == [1, 2]
    third = client.pause("call_tool('a', {})")
    assert third["id"] not in (first["id"], second["id"])
    client.send(id=second["id"], result="late")
    assert client.resume(third, 3)["result"]["value"] == 3


def test_malformed_reply_fails_its_call_and_leaves_no_run_waiting(client):
    call = client.pause("call_tool('a', {})")
    client.send(id=call["id"], error="it broke")
    assert client.receive()["error"]["code"] == -32600
    assert "malformed" in client.receive()["result"]["error"]["message"]


def test_reply_that_outgrows_the_limit_on_its_second_hop_fails_that_call(client):
    call = client.pause("call_tool('a', {})")
    reply = f'{{"id":{call["id"]},"result":"'
    client.socket.send(reply + "x" * (MB - len(reply) - 2) + '"}')
    assert "--max-message-bytes" in client.receive()["result"]["error"]["message"]


def test_unlisted_tool_never_reaches_the_client(client):
    result = client.result("call_tool('drop_table', {})", {}, tools=[{"name": "look"}])
    assert "The tools are: look" in result["error"]["message"]


def test_output_is_streamed_only_when_asked_and_before_the_call_that_follows_it(client):
    code = "print('a'); call_tool('t', {})"
    client.result(code, {"t": list})
    assert not client.notifications
    client.start(code, stream=True)
    assert client.receive()["params"] == {"stream": "stdout", "text": "a\n"}
    assert client.resume(client.receive())["result"]["stdout"] == "a\n"


def test_output_keeps_its_head_and_tail_and_streams_no_more_than_the_limit(client):
    code = "for n in range(5000): print('é', n)"
    result = client.result(code, limits={"output_bytes": 1000}, stream=True)
    assert result["truncated"] and len(result["stdout"].encode()) <= 1000
    assert result["stdout"].startswith("é 0\n") and result["stdout"].endswith("é 4999\n")
    assert len("".join(n["params"]["text"] for n in client.notifications).encode()) <= 1000


@pytest.mark.parametrize("ending", ["'v' * 9000", "raise ValueError('\\1' * 99999)", "os._exit(1)"])
def test_response_fits_one_message_however_much_its_text_grows(servers, ending):
    with servers("--max-message-bytes", 16384).connect(max_size=16384) as client:
        response = client.execute(f"import os; print('head' + '\\0' * 99999 + 'tail'); {ending}")
    body = response.get("result") or response["error"]["data"]
    assert body["stdout"].startswith("head") and body["stdout"].endswith("tail\n")
    assert body["truncated"] and body.get("value") is None


def test_value_that_does_not_fit_the_response_is_dropped_with_a_note(servers):
    with servers("--max-message-bytes", 16384).connect() as client:
        result = client.result("print('a' * 9000); [0] * 2000 + [0.5] * 1000")
    assert result["value"] is None and "value is left out" in result["stderr"]


def test_fault_of_the_servers_is_one_response_and_leaks_nothing():
    fault = """
from broker.runs import response
def faulty(id, verdict, *rest, build=response.build):
    return {}[verdict.value] if verdict.value else build(id, verdict, *rest)
response.build = faulty
"""
    with Server(launcher=patched(fault)) as server:
        with server.connect() as client:
            error = client.error("'private-' + 'text'")
            assert error["code"] == -32603 and error["data"]["run_id"]
            assert client.result("print(1)")["stdout"] == "1\n"
        server.process.terminate()
        server.process.wait()
        assert server.events("server_fault")[0]["type"] == "KeyError"
        assert "private-" not in server.log()
