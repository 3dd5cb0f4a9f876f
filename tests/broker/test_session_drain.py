"""A drain gives each session the time to save, wherever it is, and no more than that."""

import signal

import pytest
from websockets.exceptions import ConnectionClosed

from tests.harness import Server, is_gone, session_alive, until

CALL = "call_tool('t', {})"
SAVE = {"session": "save", "chunks": True}


def drain(server, session):
    server.process.terminate()
    notice = session.receive()
    assert (notice["method"], notice["params"]) == ("session_ending", {"reason": "drain"})


def assert_saves(session, deliver=None):
    deliver = deliver or session.receive()
    state = deliver["params"]["state"]
    assert session.ask("read", blob=state["id"], offset=0, length=state["size"])["result"]
    assert session.resume(deliver)["result"]["status"] == "completed"


def assert_closed(session):
    with pytest.raises(ConnectionClosed, match="1001"):
        session.receive()


def test_idle_session_may_only_save_and_end():
    with Server("--drain-s", 600) as server, server.session() as session:
        session.value("x = 1")
        drain(server, session)
        for step in "continue", "start", None:
            assert session.error("1", session=step)["code"] == -32010
        session.start("", **SAVE)
        assert_saves(session)
        session.result("", session="end")
        assert_closed(session)
        assert server.process.wait(30) == 0


def test_step_may_finish_and_then_be_saved():
    with Server("--drain-s", 600) as server:
        with server.session() as session:
            call = session.pause(CALL)
            drain(server, session)
            assert session.resume(call, 5)["result"]["value"] == 5
            session.start("", **SAVE)
            assert_saves(session)
        assert server.process.wait(30) == 0


@pytest.mark.slow
def test_long_step_is_interrupted_in_time_for_a_save():
    with Server("--drain-s", 4) as server, server.session() as session:
        session.pause(f"x = 1; {CALL}")
        drain(server, session)
        response = session.receive()
        assert response["error"]["code"] == -32011 and session_alive(response)
        session.start("", **SAVE)
        assert_saves(session)


def test_save_that_is_under_way_goes_on():
    with Server("--drain-s", 600) as server, server.session() as session:
        session.value("x = 1")
        session.start("", **SAVE)
        deliver = session.receive()
        drain(server, session)
        assert_saves(session, deliver)


@pytest.mark.parametrize("queued", ["continue", "save"])
def test_session_in_the_queue_is_saved_without_waiting_for_other_runs(queued):
    with Server("--drain-s", 10, "--max-runs", 1) as server:
        with server.session() as session, server.connect() as running:
            session.value("x = 1")
            call = running.pause(CALL)
            session.start("", session=queued, chunks=True)
            until(lambda: server.metric("toolcell_runs_queued"))
            drain(server, session)
            if queued == "continue":
                assert session.receive()["error"]["code"] == -32010
                session.start("", **SAVE)
            assert_saves(session)
            assert "result" in running.resume(call)


@pytest.mark.parametrize(("number", "drain_s"), [(signal.SIGTERM, 0.3), (signal.SIGINT, 600)])
def test_sessions_that_outlast_the_drain_are_ended(number, drain_s):
    with Server("--drain-s", drain_s) as server:
        with server.session() as idle, server.session() as saving:
            idle.value("1")
            saving.value("x = 1")
            saving.start("", **SAVE)
            assert saving.receive()["method"] == "deliver"
            family = server.descendants()
            server.process.send_signal(number)
            response = saving.finish()
            assert (response["error"]["code"], session_alive(response)) == (-32011, False)
            assert idle.receive()["method"] == "session_ending"
            for session in idle, saving:
                assert_closed(session)
        assert server.process.wait(30) == 0
        assert [event["reason"] for event in server.events("session_ended")] == ["drain"] * 2
    until(lambda: all(map(is_gone, family)))
