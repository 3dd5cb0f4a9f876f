"""Connections, timeouts and the bounds on a response."""

import contextlib
import gzip
import os
import ssl
import threading
import tracemalloc
import zlib

import httpcore
import pytest

from tests.harness import until
from tests.http.direct import ASK, send, send_all
from toolcell import Http
from toolcell._http import connections, transfer
from toolcell._http.errors import RequestError
from toolcell._shared.http_messages import Request
from toolcell._shared.limits import MB


@pytest.fixture
def http(web):
    return Http([web.url], ssl=web.ca_file, max_response_mb=1)


def test_connection_serves_many_runs(box, web, http, network):
    for _ in range(3):
        send_all(box, http, web.url, {"method": "POST", "url": web.url, "body": "a"})
    assert len({seen.client_port for seen in web.requests}) == len(network.lookups) == 1


def test_connections_are_pooled_by_name_and_each_name_is_verified(box, web, network):
    names = ["api.test", "other.test", "uncertified.test"]
    network.names |= {key: ["127.0.0.1"] for key in names}
    context = ssl.create_default_context(cafile=web.ca_file)
    http = Http([f"*.test:{web.port}"], private=["*.test"], ssl=context)
    answers = send_all(box, http, *(f"https://{name}:{web.port}" for name in names * 2))
    assert [it.get("status") or it["error"] for it in answers] == [200, 200, "TLSError"] * 2
    used = {(seen.all("host")[0], seen.client_port) for seen in web.requests}
    assert len(used) == len(dict(used)) == len(set(dict(used).values())) == 2


def test_certificate_of_an_unknown_authority_is_refused(box, web):
    answer = send(box, Http([web.url]), web.url)
    assert (answer["error"], web.requests) == ("TLSError", [])
    assert "CERTIFICATE_VERIFY_FAILED" in answer["message"]


@pytest.mark.parametrize(("method", "sent", "outcome"), [("GET", 2, 200), ("POST", 1, None)])
def test_only_a_safe_request_is_repeated_if_a_kept_connection_closes(
    box, web, http, method, sent, outcome
):
    web.routes["/"] = lambda it: it.raw(b"") if len(web.requests) == 2 else it.reply()
    _, answer = send_all(box, http, web.url, {"method": method, "url": web.url})
    assert (answer.get("status"), len(web.requests) - 1) == (outcome, sent)


def test_request_that_got_a_bad_answer_is_not_repeated(box, web, http):
    web.routes["/bad"] = lambda handler: handler.raw(b"HTTP/1.1 200 OK\r\nno colon\r\n\r\n")
    assert send_all(box, http, web.url, f"{web.url}/bad")[1]["error"] == "ProtocolError"
    assert len(web.requests) == 2


def test_request_whose_answer_is_cut_off_is_known_to_have_been_made(box, web, http):
    web.routes["/"] = lambda it: it.raw(b"HTTP/1.1 201 Created\r\nContent-Length: 9\r\n\r\na")
    [call] = box.run(f"{ASK}ask({{'method': 'POST', 'url': '{web.url}'}})", http=http).calls
    assert call.status == "succeeded"
    assert "no complete response" in call.error


def test_bytes_beyond_a_response_never_answer_the_next_request(box, web, http):
    response = b"HTTP/1.1 %d OK\r\nContent-Length: 0\r\n\r\n"
    web.routes["/twice"] = lambda handler: handler.wfile.write(response % 200 + response % 418)
    assert [it["status"] for it in send_all(box, http, f"{web.url}/twice", web.url)] == [200, 200]


def test_stopped_request_does_not_fail_the_next_on_its_thread(web, http):
    """It would with some builds of OpenSSL, such as conda-forge's for Python 3.14."""

    def fetch(path):
        transfers.append(transfer.Transfer(MB, "", threading.Semaphore()))
        request = http._gateway.prepare(Request("POST", web.url + path), b"")
        return http._gateway.connections.send(request, transfers[-1]).status

    def stop(handler):
        other = threading.Thread(target=fetch, args=["/"])  # It leaves a connection to be reused.
        stopped = transfers[-1]
        other.start()
        other.join()
        stopped.stop()
        handler.hang()

    transfers, web.routes["/stop"] = [], stop
    for _ in range(5):
        with pytest.raises(RequestError):
            fetch("/stop")
        assert fetch("/") == 200


def test_silent_address_leaves_time_for_the_next(box, web, network, monkeypatch):
    def connect(address, port, timeout_s):
        timeouts.append(timeout_s)
        if address == "::1":
            raise httpcore.ConnectTimeout
        return recorded(address, port, timeout_s)

    timeouts, recorded, url = [], connections.connect, f"https://localhost:{web.port}"
    monkeypatch.setattr(connections, "connect", connect)
    network.names["localhost"] = ["::1", "127.0.0.1"]
    assert send(box, Http([url], ssl=web.ca_file, timeout_s=60), url)["status"] == 200
    assert timeouts == [30, 30]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_does_not_share_a_connection(box, web, http):
    send(box, http, web.url)
    if not (child := os.fork()):
        with contextlib.suppress(BaseException):
            send(box, http, web.url)
        os._exit(0)
    os.waitpid(child, 0)
    send(box, http, web.url)
    before, in_child, after = (seen.client_port for seen in web.requests)
    assert before == after != in_child


