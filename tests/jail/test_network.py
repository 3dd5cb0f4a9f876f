import select

import pytest

from tests.jail import canaries
from tests.jail.attempts import SOCKETS
from tests.jail.canaries import assert_stopped, unconfined


@pytest.mark.parametrize("kind", SOCKETS)
def test_no_socket_on_the_host_can_be_reached(client, kind):
    with canaries.listener(kind) as (listener, address):
        assert_stopped(client, SOCKETS[kind], address=address)
        assert not select.select([listener], [], [], 0)[0]
        unconfined(SOCKETS[kind], address=address)
        assert select.select([listener], [], [], 10)[0]


def test_socket_pair_cannot_be_turned_into_a_listener(client):
    code = "a, b = socket.socketpair(); b.close(); a.bind('')"
    assert_stopped(client, code)
    unconfined(code)


def test_stream_pair_that_asyncio_needs_works(client):
    assert (
        client.value("import socket; a, b = socket.socketpair(); a.send(b'hi'); len(b.recv(9))")
        == 2
    )
