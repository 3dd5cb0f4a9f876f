import contextlib

import pytest
from mcp import Client

from tests.harness import PATIENCE_S, TOKEN
from tests.integrations.hosts import Host, write_config
from toolcell import AsyncSandbox
from toolcell.integrations import _mcp_config, _mcp_server
from toolcell.integrations._mcp_upstream import Timeouts


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def gateway(server, tmp_path):
    """The server of `toolcell mcp` in this process, since a new one takes a second to import."""

    @contextlib.asynccontextmanager
    async def gateway(*, out=None, connect_s=PATIENCE_S, call_s=PATIENCE_S, url=None, **servers):
        config = _mcp_config.load(write_config(tmp_path, servers))
        timeouts, folders = Timeouts(connect_s, call_s), _mcp_server.Folders(out=out)
        async with (
            AsyncSandbox(url or server.url, token=TOKEN) as box,
            _mcp_server.session(box, config, timeouts, folders) as session,
            Client(session) as client,
        ):
            yield Host(client)

    return gateway
