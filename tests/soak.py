"""Many mixed runs over many connections, against one server. `scripts/soak` runs it."""

import collections
import concurrent.futures
import os
import random
import socket
import tempfile
import time

import click
import psutil

from tests.harness import MODES, Server, until

MAX_GROWTH_MB = 5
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
    "forbidden": (5, "import os; os.fork()", {}, -32005),
    "violation": (5, "import os; os.write(3, bytes(99))", {}, -32006),
    "cancelled": (5, "import time; time.sleep(600)", {}, -32008),
    "disconnected": (5, "call_tool('echo', {'n': n})", {}, None),
}


def send_runs(server, numbers):
    """Each run prints its own number, so a response that strayed or came twice would show."""
    seen, client = collections.Counter(), server.connect()
    for n in numbers:
        dice = random.Random(n)
        (kind,) = dice.choices(list(KINDS), [weight for weight, *_ in KINDS.values()])
        _, code, limits, expected = KINDS[kind]
        id = client.start(f"print(n)\n{code}", inputs={"n": n}, limits=limits)
        seen[kind] += 1
        if kind in ("cancelled", "disconnected"):
            time.sleep(dice.random() * 0.2)
        if kind == "disconnected":
            client.socket.socket.shutdown(socket.SHUT_RDWR)
            client.__exit__()
            client = server.connect()
            continue
        if kind == "cancelled":
            client.send(method="cancel")
        response = client.finish({"echo": lambda n: n})
        body = response.get("result") or response["error"].get("data", {})
        outcome = body.get("status") or response["error"]["code"]
        assert (response["id"], outcome) == (id, expected), (kind, response)
        assert kind == "cancelled" or body["stdout"] == f"{n}\n", (kind, response)
    with client:
        assert "result" in client.ask("info"), "a response came twice"
    return seen


def at_rest(server, scratch):
    def waiting_only():
        workspaces = [name for top in os.scandir(scratch) for name in os.listdir(top)]
        ready = server.metric("toolcell_executors_ready")
        return ready == len(server.executors()) >= max(len(workspaces), 1)

    until(lambda: not server.metric("toolcell_connections"))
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


def soak(mode, runs, connections, rounds=10):
    """Return what the server held at rest after each round, and how many runs of each kind."""
    seen, samples = collections.Counter(), []
    with tempfile.TemporaryDirectory() as scratch:
        os.chmod(scratch, 0o777)
        with (
            Server("--isolation", mode, "--policy", "full", env={"TMPDIR": scratch}) as server,
            concurrent.futures.ThreadPoolExecutor(connections) as threads,
        ):
            for turn in range(rounds):
                numbers = range(turn, runs, rounds)
                shares = [numbers[first::connections] for first in range(connections)]
                for counts in threads.map(lambda share: send_runs(server, share), shares):
                    seen += counts
                samples.append(at_rest(server, scratch))
            assert server.metric("toolcell_run_seconds_count") == seen.total() == runs
            assert not server.events("server_fault")
        assert not os.listdir(scratch)
    first, last = samples[0], samples[-1]
    assert all(last[name] - first[name] < MAX_GROWTH_MB for name in ("broker_mb", "zygote_mb")), (
        samples
    )
    assert all(last[name] <= first[name] for name in ("descriptors", "processes")), samples
    return samples, seen


@click.command()
@click.option("--runs", default=20_000, show_default=True, help="In each mode.")
@click.option("--connections", default=64, show_default=True)
@click.option("--isolation", "modes", type=click.Choice(MODES), multiple=True, default=MODES)
def main(runs, connections, modes):
    """Fail unless every run gets its one right response and the server's size stays flat."""
    for mode in modes:
        started = time.monotonic()
        samples, seen = soak(mode, runs, connections)
        print(f"{mode}: {runs} runs right in {time.monotonic() - started:.0f} s: {dict(seen)}")
        for name in samples[0]:
            print(f"  {name:12}", *(sample[name] for sample in samples))


if __name__ == "__main__":
    main()
