import pytest

from tests.jail import canaries


@pytest.fixture
def server(servers, mode):
    """With the language policy off, so that only the jail stands in the way."""
    return servers("--isolation", mode, "--policy", "full", "--workspace-mb", 16)


@pytest.fixture
def files():
    with canaries.files() as files:
        yield files
