"""Each release's SDK works with today's server, and today's SDK with each release's server."""

import subprocess
from pathlib import Path

import pytest

from tests.compat import scenarios
from tests.compat.releases import CHECKOUT, RELEASES, unpack
from tests.harness import ROOT, TOKEN
from toolcell import Sandbox, ToolcellError

FLAGS = ("--max-message-bytes", 65536, "--max-runs", 1, "--policy", "full")
SCENARIOS = [name for name in vars(scenarios) if name.startswith("check_")]


@pytest.fixture(scope="module")
def old_server(release):
    with release.server(*FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def new_server():
    with CHECKOUT.server(*FLAGS) as server:
        yield server


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_released_sdk_works_with_todays_server(release, new_server, scenario):
    release.run("scenarios.py", scenario, new_server.url)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_todays_sdk_works_with_a_released_server(old_server, scenario):
    CHECKOUT.run("scenarios.py", scenario, old_server.url)


def test_state_and_result_stored_by_a_release_open_today(release, old_server, new_server, tmp_path):
    release.run("scenarios.py", "save_state", old_server.url, tmp_path / "result")
    CHECKOUT.run("scenarios.py", "open_state", new_server.url, tmp_path / "result")


def test_state_saved_today_opens_on_a_released_server(old_server, new_server, tmp_path):
    """A rolling upgrade needs this, since replicas of both versions then serve side by side."""
    CHECKOUT.run("scenarios.py", "save_state", new_server.url, tmp_path / "result")
    CHECKOUT.run("scenarios.py", "open_state", old_server.url, tmp_path / "result")


def test_state_moves_between_a_released_server_and_a_session(old_server, new_server):
    with Sandbox(old_server.url, token=TOKEN) as old, Sandbox(new_server.url, token=TOKEN) as new:
        with new.session(state=old.run("def f(): return x", keep_state=True).state) as session:
            session.run("x = 1; open('a', 'w').write('2')")
            saved = session.save()
        assert old.run("[f(), open('a').read()]", state=saved).value == [1, "2"]
        if "sessions" not in old.info().get("features", []):
            with pytest.raises(ToolcellError, match="has no sessions"):
                old.session()


def test_released_server_runs_none_of_todays_code(release, old_server):
    """The checkout is installed too, so a wrong import path would compare it with itself."""
    program = "import traceback; [frame.filename for frame in traceback.extract_stack()]"
    with old_server.connect() as client:
        files = [Path(name) for name in client.value(program) if not name.startswith("<")]
    assert any(file.is_relative_to(release.root / "engine") for file in files), files
    assert not any(file.is_relative_to(ROOT) for file in files), files


def test_shallow_clone_fails_and_says_what_to_do(tmp_path):
    clone = ["git", "clone", "--quiet", "--bare", "--depth=1", ROOT.as_uri(), tmp_path / "shallow"]
    subprocess.run(clone, check=True)
    with pytest.raises(pytest.fail.Exception, match="git fetch --unshallow"):
        unpack(RELEASES[0], tmp_path, repository=tmp_path / "shallow")
