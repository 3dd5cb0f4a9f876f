import asyncio
import concurrent.futures
import logging
import signal
import socket
import ssl
import threading

import pytest
import trustme
from websockets.exceptions import ConnectionClosed

from tests.harness import PATIENCE_S, TOKEN, Server, until
from tests.sdk.scripted import INFO, Exchange, Scripted
from toolcell import AsyncSandbox, Sandbox, Tool, ToolcellError
from toolcell._client.connection import _CLOSED_WHILE_IDLE
from toolcell._client.endpoint import Address, Endpoint


@pytest.fixture
def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def failure(box, *args, **options):
    with pytest.raises(ToolcellError) as caught:
        box.run(*args or ["1"], **options)
    return caught.value


def test_wrong_token_is_named_and_not_shown(server):
    error = failure(Sandbox(server.url, token="wrong-secret"))
    assert (error.code, error.retryable) == (401, False)
    assert "token" in str(error) and "wrong-secret" not in str(error)


def test_token_read_from_a_file_works_and_is_never_logged(server, caplog):
    with caplog.at_level(logging.DEBUG), Sandbox(server.url, token=f"{TOKEN}\r\n") as box:
        assert box.run("1").ok
    assert TOKEN not in caplog.text


def test_token_passes_beside_a_gateways_own_authorization(server):
    with Sandbox(server.url, token=TOKEN, headers={"authorization": "Bearer gateway"}) as box:
        assert box.run("1").ok


@pytest.mark.parametrize(
    ("url", "token", "cause"),
    [
        ("http://localhost", "t", "ws://"),
        ("localhost:80", "t", "ws://"),
        ("ws://h", "a\nb", "token"),
    ],
)
def test_bad_address_is_refused_at_once(url, token, cause):
    with pytest.raises(ToolcellError, match=cause):
        Sandbox(url, token=token)


def test_loopback_ignores_proxies(server, monkeypatch, closed_port):
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ws_proxy", f"http://127.0.0.1:{closed_port}")
    with Sandbox(server.url, token=TOKEN) as box:
        assert box.run("1").ok


