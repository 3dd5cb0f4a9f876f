"""OpenTelemetry spans for runs, steps and tool calls. docs/tracing.md lists what they hold.

No span has a program, an argument, a result, output or an exception's message. OpenTelemetry is
used only once the application has imported it, and until then every span is `UNTRACED`.
"""

import asyncio
import builtins
import functools
import sys
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

from toolcell._errors import ToolcellError
from toolcell._result import Call, Result
from toolcell._shared import __version__

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

Attributes = dict[str, str | int | float | bool]

_OTHER = "_OTHER"  # What the semantic conventions put for a value that is not a known one.
# A program can give an exception or a method any name, and so put its data there.
_KNOWN_ERRORS = frozenset(
    name
    for name, it in vars(builtins).items()
    if isinstance(it, type) and issubclass(it, BaseException)
) | {"CheckError", "DeliveryError", "JournalLimit", "ReplayError", "ToolError"}
_KNOWN_METHODS = ("DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT")

# By the id of their provider, which may be unhashable. It is kept so that its id is not reused.
_tracers: dict[int, tuple[object, "Tracer"]] = {}


class Span:
    """A span that records nothing, for when the application does not trace."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        pass

    def record_result(self, result: Result) -> Result:
        """Note how a run or a step ended, and return `result`."""
        return result

    def record_call(self, call: Call, error_type: str | None) -> None:
        """Note how a tool call ended."""

    def record_request(self, method: str, host: str, port: int) -> None:
        """Note a web request that the rules allow."""

    def record_response(self, status: int) -> None:
        """Note a web request's status code."""


class _TracedSpan(Span):
    """It is the current span within its block.

    What is recorded is kept until the block ends, since a worker thread may record after that.
    """

    def __init__(
        self, tracer: "Tracer", name: str, attributes: Attributes, if_cancelled: Attributes
    ) -> None:
        self._tracer, self._name, self._at_start = tracer, name, attributes
        self._if_cancelled = if_cancelled
        self._recorded: Attributes = {}

    def __enter__(self) -> Self:
        from opentelemetry import context, trace

        self._span = self._tracer.start_span(self._name, attributes=self._at_start)
        token = context.attach(trace.set_span_in_context(self._span))
        self._detach = functools.partial(context.detach, token)
        self._error_status = trace.Status(trace.StatusCode.ERROR)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not GeneratorExit:  # An abandoned task is closed in another context.
            self._detach()
        attributes = self._recorded.copy()
        if isinstance(error, asyncio.CancelledError | KeyboardInterrupt | GeneratorExit):
            attributes |= self._if_cancelled
        elif isinstance(error, ToolcellError):  # Its subclasses are private.
            attributes["error.type"] = ToolcellError.__name__
        elif kind:
            attributes["error.type"] = kind.__name__
        self._span.set_attributes(attributes)
        if "error.type" in attributes:
            self._span.set_status(self._error_status)
        self._span.end()

    def record_result(self, result: Result) -> Result:
        usage = result.usage
        self._recorded |= {
            "toolcell.status": result.status,
            "toolcell.run_id": result.run_id,
            "toolcell.usage.wall_ms": float(usage.wall_ms),
            "toolcell.usage.cpu_ms": float(usage.cpu_ms),
            "toolcell.usage.peak_memory_mb": float(usage.peak_memory_mb),
            "toolcell.usage.tool_calls": usage.tool_calls,
        }
        if error := result.error:
            is_known = result.status != "error" or error.type in _KNOWN_ERRORS
            self._recorded["error.type"] = error.type if is_known else _OTHER
        return result

    def record_call(self, call: Call, error_type: str | None) -> None:
        self._recorded["toolcell.call.status"] = call.status
        if call.approval:
            self._recorded["toolcell.call.approval"] = call.approval
        if call.error is not None:
            self._recorded["error.type"] = error_type or _OTHER

    def record_request(self, method: str, host: str, port: int) -> None:
        self._recorded |= {
            "http.request.method": method if method in _KNOWN_METHODS else _OTHER,
            "server.address": host,
            "server.port": port,
        }

    def record_response(self, status: int) -> None:
        self._recorded["http.response.status_code"] = status
        if status >= 400:
            self._recorded["error.type"] = str(status)


UNTRACED = Span()


def run_span(name: Literal["run", "step", "start_session"], *, resumed: bool = False) -> Span:
    if (tracer := _tracer()) is None:
        return UNTRACED
    attributes: Attributes = {"toolcell.resumed": True} if resumed else {}
    return _TracedSpan(tracer, f"toolcell.{name}", attributes, {"toolcell.status": "cancelled"})


def call_span(tool: str, call_id: str, *, is_http: bool) -> Span:
    """Return the `execute_tool` span of the GenAI conventions."""
    if (tracer := _tracer()) is None:
        return UNTRACED
    attributes: Attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.type": "extension" if is_http else "function",
        "toolcell.call.id": call_id,  # `gen_ai.tool.call.id` is only for an id that a model gave.
    }
    if_cancelled: Attributes = {"toolcell.call.status": "running"}  # As `Result.calls` has it.
    return _TracedSpan(tracer, f"execute_tool {tool}", attributes, if_cancelled)


def trace_id() -> str | None:
    """Return the current trace's id, whether or not that trace is sampled."""
    if (trace := _api()) and (id := trace.get_current_span().get_span_context().trace_id):
        return f"{id:032x}"
    return None


def _tracer() -> "Tracer | None":
    if (trace := _api()) is None:
        return None
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider):  # The application has not set one.
        return None
    if id(provider) not in _tracers:  # `get_tracer` takes longer than a span does.
        _tracers[id(provider)] = provider, provider.get_tracer("toolcell", __version__)
    return _tracers[id(provider)][1]


def _api() -> Any:
    """Return `opentelemetry.trace`, unless it is not imported, or a thread is still at that."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace if trace and hasattr(trace, "get_tracer_provider") else None
