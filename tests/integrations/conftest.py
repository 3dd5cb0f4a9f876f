import contextlib

import pytest
from mcp import Client

from tests.compat.releases import RELEASES, unpack
from tests.harness import PATIENCE_S, TOKEN
from tests.integrations.hosts import Host, write_config
from tests.integrations.web_api import Api
from toolcell import AsyncSandbox
from toolcell._cli.mcp.config import load_config
from toolcell._cli.mcp.run_python import Folders
from toolcell._cli.mcp.server import open_server
from toolcell._cli.mcp.upstream import Timeouts


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def api():
    with Api() as api:
        yield api


@pytest.fixture(scope="session")
def release_without_sessions(tmp_path_factory):
    return unpack(RELEASES[0], tmp_path_factory.mktemp("release"))


@pytest.fixture(
    scope="session", params=[pytest.param("released", marks=pytest.mark.release), "at_its_limit"]
)
def sessionless(request, servers, release_without_sessions):
    """A server that grants no session."""
    if request.param == "released":
        with release_without_sessions.server() as server:
            yield server
    else:
        yield servers("--max-sessions", 0)


@pytest.fixture
def gateway(server, tmp_path):
    """The server of `toolcell mcp` in this process, since a new one takes a second to import."""

    @contextlib.asynccontextmanager
    async def gateway(
        *,
        out=None,
        mounted=(),
        connect_s=PATIENCE_S,
        call_s=PATIENCE_S,
        url=None,
        http=None,
        **servers,
    ):
        config = load_config(write_config(tmp_path, servers))
        timeouts, folders = Timeouts(connect_s, call_s), Folders(mounted, out)
        async with (
            AsyncSandbox(url or server.url, token=TOKEN) as box,
            open_server(box, config, timeouts, folders, http) as mcp_server,
            Client(mcp_server) as client,
        ):
            yield Host(client)

    return gateway
