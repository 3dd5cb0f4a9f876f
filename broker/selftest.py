"""Runs programs of the server's own in the jail, to see that it works and that it holds."""

from pathlib import Path

import jsonrpc
from broker.executors.pool import Pool
from broker.logs import log
from broker.runs import watchdogs
from broker.runs.actions import Verdict
from hardening import OOM_SCORE_ADJ
from jail.config import JailError
from jsonrpc import Job, Outcome, Response, RpcError
from toolcell._shared.protocol import Code

_SECCOMP_MODE_FILTER = "2"
_PROBE = """
import _socket, os, zlib

def works(attempt, *args):
    try:
        attempt(*args)
    except OSError:
        return False
    return True

with open("probe", "w") as file:
    file.write("The workspace can be written, and a library loaded.")
escapes = {
    "a host file can be read": works(open, "/etc/passwd"),
    "/proc can be listed": works(os.listdir, "/proc"),
    "a socket can be made": works(_socket.socket),
}
[escape for escape, worked in escapes.items() if worked]
"""


async def check(pool: Pool) -> None:
    """Raise `JailError` if a program cannot run, or can do what it must not."""
    outcome = await run_program(pool, _PROBE)
    if isinstance(outcome, RpcError):
        raise JailError(f"the self-test could not run ({outcome})")
    if outcome.error:
        raise JailError(f"the self-test raised {outcome.error.type}: {outcome.error.message}")
    if outcome.value:
        raise JailError(f"the self-test found that {outcome.value[0]}")
    verdict = await run_program(pool, "import ctypes; ctypes.CDLL(None).fork()")
    if not isinstance(verdict, RpcError) or verdict.code != Code.FORBIDDEN:
        raise JailError("the self-test found that a program survives starting a process")


async def run_program(pool: Pool, code: str) -> Verdict:
    """Run a program with no tools and no watchdog. The caller must bound the time."""
    with pool.lease() as lease:
        executor = await pool.wait(lease, None)
        if not executor:
            raise JailError("the server's queue is full")
        _check_from_outside(executor.meter.pid)
        executor.send(jsonrpc.request(jsonrpc.EXECUTE_ID, "execute", Job(code, policy="full")))
        body = await executor.receive_only_message()
        if body and isinstance(message := jsonrpc.parse(body), Response):
            return jsonrpc.convert(message.result, Outcome)
        return await watchdogs.cause_of_death(executor, pool.scheduler)


def _check_from_outside(pid: int) -> None:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    status = {name: rest.split() for name, _, rest in (line.partition(":") for line in lines)}
    if "0" in status["Uid"] or int(status["CapPrm"][0], 16):
        raise JailError("an executor is privileged")
    if status["NoNewPrivs"] != ["1"] or status["Seccomp"] != [_SECCOMP_MODE_FILTER]:
        raise JailError("an executor runs without its seccomp filter")
    if int(Path(f"/proc/{pid}/oom_score_adj").read_text()) != OOM_SCORE_ADJ:
        log.warning("oom_score_not_set")
