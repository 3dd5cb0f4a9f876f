"""A bare HTTP server without TLS, which would only flatter a comparison. It prints its URL.

`GET /N` answers with N bytes. `PUT` answers with the size of what it received.
"""

import random
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MB = 2**20
LARGEST_MB = 50
_SMALL = b'{"id": 7, "name": "Ada", "active": true}' * 25


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    content = memoryview(b"")

    def do_GET(self) -> None:
        size = int(self.path[1:])
        self._reply((_SMALL if size <= len(_SMALL) else self.content)[:size])

    def do_PUT(self) -> None:
        self._reply(b"%d" % len(self.rfile.read(int(self.headers["Content-Length"]))))

    def _reply(self, body: bytes | memoryview) -> None:
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    Handler.content = memoryview(random.Random(0).randbytes(MB) * LARGEST_MB)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()
