"""`toolcell mcp --http`."""

import pytest
from mcp import Client, StdioServerParameters

from tests.integrations.hosts import Host, scripted
from tests.integrations.test_mcp_cli import TOOLCELL, refusal
from tests.integrations.web_api import KEY


@pytest.mark.slow
@pytest.mark.anyio
async def test_host_with_no_upstream_is_told_the_hosts_and_its_session_reaches_them(api, tmp_path):
    (tmp_path / "http.toml").write_text(
        f'allow = ["{api.url}/v1"]\nssl = "{api.ca_file}"\n'
        f'[headers."{api.url}"]\nAuthorization = "Bearer ${{API_KEY}}"\n'
    )
    env = {"HOME": str(tmp_path), "API_KEY": KEY}
    command = StdioServerParameters(
        command=TOOLCELL, args=["mcp", "--http", "~/http.toml"], env=env
    )
    async with Client(command, mode="legacy") as client:
        host = Host(client)
        description = await host.description()
        await host.text("import requests\nweb = requests.Session()")
        told = await host.text(f"web.get('{api.url}/v1/a').json()")
        refused = await host.error(f"web.get('{api.url}/v2')")
        await host.text(f"import httpx\nhttpx.get('{api.url}/v1/b').raise_for_status()", reset=True)
    assert api.sent == ["/v1/a", "/v1/b"]
    assert f"{api.url}/v1" in description[:1000] and f"{api.url}/v1" in refused
    assert "Authorization" in told and KEY not in description + told + refused


@pytest.mark.anyio
async def test_requests_work_beside_an_upstream_where_there_is_no_session(gateway, servers, api):
    url = servers("--max-sessions", 0).url
    async with gateway(url=url, http=api.http(), up=scripted()) as host:
        assert f"127.0.0.1:{api.port}" in await host.description()
        await host.text(f"from urllib.request import urlopen\nurlopen('{api.url}/a').close()")
        await host.text(f"urlopen(f'{api.url}/{{up_add(1, 2)[\"sum\"]}}').close()")
    assert api.sent == ["/a", "/3"]


def test_file_is_refused_if_it_needs_approvals_or_a_program_could_reach_it(tmp_path):
    (file := tmp_path / "http.toml").write_text('allow = ["api.test"]\nneeds_approval = true')
    assert "has no way to ask" in refusal("--http", file)
    assert "could read its keys" in refusal("--http", file, "--dir", tmp_path)
    assert "could rewrite" in refusal("--http", file, "--out", tmp_path)
