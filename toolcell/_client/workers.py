"""Worker threads, for work that would block an event loop.

`ThreadPoolExecutor` will not do. It joins its threads at exit, so a tool that never returns would
keep the interpreter alive, and its fixed size would make unrelated runs wait for each other. These
are daemon threads, started on demand and ended when idle.
"""

import asyncio
import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from toolcell._errors import ToolcellError
from toolcell._shared import forks

T = TypeVar("T")

_IDLE_TIMEOUT_S = 30


class _WorkerThreads:
    def __init__(self) -> None:
        self.reset_after_fork()
        forks.register(self)

    def reset_after_fork(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)  # Counts the threads that no job has claimed.

    def submit(self, job: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            try:
                threading.Thread(target=self._work, name="toolcell-worker", daemon=True).start()
            except RuntimeError as error:
                raise ToolcellError(f"the client cannot start another thread ({error})") from None
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_TIMEOUT_S)()
            except queue.Empty:
                # If this fails, `submit` has just claimed this thread and is about to queue a job.
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


_workers = _WorkerThreads()


def in_thread(function: Callable[..., T], *args: object) -> asyncio.Future[T]:
    """Call `function` on a worker thread at once, with the caller's context variables."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    call = functools.partial(contextvars.copy_context().run, function, *args)
    _workers.submit(functools.partial(_run_job, future, call))
    return future


def _run_job(future: asyncio.Future[T], call: Callable[[], T]) -> None:
    if future.cancelled():
        return
    try:
        _resolve_soon(future, future.set_result, call())
    except BaseException as error:
        _resolve_soon(future, future.set_exception, error)
        del future  # The traceback holds this frame, and the cycle would keep the arguments alive.


def _resolve_soon(
    future: asyncio.Future[T], setter: Callable[[Any], None], outcome: object
) -> None:
    def resolve() -> None:
        if not future.done():
            setter(outcome)

    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        future.get_loop().call_soon_threadsafe(resolve)
