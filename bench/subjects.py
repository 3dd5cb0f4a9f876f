"""What is measured. Each subject runs a program and returns what it printed."""

import asyncio
import contextlib
import json
import os
import queue
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import pydantic_monty
from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from smolagents.local_python_executor import LocalPythonExecutor
from websockets.asyncio.client import ClientConnection, connect

from toolcell import Result

Tool = Callable[[], object]

TOKEN = secrets.token_hex(16)
HERE = Path(__file__).parent
# Variables such as PYTHONUNBUFFERED would slow plain CPython, and TOOLCELL_ ones change defaults.
_ENV = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "TOOLCELL_"))}
_KERNEL_TIMEOUT_S = 60
_FILTER = """\
import pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
for call in 'execve', 'socket', 'ptrace':
    rules.add_rule(pyseccomp.KILL_PROCESS, call)
rules.load()
"""


class Server:
    """`python server.py` with `flags` and otherwise default settings, logging included."""

    def __init__(self, *flags: str, script: Path = HERE.parent / "server.py") -> None:
        self._owner, server_end = socket.socketpair()
        command = [sys.executable, str(script), "--port=0", *flags]
        with server_end:
            self.process = psutil.Popen(
                [*command, f"--owner-fd={server_end.fileno()}"],
                env=_ENV | {"TOOLCELL_TOKEN": TOKEN},
                pass_fds=[server_end.fileno()],
                stderr=subprocess.DEVNULL,
            )
        with self._owner.makefile() as lines:
            self.url = lines.readline().strip()
        if not self.url:
            sys.exit(f"The server did not start with {' '.join(flags)}. Run `toolcell doctor`.")

    def peak_mb(self) -> float:
        """Return the most resident memory that the broker has had."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def close(self) -> None:
        self._owner.close()
        self.process.wait()


@contextlib.contextmanager
def bare_server(script: str) -> Iterator[str]:
    """Run one of this folder's bare servers in another process, and yield its URL."""
    command = [sys.executable, str(HERE / script)]
    with subprocess.Popen(
        command, env=_ENV, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        assert process.stdout
        yield process.stdout.readline().strip()


class RawClient:
    """A minimal WebSocket client, without the SDK, for both toolcell and the echo server."""

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    async def echo(self, code: str) -> str:
        await self._send(code)
        return str(json.loads(await self._connection.recv())["params"]["code"])

    async def run(self, code: str, tool: Tool = list) -> str:
        await self._send(code)
        while "method" in (message := json.loads(await self._connection.recv())):
            await self._connection.send(json.dumps({"id": message["id"], "result": tool()}))
        assert message["result"]["status"] == "completed", message
        return str(message["result"]["stdout"])

    async def _send(self, code: str) -> None:
        params = {"code": code, "tools": [{"name": "tool"}]}
        await self._connection.send(json.dumps({"id": 1, "method": "execute", "params": params}))


@contextlib.asynccontextmanager
async def raw_client(url: str) -> AsyncIterator[RawClient]:
    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with connect(url, additional_headers=headers, compression=None, proxy=None) as connection:
        yield RawClient(connection)


class Kernel:
    """A connection to an ipykernel, in which each program is a cell."""

    def __init__(self, client: AsyncKernelClient) -> None:
        self._client = client

    async def run(self, code: str) -> str:
        messages: list[dict[str, Any]] = []
        reply = await self._client.execute_interactive(
            code, allow_stdin=False, output_hook=messages.append, timeout=_KERNEL_TIMEOUT_S
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        streams = (message["content"] for message in messages if message["msg_type"] == "stream")
        return "".join(stream["text"] for stream in streams if stream["name"] == "stdout")


@contextlib.asynccontextmanager
async def kernel(files: Mapping[str, bytes] | None = None) -> AsyncIterator[Kernel]:
    """Start an ipykernel on this interpreter, with default settings, in a folder with `files`."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files or {}).items():
            await asyncio.to_thread(Path(folder, name).write_bytes, content)
        # With no folders to search, no installed kernel can take the place of this interpreter's.
        specs = KernelSpecManager(kernel_dirs=[])
        manager = AsyncKernelManager(kernel_spec_manager=specs, ip="127.0.0.1")
        env = _ENV | {"IPYTHONDIR": folder}  # Leaves out the user's profile and history.
        await manager.start_kernel(cwd=folder, env=env, stderr=subprocess.DEVNULL)
        client = manager.client()
        try:
            client.start_channels(stdin=False, hb=False)
            await _wait_for_kernel(client)
            yield Kernel(client)
        finally:
            client.stop_channels()
            await manager.shutdown_kernel(now=True)


async def _wait_for_kernel(client: AsyncKernelClient) -> None:
    """Do as `wait_for_ready` does, without the 200 ms of silence that it adds to a start."""
    async with asyncio.timeout(_KERNEL_TIMEOUT_S):
        while True:
            client.kernel_info()
            await client.get_shell_msg()
            with contextlib.suppress(queue.Empty):  # Output is lost until this channel connects.
                await client.get_iopub_msg(timeout=0.01)
                return


def printed(result: Result) -> str:
    """Return what a run or a step printed, after checking that it succeeded and lost nothing."""
    assert result.ok and not result.state_dropped and not result.restarted, result.text()
    return result.stdout


def cpython(code: str, *launcher: str) -> str:
    command = [*launcher, sys.executable, "-c", code]
    return subprocess.check_output(command, env=_ENV, text=True)


def spawn_per_run(code: str) -> str:
    """The baseline: a new interpreter in new namespaces, which loads a seccomp filter."""
    return cpython(_FILTER + code, "unshare", "--user", "--net", "--ipc")


def monty(pool: pydantic_monty.Monty, code: str, tool: Tool = list) -> str:
    with pool.checkout() as session:
        return monty_step(session, code, tool)


def monty_step(session: pydantic_monty.MontySession, code: str, tool: Tool = list) -> str:
    collected = pydantic_monty.CollectString()
    session.feed_run(code, external_lookup={"tool": tool}, print_callback=collected)
    return collected.output


def smolagents(code: str, tool: Tool = list) -> str:
    executor = LocalPythonExecutor([], additional_functions={"tool": tool})
    executor.send_tools({})
    return str(executor(code).logs)
