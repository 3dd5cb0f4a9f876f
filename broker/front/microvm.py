"""The lifecycle hooks of an AWS Lambda MicroVM.

Every VM starts from one snapshot, so nothing made before the `run` hook is secret or random. Until
then no client gets in. That hook is accepted once: it sets the token and replaces the waiting
executors.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Annotated

import h11
import msgspec
from msgspec import Meta, Struct

import framing
from broker import selftest
from broker.executors.pool import Pool
from broker.front import listener
from broker.front.auth import Authenticator
from broker.front.service import Service
from broker.logs import log
from broker.settings import Settings
from jail.config import JailError
from jsonrpc import RpcError
from toolcell._shared.decoding import DECODE_ERRORS

_HOOKS_PATH = "/aws/lambda-microvms/runtime/v1"
_MAX_REQUEST_BYTES = 65536
_REQUEST_S = 5
_VALIDATE_S = 20
_DRAIN_S = 0.5  # The platform gives a hook 1 s.
_SAVE_S = 0.4  # Of that, for clients to save their sessions.

# The platform prefetches the pages that these touch.
_VALIDATE_PROGRAMS = (
    "print(1 + 1)",
    "import asyncio, collections, csv, datetime, json, re\n"
    "await asyncio.sleep(0)\n"
    "json.dumps(collections.Counter(re.findall('[0-9]', str(datetime.datetime.now()))))",
)
_PANDAS_PROGRAM = (
    "import io, pandas\n"
    "frame = pandas.read_csv(io.StringIO('k,v\\na,1\\nb,2.5\\na,3'))\n"
    "print(frame.groupby('k').sum().merge(frame, on='k').describe())"
)

_Answer = tuple[HTTPStatus, str]
_OK = (HTTPStatus.OK, "ok")
_NOT_READY = (HTTPStatus.SERVICE_UNAVAILABLE, "no executor is to be had")


class _RunRequest(Struct, rename="camel"):
    microvm_id: str | None = None
    run_hook_payload: str | None = None


class _RunPayload(Struct):
    token_sha256: Annotated[str, Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")] | None = None


class Hooks:
    """Made only after the self-test has passed, so `ready` cannot succeed before it."""

    def __init__(self, service: Service, pool: Pool, auth: Authenticator) -> None:
        self._service, self._pool, self._auth = service, pool, auth
        self._launch: _RunRequest | None = None
        self._terminated = False
        self._draining: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def serve(self, settings: Settings) -> AsyncIterator[None]:
        host, port = settings.host, settings.microvm_hooks_port
        with listener.explain_bind_errors(host, port, "--microvm-hooks-port"):
            server = await asyncio.start_server(self._serve_request, host, port)
        log.info("hooks_listening", port=server.sockets[0].getsockname()[1])
        with contextlib.closing(server):
            yield

    async def _serve_request(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        http = h11.Connection(h11.SERVER)
        with contextlib.closing(writer), contextlib.suppress(h11.ProtocolError, OSError):
            request, body = await asyncio.wait_for(_read_request(http, reader), _REQUEST_S)
            status, text = await self._answer(request, body)
            headers = [("Content-Length", str(len(text.encode()))), ("Connection", "close")]
            writer.write(http.send(h11.Response(status_code=status, headers=headers)))
            writer.write(http.send(h11.Data(text.encode())))

    async def _answer(self, request: h11.Request, body: bytes) -> _Answer:
        if len(body) > _MAX_REQUEST_BYTES:
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"send at most {_MAX_REQUEST_BYTES} bytes"
        folder, _, name = request.target.decode().partition("?")[0].rpartition("/")
        match name if (request.method, folder) == (b"POST", _HOOKS_PATH) else None:
            case "ready":
                status, text = _OK if self._pool.healthy else _NOT_READY
            case "validate":
                status, text = await self._validate()
            case "run":
                status, text = self._run(body)
            case "resume":
                status, text = self._start_accepting()
            case "suspend" | "terminate":
                self._terminated |= name == "terminate"
                status, text = await self._stop_accepting()
            case _:
                return HTTPStatus.NOT_FOUND, f"a hook is POST {_HOOKS_PATH}/NAME"
        if status is HTTPStatus.OK:
            log.info("microvm_hook", hook=name)
        else:  # The platform shows nobody the body.
            log.warning("microvm_hook_failed", hook=name, status=status.value, reason=text)
        return status, text

    async def _validate(self) -> _Answer:
        # As `run` will: an executor from before the restore proves nothing.
        self._pool.discard_ready()
        extra = [_PANDAS_PROGRAM] if "pandas" in self._pool.config.preload else []
        try:
            async with asyncio.timeout(_VALIDATE_S):
                for code in (*_VALIDATE_PROGRAMS, *extra):
                    outcome = await selftest.run_program(self._pool, code)
                    if isinstance(outcome, RpcError):
                        raise outcome
                    if failure := outcome.error:
                        raise JailError(f"{failure.type}: {failure.message}")
        except (JailError, OSError, RpcError, framing.FrameError) as error:
            cause = str(error) or "it took too long"
            return HTTPStatus.SERVICE_UNAVAILABLE, f"a program did not run ({cause})"
        return _OK

    def _run(self, body: bytes) -> _Answer:
        try:
            launch = msgspec.json.decode(body or b"{}", type=_RunRequest)
            payload = msgspec.json.decode(launch.run_hook_payload or "{}", type=_RunPayload)
        except DECODE_ERRORS as error:
            return HTTPStatus.BAD_REQUEST, f'the payload must be {{"token_sha256": HEX}}: {error}'
        if self._launch is not None:
            return _OK if launch == self._launch else (HTTPStatus.CONFLICT, "this VM is running")
        if payload.token_sha256:
            self._auth.token_sha256 = bytes.fromhex(payload.token_sha256)
        elif self._auth.token_sha256 is not None:
            return HTTPStatus.BAD_REQUEST, "the payload needs token_sha256, or the server --no-auth"
        self._launch = launch
        self._pool.discard_ready()
        return self._start_accepting()

    def _start_accepting(self) -> _Answer:
        self._service.accepting = bool(
            self._launch and not self._terminated and not self._service.stopping
        )
        return _OK

    async def _stop_accepting(self) -> _Answer:
        self._service.accepting = False
        self._draining.add(drain := asyncio.create_task(self._service.drain(0, _SAVE_S)))
        drain.add_done_callback(self._draining.discard)
        await asyncio.wait([drain], timeout=_DRAIN_S)  # Not for a client that is slow to close.
        return _OK


async def _read_request(
    http: h11.Connection, reader: asyncio.StreamReader
) -> tuple[h11.Request, bytes]:
    """Stop reading once the body is over the limit."""
    request, body = None, bytearray()
    while len(body) <= _MAX_REQUEST_BYTES:
        event = http.next_event()
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(_MAX_REQUEST_BYTES))
        elif isinstance(event, h11.Request):
            request = event
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            break
    if request is None:
        raise ConnectionAbortedError
    return request, bytes(body)
