import pytest

from tests.harness import MODES, TOKEN
from toolcell import Sandbox

PRELOADED = ("--preload", "numpy,pandas,matplotlib")


def sandbox(server):
    return Sandbox(server.url, token=TOKEN)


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


def completed(result):
    assert result.ok, result.text()
    return result
