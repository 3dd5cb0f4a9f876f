"""What an operator's machine does to a running server, and how the server recovers by itself."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests.harness import Server, is_gone, patched, until

WRITE = "open('file', 'w').write('text')"
QUICK_SPAWN = """
from broker.executors import spawner
start = spawner.Spawner.spawn
async def spawn(self, rehearse):
    executor = await start(self, rehearse)
    spawner._SPAWN_S = 1  # Only now, since the first may be slow.
    return executor
spawner.Spawner.spawn = spawn
"""
HASTY = patched("""
from broker.executors import janitor_link, pool, spawner
janitor_link._SILENCE_S = spawner._STOP_S = pool._RESTART_AFTER_S = 1
""")


def landlocked(scratch, **options):
    return Server("--isolation", "landlock", env={"TMPDIR": str(scratch)}, **options)


def settle(server):
    until(lambda: server.metric("toolcell_executors_ready") == len(server.executors()) == 4)


@pytest.mark.needs("landlock")
@pytest.mark.parametrize("removed", ["tmp/toolcell-*/*", "tmp/toolcell-*", "tmp"])
def test_runs_go_on_after_a_cleaner_has_removed_the_servers_folders(scratch, removed):
    (tmp := Path(scratch, "tmp")).mkdir()
    tmp.chmod(0o777)
    with landlocked(tmp) as server, server.connect() as client:
        settle(server)
        folders = list(Path(scratch).glob(removed))
        assert folders
        for folder in folders:
            shutil.rmtree(folder)
        assert [client.value(WRITE) for _ in range(6)] == [4] * 6
        assert not server.events("no_executor")
    assert not os.listdir(tmp)


@pytest.mark.needs("landlock")
def test_run_that_loses_its_folder_is_not_blamed(scratch):
    with landlocked(scratch) as server, server.connect() as client:
        client.pause(f"{WRITE}; call_tool('wait', {{}})")
        (file,) = Path(scratch).glob("*/*/file")
        shutil.rmtree(file.parent)
        error = client.receive()["error"]
        assert error["code"] == -32004 and "not at fault" in error["message"]
        assert client.value(WRITE) == 4


@pytest.mark.slow
@pytest.mark.needs("landlock")
def test_folder_whose_name_has_been_taken_is_given_up_with_one_log_line(scratch):
    with landlocked(scratch, launcher=HASTY) as server, server.connect() as client:
        settle(server)
        (folder,) = Path(scratch).iterdir()
        shutil.rmtree(folder)
        folder.touch()
        assert client.value(WRITE) == 4
        assert len(until(lambda: server.events("no_executor"))) == 1


def test_frozen_zygote_is_replaced(mode):
    with (
        Server("--isolation", mode, launcher=patched(QUICK_SPAWN)) as server,
        server.connect() as client,
    ):
        settle(server)
        (zygote := server.zygote()).suspend()
        assert [client.value("1") for _ in range(6)] == [1] * 6
        until(lambda: is_gone(zygote))


def test_sessions_are_asked_to_leave_before_a_frozen_zygote_is_replaced():
    with Server(launcher=patched(QUICK_SPAWN)) as server, contextlib.ExitStack() as stack:
        with server.session() as session:
            session.value("x = 1")
            session.value("1", session=None)  # The end of a run refills the pool.
            until(lambda: server.metric("toolcell_executors_ready") == 4)
            (zygote := server.zygote()).suspend()
            client = stack.enter_context(server.connect())
            assert [client.value("1") for _ in range(4)] == [1] * 4
            client.start("2")
            assert session.receive()["params"] == {"reason": "restart"}
            assert session.value("x") == 1 and not is_gone(zygote)
        assert client.finish()["result"]["value"] == 2


def freeze_zygote(server, client):
    """Leave the pool empty, with no way to refill it."""
    client.value("1")  # The end of a run refills the pool.
    until(lambda: server.metric("toolcell_executors_ready") == 4)
    server.zygote().suspend()
    assert [client.value("1") for _ in range(4)] == [1] * 4


@pytest.mark.slow
def test_busy_session_cannot_hold_up_the_replacement_of_a_frozen_zygote():
    launcher = patched(f"{QUICK_SPAWN}\nfrom broker.runs import session; session._MAX_NOTICE_S = 1")
    with Server(launcher=launcher) as server, server.connect() as client:
        with server.session() as session:
            session.value("x = 1")
            freeze_zygote(server, client)
            client.start("2")
            assert session.receive()["params"] == {"reason": "restart"}
            assert session.value("import time; time.sleep(1.2); x") == 1  # Past the deadline.
            assert session.error("x")["code"] == -32010

            def save():
                session.start("", session="save", chunks=True)
                while (message := session.receive()).get("method") == "deliver":
                    session.send(id=message["id"], result=None)
                return message

            assert save()["result"]["status"] == "completed"
            assert until(lambda: save().get("error"))["code"] == -32013
            assert client.finish()["result"]["value"] == 2


def test_session_that_waits_for_a_new_zygote_is_not_asked_to_leave():
    with Server(launcher=patched(QUICK_SPAWN)) as server, server.connect() as client:
        freeze_zygote(server, client)
        with server.session() as session:
            assert session.value("1") == 1
            assert session.notifications == []


@pytest.mark.slow
@pytest.mark.needs("landlock")
def test_frozen_janitor_is_replaced(scratch):
    with landlocked(scratch, launcher=HASTY) as server, server.connect() as client:
        server.zygote().parent().suspend()
        assert "fault of the sandbox" in client.error("while True: pass")["message"]
        assert client.value("import time; time.sleep(0.2); 1") == 1
    assert not os.listdir(scratch)
