import pytest

from tests.harness import MODES, TOKEN
from toolcell import Sandbox

PRELOADED = ("--preload", "numpy,pandas,matplotlib")
TIGHT = ("--max-message-bytes", 65536, "--max-value-mb", 1, "--workspace-mb", 2)


def sandbox(server):
    return Sandbox(server.url, token=TOKEN)


@pytest.fixture
def box(server):
    with sandbox(server) as box:
        yield box


@pytest.fixture
def jailed_box(servers, mode):
    """A sandbox with default settings, once for each isolation mode."""
    with sandbox(servers("--isolation", mode)) as box:
        yield box


@pytest.fixture
def data_box(servers):
    """A sandbox with the data stack preloaded."""
    with sandbox(servers("--isolation", MODES[0], *PRELOADED)) as box:
        yield box


@pytest.fixture
def tight(servers):
    """A sandbox with small size limits."""
    with sandbox(servers(*TIGHT)) as box:
        yield box


def completed(result):
    assert result.ok, result.text()
    return result
