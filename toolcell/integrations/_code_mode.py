"""What the adapters for pydantic-ai, LangChain and OpenAI Agents share.

An adapter holds nothing about a conversation. Its state and its checkpoint go wherever the
framework stores that conversation, so they survive a restart and cannot reach another user.
"""

import asyncio
import concurrent.futures
import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from toolcell import AsyncSandbox, Call, Http, Result, Sandbox, Tool
from toolcell.integrations import _png

T = TypeVar("T")
OnRequest = Callable[[Call], Coroutine[Any, Any, None]]

HTTP_TOOL = "toolcell.http"  # The `Call.tool` of a web request, which no framework's tool makes.

_MAX_DESCRIPTION_CHARS = 20_000
_MAX_PLOTS = 10
_MAX_PLOT_BYTES = 3 * 2**20

_default_lock = threading.Lock()


class CodeModeOptions(TypedDict, total=False):
    """The options of `run` that suit every program of an agent, and that of `tool_definition`."""

    timeout_s: float | None
    cpu_s: float | None
    tool_wait_s: float | None
    memory_mb: int | None
    output_bytes: int | None
    tool_calls: int | None
    policy: Literal["strict", "standard", "full"] | None
    tool_style: Literal["auto", "sync", "async"] | None
    check: bool
    http: Http | None
    max_chars: int | None


class Runner:
    """Runs programs on either kind of sandbox, or on a local one that the process shares.

    A tool's function, and its `needs_approval` if that is one, must be async and take keywords.
    Both run on the caller's event loop, with the caller's context variables. So does `on_request`,
    which is told of each web request before it is sent, and again when it has ended.
    """

    def __init__(
        self, sandbox: Sandbox | AsyncSandbox | None, options: CodeModeOptions, added_chars: int = 0
    ) -> None:
        """`added_chars` is the length of what the adapter adds to the description."""
        if unknown := options.keys() - CodeModeOptions.__optional_keys__:
            known = ", ".join(sorted(CodeModeOptions.__optional_keys__))
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}. The options: {known}")
        self._sandbox, self.http = sandbox, options.get("http")
        self._run_options: dict[str, Any] = {**options, "keep_state": True, "pausable": True}
        max_chars = self._run_options.pop("max_chars", _MAX_DESCRIPTION_CHARS)
        self._described = self._run_options | {"max_chars": max_chars and max_chars - added_chars}

    async def definition(self, tools: Sequence[Tool]) -> dict[str, Any]:
        if isinstance(box := self._sandbox, AsyncSandbox):
            return await box.tool_definition(tools, **self._described)
        return await _in_new_thread(
            lambda: (box or _default_sandbox()).tool_definition(tools, **self._described)
        )

    async def run(
        self,
        code: str,
        tools: Sequence[Tool],
        state: bytes | None,
        on_request: OnRequest | None = None,
    ) -> Result:
        return await self._call("run", code, tools, on_request, state=state, **self._run_options)

    async def resume(
        self,
        checkpoint: bytes,
        tools: Sequence[Tool],
        on_request: OnRequest | None = None,
        **decisions: Any,
    ) -> Result:
        """The checkpoint has the options that its run began with, except `http` and its keys."""
        return await self._call(
            "resume", checkpoint, tools, on_request, http=self.http, **decisions
        )

    async def _call(
        self,
        method: str,
        first: object,
        tools: Sequence[Tool],
        on_request: OnRequest | None,
        **more: Any,
    ) -> Result:
        if isinstance(box := self._sandbox, AsyncSandbox):

            async def on_call(call: Call) -> None:
                if on_request and call.tool == HTTP_TOOL:
                    await on_request(call)

            result: Result = await getattr(box, method)(first, tools, on_call=on_call, **more)
            return result
        bridge = _Bridge(on_request)
        bridged = [bridge.tool(tool) for tool in tools]

        def work() -> Result:
            call: Callable[..., Result] = getattr(box or _default_sandbox(), method)
            return call(first, bridged, on_call=bridge.on_call, **more)

        try:
            return await _in_new_thread(work)
        finally:
            bridge.close()


class _Bridge:
    """Brings the tool calls of a blocking `Sandbox` back to the event loop that is waiting."""

    def __init__(self, on_request: OnRequest | None) -> None:
        self._loop, self._on_request = asyncio.get_running_loop(), on_request
        self._notice: concurrent.futures.Future[None] | None = None  # Of the latest request.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closed = False

    def tool(self, tool: Tool) -> Tool:
        asks: Any = tool.needs_approval
        return Tool(
            tool.name,
            self._on_loop(tool.function),
            tool.input_schema,
            tool.description,
            output_schema=tool.output_schema,
            needs_approval=self._on_loop(asks) if callable(asks) else asks,
        )

    def on_call(self, call: Call) -> None:
        self.check()
        if (on_request := self._on_request) and call.tool == HTTP_TOOL:
            self._notice = asyncio.run_coroutine_threadsafe(on_request(call), self._loop)
            self.check()  # `close` may have come too early to cancel it.
            self._notice.result()

    def check(self) -> None:
        """In a callback, this ends a run whose caller has been cancelled."""
        if self._closed:
            raise concurrent.futures.CancelledError

    def close(self) -> None:
        self._closed = True
        if self._notice:
            self._notice.cancel()
        for task in self._tasks:
            task.cancel()

    def _on_loop(
        self, function: Callable[..., Awaitable[object]]
    ) -> Callable[..., Coroutine[Any, Any, object]]:
        async def there(args: dict[str, Any]) -> object:
            self.check()
            task = asyncio.current_task()
            assert task
            self._tasks.add(task)
            try:
                return await function(**args)
            finally:
                self._tasks.remove(task)

        async def here(**args: Any) -> object:
            self.check()
            future = asyncio.run_coroutine_threadsafe(there(args), self._loop)
            return await asyncio.wrap_future(future)

        return here


class CallFailedError(Exception):
    """The call raises `ToolError` with this message, and the agent's run goes on."""


def call_failed(message: str, type_name: str = "") -> CallFailedError:
    """Return what to raise for a failure that a framework has turned into text.

    `ToolError.type` is the name of the class that is raised, so this one is named as the tool's own
    exception was. Without a name, as when a call is refused, that is None.
    """
    error: CallFailedError = type(type_name, (CallFailedError,), {})(
        message or type_name or "failed"
    )
    return error


def lax(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Tell `check` that pydantic validates these arguments, and so takes "5" for a number."""
    return {"x-loose": "scalars", **schema}


def plots(result: Result) -> tuple[list[bytes], str]:
    """Return the PNGs that a model can be sent, and a note about any others."""
    small = [image for image in result.images if len(image) <= _MAX_PLOT_BYTES]
    kept = _png.fitting(small[:_MAX_PLOTS], _png.MAX_PIXELS)[0]
    if len(kept) == len(result.images):
        return kept, ""
    return kept, (
        f"Plots left out: {len(result.images) - len(kept)}. A run may show {_MAX_PLOTS}, of "
        f"{_MAX_PLOT_BYTES // 2**20} MB each and {_png.MAX_PIXELS:,} pixels in all."
    )


def _default_sandbox() -> Sandbox:
    with _default_lock:
        return _start_default_sandbox()


@functools.cache
def _start_default_sandbox() -> Sandbox:
    return Sandbox.local()


async def _in_new_thread(work: Callable[[], T]) -> T:
    """Not the loop's own pool: runs could fill that, and then wait for tools that need it."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def perform() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[perform], daemon=True).start()
    return await asyncio.wrap_future(future)
