"""Clients that stall, vanish or flood cost the broker a bounded amount, and others nothing."""

import contextlib
import json
import resource
import select
import socket
import ssl

import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.frames import Frame, Opcode

from broker.capacity import MAX_HANDSHAKES
from tests.harness import TOKEN, Server, patched, peak_mb, until

UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
)


def dial(server):
    return socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 30)


def upgraded(server):
    """A WebSocket that reads nothing unless the test does."""
    raw = dial(server)
    raw.sendall(UPGRADE + f"X-Toolcell-Token: {TOKEN}\r\n\r\n".encode())
    assert raw.recv(4096).startswith(b"HTTP/1.1 101")
    return raw


def frame(**message):
    return Frame(Opcode.TEXT, json.dumps(message).encode()).serialize(mask=True)


def assert_serves(server, **options):
    with server.connect(**options) as client:
        assert client.value("1 + 1") == 2


def is_closed(raw):
    """Whether the server has closed it, or said that it will."""
    poll = select.poll()
    poll.register(raw, select.POLLIN)
    return bool(poll.poll(0))


def test_run_of_a_client_that_vanishes_is_killed(servers):
    server = servers("--policy", "full")
    with server.connect() as client:
        call, executor = server.hold(client, after="while True: pass")
        client.send(id=call["id"], result=None)
        client.socket.socket.shutdown(socket.SHUT_RDWR)
    until(lambda: not executor.is_running())


@pytest.mark.slow
def test_client_that_stops_reading_holds_back_its_program_and_is_then_dropped():
    flood = """
import asyncio
await asyncio.gather(*(call_tool('t', {'text': 'x' * 900_000}) for _ in range(60)))
"""
    with Server(launcher=patched("from broker.front import peer; peer.STALL_S = 1")) as server:
        assert_serves(server)
        before = peak_mb(server.process)
        with upgraded(server) as raw:
            raw.sendall(frame(id=1, method="execute", params={"code": flood}))
            assert_serves(server)
            until(lambda: server.metric('toolcell_runs_total{outcome="cancelled"}') == 1)
        assert peak_mb(server.process) - before < 20


def test_client_that_is_behind_on_tiny_writes_loses_none_of_them(server):
    code = "import os, time\nfor _ in range(200_000): os.write(1, b'x'); os.sched_yield()"
    finished = 'toolcell_runs_total{outcome="completed"}'
    before = server.metric(finished)
    with server.connect(max_queue=1) as client:
        client.start(code, stream=True)
        until(lambda: server.metric(finished) > before, 60)
        assert client.finish()["result"]["status"] == "completed"
    assert sum(len(each["params"]["text"]) for each in client.notifications) == 200_000


@pytest.mark.parametrize(
    "request_",
    [frame(id=1, method="info"), Frame(Opcode.PING, b"x" * 125).serialize(mask=True)],
    ids=["info", "ping"],
)
def test_client_that_asks_and_never_reads_is_dropped(request_):
    with Server("--max-message-bytes", 65536) as server:
        before = peak_mb(server.process)
        with upgraded(server) as raw, pytest.raises(ConnectionError):
            for _ in range(10_000):
                raw.sendall(request_ * 1000)
        assert_serves(server)
        assert peak_mb(server.process) - before < 30


def test_message_in_endless_empty_fragments_cannot_fill_the_broker():
    more = Frame(Opcode.CONT, b"", fin=False).serialize(mask=True)
    with Server() as server:
        before = peak_mb(server.process)
        with upgraded(server) as raw, pytest.raises(ConnectionError):
            raw.sendall(Frame(Opcode.TEXT, b"", fin=False).serialize(mask=True))
            for _ in range(300):
                raw.sendall(more * 10_000)
        assert_serves(server)
        assert peak_mb(server.process) - before < 30


def test_message_may_have_4096_fragments_and_no_more(client):
    message = '{"id": 1, "method": "cancel"}'
    client.socket.send([message, *" " * 4094])  # The library adds an empty one to end it.
    assert client.receive()["result"] is False
    with pytest.raises(ConnectionClosed) as closed:
        client.socket.send([message, *" " * 4095])
        client.receive()
    assert closed.value.rcvd.code == 1009


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (UPGRADE + "Authorization: Bearer é☃\r\n\r\n".encode(), b"401"),
        (UPGRADE + b"X-Toolcell-Token: \xff\xfe\r\n\r\n", b"401"),
        (UPGRADE + b"Origin: a\r\nOrigin: b\r\n\r\n", b"401"),
        (f"GET / HTTP/1.1\r\nX-Toolcell-Token: {TOKEN}\r\n\r\n".encode(), b"426"),
        (UPGRADE + b"X: " + b"y" * 100_000 + b"\r\n\r\n", None),
        (b"POST / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}", None),
        (b"\x16\x03\x01\x02\x00" + bytes(512) + b"\r\n", None),
    ],
    ids=["non-ASCII", "not UTF-8", "duplicate", "no upgrade", "huge", "body", "TLS"],
)
def test_odd_handshake_is_refused_without_a_fault(server, sent, status):
    answer = b""
    with dial(server) as raw, contextlib.suppress(ConnectionError):
        raw.sendall(sent)
        answer = raw.recv(4096)
    assert (
        answer[9:12] == status if status else not answer.startswith((b"HTTP/1.1 1", b"HTTP/1.1 5"))
    )
    until(lambda: server.get("/healthz")[0] == 200)
    assert_serves(server)
    assert not server.events("server_fault")


@pytest.mark.parametrize("tls", [False, True])
def test_flood_of_half_open_handshakes_is_bounded_and_locks_nobody_out(tmp_path, tls):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    flags, options = (), {}
    if tls:
        authority, options = trustme.CA(), {"ssl": ssl.create_default_context()}
        authority.configure_trust(options["ssl"])
        pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pem.write_to_path(tmp_path / "cert.pem")
        flags = ("--tls-cert", tmp_path / "cert.pem")
    patient = patched("from broker.front import listener; listener.HANDSHAKE_S = 600")
    with Server(*flags, launcher=patient) as server, contextlib.ExitStack() as stack:
        flood = [stack.enter_context(dial(server)) for _ in range(MAX_HANDSHAKES + 100)]
        until(lambda: sum(map(is_closed, flood)) == 100)
        assert_serves(server, **options)


def test_half_open_handshake_is_closed_in_time():
    hasty = patched("from broker.front import listener; listener.HANDSHAKE_S = 0.2")
    with Server(launcher=hasty) as server, dial(server) as raw:
        raw.sendall(UPGRADE)
        until(lambda: is_closed(raw))


def test_connections_past_the_limit_get_503_until_one_closes():
    with Server("--max-connections", 2) as server, server.connect() as staying:
        with server.connect():
            with pytest.raises(InvalidStatus, match="503"):
                server.connect()
            assert server.get("/healthz")[0] == 200
        until(lambda: server.metric("toolcell_connections") == 1)
        assert_serves(server)
        assert staying.value("1") == 1


def test_running_out_of_descriptors_is_survived():
    limit = ("sh", "-c", 'ulimit -n 90; exec "$@"', "sh")
    with Server("--queue-timeout-s", 1, launcher=limit) as server, server.connect() as client:
        with contextlib.ExitStack() as stack:
            for _ in range(100):
                stack.enter_context(dial(server))
            for _ in range(6):
                response = client.execute("import time; time.sleep(0.1)")
                assert "result" in response or response["error"]["code"] == -32010, response
        until(lambda: client.execute("1").get("result"))
        assert_serves(server)
        assert not server.events("server_fault")
