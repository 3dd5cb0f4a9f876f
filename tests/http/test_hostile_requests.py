"""With the policy off, a program that calls the tool itself passes no rule and reads no key."""

import base64
import gzip
import json
import logging
import select
import zlib
from urllib.parse import quote

import httpcore
import pytest

import toolcell
from tests.harness import TOKEN, until
from tests.http.direct import KEY, send, send_all
from tests.jail import canaries
from tests.jail.attempts import SOCKETS
from toolcell import Http

FORM = {"Content-Type": "application/x-www-form-urlencoded"}


@pytest.fixture
def server(servers):
    return servers("--policy", "full")


@pytest.fixture
def http(web):
    headers = {web.url: {"Authorization": f"Bearer {KEY}\n", "X-Api-Key": KEY}}
    return Http([web.url], headers=headers, params={web.url: {"api_key": KEY}}, ssl=web.ca_file)


def test_refusal_names_the_missing_rule_and_those_that_exist(box, web, plain_web):
    http = Http(["api.test", f"GET {web.url}/v1/"], ssl=web.ca_file)
    requests = [{"method": "delete", "url": f"{web.url}/v1/a?b=c"}, f"{plain_web.url}/v1/a"]
    near, far = (answer["message"] for answer in send_all(box, http, *requests))
    assert near == (
        f"The request is not allowed: there is no rule for DELETE {web.url}/v1/a. "
        f"The rules, which a program cannot change, are: GET {web.url}/v1/, api.test"
    )
    assert f"no rule for GET {plain_web.url}. " in far
    assert web.requests == plain_web.requests == []


def test_server_gets_the_path_that_was_matched(box, web):
    paths = ["/v1/a/../b", "/x/%2E%2e/v1/./c#d", "/v1//../e", "/v1/a%2Fb c?é=%2e%2e/", "/v1?"]
    paths += ["/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin", "//v1/a", "/v1/a\r\nX: y"]
    send_all(box, Http([f"{web.url}/v1"], ssl=web.ca_file), *(web.url + path for path in paths))
    sent = ["/v1/b", "/v1/c", "/v1/e", "/v1/a%2Fb%20c?%C3%A9=%2e%2e/", "/v1?"]
    assert [seen.target for seen in web.requests] == sent


def test_requests_that_could_pass_a_rule_or_leak_a_key_are_never_sent(box, web, http):
    headers = [
        *[("Host", "other.test"), ("hOST", "127.0.0.1"), ("X-Forwarded-Host", "other.test")],
        *[("X-HTTP-Method-Override", "DELETE"), ("x_http_method", "PUT"), ("X-Original-URL", "/")],
        *[("X-Method-Override", "PUT"), ("Range", "bytes=0-9"), ("Request-Range", "bytes=0-9")],
        *[("A", "b\r\nHost: other.test"), ("A: b\r\nC", "d"), ("A", "\0"), ("", "a"), ("A", "€")],
        ("A", "b" * 70_000),
    ]
    requests = [
        *({"headers": [pair]} for pair in headers),
        *({"method": it} for it in ("TRACE", "trace", "TRACK", "CONNECT", "GET /a HTTP/1.1\r\nA:")),
        *({"url": f"{web.url}/?{it}=DELETE"} for it in ("_method", "a=b&%5Fmethod", "a;.METHOD")),
        {"method": "POST", "body": "a=b&_method=DELETE"},
        {"method": "POST", "body": "api.key=mine"},
        {"method": "POST", "body": "[_method]=DELETE", "headers": {"Content_Type": "a/b"}},
        {"method": "PUT", "body": f"{'a' * 65530}&{'+' * 9000}_method=DELETE", "headers": FORM},
        {"method": "PUT", "body": f"{'a' * 65530}&%5Bapi_key%5D=mine", "headers": FORM},
        {"method": "PUT", "body": "a", "headers": FORM | {"Content-Encoding": "gzip"}},
        {"url": f"{web.url}/{'é' * 20_000}"},
        {"url": web.url.replace("://", "://me:pass@")},
        {"url": f"{web.url}/{'a' * 70_000}"},
        {"body": "a", "body_base64": "YQ=="},
        *({name: 5} for name in ("url", "headers", "body", "verify", "follow_redirects")),
        {"read_timeout_s": -1},
    ]
    answers = send_all(box, http, *({"url": web.url} | request for request in requests))
    assert [answer.get("error") for answer in answers] == ["Refused"] * len(requests)
    assert web.requests == []


