import dataclasses

import httpcore
import pytest

from tests.http.servers import WebServer
from toolcell._http import connections


@dataclasses.dataclass
class Network:
    """What `Http` finds in place of DNS and of the network, in every test here."""

    names: dict = dataclasses.field(default_factory=dict)  # Each one's addresses.
    lookups: list = dataclasses.field(default_factory=list)
    connects: list = dataclasses.field(default_factory=list)


@pytest.fixture(autouse=True)
def network(monkeypatch):
    """No name is looked up, and a connection to anything but a `WebServer` is only recorded."""
    network, connect = Network({"localhost": ["127.0.0.1"]}), connections.connect

    def resolve(host, port):
        network.lookups.append(host)
        if host in network.names:
            return list(network.names[host])
        if ":" in host or host.replace(".", "").isdigit():
            return [host]
        raise OSError("Name or service not known")

    def record(address, port, timeout_s):
        network.connects.append((address, port))
        if address == "127.0.0.1" and port in WebServer.open_ports:
            return connect(address, port, timeout_s)
        raise httpcore.ConnectError("[Errno 111] Connection refused")

    monkeypatch.setattr(connections, "resolve", resolve)
    monkeypatch.setattr(connections, "connect", record)
    return network


@pytest.fixture
def web():
    with WebServer(tls=True) as server:
        yield server


@pytest.fixture
def plain_web():
    with WebServer(tls=False) as server:
        yield server
