"""The tasks, threads and pool jobs that one step of a session has started, and left running.

After a step that failed, a model tries again. If the first attempt went on calling tools, it would
pay twice. So such a step's tasks and queued jobs are cancelled, and its threads and running jobs,
which cannot be, lose their tools.
"""

import asyncio
import contextlib
import contextvars
import sys
import traceback
import weakref
from _thread import get_ident
from collections.abc import Iterator
from gc import get_referents
from types import FrameType
from typing import Any, NamedTuple

from engine import output
from engine.calls import CallQueue

_CANCEL_S = 0.5
_POOLS = "concurrent.futures.thread"
# Marks a step. A task inherits it from the code that creates the task.
_OWNER: contextvars.ContextVar[object] = contextvars.ContextVar("step")


class _Work(NamedTuple):
    """What a thread is doing. Its id says little: ids are reused, and so are a pool's threads."""

    thread: int
    frame: FrameType  # The work ends when this returns.
    job: object  # The pool's work item, or None for a thread outside a pool.


class Leftovers:
    """Make it before the step's program runs, in the same context."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._mark = object()
        _OWNER.set(self._mark)
        self._earlier_tasks = asyncio.all_tasks(loop) if loop else set()
        # Weak, since a job holds its arguments and its result. The queues come first, so that a job
        # which starts meanwhile is still seen.
        self._earlier_jobs = weakref.WeakSet(_queued_jobs())
        self._earlier_threads: set[FrameType] = set()
        for work in _running_work():
            if work.job is None:
                self._earlier_threads.add(work.frame)
            else:
                self._earlier_jobs.add(work.job)

    def tasks(self, loop: asyncio.AbstractEventLoop | None) -> set[asyncio.Task[object]]:
        """Leave out those that an earlier step's task has started meanwhile."""
        new = asyncio.all_tasks(loop) - self._earlier_tasks if loop else set()
        return {task for task in new if _context_of(task).get(_OWNER, self._mark) is self._mark}

    def stop(self, loop: asyncio.AbstractEventLoop | None, calls: CallQueue) -> None:
        if loop and (tasks := self.tasks(loop)):
            for task in tasks:
                task.cancel()
            with contextlib.suppress(BaseException):  # A task's own cleanup can raise anything.
                loop.run_until_complete(asyncio.wait(tasks, timeout=_CANCEL_S))
            output.note(f"Tasks that this step had started were cancelled: {len(tasks)}.")
        for job in _queued_jobs():
            if job not in self._earlier_jobs:
                job.future.cancel()  # It stays queued: the pool tells those who wait for it.
        calls.refuse(
            {
                work.thread: work.frame
                for work in _running_work()
                if work.frame not in self._earlier_threads and work.job not in self._earlier_jobs
            }
        )


def _context_of(task: asyncio.Task[object]) -> contextvars.Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    # A task in Python has the attribute. One in C refers to its own context before any callback's.
    held = [getattr(task, "_context", None), *get_referents(task)]
    return next((it for it in held if type(it) is contextvars.Context), contextvars.Context())


def _queued_jobs() -> list[Any]:
    """Look into every pool's queue. Taking jobs out to see them would race with its threads."""
    if not (queues := getattr(sys.modules.get(_POOLS), "_threads_queues", None)):
        return []
    held = get_referents(*set(queues.data.copy().values()))  # A copy, as a pool may be growing.
    held += get_referents(*[each for each in held if type(each) is list])  # Before Python 3.13.
    return [each for each in held if type(each).__module__ == _POOLS]


def _running_work() -> Iterator[_Work]:
    """Leave out this thread, and a pool's threads that have no job."""
    frames = sys._current_frames()
    del frames[get_ident()]
    for thread, innermost in frames.items():
        stack = [frame for frame, _ in traceback.walk_stack(innermost)]
        # The outermost frame of each name is the one that stays.
        in_pool = {it.f_code.co_name: it for it in stack if it.f_globals.get("__name__") == _POOLS}
        if "_worker" not in in_pool:
            yield _Work(thread, stack[-1], None)
        elif (frame := in_pool.get("run")) and (job := frame.f_locals.get("self")):
            yield _Work(thread, frame, job)