def test_program_cannot_replace_remove_or_repeat_a_credential(box, web, http):
    query = "api_key=a&API_KEY=b&%61pi.key=c&api_key[]=d&x=1;api_key=e&+api_key&api_key2=kept"
    headers = [["authorization", "a"], ["X_API_KEY", "b"], ["Connection", "Authorization"]]
    headers += [["Content-Length", "0"], ["Transfer-Encoding", "chunked"], ["Upgrade", "h2c"]]
    headers += [["Host", web.url.partition("//")[2]], ["A", "1"], ["A", "2"]]
    body = "0\r\n\r\nGET /smuggled HTTP/1.1\r\n\r\n"
    send(box, http, f"{web.url}/?{query}", method="POST", headers=headers, body=body)
    [seen] = web.requests
    assert (seen.query, seen.body.decode()) == (f"api_key2=kept&api_key={KEY}", body)
    assert seen.headers == [
        *[("Host", f"127.0.0.1:{web.port}"), ("A", "1"), ("A", "2")],
        *[("Accept-Encoding", "identity"), ("Authorization", f"Bearer {KEY}")],
        *[("X-Api-Key", KEY), ("Content-Length", str(len(body)))],
    ]


def test_credentials_go_only_where_their_rule_matches_and_the_narrowest_wins(box, web, plain_web):
    headers = {f"{web.url}/v1/admin": {"x-key": "narrow"}, f"GET {web.url}/v1": {"X-Key": "wide"}}
    http = Http([web.url, plain_web.url], headers=headers, ssl=web.ca_file)
    requests = [web.url + path for path in ("/v1/a", "/v1/admin/a", "/v2", "/v1/..%2Fv2")]
    ranged = {"url": f"{web.url}/v2", "headers": {"Range": "bytes=0-1"}}
    send_all(box, http, *requests, {"method": "PUT", "url": requests[0]}, ranged, plain_web.url)
    found = [seen.all("x-key") for seen in web.requests + plain_web.requests]
    assert found == [["wide"], ["narrow"], [], [], [], [], []]
    assert web.requests[-1].all("range") == ["bytes=0-1"]


def test_odd_path_cannot_keep_the_key_and_shed_a_narrower_rules_header(box, web):
    headers = {web.url: {"X-Key": KEY}, f"{web.url}/v1/orders": {"X-Tenant": "acme"}}
    http = Http([web.url], headers=headers, ssl=web.ca_file)
    paths = ["/v1//orders", "/v1/Orders", "/v1/a/..%2Forders", "/v1/orders", "/v1/users"]
    send_all(box, http, *(web.url + path for path in paths))
    assert [seen.all("x-tenant") for seen in web.requests] == [["acme"], []]


def test_data_that_only_looks_like_a_parameter_is_sent(box, web, http):
    requests = [
        {"method": "POST", "body": "id;api_key;value"},
        {"method": "PUT", "body": "api_key=a"},
        {"method": "POST", "body": "api_key=a", "headers": {"Content-Type": "text/plain"}},
        {"method": "POST", "body": "filter[api_key]=a&b=api_key&payment_method=c", "headers": FORM},
    ]
    send_all(box, http, *({"url": web.url} | request for request in requests))
    assert [seen.body.decode() for seen in web.requests] == [it["body"] for it in requests]


def test_head_cannot_measure_a_compressed_response_that_may_hold_the_key(box, web, http):
    send(box, http, web.url, method="HEAD", headers={"Accept-Encoding": "gzip"})
    assert web.requests[0].all("accept-encoding") == ["identity"]


