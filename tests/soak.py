"""Three tenants' mixed runs and sessions, against one server. `scripts/soak` runs it."""

import collections
import concurrent.futures
import itertools
import os
import pathlib
import random
import socket
import tempfile
import time

import click
import psutil

from tests.broker.tenants import TOKENS, reload, write_tenants
from tests.harness import MODES, PATIENCE_S, Server, SessionClient, session_alive, until

MAX_GROWTH_MB = 5
ECHO = {"echo": lambda n: n}
# The weight, the program, its limits, and the status or the error code that is right.
KINDS = {
    "good": (40, "open('f', 'w').write('x')", {}, "completed"),
    "calls": (
        20,
        "assert [call_tool('echo', {'n': n}) for _ in 'abc'] == [n] * 3",
        {},
        "completed",
    ),
    "failing": (10, "1 / 0", {}, "error"),
    "timeout": (3, "while True: pass", {"cpu_s": 0.02}, -32002),
    "memory": (2, "b'x' * 2**26", {"memory_mb": 48}, -32003),
    "crash": (5, "import os; os._exit(1)", {}, -32004),
    "forbidden": (5, "import ctypes; ctypes.CDLL(None).fork()", {}, -32005),
    "violation": (5, "import os; os.write(3, bytes(99))", {}, -32006),
    "cancelled": (5, "import time; time.sleep(600)", {}, -32008),
    "disconnected": (5, "call_tool('echo', {'n': n})", {}, None),
}


class Session(SessionClient):
    """On a busy machine any session may pause for long enough to get a notice."""

    def receive(self):
        while (message := super().receive()).get("method") == "session_ending":
            pass
        return message


# Each story takes a session whose first step has set `n`. It returns how many more steps it ran.


def closed(session, n):
    assert session.value("call_tool('echo', {'n': n})", ECHO) == n
    assert session.result("print(n)", session="end")["stdout"] == f"{n}\n"
    return 2


def saved(session, n):
    session.start("", session="save", chunks=True, binary=True)
    deliver = session.receive()
    blob, size = deliver["params"]["state"].values()
    session.send(id=n, method="read", params={"blob": blob, "offset": 0, "length": size})
    assert len(session.socket.recv(PATIENCE_S)) == len(b"BLOB") + 8 + size
    assert session_alive(session.resume(deliver))
    return 1 + closed(session, n)


def interrupted(session, n):
    if n % 3:
        response = session.execute("while True: pass", limits={"cpu_s": 0.02})
    else:
        session.pause("call_tool('echo', {'n': n})")
        session.send(method="cancel")
        response = session.finish()
    assert response["error"]["code"] == (-32002 if n % 3 else -32008), response
    if session_alive(response):
        return 1 + closed(session, n)
    # A busy machine may not have given it the CPU to give way.
    assert response["error"]["data"]["usage"]["wall_ms"] > 1000, response
    assert session.error("n")["code"] == -32013
    return 1


def killed(session, n):
    kind = random.Random(-n).choice(["memory", "crash", "forbidden", "violation"])
    _, code, limits, expected = KINDS[kind]
    response = session.execute(f"print(n)\n{code}", limits=limits)
    error = response["error"]
    assert (error["code"], session_alive(response)) == (expected, False), (kind, response)
    assert error["data"]["stdout"] == f"{n}\n", (kind, response)
    assert (after := session.error("n"))["code"] == -32013, (kind, after)
    return 1


def abandoned(session, n):
    if in_mid_step := bool(n % 3):
        session.pause("call_tool('echo', {'n': n})")
    session.socket.socket.shutdown(socket.SHUT_RDWR)
    return int(in_mid_step)


def await_expiry(server, sessions):
    """Every other session has ended by now, or will soon."""
    for session in sessions:
        assert SessionClient.receive(session)["params"] == {"reason": "idle"}
    until(lambda: not server.metric("toolcell_sessions"), PATIENCE_S)
    for session in sessions:
        with session:
            assert session.error("n")["code"] == -32013


STORIES = {f"session {it.__name__}": it for it in (closed, saved, interrupted, killed, abandoned)}
WEIGHTS = {kind: weight for kind, (weight, *_) in KINDS.items()}
WEIGHTS |= dict.fromkeys(STORIES, 3) | {"session expired": 2}


def send_all(server, token, numbers, expiring):
    """Return how many of each kind were sent, and how many runs and steps that made."""
    kinds = {n: random.Random(n).choices([*WEIGHTS], [*WEIGHTS.values()])[0] for n in numbers}
    client, count = server.connect(token=token), 0
    for n, kind in kinds.items():
        if kind in KINDS:
            client = send_run(server, token, client, kind, n)
        elif kind == "session expired":
            expiring.append(start_session(server, token, n))
        else:
            with start_session(server, token, n) as session:
                count += STORIES[kind](session, n)
    with client:
        assert "result" in client.ask("info"), "a response came twice"
    return collections.Counter(kinds.values()), len(kinds) + count


