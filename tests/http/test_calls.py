"""A request is a tool call: it is recorded, counted, approved and replayed as one."""

import asyncio
import base64
import os
import threading
from functools import partial
from pathlib import Path

import pytest

import toolcell
from tests.compat.releases import RELEASES, unpack
from tests.harness import TOKEN
from tests.http.direct import KEY
from toolcell import Call, Http, Tool, ToolcellError

# The body travels as a library's would: in the JSON, or as it is after it.
FETCH = """\
import json
def fetch(method, path="/", body=b"", **more):
    head = json.dumps({"method": method, "url": url + path, **more}).encode()
    reply = call_tool.__self__._calls.call("toolcell.http", head + b"\\n" + body if body else head)
    if hasattr(reply, "message"):
        return reply.message
    head, _, body = bytes(reply).partition(b"\\n")
    return body or json.loads(head).get("body", "").encode()
"""


@pytest.fixture
def run(box, web):
    web.routes["/"] = lambda handler: handler.reply(handler.seen.body or b"ok")
    return lambda code, *tools, **options: box.run(
        f"url = {web.url!r}\n{FETCH}{code}", tools, **options
    )


def guarded(web, needs_approval=False):
    headers = {web.url: {"X-Key": KEY}}
    return Http([web.url], headers=headers, needs_approval=needs_approval, ssl=web.ca_file)


@pytest.mark.parametrize("pausable", [False, True])
def test_each_request_is_in_calls_without_secrets(run, web, pausable):
    code = """
fetch("GET", headers=[["Authorization", "Bearer from-a-login"], ["Accept", "*/*"]])
fetch("PUT", body="é".encode()), fetch("PUT", body=b"\\xff"), fetch("PUT", body=bytes(100_000))
fetch("TRACE")"""
    seen = []
    result = run(code, http=guarded(web), pausable=pausable, on_call=seen.append)
    put = {"method": "PUT", "url": f"{web.url}/"}
    headers = [["Authorization", "[hidden]"], ["Accept", "*/*"]]
    assert result.calls == [
        Call("toolcell.http", put | {"method": "GET", "headers": headers}, "succeeded"),
        Call("toolcell.http", put | {"body": "é"}, "succeeded"),
        Call("toolcell.http", put | {"body_base64": "/w=="}, "succeeded"),
        Call("toolcell.http", put | {"body_bytes": 100_000}, "succeeded"),
        Call("toolcell.http", put | {"method": "TRACE"}, "failed", result.value),
    ]
    assert str(result.calls[0]) == f"toolcell.http(method='GET', url='{web.url}/')"
    assert web.requests[0].all("authorization") == ["Bearer from-a-login"]
    assert len(seen) == 10
    assert "from-a-login" not in repr(seen)


@pytest.mark.parametrize("pausable", [False, True])
def test_request_is_not_sent_if_on_call_raises(run, box, web, network, pausable):
    def refuse(call):
        assert box.run("1").ok  # Time enough for a request that did not wait.
        raise InterruptedError

    with pytest.raises(InterruptedError):
        run("fetch('POST')", http=guarded(web), on_call=refuse, pausable=pausable)
    assert network.lookups == []


def test_requests_count_against_tool_calls(run, web):
    result = run("while True: fetch('GET')", http=guarded(web), tool_calls=3)
    assert (result.status, result.usage.tool_calls, len(web.requests)) == ("tool_limit", 3, 3)


def test_resume_elsewhere_sends_the_approved_request_once_and_no_other_again(run, server, web):
    download = os.urandom(200_000)
    web.routes["/file"] = lambda handler: handler.reply(download)
    code = (
        "data = fetch('GET', '/file'); fetch('PUT', body=data) == fetch('POST', body=data) == data"
    )
    paused = run(code, http=guarded(web, [f"POST {web.url}"]))
    [pending] = paused.pending
    assert base64.b64decode(pending.args["body_base64"]) == download
    assert [seen.method for seen in web.requests] == ["GET", "PUT"]
    with toolcell.Sandbox(server.url, token=TOKEN) as other:
        with pytest.raises(ToolcellError, match="had `http`, which it does not hold"):
            other.resume(paused.checkpoint, approve=[pending.id])
        result = other.resume(paused.checkpoint, approve=[pending.id], http=guarded(web))
    assert (result.value, [call.status for call in result.calls]) == (True, ["succeeded"] * 3)
    assert [(it.method, it.body, it.all("x-key")) for it in web.requests[2:]] == [
        ("POST", download, [KEY])
    ]


