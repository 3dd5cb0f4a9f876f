"""HTTP libraries in the jail, beside the same program in plain Python."""

import hashlib
import socket
import tomllib
from pathlib import Path

import httpcore
import pytest

from tests.engine.conftest import completed, sandbox
from tests.harness import MODES
from tests.http.library_routes import AT_ONCE, BINARY, add_routes, allow, program, run_outside
from toolcell import Http

PROGRAMS = tomllib.loads(Path(__file__).with_name("libraries.toml").read_text())
PROGRAMS["httpx2"] = PROGRAMS["httpx"].replace("httpx", "httpx2")
QUICK = ("requests", "urllib3", "urllib", "httpx")
LIBRARIES = [pytest.param(it, marks=[pytest.mark.slow] * (it not in QUICK)) for it in PROGRAMS]

# Defines `GETS`, with a function for each library that returns a response's body.
GETS = """
import asyncio, httpx, httpx2, requests, urllib.request, urllib3
async def get_async(url, timeout):
    async with httpx.AsyncClient() as client:
        return await client.get(url, timeout=timeout)
GETS = {
    "requests": lambda url, timeout=30: requests.get(url, timeout=timeout).content,
    "urllib3": lambda url, timeout=30: urllib3.request("GET", url, timeout=timeout).data,
    "urllib": lambda url, timeout=30: urllib.request.urlopen(url, timeout=timeout).read(),
    "httpx": lambda url, timeout=30: httpx.get(url, timeout=timeout).content,
    "httpx2": lambda url, timeout=30: httpx2.get(url, timeout=timeout).content,
    "async": lambda url, timeout=30: asyncio.run(get_async(url, timeout)).content,
}
def errors(*arguments):
    found = {}
    for name, get in GETS.items():
        try:
            get(*arguments)
        except Exception as error:
            found[name] = error
    return found
def classes(*arguments):
    return {k: f"{type(v).__module__}.{type(v).__name__}" for k, v in errors(*arguments).items()}
"""
CONNECTION_ERRORS = {
    "requests": "requests.exceptions.ConnectionError",
    "urllib3": "urllib3.exceptions.MaxRetryError",
    "urllib": "urllib.error.URLError",
    "httpx": "httpx.ConnectError",
    "httpx2": "httpx2.ConnectError",
    "async": "httpx.ConnectError",
}


@pytest.fixture(autouse=True)
def routes(web, plain_web):
    add_routes(web)
    add_routes(plain_web)


@pytest.mark.parametrize("library", LIBRARIES)
def test_library_gives_the_same_results_as_outside_the_jail(
    servers, web, plain_web, tmp_path, library
):
    code = program(PROGRAMS[library], URL=web.url, PLAIN=plain_web.url, AT_ONCE=AT_ONCE)
    expected = run_outside(code, web, tmp_path)
    for mode in MODES:
        with sandbox(servers("--isolation", mode)) as box:
            result = completed(box.run(code, http=allow(web, plain_web), check=True))
        assert result.stdout.splitlines() == expected.splitlines()
        assert result.stderr == ""