def start_session(server, token, n):
    session = Session(server.url, token)
    first = session.result("open('f', 'w').write('x'); n", inputs={"n": n})
    assert (first["value"], first["session_alive"]) == (n, True), first
    return session


def send_run(server, token, client, kind, n):
    """Return the client for the next run. Each prints its number, so a stray response shows."""
    _, code, limits, expected = KINDS[kind]
    id = client.start(f"print(n)\n{code}", inputs={"n": n}, limits=limits)
    if kind in ("cancelled", "disconnected"):
        time.sleep(random.Random(-n).random() * 0.2)
    if kind == "disconnected":
        client.socket.socket.shutdown(socket.SHUT_RDWR)
        client.__exit__()
        return server.connect(token=token)
    if kind == "cancelled":
        client.send(method="cancel")
    response = client.finish(ECHO)
    body = response.get("result") or response["error"].get("data", {})
    outcome = body.get("status") or response["error"]["code"]
    assert (response["id"], outcome) == (id, expected), (kind, response)
    assert kind == "cancelled" or body["stdout"] == f"{n}\n", (kind, response)
    return client


def at_rest(server, scratch):
    def waiting_only():
        workspaces = [name for top in os.scandir(scratch) for name in os.listdir(top)]
        ready = server.metric("toolcell_executors_ready")
        return 4 >= ready == len(server.executors()) >= max(len(workspaces), 1)

    until(lambda: not server.metric("toolcell_connections") + server.metric("toolcell_sessions"))
    time.sleep(0.5)  # For the pool to refill.
    until(waiting_only)
    family = server.descendants()
    assert psutil.STATUS_ZOMBIE not in {process.status() for process in family}
    return {
        "broker_mb": round(psutil.Process(server.process.pid).memory_info().rss / 2**20, 1),
        "zygote_mb": round(server.zygote().memory_info().rss / 2**20, 1),
        "descriptors": int(server.metric("process_open_fds")),
        "processes": len(family),
    }


def soak(mode, runs, connections, rounds=10, launcher=()):
    """Return what the server held at rest after each round, and the counts by kind and tenant."""
    seen, sent, samples = collections.Counter(), collections.Counter(), []
    room = 2 * connections + runs // rounds // 20  # With those that wait to expire.
    flags = ("--isolation", mode, "--policy", "full", "--session-idle-s", 1)
    flags += ("--max-sessions", room, "--max-connections", 2 * room)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as settings:
        flags += ("--tenants", write_tenants(pathlib.Path(settings), c="max_runs = 2"))
        os.chmod(scratch, 0o777)
        with (
            Server(*flags, env={"TMPDIR": scratch}, launcher=launcher) as server,
            concurrent.futures.ThreadPoolExecutor(connections) as threads,
        ):
            for turn in range(rounds):
                numbers = range(turn, runs, rounds)
                shares = [numbers[first::connections] for first in range(connections)]
                expiring = []
                senders = {
                    threads.submit(send_all, server, TOKENS[tenant], share, expiring): tenant
                    for share, tenant in zip(shares, itertools.cycle(TOKENS))
                }
                assert reload(server)["connections_closed"] == 0
                for sender, tenant in senders.items():
                    kinds, count = sender.result()
                    seen += kinds
                    sent[tenant] += count
                await_expiry(server, expiring)
                samples.append(at_rest(server, scratch))
            assert server.metric("toolcell_run_seconds_count") == sent.total()
            logged = collections.Counter(it["tenant"] for it in server.events("run_finished"))
            assert logged == sent and seen.total() == runs
            expired = server.metric('toolcell_sessions_ended_total{reason="idle"}')
            assert expired >= seen["session expired"]  # One that leaves after a notice counts too.
            sessions = sum(count for kind, count in seen.items() if kind not in KINDS)
            assert len(server.events("session_ended")) == sessions
            assert not server.events("server_fault")
        assert not os.listdir(scratch)
    first, last = samples[0], samples[-1]
    assert all(last[name] - first[name] < MAX_GROWTH_MB for name in ("broker_mb", "zygote_mb")), (
        samples
    )
    assert all(last[name] <= first[name] for name in ("descriptors", "processes")), samples
    return samples, seen, sent


@click.command()
@click.option("--runs", default=20_000, show_default=True, help="In each mode, a session as one.")
@click.option("--connections", default=64, show_default=True)
@click.option("--isolation", "modes", type=click.Choice(MODES), multiple=True, default=MODES)
def main(runs, connections, modes):
    """Fail unless every run gets its one right response and the server's size stays flat."""
    for mode in modes:
        started = time.monotonic()
        samples, seen, sent = soak(mode, runs, connections)
        took_s = time.monotonic() - started
        print(f"{mode}: {sent.total()} runs and steps right in {took_s:.0f} s: {dict(sent)}")
        print(f"  {dict(seen)}")
        for name in samples[0]:
            print(f"  {name:12}", *(sample[name] for sample in samples))


if __name__ == "__main__":
    main()
