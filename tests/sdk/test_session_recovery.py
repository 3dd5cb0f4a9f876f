"""A session goes on from its last save, says what was lost, and repeats no step."""

import collections
import concurrent.futures
import contextlib
import itertools
import socket
import threading

import pytest

from tests.harness import PATIENCE_S, TOKEN, Server, until
from toolcell import Sandbox, ToolcellError

CRASH = "import os; os._exit(1)"
KILLS = {
    "crashed": (CRASH, {}),
    "memory": ("y = b'x' * 200_000_000", {"memory_mb": 100}),
    "timeout": ("sum(range(10**12))", {"timeout_s": 0.1}),
}


class Balancer:
    """Passes each connection to the next replica that accepts it, as a Service does."""

    def __init__(self, stack, count, *flags):
        self._stack, self._flags = stack, flags
        self.replicas = [stack.enter_context(Server(*flags)) for _ in range(count)]
        self._sockets = []
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.callback(listener.shutdown, socket.SHUT_RDWR)
        self.url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def replace(self, index):
        self.replicas[index].process.terminate()
        assert self.replicas[index].process.wait(PATIENCE_S) == 0
        self.replicas[index] = self._stack.enter_context(Server(*self._flags))

    def cut(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener):
        turns = itertools.count()
        with contextlib.suppress(OSError):
            while True:
                client, _ = listener.accept()
                for _ in self.replicas:
                    replica = self.replicas[next(turns) % len(self.replicas)]
                    if replica.process.poll() is None:
                        threading.Thread(target=self._serve, args=[client, replica]).start()
                        break
                else:
                    client.close()

    def _serve(self, client, replica):
        address = ("127.0.0.1", int(replica.url.rpartition(":")[2]))
        with contextlib.suppress(OSError), client, socket.create_connection(address) as server:
            self._sockets.append(client)
            back = threading.Thread(target=_pump, args=[server, client])
            back.start()
            _pump(client, server)
            back.join()


def _pump(source, target):
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(65536):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def balancer():
    with contextlib.ExitStack() as stack:
        yield lambda *args: Balancer(stack, *args)


@pytest.mark.parametrize("status", KILLS)
def test_after_a_kill_the_next_step_starts_from_the_last_save(box, status):
    code, options = KILLS[status]
    with box.session(setup="import math") as session:
        session.run("x = 1; g = (n for n in [1]); open('a', 'w').write('1')")
        session.save()
        session.run("x = 2")
        killed = session.run(code, **options)
        after, later = session.run("[x, open('a').read(), math.floor(1.5)]"), session.run("x")
    assert killed.status == status and "back to the last save, 2 steps ago" in killed.text()
    assert (after.value, after.restarted, after.files) == ([1, "1", 1], True, {})
    assert "last 2 steps changed is lost" in after.text() and "Not restored: g (" in after.text()
    assert (later.restarted, later.text()) == (False, "1")


def test_without_a_save_it_starts_from_the_setup(box):
    with box.session(setup="x = 1") as session:
        session.run("x = 2")
        assert "only what the setup code defines" in session.run(CRASH).text()
        with pytest.raises(ToolcellError, match="Steps lost since the last save: 2"):
            session.save()
        result = session.run("x")
    assert (result.value, result.restarted) == (1, True)
    assert "all earlier steps are lost" in result.text()


HELD_BY_SETUP = {
    "sqlite": (
        "import sqlite3; db = sqlite3.connect('a'); db.execute('create table t(x)')",
        "db.execute('insert into t values (1)'); db.commit()",
        "db.execute('insert into t values (2)'); db.execute('select sum(x) from t').fetchone()[0]",
    ),
    "sqlite with a log": (
        "import sqlite3; db = sqlite3.connect('a'); db.execute('pragma journal_mode=wal')\n"
        "db.execute('create table t(x)')",
        "db.execute('insert into t values (1)'); db.commit()",
        "db.execute('insert into t values (2)'); db.execute('select sum(x) from t').fetchone()[0]",
    ),
    "file": (
        "f = open('a', 'w')",
        "f.write('1+')",
        "f.write('2'); f.close(); eval(open('a').read())",
    ),
    "duckdb": (
        "import duckdb; db = duckdb.connect('a.db'); db.execute('create table t(x int)')",
        "db.execute('insert into t values (1), (2)')",
        "db.close(); duckdb.connect('a.db').execute('select sum(x) from t').fetchall()[0][0]",
    ),
}


