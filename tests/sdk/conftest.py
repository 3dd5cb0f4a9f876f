import asyncio
import contextlib
import subprocess
import sys

import pytest

from tests.harness import ROOT, TOKEN
from toolcell import AsyncSandbox


@pytest.fixture(params=["blocking", "async"])
def run(request, server):
    """`run` of each kind of sandbox, as a plain function."""
    if request.param == "blocking":
        yield request.getfixturevalue("box").run
        return
    with contextlib.closing(asyncio.Runner()) as runner:
        box = AsyncSandbox(server.url, token=TOKEN)
        yield lambda *args, **options: runner.run(box.run(*args, **options))
        runner.run(box.close())


@pytest.fixture
def python():
    """Run code in a new interpreter, which must end well and silently, and return its stdout."""

    def python(code):
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=False
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return python
