import asyncio
import urllib.parse

import pytest

from tests.harness import TOKEN, Server, until
from tests.integrations.hosts import scripted
from toolcell import AsyncSandbox

pytestmark = pytest.mark.anyio

LIVE = """
import decimal, sqlite3
db = sqlite3.connect(':memory:')
db.execute('create table t as select 7')
numbers = (i for i in range(9))
decimal.getcontext().prec = 3
n = 1
"""
CRASH = "n = 2\nimport os; os._exit(9)"


def port_of(server):
    return urllib.parse.urlsplit(server.url).port


async def until_open_sessions(server, count):
    def are_open():
        return len(server.events("session_started")) - len(server.events("session_ended")) == count

    await asyncio.to_thread(until, are_open)


async def test_connection_generator_and_setting_live_on(gateway):
    async with gateway() as host:
        assert "one live process" in await host.description()
        assert await host.text(LIVE) == "The program ran and printed nothing."
        assert await host.text("next(numbers), db.execute('select * from t').fetchone()") == (
            "(0, (7,))"
        )
        assert await host.text("next(numbers), str(decimal.Decimal(1) / 3)") == "(1, '0.333')"


@pytest.mark.parametrize("ending", ["while True: pass", "import os; os._exit(9)"])
async def test_timeout_or_crash_rolls_back_and_the_next_call_names_the_loss(
    gateway, servers, ending
):
    async with gateway(url=servers("--timeout-s", 2).url) as host:
        await host.text(f"{LIVE}open('note', 'w').write('old')")
        stopped = await host.error(f"n = 2\nopen('note', 'w').write('new')\n{ending}")
        assert "as they were before this step" in stopped
        note, value = (await host.text("n, open('note').read()")).splitlines()
        assert value == "(1, 'old')"
        assert "restarted" in note and "db (" in note and "numbers (" in note
        assert await host.text("n") == "1"


@pytest.mark.slow
async def test_variables_survive_a_restart_of_the_server(gateway):
    with Server() as first:
        async with gateway(url=first.url) as host:
            await host.text(LIVE)
            first.process.terminate()
            await asyncio.to_thread(first.process.wait)
            with Server("--port", port_of(first)):
                note, value = (await host.text("n")).splitlines()
    assert "the server was restarted" in note and "db (" in note and value == "1"


@pytest.mark.slow
@pytest.mark.release
async def test_variables_survive_a_move_to_a_server_without_sessions(
    gateway, release_without_sessions
):
    with Server() as first:
        async with gateway(url=first.url) as host:
            await host.text(LIVE)
            first.process.terminate()
            await asyncio.to_thread(first.process.wait)
            with release_without_sessions.server("--port", port_of(first)):
                note, value = (await host.text("n += 1\nn")).splitlines()
    assert "refuses a live session" in note and "db (" in note and value == "2"


async def test_session_starts_at_the_first_call_and_ends_at_a_reset_or_at_shutdown(gateway):
    with Server("--max-sessions", 1) as server:
        async with gateway(url=server.url) as host:
            await host.description()
            assert not server.events("session_started")
            await host.text(LIVE)
            code = "import decimal\nnumbers = (i for i in [5])\ndecimal.getcontext().prec"
            assert await host.text(code, reset=True) == "28"
            assert await host.text("next(numbers), 'db' in globals()") == "(5, False)"
            await until_open_sessions(server, 1)
        await until_open_sessions(server, 0)


async def test_rollback_after_a_reset_brings_nothing_back(gateway):
    async with gateway() as host:
        await host.text("n = 1")
        await host.error(CRASH, reset=True)
        assert "NameError" in await host.error("n")


async def test_file_written_as_the_session_ends_is_saved_under_out(gateway, tmp_path):
    async with gateway(out=tmp_path / "out") as host:
        await host.text("import atexit\natexit.register(lambda: open('last', 'w').write('bye'))")
    assert (tmp_path / "out/last").read_text() == "bye"


@pytest.mark.slow
async def test_session_that_cannot_start_is_an_error_and_the_next_call_tries_again(gateway):
    with Server(env={"TOOLCELL_TOKEN": "another-token-77"}) as first:
        async with gateway(url=first.url) as host:
            text = await host.error("1")
            assert text.startswith("The sandbox failed") and "token" in text
            first.process.terminate()
            await asyncio.to_thread(first.process.wait)
            with Server("--port", port_of(first)):
                assert await host.text("1") == "1"


async def test_without_a_session_variables_and_files_still_last(gateway, sessionless):
    async with gateway(url=sessionless.url, up=scripted()) as host:
        assert "live process" not in await host.description()
        text = await host.text(f"{LIVE}open('note', 'w').write('2')")
        assert "Not kept for the next run: db" in text
        assert "as they were before this step" in await host.error(CRASH)
        assert await host.text("up_add(n, int(open('note').read()))['sum']") == "3"
        assert "NameError" in await host.error("n", reset=True)


async def test_variables_survive_when_another_client_takes_the_last_session(gateway):
    with Server("--max-sessions", 1) as server:
        async with gateway(url=server.url) as host, AsyncSandbox(server.url, token=TOKEN) as other:
            await host.text(LIVE)
            await host.error(CRASH)
            await until_open_sessions(server, 0)
            async with other.session():
                note, value = (await host.text("n += 10\nn")).splitlines()
                assert "db (" in note and value == "11"
                assert await host.text("n") == "11"
            assert "Not kept" not in await host.text(LIVE, reset=True)