@pytest.mark.parametrize("body", ["json={'order': order}", "files={'order': order}"])
def test_request_that_was_cut_off_is_not_sent_again_by_a_retry(box, web, body):
    def cut_off(call):
        if call.tool == "cut":
            raise InterruptedError

    def hold(handler):
        arrived.set()
        handler.hang() if len(web.requests) == 1 else handler.reply()

    code = f"""
        import asyncio, httpx
        async def post(order):
            for attempt in range(3):
                try:
                    response = await client.post(URL, {body}, headers={{"Try": str(attempt)}})
                    return response.status_code
                except httpx.ReadError as error:
                    message = str(error)
            return message
        async def stop():
            await wait()
            try:
                await cut()
            except ToolError:
                pass
        client = httpx.AsyncClient()
        (await asyncio.gather(post("one"), stop()))[0], await post("another")"""
    arrived, web.routes["/"], http = threading.Event(), hold, guarded(web)
    tools = [Tool("wait", lambda: arrived.wait(60)), Tool("cut", lambda: None)]
    with pytest.raises(InterruptedError) as raised:
        box.run(code, tools, inputs={"URL": web.url}, http=http, pausable=True, on_call=cut_off)
    first, second = box.resume(raised.value.checkpoint, tools, http=http).value
    assert ("may have taken effect" in first, second, len(web.requests)) == (True, 200, 2)


def test_sample_of_format_1_resumes_with_its_responses(box, network):
    checkpoint = Path(__file__).with_name("format-1.checkpoint").read_bytes()
    http = Http(["api.test"])
    [pending] = box.resume(checkpoint, http=http).pending
    assert pending.args["body_base64"] == "/wAK"
    result = box.resume(checkpoint, deny={pending.id: "No."}, http=http)
    assert (result.stdout, network.lookups) == ("café b'\\xff\\x00\\n' No.\n", [])


def test_request_that_is_denied_or_no_longer_allowed_is_not_sent(run, box, web):
    paused = run("fetch('POST')", http=guarded(web, True))
    checkpoint, id = paused.checkpoint, paused.pending[0].id
    assert box.resume(checkpoint, deny={id: "No."}, http=guarded(web)).value == "No."
    assert "no rule for POST" in box.resume(checkpoint, approve=[id], http=Http(["a.test"])).value
    assert web.requests == []


def test_nobody_is_asked_about_a_request_that_is_refused_or_too_large_to_show(run, web):
    result = run("fetch('TRACE'), fetch('PUT', body=b'a' * 2**21)", http=guarded(web, True))
    assert "never allowed" in result.value[0]
    assert "too large to show" in result.value[1]
    assert web.requests == []


@pytest.mark.parametrize("is_async", [False, True])
def test_function_decides_on_the_request_as_it_will_be_sent(run, web, is_async):
    asked = []

    def ask(method, url, headers, body):
        asked.append((method, url, headers, body, toolcell.current_call().tool))
        return "/admin" in url

    async def ask_async(**request):
        return ask(**request)

    code = "fetch('get'); fetch('PUT', '/a/../%61dmin', b'\\xff', headers=[['A', '1'], ['a', '2']])"
    result = run(code, http=guarded(web, ask_async if is_async else ask))
    assert asked == [
        ("GET", f"{web.url}/", {}, b"", "toolcell.http"),
        ("PUT", f"{web.url}/admin", {"a": "1, 2"}, b"\xff", "toolcell.http"),
    ]
    assert (result.status, len(web.requests)) == ("paused", 1)


def test_function_that_raises_fails_the_request(run, web):
    def ask(url):
        raise ValueError(f"no answer for {KEY}")

    assert run("fetch('GET')", http=guarded(web, ask)).value == "no answer for [hidden]"
    assert web.requests == []


