"""How blocking code waits for the client, which works on an event loop in another thread.

Callbacks run on the thread that waits, so none of the user's code runs on the connections' loop.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from toolcell._client import nesting, pausing
from toolcell._client.core import ClientCore
from toolcell._client.loop_thread import LoopThread
from toolcell._client.options import CALLBACKS, ResumeOptions
from toolcell._client.request import PreparedRun
from toolcell._errors import ToolcellError, bad_request, closed_error
from toolcell._result import Call
from toolcell._shared import forks
from toolcell._shared.protocol import HTTP_TOOL

T = TypeVar("T")
AnyOptions = TypeVar("AnyOptions", bound=ResumeOptions)
# Callbacks for the thread that waits to call, and then None when the work is over.
CallbackQueue = queue.SimpleQueue[Callable[[], object] | None]

_WAIT_STEP_S = 0.2  # On Windows, Ctrl-C cannot interrupt a wait, so wait in short steps.
_CANCEL_S = 5


def queue_callbacks(options: AnyOptions, callbacks: CallbackQueue) -> AnyOptions:
    """Return `options` with callbacks that only put their calls on the queue.

    A web request waits for its `on_call`. Unlike a tool, it runs no code of the caller's that could
    notice that the run is no longer wanted.
    """

    def enqueue(callback: Any, *args: object) -> Awaitable[None] | None:
        callbacks.put(functools.partial(callback, *args))
        match args:
            case [Call(status="running") as call] if call.tool == HTTP_TOOL:
                returned: concurrent.futures.Future[None] = concurrent.futures.Future()
                returned.set_running_or_notify_cancel()  # So that `set_result` cannot fail.
                callbacks.put(functools.partial(returned.set_result, None))
                return asyncio.wrap_future(returned)
        return None

    queued = options.copy()
    for name in CALLBACKS:
        if callback := options.get(name):
            if inspect.iscoroutinefunction(callback):
                raise bad_request(f"{name} is async, which only an AsyncSandbox can await")
            queued[name] = functools.partial(enqueue, callback)
    return queued


class BackgroundLoops:
    """The event loops of a `Sandbox`, each started when it is first needed.

    "io" serves the connections. "tools" runs async tools, so that one which blocks its loop cannot
    stall the connections.
    """

    def __init__(self, core: ClientCore) -> None:
        self._core = core
        self.reset_after_fork()
        forks.register(self)

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self._threads: dict[str, LoopThread] = {}

    def get(self, name: str) -> LoopThread:
        with self._lock:
            if self._core.closed:
                raise closed_error()
            if name not in self._threads:
                self._threads[name] = LoopThread(f"toolcell-{name}")
            return self._threads[name]

    def start_tool(self, tool: Coroutine[Any, Any, Any]) -> asyncio.Future[Any]:
        loop = self.get("tools")
        if loop.thread in nesting.blocked_loops.get():
            raise ToolcellError(
                "it is async, and the event loop for such tools is blocked by the one that started "
                "this run. That tool must use `await asyncio.to_thread(box.run, ...)`"
            )
        return asyncio.wrap_future(loop.submit(tool))

    def _is_tools_thread(self, thread: threading.Thread) -> bool:
        loop = self._threads.get("tools")
        return loop is not None and loop.thread is thread

    def wait(
        self,
        work: Callable[[], Awaitable[T]],
        callbacks: CallbackQueue,
        run: PreparedRun | None = None,
    ) -> T:
        """Run `work` on the connections' loop, and meanwhile run its callbacks on this thread.

        If that is interrupted, the exception gets the checkpoint of the `run` that `work` is for.
        """
        results: list[T] = []
        errors: list[Exception] = []
        caller = threading.current_thread()

        async def perform() -> None:
            if self._is_tools_thread(caller):
                nesting.blocked_loops.set((*nesting.blocked_loops.get(), caller))
            try:
                results.append(await work())
            except Exception as error:
                errors.append(error)
            finally:
                callbacks.put(None)

        io = self.get("io")
        cancel = io.start_task(perform)
        try:
            while io.alive or not callbacks.empty():
                try:
                    callback = callbacks.get(timeout=_WAIT_STEP_S)
                except queue.Empty:
                    continue
                if callback is None:
                    break
                callback()
        except BaseException as error:
            cancel()
            if run and run.journal:
                with contextlib.suppress(queue.Empty):
                    while callbacks.get(timeout=_CANCEL_S) is not None:
                        pass
                pausing.attach_checkpoint(run, error)
            raise
        if results:
            return results[0]
        # With neither a result nor an error, `work` was cancelled, which only `close` does.
        raise errors.pop() if errors else closed_error()

    def close(self) -> None:
        self._core.closed = True
        with self._lock:
            threads, self._threads = self._threads, {}
        try:
            if (io := threads.pop("io", None)) and io.alive:
                io.submit(self._core.disconnect())
                io.stop()
            for thread in threads.values():
                thread.stop()
        finally:
            self._core.stop()
