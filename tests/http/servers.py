"""A real web server on loopback, with or without TLS, that remembers what it was sent."""

import contextlib
import dataclasses
import functools
import json
import ssl
import tempfile
import threading
import typing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

# Its certificate has these. Only a test's own resolver knows those under `.test`.
NAMES = ("127.0.0.1", "localhost", "api.test", "other.test", "*.api.test")


@dataclasses.dataclass
class Seen:
    method: str
    target: str
    headers: list
    body: bytes
    client_port: int

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def query(self):
        return self.target.partition("?")[2]

    def all(self, name):
        return [value for each, value in self.headers if each.lower() == name.lower()]


class Handler(BaseHTTPRequestHandler):
    """What a route is called with. The request is in `seen`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._serve
        raise AttributeError(name)

    def _serve(self):
        target = self.requestline.split()[1]  # `path` has lost a leading `//`.
        headers, port = list(self.headers.items()), self.client_address[1]
        self.seen = Seen(self.command, target, headers, self._read_body(), port)
        self.server.requests.append(self.seen)
        self.server.routes.get(self.seen.path, echo)(self)

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def reply(self, body=b"", status=200, headers=(), reason=None):
        """`body` is bytes, text, or a value to send as JSON. `headers` is a dict or pairs."""
        headers = list(headers.items() if isinstance(headers, dict) else headers)
        if not isinstance(body, bytes | str):
            body, headers = json.dumps(body), [("Content-Type", "application/json"), *headers]
        body = body.encode() if isinstance(body, str) else body
        self.send_response_only(status, reason)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def raw(self, data):
        """Send these bytes in place of a response, and close the connection."""
        self.wfile.write(data)
        self.close_connection = True

    def hang(self):
        """Answer nothing until the client has gone."""
        with contextlib.suppress(OSError):
            self.rfile.read(1)
        self.close_connection = True
        self.server.hangups.release()

    def log_message(self, *_):
        pass


def echo(handler):
    """The route of every path that has no other."""
    seen = handler.seen
    body = seen.body.decode("latin-1")
    handler.reply(
        {"method": seen.method, "target": seen.target, "headers": seen.headers, "body": body}
    )


@functools.cache
def _authority():
    authority = trustme.CA()
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(*NAMES).configure_cert(context)
    return authority, context


class WebServer(ThreadingHTTPServer):
    request_queue_size = 256
    open_ports: typing.ClassVar = set()

    def __init__(self, *, tls=True):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.routes = [], {}
        self.hangups = threading.Semaphore(0)  # Released when a client leaves a `hang`.
        self.port = self.server_address[1]
        self.open_ports.add(self.port)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        authority, context = _authority()
        if tls:
            self.socket = context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self._folder = tempfile.TemporaryDirectory()
        self.ca_file = str(Path(self._folder.name, "ca.pem"))
        authority.cert_pem.write_to_path(self.ca_file)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_bind(self):
        self.socket.bind(self.server_address)  # The usual one also looks up the host's name.
        self.server_address = self.socket.getsockname()

    def handle_error(self, *_):
        """Clients that leave early, or distrust the certificate, are part of the tests."""

    def __exit__(self, *_):
        self.open_ports.remove(self.port)
        self.shutdown()
        self.server_close()
        self._folder.cleanup()