@pytest.mark.parametrize("case", HELD_BY_SETUP)
def test_saved_file_that_the_setup_holds_open_keeps_its_data(box, case):
    setup, before, after = HELD_BY_SETUP[case]
    with box.session(setup=setup, autosave=True) as session:
        assert session.run(before).ok
        session.run(CRASH)
        result = session.run(after)
    assert result.value == 3, result.text()
    assert ("open it again" in result.text()) == (case == "duckdb")


PACKED_BY_SETUP = {  # How to open it, add to it, and list what it has.
    "zip": ("zipfile.ZipFile('a', '{}')", "f.writestr('{}', 'x')", "f.namelist()"),
    "tar": ("tarfile.open('a', '{}')", "f.addfile(tarfile.TarInfo('{}'))", "f.getnames()"),
    **{
        name: (f"{name}.open('a', '{{}}t')", "f.write('{} ')", "f.read().split()")
        for name in ("gzip", "bz2", "lzma")
    },
}


@pytest.mark.parametrize("case", PACKED_BY_SETUP)
def test_archive_that_the_setup_holds_open_is_cut_off_from_the_saved_one(box, case):
    opened, add, listed = PACKED_BY_SETUP[case]
    setup = f"import zipfile, tarfile, gzip, bz2, lzma; f = {opened.format('a')}"
    with box.session(setup=setup) as session:
        assert session.run(f"{add.format('one')}; f.close(); del f").ok
        state = session.save()
    with box.session(setup=setup, state=state) as session:
        result = session.run(f"{add.format('two')}; f.close(); f = {opened.format('r')}; {listed}")
    assert result.value == ["one"] and "open it again" in result.text(), result.text()


def test_save_has_room_for_what_a_step_was_allowed(box):
    with box.session(autosave=True, memory_mb=80) as session:
        session.run("b = bytearray(b'x') * 90_000_000", memory_mb=300)
        assert session.run("len(b)", memory_mb=300).value == 90_000_000


def test_functions_of_the_setup_and_of_the_state_keep_their_own_style(box):
    def ping() -> int:
        return 1

    state = box.run("async def g(): return await ping()", [ping], keep_state=True).state
    with box.session([ping], setup="def f(): return ping() + 1", state=state) as session:
        assert session.run("f() + await g()").value == 3


def test_autosave_follows_each_step_without_being_asked(servers):
    server = servers("--timeout-s", 59)  # Of its own, so that its log has only these runs.
    with Sandbox(server.url, token=TOKEN) as box, box.session(autosave=True) as session:
        session.run("x = 1")
        until(lambda: len(server.events("run_finished")) == 3)  # The start, the step, the save.
        session.run("x = 2")
        assert "as they were before this step" in session.run(f"x = 3; {CRASH}").text()
        assert session.run("x").value == 2


def test_rollback_takes_back_a_step_that_was_stopped_but_not_one_that_raised(box):
    with box.session(rollback=True) as session:
        session.run("x = 1; 1 / 0")
        stopped = session.run("x = 2\nwhile True: pass", timeout_s=0.1)
        after = session.run("x")
    assert "as they were before this step" in stopped.text()
    assert (after.value, after.restarted) == (1, True)


@pytest.mark.parametrize("autosave", [False, True])
def test_save_that_ends_the_process_leaves_the_previous_one(box, autosave):
    with box.session(autosave=autosave) as session:
        session.run("x = 1")
        previous = session.save()
        session.run(f"x = 2\nclass A:\n    def __reduce__(self): {CRASH}\na = A()")
        with pytest.raises(ToolcellError, match="saved"):
            session.save()
        assert session.save() == previous
        result = session.run("x")
    assert result.value == 1 and "while it was being saved" in result.text()