def test_tls_is_verified_against_the_given_context(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    context = ssl.create_default_context()
    authority.configure_trust(context)
    with Server("--tls-cert", pem, "--tls-key", pem) as server:
        with Sandbox(server.url, token=TOKEN, ssl=context) as box:
            assert box.run("1").ok
        error = failure(Sandbox(server.url, token=TOKEN))
        assert "CERTIFICATE_VERIFY_FAILED" in str(error) and not error.retryable


def test_nothing_listening_is_a_retryable_error(closed_port):
    error = failure(Sandbox(f"ws://127.0.0.1:{closed_port}", retry_s=10**6))
    assert error.retryable and f"127.0.0.1:{closed_port}" in str(error)


def test_dead_server_is_an_error_that_is_not_retried_and_the_next_run_reconnects():
    with Server() as first, Sandbox(first.url, token=TOKEN) as box:
        error = failure(box, "kill()", [Tool("kill", first.process.kill)])
        assert not error.retryable and "may have started" in str(error)
        assert [call.tool for call in error.calls] == ["kill"]
        first.process.wait()
        with Server("--port", first.url.rpartition(":")[2].strip("/")):
            assert box.run("2").value == 2


@pytest.mark.slow
def test_frozen_server_is_an_error_not_a_hang(monkeypatch):
    with Server() as server, Sandbox(server.url, token=TOKEN) as box:
        monkeypatch.setattr("toolcell._client.connection._PING_INTERVAL_S", 0.1)
        monkeypatch.setattr("toolcell._client.connection._TIMEOUT_S", 1.5)
        monkeypatch.setattr("toolcell._client.connection._CLOSE_TIMEOUT_S", 0.1)
        freeze = Tool("freeze", lambda: server.process.send_signal(signal.SIGSTOP))
        try:
            assert "keepalive" in str(failure(box, "freeze()", [freeze]))
        finally:
            server.process.send_signal(signal.SIGCONT)


def test_server_that_stops_reading_is_an_error_not_a_hang(monkeypatch):
    monkeypatch.setattr("toolcell._client.connection._TIMEOUT_S", 1.5)
    release = threading.Event()

    def script(exchange):
        for id in range(64):
            exchange.send(id=id, method="call_tool", params={"tool": "page", "args": {}})
        release.wait(PATIENCE_S)

    with Scripted(script, max_queue=1) as server, Sandbox(server.url) as box:
        error = failure(box, "1", [Tool("page", lambda: "x" * 10**6)])
        release.set()
    assert "lost" in str(error) and "keepalive" not in str(error) and not error.retryable


def test_close_that_a_blocked_loop_missed_does_not_fail_the_next_run():
    async def main(server):
        async with AsyncSandbox(server.url) as box:
            await box.run("1")
            server.exchanges[0].socket.socket.shutdown(socket.SHUT_RDWR)
            return await box.run("1")

    with Scripted(Exchange.complete) as server:
        assert asyncio.run(main(server)).ok


def test_busy_server_is_tried_until_it_has_room():
    with Server("--max-runs", 1, "--queue-timeout-s", 0.05) as server:
        holding, release = threading.Event(), threading.Event()

        def hold():
            holding.set()
            release.wait(PATIENCE_S)

        with (
            Sandbox(server.url, token=TOKEN) as box,
            concurrent.futures.ThreadPoolExecutor() as pool,
        ):
            first = pool.submit(box.run, "hold()", [hold])
            assert holding.wait(PATIENCE_S)
            second = pool.submit(box.run, "2")
            error = failure(Sandbox(server.url, token=TOKEN, retry_s=0.2))
            release.set()
            assert (error.code, error.retryable) == (-32010, True)
            assert first.result().ok and second.result().value == 2


def leave(exchange):
    exchange.socket.close(1001, "no run is in flight")


def test_real_server_leaves_an_idle_connection_with_the_words_that_allow_a_retry():
    with Server() as server, server.connect() as client:
        client.ask("info")
        server.process.terminate()
        with pytest.raises(ConnectionClosed) as caught:
            client.receive()
    assert caught.value.rcvd == _CLOSED_WHILE_IDLE


@pytest.mark.parametrize("added", [{}, {"features": ["chunks", "unheard-of"], "later": {"a": 1}}])
def test_info_is_passed_on_as_an_older_or_a_newer_server_sent_it(added):
    with Scripted(Exchange.complete, info=INFO | added) as server, Sandbox(server.url) as box:
        assert box.info() == INFO | added
        assert box.run("1").ok


def test_refusals_are_retried_on_new_connections():
    scripts = lambda it: it.fail(-32010), leave, Exchange.complete
    with Scripted(*scripts, statuses=[429, 502, 503]) as server, Sandbox(server.url) as box:
        assert box.run("1").ok
        assert len({exchange.socket for exchange in server.exchanges}) == 3


def going_away_in_mid_run(exchange):
    exchange.send(method="output", params={"stream": "stdout", "text": "started"})
    leave(exchange)


@pytest.mark.parametrize(
    "script",
    [
        lambda exchange: exchange.fail(-32011),
        lambda exchange: exchange.fail(-32603),
        lambda exchange: exchange.socket.close(1001),
        lambda exchange: exchange.socket.close(1011),
        lambda exchange: exchange.socket.socket.shutdown(socket.SHUT_RDWR),
        going_away_in_mid_run,
    ],
)
def test_run_that_may_have_started_is_never_retried(script):
    with Scripted(script, Exchange.complete) as server, Sandbox(server.url) as box:
        assert not failure(box).retryable
        assert len(server.exchanges) == 1
        assert box.run("1").ok


def test_redirect_is_not_followed_with_the_token():
    with Scripted(Exchange.complete, statuses=[307]) as server:
        assert failure(Sandbox(server.url, token=TOKEN)).code == 307
        assert len(server.requests) == 1


def test_other_protocol_version_is_named():
    with Scripted(Exchange.complete, info=INFO | {"protocol": 2}) as server:
        assert "protocol 2" in str(failure(Sandbox(server.url)))


def test_connection_is_reused_even_after_a_bad_request():
    with Scripted(lambda it: it.fail(-32602), Exchange.complete) as server:
        with Sandbox(server.url) as box:
            failure(box)
            failure(box, "#" * 2**20)
            assert box.run("1").ok and box.run("1").ok
        (request,) = server.requests
        assert "Sec-WebSocket-Extensions" not in request.headers


def test_spare_connections_are_given_back(monkeypatch):
    monkeypatch.setattr("toolcell._client.pool._IDLE_TIMEOUT_S", 0.05)
    together = threading.Barrier(4)

    def script(exchange):
        together.wait(PATIENCE_S)
        exchange.complete()

    with Scripted(script) as server, Sandbox(server.url) as box:
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(box.run, "1234"))
        until(lambda: [it.socket.close_code for it in server.exchanges].count(1000) == 3)


class Recorded(Endpoint):
    def __init__(self, url):
        self.url, self.events = url, []

    def start(self):
        self.events.append("start")
        if not self.url:
            raise ToolcellError("it would not start")

    def address(self):
        self.events.append("address")
        return Address(self.url, {"X-Try": str(len(self.events))}, ("one", "two"))

    def stop(self):
        self.events.append("stop")


def test_endpoint_is_started_once_asked_for_each_connection_and_stopped_once():
    with Scripted(Exchange.complete, statuses=[502], subprotocols=["two"]) as server:
        endpoint = Recorded(server.url)
        with Sandbox._from_endpoint(endpoint) as box:
            assert box.run("1").ok
        box.close()
    assert [event for event in endpoint.events if event != "address"] == ["start", "stop"]
    first, second = (request.headers for request in server.requests)
    assert first["X-Try"] != second["X-Try"] and second["Sec-WebSocket-Protocol"] == "one, two"


def test_endpoint_is_stopped_after_a_failed_start_and_when_its_sandbox_is_dropped():
    failing, dropped = Recorded(None), Recorded("ws://127.0.0.1")
    with pytest.raises(ToolcellError, match="would not start"):
        Sandbox._from_endpoint(failing)
    Sandbox._from_endpoint(dropped)
    assert failing.events == ["start", "stop"] and dropped.events[-1] == "stop"