def test_silent_server_meets_the_programs_timeout(box, web, http):
    web.routes["/"] = lambda handler: handler.hang()
    answer = send(box, http, web.url, read_timeout_s=0.05)
    assert answer["error"] == "ReadTimeout"
    assert web.hangups.acquire(timeout=20)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 OK\r\nX-", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_server_that_drips_for_ever_meets_timeout_s(box, plain_web, start):
    left = threading.Event()

    def drip(handler):
        with contextlib.suppress(OSError):
            handler.raw(start)
            while not left.wait(0.01):
                handler.raw(b"a")
        left.set()

    plain_web.routes["/"] = drip
    answer = send(box, Http([plain_web.url], timeout_s=0.3), plain_web.url, read_timeout_s=99)
    assert answer["error"] == "ReadTimeout"
    assert left.wait(20)


def test_request_is_not_sent_after_a_slow_lookup_has_timed_out(box, web, network):
    class Slow(list):
        def __iter__(self):
            may_answer.wait(20)
            return super().__iter__()

    may_answer, finished = threading.Event(), threading.Event()
    network.names["localhost"] = Slow(["127.0.0.1"])
    url = f"https://localhost:{web.port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer.Transfer, "finish", lambda _: finished.set())
        assert send(box, Http([url], timeout_s=0.05), url)["error"] == "ConnectTimeout"
        may_answer.set()
        assert finished.wait(20)
    assert (network.lookups, network.connects) == (["localhost"], [])


def test_request_ends_with_its_run(box, web):
    web.routes["/"] = lambda handler: handler.hang()
    http = Http([web.url], ssl=web.ca_file, timeout_s=3600)
    result = box.run(f"{ASK}ask({{'url': '{web.url}'}})", http=http, tool_wait_s=0.5)
    assert (result.status, result.calls[0].status) == ("timeout", "running")
    assert web.hangups.acquire(timeout=20)


def test_response_past_the_limit_is_refused_in_little_memory(box, web, http):
    def endless(handler):
        handler.raw(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            handler.raw(bytes(65536))

    packer = zlib.compressobj(9, wbits=31)
    bomb = packer.compress(bytes(MB)) + packer.flush(zlib.Z_FULL_FLUSH)
    bomb += (packer.compress(bytes(MB)) + packer.flush(zlib.Z_FULL_FLUSH)) * 900
    twice = gzip.compress(bomb)
    web.routes |= {
        "/declared": lambda it: it.raw(b"HTTP/1.1 200 OK\r\nContent-Length: 1048577\r\n\r\n"),
        "/endless": endless,
        "/bomb": lambda it: it.reply(bomb, headers={"Content-Encoding": "gzip"}),
        "/twice": lambda it: it.reply(twice, headers={"Content-Encoding": "gzip, gzip"}),
    }
    tracemalloc.start()
    try:
        result = box.run(
            f"{ASK}[ask({{'url': url}}) for url in urls]",
            inputs={"urls": [web.url + path for path in web.routes]},
            http=http,
        )
        assert tracemalloc.get_traced_memory()[1] < 16 * MB
    finally:
        tracemalloc.stop()
    assert all("over the limit of 1 MB (max_response_mb)" in it["message"] for it in result.value)
    assert [call.status for call in result.calls] == ["succeeded"] * 4  # Each had its effect.


def test_head_of_a_large_file_is_no_large_response(box, web, http):
    web.routes["/"] = lambda handler: handler.reply(bytes(2 * MB))
    answer = send(box, http, web.url, method="HEAD")
    assert answer["headers"] == [["Content-Length", str(2 * MB)]]


def test_servers_own_limit_is_named_where_it_is_the_lower(tight, web):
    web.routes |= {
        f"/{size}": lambda it: it.reply(bytes(int(it.path[1:]))) for size in (MB, 2 * MB)
    }
    answers = send_all(
        tight, Http([web.url], ssl=web.ca_file), *(web.url + it for it in web.routes)
    )
    assert ["--max-value-mb" in answer["message"] for answer in answers] == [True, True]


@pytest.mark.parametrize("body", [b"not gzip", gzip.compress(os.urandom(99))[:-20]], ids=len)
def test_body_that_does_not_decompress_is_an_error(box, web, http, body):
    web.routes["/"] = lambda handler: handler.reply(body, headers={"Content-Encoding": "gzip"})
    assert send(box, http, web.url)["error"] == "DecodingError"


def test_only_a_few_large_responses_of_a_run_are_held_at_once(box, plain_web, monkeypatch):
    monkeypatch.setattr(transfer, "_LARGE_BYTES", 10)
    may_end, grown, grow_to = threading.Event(), [], transfer.Transfer.grow_to

    def counted(self, size):
        grown.append("before")
        grow_to(self, size)
        grown.append("after")

    def unfinished(handler):
        handler.raw(b"HTTP/1.1 200 OK\r\n\r\n" + b"a" * 20)
        may_end.wait(20)

    def held():
        until(lambda: grown.count("before") == 9 and grown.count("after") >= 4)
        count = grown.count("after")
        may_end.set()
        return count

    monkeypatch.setattr(transfer.Transfer, "grow_to", counted)
    plain_web.routes["/"] = unfinished
    code = f"""
import asyncio
get = lambda: call_tool("toolcell.http", method="GET", url="{plain_web.url}")
count, *answers = await asyncio.gather(held(), *(get() for _ in range(9)))
count, [len(answer["body"]) for answer in answers]"""
    assert box.run(code, [held], http=Http([plain_web.url])).value == [4, [20] * 9]