def test_step_that_is_cut_off_raises_and_is_not_repeated(balancer):
    front, paid = balancer(1), []

    def pay() -> None:
        paid.append(1)
        front.cut()

    with Sandbox(front.url, token=TOKEN) as box, box.session([pay], autosave=True) as session:
        session.run("x = 1")
        with pytest.raises(ToolcellError, match="may have started") as caught:
            session.run("x = 2; pay()")
        result = session.run("x")
    assert (len(caught.value.calls), paid) == (1, [1])
    assert (result.value, result.restarted) == (1, True) and "connection" in result.text()


def test_process_that_dies_while_idle_is_replaced_and_a_save_says_so():
    with Server() as server, Sandbox(server.url, token=TOKEN) as box:
        stepping, saving = box.session(), box.session()
        for session in (stepping, saving):
            session.run("x = 1")
            session.save()
            session.run("x = 2")
        server.zygote().kill()
        until(lambda: server.metric("toolcell_sessions") == 0)
        with pytest.raises(ToolcellError, match="cannot be saved"):
            saving.save()
        for result in (stepping.run("x"), saving.run("x")):
            assert (result.value, result.restarted) == (1, True)
            assert "last step changed is lost" in result.text()


def test_idle_session_is_saved_before_the_server_lets_go():
    with (
        Server("--session-idle-s", 0.2) as server,
        Sandbox(server.url, token=TOKEN) as box,
        box.session() as session,
    ):
        session.run("x = 1; open('a', 'w').write('2')")
        (ended,) = until(lambda: server.events("session_ended"))
        result = session.run("x + int(open('a').read())")
    assert (ended["reason"], result.value, result.restarted) == ("idle", 3, True)
    assert "idle" in result.text() and "is lost" not in result.text()


@pytest.mark.slow
def test_step_that_outlasts_a_drain_is_interrupted_and_its_variables_move(balancer):
    front = balancer(2, "--drain-s", 3)

    def drain() -> None:
        (mine,) = (each for each in front.replicas if each.metric("toolcell_sessions"))
        mine.process.terminate()

    with Sandbox(front.url, token=TOKEN) as box, box.session([drain]) as session:
        with pytest.raises(ToolcellError) as caught:
            session.run("import time; x = 1; drain(); time.sleep(60)")
        result = session.run("x")
    assert (caught.value.code, result.value, result.restarted) == (-32011, 1, True)


@pytest.mark.slow
def test_every_session_keeps_its_variables_while_both_replicas_are_replaced(balancer):
    front = balancer(2, "--max-runs", 2)  # So that a drain also finds steps in the queue.
    paid, done = collections.Counter(), threading.Event()
    restarts = collections.Counter()

    def pay(caller: int, step: int) -> None:
        paid[caller, step] += 1

    def step_until_done(caller):
        with box.session([pay], setup=f"import time; caller, step = {caller}, 0") as session:
            step, is_last = 0, False
            while not is_last:
                step, is_last = step + 1, done.is_set()
                result = session.run("step += 1; pay(caller, step); time.sleep(0.02); step")
                assert result.value == step, result.text()
                restarts[caller] += result.restarted
        return step

    with (
        Sandbox(front.url, token=TOKEN) as box,
        concurrent.futures.ThreadPoolExecutor(6) as threads,
    ):
        idle = [box.session() for _ in range(4)]
        for n, session in enumerate(idle):
            session.run(f"n = {n}; open('a', 'w').write('{n}')")
        busy = [threads.submit(step_until_done, caller) for caller in range(6)]
        try:
            until(lambda: len({caller for caller, _ in list(paid)}) == 6)
            front.replace(0)
            front.replace(1)
        finally:
            done.set()
        steps = [each.result() for each in busy]
        results = [session.run("[n, open('a').read()]") for session in idle]
    assert [(each.value, each.restarted) for each in results] == [
        ([n, str(n)], True) for n in range(4)
    ]
    assert paid == {(c, step + 1): 1 for c in range(6) for step in range(steps[c])}
    assert all(restarts[caller] for caller in range(6))
