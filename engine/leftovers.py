"""The tasks and threads that one step of a session has started, and left running.

After a step that failed, a model tries again. If the first attempt went on calling tools, it would
pay twice. So such a step's tasks are cancelled, and its threads, which cannot be, lose their tools.
"""

import asyncio
import contextlib
import queue
import sys
import traceback
from types import FrameType

from engine import output
from engine.calls import CallQueue

_CANCEL_S = 0.5
_POOLS = "concurrent.futures.thread"


class Leftovers:
    """Make it before the step's program runs."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._earlier_tasks = asyncio.all_tasks(loop) if loop else set()
        self._earlier_threads = set(sys._current_frames())

    def tasks(self, loop: asyncio.AbstractEventLoop | None) -> set[asyncio.Task[object]]:
        return asyncio.all_tasks(loop) - self._earlier_tasks if loop else set()

    def stop(self, loop: asyncio.AbstractEventLoop | None, calls: CallQueue) -> None:
        if loop and (tasks := self.tasks(loop)):
            for task in tasks:
                task.cancel()
            with contextlib.suppress(BaseException):  # A task's own cleanup can raise anything.
                loop.run_until_complete(asyncio.wait(tasks, timeout=_CANCEL_S))
            output.note(f"Tasks that this step had started were cancelled: {len(tasks)}.")
        pools = getattr(sys.modules.get(_POOLS), "_threads_queues", {})
        for worker, work_queue in list(pools.items()):
            if worker.ident not in self._earlier_threads:
                _cancel_queued_work(work_queue)
        frames = sys._current_frames()
        new = frames.keys() - self._earlier_threads
        calls.refuse({thread: work for thread in new if (work := _work_of(frames[thread]))})


def _cancel_queued_work(work_queue: "queue.SimpleQueue[object]") -> None:
    items = []
    with contextlib.suppress(queue.Empty):
        while True:
            items.append(work_queue.get_nowait())
    for item in items:  # Put back, since the pool itself tells those who wait for them.
        if future := getattr(item, "future", None):
            future.cancel()
        work_queue.put(item)


def _work_of(innermost: FrameType) -> FrameType | None:
    """Return the frame with which a thread's work ends. A pool's thread will have other work."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    in_pool = [frame for frame in frames if frame.f_globals.get("__name__") == _POOLS]
    if len(in_pool) > 1:
        return in_pool[-2]  # The last is the worker's loop.
    return None if in_pool and in_pool[-1].f_code.co_name == "_worker" else frames[-1]
