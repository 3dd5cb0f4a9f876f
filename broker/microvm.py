"""The lifecycle hooks of an AWS Lambda MicroVM.

Every VM starts from one snapshot, so nothing made before the `run` hook is secret or random. Until
then no client gets in. That hook counts once: it sets the token and replaces waiting executors.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Annotated, Protocol

import h11
import msgspec
from msgspec import Meta, Struct

from broker import isolation, listener
from broker.auth import Gate
from broker.logs import log
from broker.pool import Pool
from broker.settings import Settings
from jsonrpc import Outcome

_PREFIX = "/aws/lambda-microvms/runtime/v1/"
_MAX_REQUEST_BYTES = 65536
_REQUEST_S = 5
_VALIDATE_S = 20
_GOODBYE_S = 0.5  # The platform gives a hook 1 s.

# The platform prefetches the pages that these touch.
_REHEARSALS = (
    "print(1 + 1)",
    "import asyncio, collections, csv, datetime, json, re\n"
    "await asyncio.sleep(0)\n"
    "json.dumps(collections.Counter(re.findall('[0-9]', str(datetime.datetime.now()))))",
)

_Answer = tuple[HTTPStatus, str]
_OK = (HTTPStatus.OK, "ok")


class Door(Protocol):
    accepting: bool
    stopping: bool

    async def drain(self, patience_s: float) -> None: ...


class _RunRequest(Struct, rename="camel"):
    microvm_id: str | None = None
    run_hook_payload: str | None = None


class _Payload(Struct):
    token_sha256: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")] | None = None


class Hooks:
    """Made only after the self-test has passed, so `ready` cannot succeed before it."""

    def __init__(self, door: Door, pool: Pool, gate: Gate) -> None:
        self._door, self._pool, self._gate = door, pool, gate
        self._launch: _RunRequest | None = None
        self._terminated = False
        self._draining: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serve(self, settings: Settings) -> AsyncIterator[None]:
        host, port = settings.host, settings.microvm_hooks_port
        with listener.binding(host, port, "--microvm-hooks-port"):
            server = await asyncio.start_server(self._exchange, host, port)
        log.info("hooks_listening", port=server.sockets[0].getsockname()[1])
        with contextlib.closing(server):
            yield

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER)
        with contextlib.closing(writer), contextlib.suppress(h11.ProtocolError, OSError):
            request, body = await asyncio.wait_for(_read_request(http, reader), _REQUEST_S)
            status, text = await self._answer(request, body)
            headers = [("Content-Length", str(len(text.encode()))), ("Connection", "close")]
            writer.write(http.send(h11.Response(status_code=status, headers=headers)))
            writer.write(http.send(h11.Data(text.encode())))

    async def _answer(self, request: h11.Request, body: bytes) -> _Answer:
        name = request.target.decode().removeprefix(_PREFIX)
        match (request.method, name):
            case (b"POST", "ready"):
                answer = _OK if self._pool.healthy else (HTTPStatus.SERVICE_UNAVAILABLE, "not yet")
            case (b"POST", "validate"):
                answer = await self._validate()
            case (b"POST", "run"):
                answer = self._run(body)
            case (b"POST", "resume"):
                answer = self._open()
            case (b"POST", "suspend" | "terminate"):
                self._terminated |= name == "terminate"
                answer = await self._close()
            case _:
                return HTTPStatus.NOT_FOUND, "no such hook"
        log.info("microvm_hook", hook=name, status=answer[0].value)
        return answer

    async def _validate(self) -> _Answer:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_VALIDATE_S):
                ends = [await isolation.run_program(self._pool, code) for code in _REHEARSALS]
            if all(isinstance(end, Outcome) and not end.error for end in ends):
                return _OK
        return HTTPStatus.SERVICE_UNAVAILABLE, "a program did not run"

    def _run(self, body: bytes) -> _Answer:
        try:
            launch = msgspec.json.decode(body or b"{}", type=_RunRequest)
            token = msgspec.json.decode(launch.run_hook_payload or "{}", type=_Payload).token_sha256
        except (ValueError, RecursionError) as error:
            return HTTPStatus.BAD_REQUEST, f'the payload must be {{"token_sha256": HEX}}: {error}'
        if self._launch is not None:
            return _OK if launch == self._launch else (HTTPStatus.CONFLICT, "this VM is running")
        if token:
            self._gate.token_sha256 = bytes.fromhex(token)
        elif self._gate.token_sha256 is not None:
            return HTTPStatus.BAD_REQUEST, "the payload needs token_sha256, or the server --no-auth"
        self._launch = launch
        self._pool.renew()
        return self._open()

    def _open(self) -> _Answer:
        self._door.accepting = bool(
            self._launch and not self._terminated and not self._door.stopping
        )
        return _OK

    async def _close(self) -> _Answer:
        self._door.accepting = False
        self._draining.add(drain := asyncio.create_task(self._door.drain(0)))
        drain.add_done_callback(self._draining.discard)
        await asyncio.wait([drain], timeout=_GOODBYE_S)  # Not for a client that is slow to close.
        return _OK


async def _read_request(
    http: h11.Connection, reader: asyncio.StreamReader
) -> tuple[h11.Request, bytes]:
    request, body = None, bytearray()
    while len(body) <= _MAX_REQUEST_BYTES:
        event = http.next_event()
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(_MAX_REQUEST_BYTES))
        elif isinstance(event, h11.Request):
            request = event
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.EndOfMessage) and request:
            return request, bytes(body)
        else:
            break
    raise ConnectionAbortedError
