"""What only a session needs, for its settings, tasks and open files to live from step to step."""

import asyncio
import contextlib
import contextvars
import resource
from collections.abc import Coroutine
from typing import Any

from engine import output, pristine
from engine.calls import CallQueue
from engine.interrupts import INTERRUPTS
from engine.leftovers import Leftovers
from engine.state import closing


class Live:
    def __init__(self) -> None:
        self.settings = pristine.Settings()  # As the last program left them.
        self.open_files = closing.OpenFiles()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[object] | None = None
        self.last_step_failed = False
        self._leftovers = Leftovers(None)
        self._has_stopped_leftovers = False
        # The engine cannot close a session's files to make room, so it keeps some for itself.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft - closing.SPARE_DESCRIPTORS, hard))

    def begin_step(self) -> None:
        self._leftovers = Leftovers(self._loop)
        self._has_stopped_leftovers = False

    def end_step(self, calls: CallQueue, *, failed: bool, has_tools: bool) -> None:
        """Stop what a failed step has left running. Say so if another has left work for tools."""
        self.stop_if_failed(calls, failed=failed)
        calls.pause()
        self.stop_if_failed(calls, failed=failed)  # That wait may have been interrupted.
        if has_tools and not self.last_step_failed and (tasks := self._leftovers.tasks(self._loop)):
            output.note(
                f"Tasks that this step has left running: {len(tasks)}. They go on, with any tool "
                "calls, in the next step that uses `await`."
            )
        if waiting := calls.count_waiting():
            output.note(
                f"Tool calls that are waiting, and will be made in the next step: {waiting}."
            )

    def stop_if_failed(self, calls: CallQueue, *, failed: bool) -> None:
        """An interrupt is a failure too, and can come after the program has ended."""
        self.last_step_failed = failed or INTERRUPTS.requested
        if self.last_step_failed and not self._has_stopped_leftovers:
            self._has_stopped_leftovers = True
            self._leftovers.stop(self._loop, calls)

    def run(self, program: Coroutine[Any, Any, object]) -> None:
        """Run a step on the session's one event loop. The tasks that it starts stay there."""
        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        loop, context = self._loop, contextvars.copy_context()
        asyncio.set_event_loop(loop)
        task = self._task = loop.create_task(program, context=context)
        try:
            loop.run_until_complete(task)
        finally:
            self._task = None
            if task.cancel():  # Another task has raised KeyboardInterrupt, or stopped the loop.
                with contextlib.suppress(BaseException):
                    loop.run_until_complete(task)
            for variable, value in context.items():  # numpy and decimal keep settings there.
                variable.set(value)

    def cancel_step(self) -> bool:
        """Return False if the step is not on the event loop."""
        if self._loop and self._task:
            self._loop.call_soon_threadsafe(self._task.cancel)
        return bool(self._task)

    def has_tasks(self) -> bool:
        return bool(self._loop and asyncio.all_tasks(self._loop))

    def close(self) -> None:
        """Cancel the tasks that are left, and finish the generators, as `asyncio.run` would."""
        if (loop := self._loop) and not loop.is_closed():
            with contextlib.suppress(BaseException), asyncio.Runner(loop_factory=lambda: loop):
                pass