def test_session_has_http_in_its_setup_its_steps_and_their_resumes(box, web, plain_web):
    def add(a, b):
        return a + b

    http = guarded(web, [f"POST {web.url}"])
    with box.session(setup=f"url = {web.url!r}\n{FETCH}fetch('HEAD')", http=http) as session:
        assert web.url in session.tool_definition()["description"]
        assert session.run("fetch('GET') and add(1, 2)", [add]).value == 3
        assert "no rule" in session.run("fetch('GET')", http=Http([plain_web.url])).value
        paused = session.run("fetch('PUT'); fetch('POST'); 1")
        assert session.resume(paused.checkpoint, approve=[paused.pending[0].id]).value == 1
        assert session.run("fetch('PATCH')").ok
    methods = [seen.method for seen in web.requests]
    assert methods == [
        "HEAD",
        "GET",
        "PUT",
        "HEAD",
        "POST",
        "PATCH",
    ]  # A new process has its setup.


def test_sessions_rules_never_stand_in_for_those_of_a_paused_step(box, web):
    narrow = Http([f"POST {web.url}"], needs_approval=True, ssl=web.ca_file)
    with box.session(
        setup=f"url = {web.url!r}\n{FETCH}fetch('HEAD')", http=guarded(web)
    ) as session:
        result = session.run("fetch('POST'), fetch('POST'), fetch('DELETE')", http=narrow)
        for _ in range(2):
            approve = [result.pending[0].id]
            with pytest.raises(ToolcellError, match="had `http`"):
                session.resume(result.checkpoint, approve=approve)
            result = session.resume(result.checkpoint, approve=approve, http=narrow)
    assert "no rule for DELETE" in result.value[2]
    sent = [(seen.method, seen.all("x-key")) for seen in web.requests]
    assert sent == [("HEAD", [KEY]), *[("HEAD", [KEY]), ("POST", [])] * 2]


def test_step_may_have_http_where_its_session_has_none(box, web):
    with box.session(setup=f"url = {web.url!r}\n{FETCH}") as session:
        assert session.run("fetch('PUT')", http=guarded(web)).calls[0].status == "succeeded"
        assert "There is no tool named" in session.run("fetch('GET')").value
    assert len(web.requests) == 1


def test_one_http_serves_several_sandboxes_and_event_loops(server, web):
    async def main():
        async with toolcell.AsyncSandbox(server.url, token=TOKEN) as box:
            code = f"call_tool('toolcell.http', method='GET', url='{web.url}')['status']"
            return await asyncio.gather(*(box.run(code, http=http) for _ in range(3)))

    http = guarded(web)
    assert [result.value for _ in range(2) for result in asyncio.run(main())] == [200] * 6


def test_definition_names_the_hosts_and_where_credentials_are_added(box):
    allow = ["api.test", "GET *.other.test", "http://127.0.0.1:8123/v1/"]
    http = Http(allow, headers={"api.test": {"X-Key": KEY}})
    text = box.tool_definition(http=http)["description"]
    assert "requests, httpx or urllib.request" in text
    assert f"HTTPS: {', '.join(allow)}.\n" in text
    assert "are added to its requests for: api.test." in text
    assert not any(word in text for word in (KEY, "X-Key", "has no network", "toolcell.http"))
    assert "Credentials" not in box.tool_definition(http=Http(allow))["description"]
    assert "HTTP" not in box.tool_definition()["description"]
    many = Http([f"host{number}.test" for number in range(5000)])
    assert " and more." in box.tool_definition(http=many, max_chars=3000)["description"]


@pytest.mark.release
def test_server_without_the_feature_says_so(tmp_path):
    release, http = unpack(RELEASES[0], tmp_path), Http(["api.test"])
    with release.server() as server, toolcell.Sandbox(server.url, token=TOKEN) as box:
        for use in partial(box.run, "1"), box.tool_definition:
            with pytest.raises(ToolcellError, match="this server has no http"):
                use(http=http)


def test_tool_is_no_function_and_its_name_is_free_without_http(box):
    names = "[name for name in [*globals(), *vars(__builtins__)] if 'http' in name]"
    assert box.run(names, http=Http(["api.test"])).value == []
    own = Tool("toolcell.http", lambda: 5)
    assert box.run("toolcell_http()", [own]).value == 5
    with pytest.raises(ToolcellError, match=r"cannot be named toolcell\.http"):
        box.run("", [own], http=Http(["api.test"]))
    with pytest.raises(ToolcellError, match=r"must be a toolcell\.Http, not list"):
        box.run("", http=["api.test"])
