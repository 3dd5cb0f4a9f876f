import concurrent.futures
import contextlib
import json
import socket
import ssl
import subprocess
import sys

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.harness import PATIENCE_S, SERVER, TOKEN, until
from tests.microvm.guest import HOOKS, NO_TOKEN, Guest, launch_body, post

DICE = "import random, numpy; [random.random(), numpy.random.random()]"


@pytest.fixture(scope="module")
def unlaunched():
    """A guest that no test may give a good `run` hook."""
    with Guest() as guest:
        yield guest


@pytest.fixture(scope="module")
def launched():
    with Guest() as guest:
        assert guest.hook("run", launch_body()) == 200
        yield guest


def refusal(guest, **options):
    with pytest.raises(InvalidStatus) as caught:
        guest.connect(**options)
    return caught.value.response.status_code


def breaking(module, folder):
    """Return flags and variables for a server in which programs cannot import `module`."""
    (packages := folder / "site-packages").mkdir()
    (packages / "breaker.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    return ("--preload", "breaker"), {"PYTHONPATH": str(packages)}


def attempt_start(*flags, launcher=NO_TOKEN, env=None):
    """Return the last words of a server that must refuse to start."""
    variables = [f"{name}={value}" for name, value in (env or {}).items()]
    command = [*launcher, *variables, sys.executable, SERVER, "--port=0", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert done.returncode == 2
    return done.stderr.splitlines()[-1]


def test_ready_succeeds_once_the_self_test_has_passed_in_namespaces(unlaunched):
    assert unlaunched.hook("ready") == 200
    assert unlaunched.events("isolation_chosen")[0]["isolation"] == "namespaces"
    assert unlaunched.log().index("isolation_chosen") < unlaunched.log().index("hooks_listening")


def test_ready_never_succeeds_when_the_self_test_fails(tmp_path):
    flags, env = breaking("zlib", tmp_path)
    with socket.socket() as reserved, concurrent.futures.ThreadPoolExecutor() as threads:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))  # Keeps the port from strangers, but not from the server.
        port = reserved.getsockname()[1]
        start = threads.submit(attempt_start, f"--microvm-hooks-port={port}", *flags, env=env)
        while concurrent.futures.wait([start], 0.005).not_done:
            with contextlib.suppress(ConnectionError):
                assert post(port, f"{HOOKS}/ready")[0] != 200
    assert "self-test" in start.result()
    assert "landlock:" not in start.result()  # It does not fall back on that mode.


def test_landlock_mode_is_refused():
    assert "namespaces" in attempt_start("--microvm-hooks-port=0", "--isolation=landlock")


def test_token_that_every_vm_would_share_is_refused():
    assert "snapshot" in attempt_start("--microvm-hooks-port=0", env={"TOOLCELL_TOKEN": "shared"})


def test_validate_succeeds_and_lets_nobody_in(unlaunched):
    assert unlaunched.hook("validate") == 200
    assert refusal(unlaunched) == 503


def test_validate_fails_and_logs_why_when_an_ordinary_program_does(tmp_path):
    flags, env = breaking("csv", tmp_path)
    with Guest(*flags, env=env) as guest:
        assert (guest.hook("ready"), guest.hook("validate")) == (200, 503)
        (event,) = until(lambda: guest.events("microvm_hook_failed"))
    assert "ModuleNotFoundError" in event["reason"]


def test_app_port_answers_503_until_run(unlaunched):
    assert unlaunched.hook("suspend") == unlaunched.hook("resume") == 200
    assert refusal(unlaunched) == 503
    assert unlaunched.get("/healthz")[0] == unlaunched.get("/metrics")[0] == 503
    assert "TOOLCELL_TOKEN" not in unlaunched.log()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{}",
        b"[]",
        b"not JSON",
        b'{"runHookPayload": "\xff"}',
        pytest.param(b'{"more": ' + b"[" * 60000, id="deep"),
        json.dumps({"runHookPayload": {"token_sha256": "a" * 64}}),
        *(
            json.dumps({"runHookPayload": payload})
            for payload in ("", "{}", "a" * 64, '{"token": "plain"}', "null")
        ),
        *(
            json.dumps({"runHookPayload": json.dumps({"token_sha256": digest})})
            for digest in (None, "", 7, "a" * 63, "g" * 64, "a" * 64 + "\n")
        ),
    ],
)
def test_run_without_a_good_hash_is_refused_and_opens_nothing(unlaunched, body):
    status, text = post(unlaunched.hooks_port, f"{HOOKS}/run", body)
    assert (status, "token_sha256" in text) == (400, True)
    assert refusal(unlaunched) == 503


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", f"{HOOKS}/run"), ("POST", "run"), ("POST", "/run"), ("POST", f"{HOOKS}/launch")],
)
def test_only_a_post_to_a_hooks_own_path_counts(unlaunched, method, path):
    assert post(unlaunched.hooks_port, path, launch_body(), method)[0] == 404
    assert refusal(unlaunched) == 503


