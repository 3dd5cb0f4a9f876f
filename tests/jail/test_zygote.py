"""The zygote's copies, and what it prepares once for all of its executors."""

import contextlib
import functools
import threading
from pathlib import Path

import psutil
import pytest

from tests.harness import Server, is_gone, patched, until
from tests.jail.canaries import owned_folder
from toolcell._shared.limits import MAX_THREADS

THREE_ZYGOTES = patched("""
import msgspec
from broker import isolation
make = isolation.make_config
isolation.make_config = lambda *given: msgspec.structs.replace(make(*given), zygotes=3)
""")
COUNT_THREADS = """
import threading, time
threading.stack_size(2**18)
try:
    for count in range(1000):
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
except RuntimeError:
    pass
"""


@pytest.fixture
def server(mode):
    with Server("--isolation", mode, "--policy", "full", launcher=THREE_ZYGOTES) as server:
        yield server


def zygotes(server):
    zygote = server.zygote()
    until(lambda: len(zygote.copies()) == 2)
    return [psutil.Process(zygote.pid), *zygote.copies()]


@contextlib.contextmanager
def others_stopped(everyone, chosen):
    """Not for long, since one may have taken the request that a run is waiting for."""
    others = [each for each in everyone if each != chosen]

    def resume():
        for other in others:
            other.resume()

    for other in others:
        other.suspend()
    (timer := threading.Timer(1, resume)).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        resume()


def run_on(server, client, everyone, zygote, code, **params):
    """Return the result of `code` in an executor that `zygote` has forked."""
    for _ in range(50):
        with others_stopped(everyone, zygote):  # Replacements are then its own.
            call, executor = server.hold(client, after=code, **params)
            is_its_own = executor.ppid() == zygote.pid
        result = client.resume(call)
        if is_its_own:
            return result["result"]
    raise AssertionError("it has forked no executor")


def test_each_copy_forks_whole_executors(server, files):
    everyone, drawn = zygotes(server), set()
    with server.connect() as client:
        for zygote in everyone:
            run = functools.partial(run_on, server, client, everyone, zygote)
            drawn.add(run("import random; random.random()")["value"])
            refused = run("open(file)", inputs=files.inputs)["error"]["type"]
            assert refused in ("FileNotFoundError", "PermissionError")
            assert run("import socket; socket.socket()")["error"]["type"] == "PermissionError"
            assert MAX_THREADS // 2 < run(f"{COUNT_THREADS}count")["value"] <= MAX_THREADS
    assert len(drawn) == 3


@pytest.mark.parametrize("victim", [0, 2])
def test_zygote_and_its_copies_end_together_and_are_replaced(server, victim):
    before = zygotes(server)
    with server.connect() as client:
        _, executor = server.hold(client)
        before[victim].kill()
        assert client.finish()["error"]["code"] == -32004
        until(lambda: all(map(is_gone, [*before, executor])))
        assert client.value("1 + 1") == 2
    assert not set(zygotes(server)) & set(before)
    assert server.metric("toolcell_zygote_restarts_total") == 1


def test_no_copy_outlives_a_killed_broker(server):
    with server.connect() as client:
        server.hold(client)
        processes = server.descendants()
        server.process.kill()
        until(lambda: all(map(is_gone, processes)))


@contextlib.contextmanager
def preloading(mode, source):
    with owned_folder() as folder:
        (packages := folder / "site-packages").mkdir()
        (packages / "house.py").write_text(source)
        flags = ("--isolation", mode, "--preload", "house")
        with Server(*flags, env={"PYTHONPATH": str(packages)}) as server:
            with server.connect() as client:
                yield client


def test_preloaded_modules_hook_runs_after_each_fork(mode):
    source = "import os; forks = []; os.register_at_fork(after_in_child=lambda: forks.append(1))"
    with preloading(mode, source) as client:
        assert client.value("import house; len(house.forks)") in (1, 2)  # A copy is a fork too.


def test_what_a_preload_prints_or_writes_reaches_no_run(mode):
    with preloading(mode, "print('from the preload'); open('left', 'w').close()") as client:
        result = client.result("import os; print(os.listdir())")
    assert (result["stdout"], result["stderr"]) == ("[]\n", "")


def test_huge_pages_do_not_fill_what_a_preload_has_hardly_touched(mode):
    source = "import mmap; sparse = mmap.mmap(-1, 2**28)\n"
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if setting.exists() and "[always]" in setting.read_text():  # The kernel itself would fill it.
        source += "sparse.madvise(mmap.MADV_NOHUGEPAGE)\n"
    source += "sparse[:: 2**20] = bytes(256)"
    with preloading(mode, source) as client:
        assert client.value("1 + 1", limits={"memory_mb": 64}) == 2
        peak_kb = client.value("import resource; resource.getrusage(0).ru_maxrss")
    assert peak_kb < 64 * 1024


def test_streams_that_the_zygote_made_describe_the_runs_own_pipes(servers, mode):
    """The zygote's own stderr is the server's log, which is a file here."""
    with servers("--isolation", mode).connect() as client:
        code = "import sys; [sys.stderr.seekable(), sys.stderr.isatty(), sys.stdout.seekable()]"
        assert client.value(code) == [False, False, False]
