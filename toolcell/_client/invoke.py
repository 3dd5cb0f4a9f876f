"""Calls one of the user's tools, and encodes what it returns, with the sandbox's secrets hidden.

A plain function runs on a worker thread and an async one as a task, so that neither holds up the
connection. Whatever a tool raises becomes a `Failure`. That is a value and no exception, since a
traceback would keep the call's arguments in memory until the next garbage collection.
"""

import asyncio
import contextlib
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass
from threading import current_thread, main_thread
from typing import Any

from toolcell._client import tool_threads, wire
from toolcell._client.workers import in_thread
from toolcell._errors import Defer, ToolcellError
from toolcell._shared import values
from toolcell._shared.limits import MAX_NAME_CHARS
from toolcell._shared.redaction import Redactor
from toolcell._tools.tool import Tool

# Starts an async tool's coroutine on the event loop that is meant for tools, or raises
# `ToolcellError`.
StartTask = Callable[[Coroutine[Any, Any, Any]], asyncio.Future[Any]]

_log = logging.getLogger("toolcell.tools")


@dataclass(frozen=True)
class Failure:
    message: str  # Of the program's `ToolError`.
    ran: bool = False  # The tool returned, and so has had its effect, but its result is unsendable.
    type: str | None = None  # The name of the exception's class, if the tool raised one.


@dataclass(frozen=True)
class Deferred(Failure):
    """The tool has raised `Defer`. That is a failure only in a run that cannot pause."""

    needs_approval: bool = False


class ResultWithBody(bytes):
    """The JSON of an HTTP response, which its body follows in a blob. They are never joined."""

    body: bytes

    @classmethod
    def of(cls, data: bytes, body: bytes) -> bytes:
        if not body:
            return data
        result = cls(data)
        result.body = body
        return result


class ToolInvoker:
    def __init__(
        self,
        tools: Mapping[str, Tool],
        limits: wire.AdvertisedLimits,
        start_task: StartTask,
        redactor: Redactor,
    ) -> None:
        self.tools, self._limits = tools, limits
        self._start_task, self._redactor = start_task, redactor

    async def invoke(
        self, name: str, args: dict[str, Any], args_are_small: bool
    ) -> bytes | Failure:
        """Return the tool's result as JSON, or why there is none."""
        tool = self.tools.get(name)
        if tool is None:
            return Failure(f"there is no tool {name!r}. Tools: {', '.join(self.tools)}")
        if not inspect.iscoroutinefunction(tool.function):
            try:
                outcome = await tool_threads.call(name, self._call, tool, args)
            except ToolcellError as error:
                return Failure(f"{name} was not called: {error}")
        elif args_are_small and not tool._validate:  # The call only checks the arguments' types.
            outcome = self._call(tool, args)
        else:
            outcome = await in_thread(self._call, tool, args)
        if isinstance(outcome, bytes | Failure):
            return outcome
        if isinstance(value := await self._await_tool(tool, outcome), Failure):
            return value
        if isinstance(value, int | float | None):
            return self._encode(tool, value)
        return await in_thread(self._encode, tool, value)

    async def needs_approval(self, tool: Tool, args: dict[str, Any]) -> bool | Failure:
        """Return a failure if the arguments are wrong, or if the tool's own question raises."""
        try:
            answer = await tool_threads.call(tool.name, self._ask, tool, args)
        except ToolcellError as error:
            return Failure(f"{tool.name} was not called: {error}")
        if inspect.isawaitable(answer):
            answer = await self._await_tool(tool, _truth(answer))
        if isinstance(answer, Failure):
            return Failure(answer.message, type=answer.type)
        return bool(answer)

    def _ask(self, tool: Tool, args: dict[str, Any]) -> object:
        try:
            answer = tool._ask(args)
            return answer if inspect.isawaitable(answer) else bool(answer)
        except BaseException as error:
            return self._failure(tool, error)

    def _call(self, tool: Tool, args: dict[str, Any]) -> bytes | Failure | Awaitable[object]:
        """Return a plain tool's result as JSON, or an async tool's awaitable."""
        try:
            value = tool._call(args)
        except BaseException as error:
            return self._failure(tool, error)
        return value if inspect.isawaitable(value) else self._encode(tool, value)

    async def _await_tool(self, tool: Tool, pending: Awaitable[object]) -> object:
        """Return its value, or a `Failure`."""
        guarded = self._result_or_failure(tool, pending)
        try:
            task = self._start_task(guarded)
        except ToolcellError as error:
            guarded.close()
            if inspect.iscoroutine(pending):
                pending.close()
            return Failure(f"{tool.name} was not called: {error}")
        try:
            # `await task` would let a tool that ignores cancellation delay the end of the run.
            await asyncio.wait([task])
        finally:
            task.cancel()
        return Failure(f"{tool.name} was cancelled") if task.cancelled() else task.result()

    async def _result_or_failure(self, tool: Tool, pending: Awaitable[object]) -> object:
        """Await a tool, and return its failure instead of raising it.

        SystemExit or KeyboardInterrupt that escapes a task stops the loop, which all runs share.
        """
        try:
            return await pending
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and current_thread() is main_thread():
                raise  # On the main thread it may be the user's Ctrl-C.
            return self._failure(tool, error)

    def _encode(self, tool: Tool, value: object) -> bytes | Failure:
        try:
            data = self._redactor.redact_json(values.encode(value, self._limits.value_bytes))
            if len(data) > self._limits.value_bytes:  # A secret may be shorter than its blank.
                raise values.TooLargeError
            return data
        except values.TooLargeError:
            cause = f"it is over the limit of {self._limits.max_value_mb:g} MB (--max-value-mb)"
        except (TypeError, ValueError) as error:
            cause = self._redactor.redact(str(error))
        return Failure(f"{tool.name} ran, but its result cannot be sent: {cause}", ran=True)

    def _failure(self, tool: Tool, error: BaseException) -> Failure:
        if not self._redactor:
            _log.debug("tool %s failed", tool.name, exc_info=error)
        elif _log.isEnabledFor(logging.DEBUG):
            trace = "".join(traceback.format_exception(error))
            _log.debug("tool %s failed\n%s", tool.name, self._redactor.redact(trace))
        while isinstance(error, BaseExceptionGroup):  # A group's message only counts its members.
            error = error.exceptions[0]
        if isinstance(error, Defer):
            message = f"{tool.name} has deferred its result, which needs `pausable=True`"
            return Deferred(message, needs_approval=error.needs_approval)
        kind, message = type(error).__name__, ""
        with contextlib.suppress(Exception):  # The exception's `__str__` may itself raise.
            message = str(error)
        message = self._redactor.redact(message)
        if isinstance(error, KeyError | SystemExit):  # Their message is a key or an exit status.
            message = f"{kind}: {message}"
        return Failure(message or kind, type=kind[:MAX_NAME_CHARS])


async def _truth(answer: Awaitable[object]) -> bool:
    return bool(await answer)