def test_oversized_body_is_refused_before_it_ends(unlaunched):
    head = f"POST {HOOKS}/run HTTP/1.1\r\nHost: vm\r\nContent-Length: {2**40}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", unlaunched.hooks_port), PATIENCE_S) as link:
        link.sendall(head.encode() + b" " * 65537)
        assert link.recv(12) == b"HTTP/1.1 413"


def test_run_that_is_cut_short_does_not_count(unlaunched):
    head = f"POST {HOOKS}/run HTTP/1.1\r\nHost: vm\r\nContent-Length: 1000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", unlaunched.hooks_port), PATIENCE_S) as link:
        link.sendall((head + launch_body()).encode())
        link.shutdown(socket.SHUT_WR)
        assert link.recv(12) == b""
    assert refusal(unlaunched) == 503


@pytest.mark.parametrize("port", ["hooks_port", "app_port"])
def test_stray_tls_handshake_is_turned_away_without_a_trace(launched, port):
    with (
        socket.create_connection(("127.0.0.1", getattr(launched, port)), PATIENCE_S) as link,
        pytest.raises((ssl.SSLError, ConnectionError)),
    ):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_socket(link, server_hostname="vm")
    assert launched.hook("ready") == launched.get("/healthz")[0] == 200
    assert "Traceback" not in launched.log()
    assert '"error"' not in launched.log()


def test_silent_connection_does_not_hold_up_a_hook(launched):
    with socket.create_connection(("127.0.0.1", launched.hooks_port)) as silent:
        assert launched.hook("ready") == 200
        with pytest.raises(BlockingIOError):  # It is still open.
            silent.recv(1, socket.MSG_DONTWAIT)


def test_only_the_token_of_the_run_hook_gets_in(launched):
    digest = json.loads(json.loads(launch_body())["runHookPayload"])["token_sha256"]
    assert [refusal(launched, token=token) for token in ("other", digest, "")] == [401] * 3
    with launched.connect() as client:
        assert client.value("6 * 7") == 42
    assert TOKEN not in launched.log()
    assert digest not in launched.log()


def test_run_counts_once(launched):
    assert launched.hook("run", launch_body("second")) == 409
    assert launched.hook("run") == 409
    assert launched.hook("run", launch_body()) == 200  # The platform's own retry.
    assert refusal(launched, token="second") == 401
    with launched.connect() as client:
        assert client.value("1") == 1


def test_no_auth_needs_no_payload_but_still_waits_for_run():
    with Guest("--no-auth") as guest:
        assert refusal(guest) == 503
        assert guest.hook("run", "not JSON") == 400
        assert guest.hook("run") == 200
        assert guest.hook("run", launch_body()) == 409
        assert refusal(guest, origin="https://example.com") == 403
        with guest.connect(token="any") as client:
            assert client.value("1") == 1


def test_run_waits_for_no_fork_and_no_executor_from_the_snapshot_serves_a_run():
    with Guest("--preload", "pandas") as guest:
        waiting = until(lambda: len(executors := guest.executors()) >= 4 and executors)
        guest.zygote().suspend()
        try:
            assert guest.hook("run", launch_body()) == 200
            with guest.connect() as client:
                client.start("1")
                token = {"X-Toolcell-Token": TOKEN}
                until(lambda: "runs_queued 1.0" in guest.get("/metrics", token)[1])
        finally:
            guest.zygote().resume()
        assert psutil.wait_procs(waiting, PATIENCE_S / 2)[1] == []
        with guest.connect() as client:
            assert not set(client.value(DICE)) & set(client.value(DICE))
        assert guest.hook("validate") == 200  # Which also exercises the preloaded pandas.


def interrupt(guest, hook):
    """Call `hook` during a run, and return all that the run's client receives afterwards."""
    with guest.connect() as client:
        client.start("print('so far'); call_tool('wait', {})")
        assert client.receive()["method"] == "call_tool"
        assert guest.hook(hook) == 200
        received = []
        with contextlib.suppress(ConnectionClosed):
            while True:
                received.append(client.receive())
    return received


def test_run_in_flight_at_suspend_gets_one_response_and_resume_lets_clients_back(launched):
    (response,) = interrupt(launched, "suspend")
    assert (response["id"], response["error"]["code"]) == (1, -32011)
    assert response["error"]["data"]["stdout"] == "so far\n"
    assert launched.hook("suspend") == launched.hook("run", launch_body()) == 200  # Retries.
    assert refusal(launched) == 503
    assert launched.hook("resume") == 200
    assert refusal(launched, token="other") == 401
    with launched.connect() as client:
        assert client.value("1") == 1


def test_run_in_flight_at_terminate_gets_one_response_and_nothing_reopens():
    with Guest() as guest:
        assert guest.hook("run", "not JSON") == 400  # Which does not use up the one run.
        assert guest.hook("run", launch_body()) == 200
        (response,) = interrupt(guest, "terminate")
        assert (response["id"], response["error"]["code"]) == (1, -32011)
        assert guest.hook("terminate") == guest.hook("resume") == 200
        assert refusal(guest) == 503
