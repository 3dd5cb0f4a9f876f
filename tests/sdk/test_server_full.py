"""A run that the server stops because it is out of memory is not blamed on the program."""

import pytest

from tests.sdk.scripted import INFO, Scripted
from toolcell import Sandbox
from toolcell._shared.protocol import SERVER_MEMORY, Code

MESSAGE = "the server was out of memory"


def stop(code=Code.CRASHED, **data):
    return lambda run: run.send(id=run.id, error={"code": code, "message": MESSAGE, "data": data})


def test_run_is_crashed_with_the_servers_message_and_is_not_retried():
    with Scripted(stop(limit=SERVER_MEMORY, stdout="so far")) as server, Sandbox(server.url) as box:
        result = box.run("1")
    assert (result.status, result.stdout, len(server.exchanges)) == ("crashed", "so far", 1)
    assert (result.error.type, result.error.message) == ("ServerFull", MESSAGE)
    assert f"ServerFull: {MESSAGE}" in result.text()


@pytest.mark.parametrize(
    ("code", "data", "expected"),
    [
        (Code.CRASHED, {}, "Crash"),
        (Code.CRASHED, {"limit": "workspace_mb"}, "Crash"),
        (Code.MEMORY, {"limit": "memory_mb"}, "MemoryLimit"),
    ],
)
def test_other_kills_keep_their_types(code, data, expected):
    with Scripted(stop(code, **data)) as server, Sandbox(server.url) as box:
        assert box.run("1").error.type == expected


def test_session_goes_on_from_its_last_save():
    restored = []

    def play(run):
        if run.params["code"] == "grow()":
            return stop(limit=SERVER_MEMORY, session_alive=False)(run)
        if blob := run.params.get("state_blob"):
            read = {"blob": blob["id"], "offset": 0, "length": blob["size"]}
            run.send(id="read", method="read", params=read)
            restored.append(run.receive()["result"])
        if run.params["session"] == "save":
            run.deliver(state=b"saved")
        return run.complete(session_alive=True)

    with Scripted(play, info=INFO | {"features": ["sessions"]}) as server:
        with Sandbox(server.url) as box, box.session() as session:
            session.run("x = 1")
            session.save()
            stopped, after = session.run("grow()"), session.run("x")
    assert (stopped.status, stopped.error.type) == ("crashed", "ServerFull")
    assert "are as they were before this step" in stopped.session_note
    assert after.ok and after.restarted and restored == ["c2F2ZWQ="]  # "saved", in base64.
    assert [(it.params["session"], it.params["code"]) for it in server.exchanges[3:6]] == [
        ("continue", "grow()"),
        ("start", ""),
        ("continue", "x"),
    ]
