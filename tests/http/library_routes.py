"""The routes that the tests of HTTP libraries use, and a way to run a program outside the jail."""

import gzip
import hashlib
import json
import re
import subprocess
import sys
import textwrap
import threading
import zlib
from urllib.parse import parse_qs

from toolcell import Http

BINARY = bytes(range(256)) * 1024
AT_ONCE = 8
# The orchestrator sets these itself. botocore's others have the time and a random id.
_NOT_COMPARED = re.compile(
    "connection|accept-encoding|content-length|transfer-encoding|x-amz-date|amz-sdk-.*"
)
_MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "m"}
_USAGE = {"input_tokens": 1, "output_tokens": 1}
_ANTHROPIC_EVENTS = [
    {"type": "message_start", "message": _MESSAGE | {"content": [], "usage": _USAGE}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    *(
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}
        for text in ("he", "llo")
    ),
    {"type": "content_block_stop", "index": 0},
    {"type": "message_stop"},
]
_EVENT_STREAM = {"Content-Type": "text/event-stream"}


def allow(*servers, **options):
    return Http([f"{it.url}/" for it in servers], ssl=servers[0].ca_file, **options)


def program(code, **names):
    lines = [f"{name} = {value!r}\n" for name, value in names.items()]
    return "".join(lines) + textwrap.dedent(code)


def run_outside(code, web, folder):
    """Return what plain Python prints."""
    trust = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE")
    env = dict.fromkeys(trust, web.ca_file) | {"HOME": str(folder), "LC_ALL": "C.UTF-8"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, cwd=folder, capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def add_routes(web):
    barrier = threading.Barrier(AT_ONCE, timeout=30)

    def together(it):
        barrier.wait()
        it.reply(it.seen.query)

    def flaky(it):
        """Two requests in three fail."""
        count = sum(each.target == it.seen.target for each in web.requests)
        it.reply("busy", 503) if count % 3 else it.reply("at last")

    def messages(it):
        """Every other request fails, so that the client makes its own second try."""
        if it.headers["x-stainless-retry-count"] == "0":
            it.reply({}, 503, {"retry-after-ms": "1"})
        else:
            (_anthropic if it.seen.path.endswith("messages") else _openai)(it)

    text = "".join(f"line {n}\n" for n in range(20000)).encode()
    cookies = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2; Path=/"), ("X-Tag", "x"), ("X-Tag", "é")]
    web.routes |= {
        "/seen": _describe_request,
        "/binary": lambda it: it.reply(BINARY),
        "/cookies": lambda it: it.reply("set", headers=cookies),
        "/gzip": lambda it: it.reply(gzip.compress(text, mtime=0), 200, _coding("gzip")),
        "/deflate": lambda it: it.reply(zlib.compress(text), 200, _coding("deflate")),
        "/chunked": lambda it: _send_chunks(it, b"one\nt", b"wo\n", b"three\n"),
        "/no-chunks": _send_chunks,
        "/until-closed": lambda it: it.raw(b"HTTP/1.0 200 Fine\r\n\r\nall of it"),
        "/status": lambda it: it.reply("why", int(it.seen.query), reason="Own reason"),
        "/empty": lambda it: it.raw(_empty(it.seen.query)),
        "/redirect": _redirect,
        "/table.csv": lambda it: it.reply("a,b\n1,é\n2,y\n"),
        "/together": together,
        "/flaky": flaky,
        "/hang": lambda it: it.hang(),
        "/hang-up": lambda it: it.raw(b""),
        "/not-gzip": lambda it: it.reply("plain", 200, _coding("gzip")),
        "/v1/messages": messages,
        "/v1/chat/completions": messages,
        "/bucket/key": _store,
    }


def _coding(name):
    return {"Content-Encoding": name}


def _empty(status):
    return f"HTTP/1.1 {status} Empty\r\nETag: x\r\nConnection: close\r\n\r\n".encode()


def _describe_request(it):
    seen = it.seen
    headers = [f"{k.lower()}: {v}" for k, v in seen.headers if not _NOT_COMPARED.match(k.lower())]
    head, body = "\n".join(sorted(headers)).encode(), seen.body
    if boundary := re.search(rb"boundary=(\w+)", head):
        head, body = head.replace(boundary[1], b"B"), body.replace(boundary[1], b"B")
    shown = repr(body) if len(body) < 500 else hashlib.sha256(body).hexdigest()
    it.reply([seen.method, seen.target, head.decode(), shown])


def _send_chunks(it, *chunks):
    it.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    for chunk in (*chunks, b"") if it.command != "HEAD" else ():
        it.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))


def _redirect(it):
    query = parse_qs(it.seen.query)
    it.reply("", int(query["status"][0]), {"Location": query.get("to", ["/seen"])[0]})


def _store(it):
    if it.command == "PUT":
        it.server.stored = it.seen.body
        it.reply("", headers={"ETag": hashlib.sha256(it.seen.body).hexdigest()})
    else:
        it.reply(it.server.stored)


def _anthropic(it):
    if json.loads(it.seen.body).get("stream"):
        events = (f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in _ANTHROPIC_EVENTS)
        it.reply("".join(events), headers=_EVENT_STREAM)
    else:
        it.reply(_MESSAGE | {"content": [{"type": "text", "text": "hello"}], "usage": _USAGE})


def _openai(it):
    if json.loads(it.seen.body).get("stream"):
        chunks = [json.dumps({"choices": [{"delta": {"content": t}}]}) for t in ("he", "llo")]
        it.reply("".join(f"data: {each}\n\n" for each in [*chunks, "[DONE]"]), 200, _EVENT_STREAM)
    else:
        it.reply({"choices": [{"message": {"role": "assistant", "content": "hello"}}]})
