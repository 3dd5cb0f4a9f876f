"""Many users on the 4 GB deployment, under the kernel's own cap. scripts/test-image runs this."""

import contextlib
import time

import pytest

from tests.broker.crowd import WAIT, Crowd, allocate, was_told_that_the_server_is_full
from tests.deploy.engine import LOCKED_DOWN, for_namespaces, serving
from tests.harness import MODES, session_alive

CAP = ("--memory=4g", "--memory-swap=4g", "--ulimit=nofile=8192", "--ulimit=nproc=4096")
KERNEL_KILLS = """
import glob, re
files = glob.glob("/sys/fs/cgroup/memory.events") + glob.glob("/sys/fs/cgroup/*/memory.oom_control")
print(re.search(r"oom_kill (\\d+)", open(files[0]).read())[1])
"""
WRITE_FILES = "for n in range(100): open(str(n), 'wb').write(bytes(2**20))"


@pytest.fixture(params=MODES)
def container(request):
    options = (*LOCKED_DOWN, *for_namespaces(), f"--env=TOOLCELL_ISOLATION={request.param}")
    with serving(*CAP, *options) as container:
        yield container
        assert container.python(KERNEL_KILLS) == "0\n"
        assert container.is_healthy() and "server_fault" not in container.log()


@contextlib.contextmanager
def crowd_of(container, runs, code, sessions=0):
    with Crowd(container.url) as crowd:
        crowd.park_sessions(sessions)
        crowd.park_runs(runs, code)
        yield crowd


def assert_some_finish_and_the_rest_are_not_blamed(crowd, count):
    responses = [response for response in crowd.wake() if response]
    responses += crowd.wake()
    stopped = [response for response in responses if "result" not in response]
    assert len(responses) == count and 0 < len(stopped) < count
    assert [it for it in stopped if not was_told_that_the_server_is_full(it)] == []
    assert {it["result"]["status"] for it in responses if "result" in it} == {"completed"}


def test_200_waiting_runs_and_200_sessions_keep_nobody_out_and_all_finish(container):
    with crowd_of(container, 200, f"{WAIT}; {allocate(50)}; len(held)", sessions=200) as crowd:
        assert crowd.connect().value(f"{allocate(400)}; len(held)") == 400
        assert [response.get("result", response)["value"] for response in crowd.wake()] == [
            50
        ] * 200
        assert all(session_alive(session.execute("x")) for session in crowd.sessions)


def test_crowd_that_wakes_and_keeps_what_it_allocates_stays_inside_the_cap(container):
    with crowd_of(container, 200, f"{WAIT}; {allocate(100)}; {WAIT}", sessions=200) as crowd:
        assert_some_finish_and_the_rest_are_not_blamed(crowd, 200)


def test_crowd_that_fills_its_workspaces_stays_inside_the_cap(container):
    with crowd_of(container, 60, f"{WAIT}\n{WRITE_FILES}\n{WAIT}") as crowd:
        assert_some_finish_and_the_rest_are_not_blamed(crowd, 60)


def test_crowd_that_wakes_by_its_own_timers_stays_inside_the_cap(container):
    code = f"import time; time.sleep(max(0, {WAIT} - time.time())); {allocate(300)}; time.sleep(1)"
    with crowd_of(container, 100, code) as crowd:  # All have started, so none waits in the queue.
        responses = crowd.wake(time.time() + 3)
    stopped = [response for response in responses if "result" not in response]
    assert len(stopped) < 100
    assert [it for it in stopped if not was_told_that_the_server_is_full(it)] == []
