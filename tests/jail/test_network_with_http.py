"""The tests of `test_network`, as they are, in runs that may make HTTP requests."""

import pytest

from tests.jail.test_network import *  # noqa: F403


@pytest.fixture
def client_type(client_type):
    class WithHttp(client_type):
        def start(self, code, **params):
            return super().start(code, http=True, chunks=True, **params)

    return WithHttp
