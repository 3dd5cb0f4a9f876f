import asyncio
import contextlib
import subprocess
import sys

import pytest

from tests.harness import ROOT, TOKEN
from toolcell import AsyncSandbox, Sandbox

TIGHT = ("--max-message-bytes", 65536, "--max-value-mb", 1, "--workspace-mb", 2)


@pytest.fixture
def box(server):
    with Sandbox(server.url, token=TOKEN) as box:
        yield box


@pytest.fixture
def tight(servers):
    """A sandbox whose server has small size limits."""
    with Sandbox(servers(*TIGHT).url, token=TOKEN) as box:
        yield box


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
