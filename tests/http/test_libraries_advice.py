"""What a program that may use HTTP is told about the libraries that cannot."""

import pytest

from tests.engine.conftest import completed
from tests.http.library_routes import allow

COVERED = "For HTTP use requests, httpx, httpx2, urllib3 or urllib.request"


@pytest.mark.parametrize(
    "code",
    [
        "import socket\nsocket.socket()",
        "import asyncio\nawait asyncio.open_connection('127.0.0.1', PORT)",
        "import smtplib\nsmtplib.SMTP('127.0.0.1', PORT)",
        "from websockets.sync.client import connect\nconnect(f'ws://127.0.0.1:{PORT}')",
        "import httpx\nhttpx.get(f'http://127.0.0.1:{PORT}', headers={'Upgrade': 'websocket'})",
        "import httpx\nhttpx.Client(transport=httpx.HTTPTransport(uds='own'))"
        ".get(f'http://127.0.0.1:{PORT}')",
        "import a_client_that_is_not_installed",
    ],
    ids=["socket", "asyncio", "smtplib", "websockets", "upgrade", "unix", "missing"],
)
def test_library_that_is_not_covered_names_those_that_are(box, plain_web, code):
    result = box.run(code, inputs={"PORT": plain_web.port}, http=allow(plain_web))
    assert result.error.message.count(COVERED) == 1, result.text()
    assert "no network" not in result.text()
    assert plain_web.requests == []


def test_advice_for_a_socket_names_the_tools_too(box, web):
    def size():
        return 1

    result = box.run("import socket\nsocket.socket()", [size], http=allow(web))
    assert result.error.message.endswith("Or use a tool: size.")


def test_strict_policy_admits_the_libraries_only_with_http(box, web):
    code = """
        import httpx, requests, urllib.error, urllib3
        from http import HTTPStatus
        from requests.adapters import HTTPAdapter
        from urllib import request
        requests.get(URL).status_code == HTTPStatus.OK"""
    options = {"inputs": {"URL": web.url}, "policy": "strict"}
    assert completed(box.run(code, http=allow(web), check=True, **options)).value is True
    assert "programs have no network" in box.run(code, **options).error.message
    for statement in ("import socket", "import aiohttp", "from http import server"):
        assert COVERED in box.run(statement, http=allow(web), **options).error.message
    assert "urllib.request" in box.run("import os", http=allow(web), **options).error.message


def test_forgotten_await_that_would_leave_requests_unmade_is_an_error(box, web):
    code = "async def main():\n    pass\nmain()\nprint('done')"
    assert "never awaited" in box.run(code, http=allow(web)).error.message


def test_request_without_http_shows_the_advice_and_none_of_the_librarys_frames(box, plain_web):
    result = box.run(f"import requests\nrequests.get({plain_web.url!r})")
    assert "programs have no network" in result.error.message
    assert "-packages" not in result.text()


def test_failed_request_does_not_hide_the_advice_for_a_later_error(box, web, plain_web):
    code = f"""
        import urllib.request
        try:
            urllib.request.urlopen({plain_web.url!r})
        except OSError:
            open("/data/x.csv")"""
    assert "Use a relative path" in box.run(code, http=allow(web)).error.message


@pytest.mark.slow
def test_polars_is_told_how_to_download(box, plain_web):
    result = box.run(
        f"import polars\npolars.read_csv({plain_web.url + '/a.csv'!r})", http=allow(plain_web)
    )
    assert COVERED in result.error.message, result.text()