@pytest.mark.slow
def test_failure_is_the_same_error_as_outside_the_jail(box, web, plain_web, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        refusing = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        urls = [refusing, f"https://localhost:{web.port}/", f"{plain_web.url}/hang-up"]
        code = GETS + program(
            """
            import os
            for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):  # So the certificate is unknown.
                os.environ.pop(name, None)
            for url in URLS:
                print(classes(url), type(errors(url)["urllib3"].reason))
            print(classes(f"{PLAIN}/hang", 0.05))
            del GETS["urllib"]  # It decodes nothing, and the orchestrator must.
            print(classes(f"{PLAIN}/not-gzip"))
            """,
            URLS=urls,
            PLAIN=plain_web.url,
        )
        expected = run_outside(code, web, tmp_path)
        result = completed(box.run(code, http=Http([*urls, f"{plain_web.url}/"])))
    assert result.stdout.splitlines() == expected.splitlines()
    assert all(name in expected for name in ("SSLError", "ReadTimeout", "ContentDecodingError"))


def test_timeouts_are_passed_on(box, web):
    code = """
        import httpx, requests, urllib.request
        with requests.Session() as session:
            for timeout in (3, 7), None, (4, 8):
                session.get(URL, timeout=timeout)
        httpx.get(URL, timeout=httpx.Timeout(9, connect=2))
        urllib.request.urlopen(URL, timeout=6)
        urllib.request.urlopen(URL)"""
    calls = completed(box.run(program(code, URL=web.url), http=allow(web))).calls
    timeouts = [(it.args.get("connect_timeout_s"), it.args.get("read_timeout_s")) for it in calls]
    assert timeouts == [(3, 7), (None, None), (4, 8), (2, 9), (6, 6), (None, None)]


def test_server_that_does_not_connect_in_time_or_resolve_is_the_librarys_error(box, web):
    code = f"{GETS}[classes(URL, 0.05), classes(NAME), repr(errors(NAME)['urllib3'].reason)]"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toolcell._http.connections.connect", _time_out)
        http = Http([f"{web.url}/", f"https://api.test:{web.port}/"])
        names = {"URL": web.url, "NAME": f"https://api.test:{web.port}/"}
        slow, unknown, reason = completed(box.run(code, inputs=names, http=http)).value
    assert slow == CONNECTION_ERRORS | {
        "requests": "requests.exceptions.ConnectTimeout",
        "httpx": "httpx.ConnectTimeout",
        "httpx2": "httpx2.ConnectTimeout",
        "async": "httpx.ConnectTimeout",
    }
    assert unknown == CONNECTION_ERRORS
    assert reason.startswith("NameResolutionError")


def _time_out(*_):
    raise httpcore.ConnectTimeout("timed out")


def test_response_that_is_too_large_is_no_error_of_connecting_and_is_not_retried(box, web):
    web.routes["/large"] = lambda handler: handler.reply(bytes(2000))
    http = Http([web.url], ssl=web.ca_file, max_response_mb=0.001)
    result = box.run(f"{GETS}classes(URL)", inputs={"URL": f"{web.url}/large"}, http=http)
    kinds = completed(result).value
    assert (kinds["requests"], kinds["httpx"]) == (CONNECTION_ERRORS["requests"], "httpx.ReadError")
    assert len(web.requests) == len(kinds)


def test_refusal_is_the_librarys_own_error_and_is_not_retried(box, web, plain_web):
    code = f"{GETS}[classes(URL), [str(it) for it in errors(URL).values()]]"
    result = completed(box.run(code, inputs={"URL": plain_web.url}, http=allow(web)))
    kinds, messages = result.value
    assert kinds == CONNECTION_ERRORS
    assert len(result.calls) == 2 * len(kinds)
    assert web.url in (refusal := result.calls[0].error)
    assert [it for it in messages if refusal not in it] == []
    assert (plain_web.requests, result.stderr) == ([], "")


@pytest.mark.parametrize(
    "code",
    [
        "import requests\nrequests.get(URL)",
        "import urllib.request\nurllib.request.urlopen(URL)",
        "import asyncio, httpx\nasync with asyncio.TaskGroup() as group:\n"
        "    group.create_task(httpx.AsyncClient().get(URL))",
        pytest.param(
            "import openai\nopenai.OpenAI(base_url=URL, api_key='none').models.list()",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "import botocore.config as c, botocore.session as s\n"
            "s.get_session().create_client('s3', 'r', endpoint_url=URL, aws_access_key_id='a', "
            "aws_secret_access_key='b', config=c.Config(retries={'max_attempts': 0}))"
            ".list_buckets()",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["requests", "urllib", "group", "openai", "botocore"],
)
def test_model_reads_a_refusal_and_only_its_own_lines(box, web, plain_web, code):
    result = box.run(code, inputs={"URL": plain_web.url}, http=allow(web))
    refusal = result.calls[0].error
    assert refusal in result.error.message
    assert str(result.error).count(refusal) == 1
    assert refusal in result.text() and len(result.text()) < 2000, result.text()
    assert "-packages" not in result.text() and "no network" not in result.text()


def test_error_that_a_program_raises_for_a_refusal_keeps_both_of_its_lines(box, web, plain_web):
    code = """
        import requests
        try:
            requests.get(URL)
        except requests.RequestException:
            raise ValueError("own")"""
    text = str(box.run(code, inputs={"URL": plain_web.url}, http=allow(web)).error)
    assert "requests.get(URL)" in text and "ValueError: own" in text


@pytest.mark.slow
def test_refusal_that_a_vendors_client_hides_from_the_program_is_noted_once(box, web, plain_web):
    code = """
        import openai
        try:
            await openai.AsyncOpenAI(base_url=URL, api_key="none", max_retries=1).models.list()
        except openai.APIConnectionError as error:
            print(error)"""
    result = completed(box.run(code, inputs={"URL": plain_web.url}, http=allow(web)))
    assert result.stdout == "Connection error.\n"
    assert result.text().count(result.calls[0].error) == 1


def test_failed_thread_shows_a_refusal_that_a_client_has_reworded(box, web, plain_web):
    code = """
        import httpx, threading
        client = {"__name__": "client"}
        exec(compile(CLIENT, httpx.__file__, "exec"), client)
        threading.Thread(target=lambda: client["get"](URL)).start()"""
    client = (
        "import httpx\ndef get(url):\n"
        "    try: httpx.get(url)\n"
        "    except Exception as error: raise OSError('Connection error.') from error"
    )
    result = box.run(code, inputs={"URL": plain_web.url, "CLIENT": client}, http=allow(web))
    assert f"OSError: Connection error.\n{result.calls[0].error}\n" in result.stderr


def test_programs_own_tls_settings_and_proxies_have_no_effect(servers, mode, web, plain_web):
    code = """
        import httpx, os, requests, urllib.request
        proxies = {"http": PROXY, "https": PROXY}
        os.environ["SSL_CERT_FILE"] = "/etc/missing.pem"
        [
            requests.get(URL, verify=False).status_code,
            requests.get(URL, verify="/etc/missing.pem", cert="missing.pem").status_code,
            requests.get(URL, proxies=proxies).status_code,
            httpx.get(URL, proxy=PROXY).status_code,
            urllib.request.build_opener(urllib.request.ProxyHandler(proxies)).open(URL).status,
        ]"""
    for server, proxy in (web, plain_web), (plain_web, web):
        names = {"URL": server.url, "PROXY": f"http://127.0.0.1:{proxy.port}"}
        with sandbox(servers("--isolation", mode)) as box:
            result = completed(box.run(code, inputs=names, http=allow(server)))
        assert (result.value, result.stderr) == ([200] * 5, "")
    assert len(web.requests) == len(plain_web.requests) == 5


@pytest.mark.slow
def test_preloaded_libraries_make_requests(servers, web):
    with sandbox(servers("--isolation", MODES[0], "--preload", "requests,httpx")) as box:
        code = f"{GETS}[get(URL).decode() for get in GETS.values()]"
        names = {"URL": f"{web.url}/cookies"}
        assert completed(box.run(code, inputs=names, http=allow(web))).value == ["set"] * 6
        assert "programs have no network" in box.run(code, inputs=names).error.message


def test_run_that_imports_no_http_library_has_none_loaded(box, web):
    code = "import sys\n[it for it in ('http.client', 'email', 'urllib3') if it in sys.modules]"
    assert completed(box.run(code, http=allow(web))).value == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "exchange",
    [
        "requests.post(URL, data=iter([body]), headers=headers).content",
        "httpx.post(URL, content=body, headers=headers, timeout=60).content",
        "urllib.request.urlopen(urllib.request.Request(URL, io.BytesIO(body), headers)).read()",
    ],
)
def test_50_mb_go_each_way_in_the_default_memory(box, web, exchange):
    web.routes["/"] = lambda it: (it.reply(it.seen.body), web.requests.clear())
    code = f"""
        import httpx, io, requests, urllib.request
        headers = {{"Content-Type": "application/octet-stream"}}
        body = bytes(range(256)) * 4096 * 50
        [{exchange} == body for _ in range(2)]"""
    result = completed(box.run(code, inputs={"URL": web.url}, http=allow(web)))
    assert result.value == [True] * 2
    assert result.usage.peak_memory_mb < 300


def test_pausable_run_frees_each_body_without_a_collection(box, web):
    web.routes["/"] = lambda it: it.reply()
    code = """
        import gc, urllib.request
        gc.disable()
        for _ in range(20):
            request = urllib.request.Request(URL, b"\\xff" * 2**22, {"Content-Type": "x/y"})
            urllib.request.urlopen(request).read()"""
    result = box.run(code, inputs={"URL": web.url}, http=allow(web), pausable=True, memory_mb=80)
    assert result.ok, result.text()


def test_request_over_the_size_limit_fails_at_once(tight, web):
    code = "import requests\nrequests.post(URL, data=bytes(20 * 2**20))"
    error = tight.run(code, inputs={"URL": web.url}, http=allow(web)).error
    assert error.type == "ConnectionError" and "--max-value-mb" in error.message
    assert web.requests == []


def test_program_can_call_the_tool_itself(box, web):
    def unused():
        """With a tool listed, `check` refuses the names of any others."""

    code = """
        import hashlib
        def get(path, **more):
            return call_tool("toolcell.http", {"method": "PUT", "url": URL + path, **more})
        [
            get("/status?404"),
            hashlib.sha256(get("/binary")["body"]).hexdigest(),
            get("/echo", body="é" * 99999)["body"].count("a9"),
            get("/echo", body=b"\\xff")["status"],
        ]"""
    result = box.run(code, [unused], inputs={"URL": web.url}, http=allow(web), check=True)
    small, digest, count, status = completed(result).value
    assert small == {
        "status": 404,
        "reason": "Own reason",
        "version": "HTTP/1.1",
        "headers": [["Content-Length", "3"]],
        "body": "why",
    }
    assert (digest, count, status) == (hashlib.sha256(BINARY).hexdigest(), 99999, 200)
    assert web.requests[-1].body == b"\xff"