def test_redirect_is_returned_and_no_cookie_is_kept(box, web, plain_web, http):
    moved = {"Location": f"{plain_web.url}/?key={KEY}", "Set-Cookie": "session=first"}
    web.routes["/moved"] = lambda handler: handler.reply(status=302, headers=moved)
    answer, _ = send_all(box, http, f"{web.url}/moved", web.url)
    assert answer["status"] == 302
    assert ["Location", f"{plain_web.url}/?key=[hidden]"] in answer["headers"]
    assert plain_web.requests == web.requests[1].all("cookie") == []


def test_proxy_in_the_environment_is_not_used(box, web, plain_web, monkeypatch):
    for name in ("HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.setenv(name, plain_web.url)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert send(box, Http([web.url], ssl=web.ca_file), web.url)["status"] == 200
    assert (len(web.requests), plain_web.requests) == (1, [])


def test_key_is_hidden_wherever_a_response_has_it(box, web, http):
    headers = {"X-Echo": f"token {KEY}", f"X-{KEY}": "1"}
    web.routes |= {
        "/all": lambda it: it.reply(f"bad key {KEY}.", 401, headers, f"No {KEY}"),
        "/chunks": lambda it: it.raw(
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
            + b"".join(b"1\r\n%c\r\n" % char for char in KEY.encode())
            + b"0\r\nX-Trailer: %s\r\n\r\n" % KEY.encode()
        ),
        "/garbled": lambda it: it.raw(f"{KEY[:-1]}\r\n\r\n".encode()),
        "/cut": lambda it: it.raw(
            f"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{KEY[:-1]}".encode()
        ),
    }
    paths = ["/all", "/chunks", "/echo", "/garbled", "/cut"]
    everywhere, chunks, echo, *broken = send_all(box, http, *(web.url + path for path in paths))
    assert (everywhere["reason"], everywhere["body"]) == ("No [hidden]", "bad key [hidden].")
    assert everywhere["headers"] == [["X-Echo", "token [hidden]"], ["Content-Length", "17"]]
    assert chunks["body"] == "[hidden]"
    assert json.loads(echo["body"])["target"] == "/echo?api_key=[hidden]"
    assert [answer["error"] for answer in broken] == ["ProtocolError"] * 2
    assert KEY[:8] not in str(broken)


RAW_REPLY = """\
calls = call_tool.__self__._calls
reply = bytes(calls.call("toolcell.http", calls.encode("toolcell.http", request)))
open("body", "wb").write(reply.partition(b"\\n")[2])
"""


def named_gzip(data):
    plain = gzip.compress(data)
    return plain[:3] + b"\x08" + plain[4:10] + KEY.encode() + b"\0" + plain[10:]


@pytest.mark.parametrize(
    ("coding", "body", "decode", "text"),
    [
        ("gzip", gzip.compress(f"a {KEY}".encode() * 9), gzip.decompress, b"a [hidden]" * 9),
        ("deflate", zlib.compress(KEY.encode()), zlib.decompress, b"[hidden]"),
        ("deflate", zlib.compress(KEY.encode(), 9, -15), zlib.decompress, b"[hidden]"),
        ("GZIP", b"".join(gzip.compress(it.encode()) for it in KEY), gzip.decompress, b"[hidden]"),
        ("gzip", gzip.compress(b"a") + b"?" + zlib.compress(KEY.encode()), gzip.decompress, b"a"),
        ("gzip", named_gzip(b"a"), gzip.decompress, b"a"),
        (
            "deflate, gzip",
            gzip.compress(zlib.compress(KEY.encode())),
            lambda data: zlib.decompress(gzip.decompress(data)),
            b"[hidden]",
        ),
        ("utf-8", b"\xff" + KEY.encode(), bytes, b"\xff[hidden]"),
    ],
    ids=["gzip", "deflate", "raw", "members", "trailing", "name", "stacked", "binary"],
)
def test_key_is_hidden_inside_a_compressed_body(box, web, http, coding, body, decode, text):
    web.routes["/"] = lambda handler: handler.reply(body, headers={"Content-Encoding": coding})
    request = {"method": "GET", "url": web.url}
    received = box.run(RAW_REPLY, inputs={"request": request}, http=http).files["body"]
    assert decode(received) == text
    assert KEY.encode() not in received


def test_compression_that_cannot_be_searched_is_neither_asked_for_nor_passed_on(box, web, http):
    web.routes["/"] = lambda handler: handler.reply(b"a", headers={"Content-Encoding": "br"})
    answer = send(box, http, web.url, headers={"Accept-Encoding": "br, GZIP;q=0.5, zstd, *"})
    assert web.requests[0].all("accept-encoding") == ["GZIP;q=0.5"]
    assert answer["error"] == "DecodingError"


def test_each_secret_part_is_hidden_and_public_values_are_not(server, web):
    basic = base64.b64encode(b"me@api.test:pass/word").decode()
    headers = {"Authorization": f"Basic {basic}", "Cookie": "sid=0123456789; theme=dark"}
    headers |= {"X-Token": "t0k", "X-Partner": "unnamed-secret", "Accept": "application/json"}
    headers |= {"X-GitHub-Api-Version": "2022-11-28"}
    params = {"mode": "metric", "appid": "é+/ =1", "keyword": "rain", "sort_key": "id"}
    params |= {"units": "imperial", "Account": "12345678", "app": "Support bot"}
    added = {"headers": {web.url: headers}, "params": {web.url: params}}
    http = Http([web.url], **added, public=["account"], ssl=web.ca_file)
    hidden = [basic, "pass/word", "pass\\/word", "0123456789", "t0k", "unnamed-secret", "é+/ =1"]
    hidden += [quote("é+/ =1"), json.dumps("é+/ =1")[1:-1], "of-the-sandbox"]
    public = ["me@api.test", "dark", "application/json", "2022-11-28", "metric", "rain"]
    public += ["width", "imperial", "12345678", "robots"]
    web.routes["/"] = lambda handler: handler.reply("\n".join(hidden + public))
    with toolcell.Sandbox(server.url, token=TOKEN, secrets=["of-the-sandbox"]) as box:
        lines = send(box, http, web.url)["body"].split("\n")
    assert lines == ["[hidden]"] * len(hidden) + public


def test_key_reaches_neither_the_server_nor_a_checkpoint_nor_a_log(
    box, server, web, plain_web, caplog
):
    caplog.set_level(logging.DEBUG)
    web.routes["/"] = lambda handler: handler.reply(KEY, headers={"X-Echo": KEY})
    params, ask = {web.url: {"key": KEY}}, [f"PUT {web.url}"]
    http = Http([web.url], params=params, needs_approval=ask, ssl=web.ca_file)
    code = f"for it in 'GET', 'PUT': call_tool('toolcell.http', method=it, url='{web.url}')"
    result = box.run(code, http=http)
    assert (result.status, len(web.requests)) == ("paused", 1)
    assert KEY.encode() not in result.checkpoint
    until(lambda: "toolcell.http" in server.log())
    assert httpcore.request("GET", plain_web.url).status == 200
    assert "receive_response_headers" in caplog.text  # The application's own are still logged.
    assert KEY not in caplog.text + server.log()


def test_tool_does_not_exist_in_a_run_without_http(box, web):
    result = box.run(f"call_tool('toolcell.http', method='GET', url='{web.url}')")
    assert "There is no tool named 'toolcell.http'" in result.error.message
    assert (result.calls, web.requests) == ([], [])


def test_socket_to_an_allowed_address_is_still_refused(servers, mode):
    url = servers("--isolation", mode, "--policy", "full").url
    with canaries.listener("tcp") as (listener, port), toolcell.Sandbox(url, token=TOKEN) as box:
        code, http = canaries.PRELUDE + SOCKETS["tcp"], Http([f"http://127.0.0.1:{port}"])
        result = box.run(code, inputs={"address": port}, http=http)
        assert result.error.type == "PermissionError"
        assert not select.select([listener], [], [], 0)[0]
