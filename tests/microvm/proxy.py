"""The endpoint of one MicroVM: TLS ends here, and AWS's token is checked and taken out."""

import asyncio
import contextlib
import threading

_OURS = "lambda-microvms"


class Proxy:
    def __init__(self, tls, admit):
        """`admit(token, port)` returns a loopback port to forward to, or an HTTP status as text."""
        self._admit = admit
        self.forwarded = []
        self.refused = []
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._closing = asyncio.Event()
        self._server = self._runner.run(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls))
        self.host = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._runner.get_loop().call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self):
        with self._runner, contextlib.closing(self._server):
            self._runner.run(self._closing.wait())

    async def _serve(self, reader, writer):
        ended = (OSError, EOFError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")
            offers = [line for line in lines if line.lower().startswith("sec-websocket-protocol:")]
            offered = [name.strip() for line in offers for name in line.split(":")[1].split(",")]
            given = dict(name.split(".", 2)[1:] for name in offered if name.startswith(f"{_OURS}."))
            token = given.get("authentication") if _OURS in offered else None
            verdict = await asyncio.to_thread(self._admit, token, int(given.get("port", 8080)))
            if isinstance(verdict, str):
                self.refused.append(verdict)
                writer.write(f"HTTP/1.1 {verdict} Refused\r\nContent-Length: 0\r\n\r\n".encode())
                return
            # Nobody promises that `Authorization` gets through.
            dropped = ("sec-websocket-protocol:", "authorization:", "x-aws-proxy-")
            head = "\r\n".join(line for line in lines if not line.lower().startswith(dropped))
            self.forwarded.append(head)
            from_guest, to_guest = await asyncio.open_connection("127.0.0.1", verdict)
            with contextlib.closing(to_guest):
                to_guest.write(head.encode())
                status = await from_guest.readline()
                writer.write(status + f"Sec-WebSocket-Protocol: {_OURS}\r\n".encode())
                await asyncio.gather(_copy(reader, to_guest), _copy(from_guest, writer))


async def _copy(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
