"""Blobs travel as binary messages, or as base64 for a client that has not asked for those."""

import base64
import json

import pytest

from tests.broker.relay_checker import as_chunk
from tests.harness import PATIENCE_S, Server, peak_mb

INPUTS = b'{"x": 5}'
DATA = bytes(range(256))
WRITE = "open('f', 'wb').write(bytes(range(256)))"


def offer_inputs(client, code="x"):
    """Return the id of the server's `read`."""
    client.start(code, chunks=True, inputs_blob={"id": 1, "size": len(INPUTS)})
    return client.receive()["id"]


def read(client, id, **params):
    """Return the reply as it came: bytes for a binary message, and a string for a text one."""
    client.send(id=id, method="read", params=params)
    return client.socket.recv(PATIENCE_S)


@pytest.mark.parametrize(
    ("params", "id", "is_binary"),
    [
        ({"binary": True}, 7, True),
        ({"binary": True}, 0, True),
        ({"binary": True}, 2**53 - 1, True),
        ({"binary": True}, 2**64, False),
        ({"binary": True}, -1, False),
        ({"binary": True}, "7", False),
        ({"binary": False}, 7, False),
        ({}, 7, False),
    ],
    ids=str,
)
def test_chunk_is_binary_only_if_the_client_asked_and_its_id_fits(client, params, id, is_binary):
    client.start(WRITE, chunks=True, **params)
    deliver = client.receive()
    files = deliver["params"]["files"]
    reply = read(client, id, blob=files["id"], offset=0, length=files["size"])
    if is_binary:
        assert reply[:12] == b"BLOB" + id.to_bytes(8, "big")
        data = reply[12:]
    else:
        assert isinstance(reply, str) and json.loads(reply)["id"] == id
        data = base64.b64decode(json.loads(reply)["result"])
    assert len(data) == files["size"] and data.endswith(DATA)
    assert client.resume(deliver)["result"]["status"] == "completed"


def test_binary_is_asked_for_step_by_step(server):
    with server.session() as session:
        for n, binary in enumerate([True, False, True]):
            session.start(f"open('f{n}', 'w').write('x')", chunks=True, binary=binary)
            deliver = session.receive()
            reply = read(session, 7, blob=deliver["params"]["files"]["id"], offset=0, length=1)
            assert isinstance(reply, bytes) == binary
            session.resume(deliver)


def test_client_may_answer_in_either_form(client):
    client.socket.send(as_chunk(offer_inputs(client), INPUTS))
    assert client.finish()["result"]["value"] == 5
    client.send(id=offer_inputs(client), result=base64.b64encode(INPUTS).decode())
    assert client.finish()["result"]["value"] == 5


@pytest.mark.parametrize("data", [b"", INPUTS[:-1], INPUTS + b" "], ids=["empty", "short", "long"])
def test_chunk_of_the_wrong_length_fails_the_transfer_and_not_the_session(server, data):
    with server.session() as session:
        session.value("y = 1")
        session.socket.send(as_chunk(offer_inputs(session), data))
        assert "wrong length" in session.finish()["result"]["error"]["message"]
        assert session.value("y") == 1


def test_chunk_is_no_answer_to_a_call(client):
    call = client.pause("call_tool('t', {})")
    client.socket.send(as_chunk(call["id"], b"1"))
    assert "only a `read`" in client.finish()["result"]["error"]["message"]


def test_chunk_that_nobody_waits_for_is_dropped(client):
    client.socket.send(as_chunk(101, INPUTS))
    id = offer_inputs(client)
    for stray in 0, id + 1, 2**64 - 1:
        client.socket.send(as_chunk(stray, b'{"x": 6}'))
    for data in INPUTS, b'{"x": 7}':
        client.socket.send(as_chunk(id, data))
    assert client.finish()["result"]["value"] == 5


def test_blob_of_an_earlier_step_is_no_longer_on_offer(server):
    with server.session() as session:
        session.start(WRITE, chunks=True)
        deliver = session.receive()
        session.resume(deliver)
        session.pause("call_tool('t', {})", chunks=True)
        reply = session.ask("read", blob=deliver["params"]["files"]["id"], offset=0, length=1)
        assert "not on offer" in reply["error"]["message"]


@pytest.mark.parametrize("flags", [(), ("--max-message-bytes", 2**25)], ids=["default", "large"])
def test_file_passes_through_the_broker_whatever_its_bytes_would_cost_as_json(flags):
    code = "open('f', 'wb').write(b'[{' * 25 * 2**20)"
    with Server(*flags) as server, server.connect(max_size=None) as client:
        chunk_bytes = client.ask("info")["result"]["limits"]["binary_chunk_bytes"]
        before = peak_mb(server.process)
        client.start(code, chunks=True, binary=True)
        deliver = client.receive()
        id, size = deliver["params"]["files"].values()
        for offset in range(0, size, chunk_bytes):
            length = min(chunk_bytes, size - offset)
            assert len(read(client, 7, blob=id, offset=offset, length=length)) == 12 + length
        assert client.resume(deliver)["result"]["status"] == "completed"
        assert peak_mb(server.process) - before < 10 + 8 * chunk_bytes / 2**20
