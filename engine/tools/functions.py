"""Tools as a program sees them: `call_tool`, a function for each tool, and `ToolError`.

The schema alone decides how arguments bind. A call either runs or is an error: one that returns a
coroutine refuses to be used as a value, and is remembered until it is awaited.
"""

import asyncio
import inspect
import sys
import threading
import types
from collections.abc import Callable, Coroutine, Generator, Mapping, Sequence
from typing import Any, NoReturn

import msgspec

import jsonrpc
from engine.calls import CallQueue, Reply
from engine.interrupts import INTERRUPTS
from engine.language import network
from engine.language.advice import NEEDS_AWAIT
from engine.language.source import FILENAME_PREFIX, Source
from engine.tools import http, schemas
from jsonrpc import Failure, ToolSpec
from toolcell._shared import names
from toolcell._shared.decoding import DECODE_ERRORS
from toolcell._shared.limits import MAX_NAME_CHARS
from toolcell._shared.protocol import HTTP_TOOL

_USAGE = "call it as call_tool('name', {'argument': value})"


class ToolError(Exception):
    """A tool failed. The message is the tool's own."""

    __module__ = "builtins"
    tool: str | None = None
    code: int | None = None
    type: str | None = None  # The name of the class of the exception that the tool raised.


class _UndecodedSpec(msgspec.Struct, frozen=True):
    """A `ToolSpec` of a large catalog. A program uses few, so the schemas are decoded on use."""

    name: str
    description: str | None = None
    input_schema: msgspec.Raw = msgspec.Raw(b"null")
    output_schema: msgspec.Raw = msgspec.Raw(b"null")


class Toolbox:
    """The current job's tools, and the calls of them that have not been awaited yet."""

    def __init__(self, calls: CallQueue) -> None:
        self.functions: dict[str, ToolFunction] = {}
        self.sources: dict[str, Source] = {}  # By file name: this program, and the earlier ones.
        self.asynchronous = False
        self.unawaited: dict[object, tuple[str, int | None]] = {}
        self.filename = ""
        self._known: dict[str, ToolFunction] = {}  # With those of earlier jobs, and of state.
        self._calls = calls
        self._main_thread = threading.get_ident()

    def set_tools(self, specs: Sequence[ToolSpec]) -> None:
        """A function that a program still holds follows the new tool of its name."""
        self.functions = {}
        for spec in specs:
            function = self.find(spec.name)
            function.follow(spec)
            self.functions[names.identifier(spec.name)] = function

    def describe_tools(self, catalog: bytes | bytearray) -> None:
        """Take the definitions that were too large for the job's own message."""
        try:
            specs = msgspec.json.decode(catalog, type=list[_UndecodedSpec])
        except DECODE_ERRORS as error:
            raise ValueError(f"tools_blob is not a usable list of tools: {error}") from None
        for spec in specs:
            if function := self.functions.get(names.identifier(spec.name)):
                function.follow(spec)

    def find(self, name: str) -> "ToolFunction":
        if (identifier := names.identifier(name)) not in self._known:
            self._known[identifier] = ToolFunction(self, ToolSpec(name))
        return self._known[identifier]

    def call_tool(self, tool: object = None, args: object = None, /, **keywords: object) -> Any:
        """Call a tool by name: `call_tool("add", {"a": 1, "b": 2})`.

        That raises ToolError if the tool fails. `call_tool({"tool": "add", "args": {...}})`
        returns `{"error": {"code": ..., "message": ...}}` instead.
        """
        raises = not isinstance(tool, Mapping)
        if isinstance(tool, Mapping):
            if args is not None or keywords or not tool.keys() <= {"tool", "args"}:
                raise TypeError(f"call_tool's dict takes the keys 'tool' and 'args'; or {_USAGE}")
            request = tool
            tool, args = request.get("tool"), request.get("args")
        elif tool is None:
            tool = keywords.pop("tool", None)
        if not isinstance(tool, str) or not 0 < len(tool) <= MAX_NAME_CHARS:
            raise TypeError(f"call_tool needs the name of a tool: {_USAGE}")
        if args is None and keywords.keys() == {"args"} and isinstance(keywords["args"], Mapping):
            args = keywords.pop("args")
        if args is not None and not isinstance(args, Mapping):
            raise TypeError(f"a tool's arguments are a dict, not {type(args).__name__}: {_USAGE}")
        if tool in self.functions:
            tool = self.functions[tool].spec.name
        return self.invoke(tool, {**(args or {}), **keywords}, raises=raises)

    def invoke(self, tool: str, args: dict[str, object], *, raises: bool = True) -> Any:
        try:
            data = self._calls.encode(tool, http.direct_args(args) if _is_http(tool) else args)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"cannot send the arguments of {tool}: {error}") from None

        def block() -> Any:
            return self._unpack_reply(tool, args, raises, self._calls.call(tool, data))

        async def call() -> Any:
            return self._unpack_reply(tool, args, raises, await self._calls.call_async(tool, data))

        return UnawaitedToolCall(self, tool, call, block) if self._returns_coroutine() else block()

    def _returns_coroutine(self) -> bool:
        """A function from an earlier step keeps the style of the program that defined it."""
        asynchronous = self.asynchronous
        if len(self.sources) > 1:
            frame = inspect.currentframe()
            while frame and not frame.f_code.co_filename.startswith(FILENAME_PREFIX):
                frame = frame.f_back
            if frame and (source := self.sources.get(frame.f_code.co_filename)):
                asynchronous = source.asynchronous
        return asynchronous and (
            threading.get_ident() == self._main_thread or asyncio._get_running_loop() is not None
        )

    def _unpack_reply(self, tool: str, args: dict[str, object], raises: bool, reply: Reply) -> Any:
        if not isinstance(reply, Failure):
            try:
                return http.direct_result(reply) if _is_http(tool) else msgspec.json.decode(reply)
            except DECODE_ERRORS as error:
                reply = Failure(message=f"the result of {tool} is not usable JSON: {error}")
        INTERRUPTS.check()  # An interrupt fails every call.
        if not raises:
            return {"error": {"code": reply.code, "message": reply.message}}
        function = self.find(tool)
        failure = ToolError(reply.message)
        failure.tool, failure.code = tool, reply.code
        failure.type = data.type if (data := jsonrpc.failure_data(reply)) else None
        if not schemas.fits(function.schema, args):
            failure.add_note(f"Call it as {function.usage()}.")
        raise failure

    def note_unawaited(self, coroutine: "types.CoroutineType[Any, Any, Any]") -> None:
        """Record a coroutine of the program's own that was freed without being awaited."""
        self.unawaited[object()] = (coroutine.__name__, self.current_line())

    def current_line(self) -> int | None:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_filename != self.filename:
            frame = frame.f_back
        return frame.f_lineno if frame else None


def _is_http(tool: str) -> bool:
    return tool == HTTP_TOOL and network.JOB.has_http


class ToolFunction:
    # The function through which a program calls one tool. Its `__doc__` is the description.
    #
    # These are slots because `functools.wraps` copies `__dict__`, to a wrapper that may be saved.
    __slots__ = ("__dict__", "__weakref__", "_spec", "_toolbox")

    def __init__(self, toolbox: Toolbox, spec: ToolSpec) -> None:
        self._toolbox = toolbox
        self.__name__ = self.__qualname__ = names.identifier(spec.name)
        self.__module__ = "__main__"
        self.follow(spec)

    def follow(self, spec: ToolSpec | _UndecodedSpec) -> None:
        self._spec, self.__doc__ = spec, spec.description

    @property
    def spec(self) -> ToolSpec:
        spec = self._spec
        if isinstance(spec, _UndecodedSpec):
            spec = self._spec = msgspec.json.decode(jsonrpc.encode(spec), type=ToolSpec)
        return spec

    @property
    def schema(self) -> schemas.Schema:
        return self.spec.input_schema or {}

    @property
    def output_schema(self) -> schemas.Schema | None:
        return self.spec.output_schema

    def __repr__(self) -> str:
        return f"<tool {self.usage()}>"

    def __deepcopy__(self, _: object) -> "ToolFunction":
        return self

    @property
    def __signature__(self) -> inspect.Signature:
        return schemas.signature(self.schema)

    def usage(self) -> str:
        return f"{self.__name__}{self.__signature__}"

    def __call__(self, /, *positional: object, **keywords: object) -> Any:
        try:
            args = schemas.bind(self.schema, positional, keywords)
        except TypeError as error:
            raise TypeError(f"{self.__name__}() {error}. Call it as {self.usage()}.") from None
        return self._toolbox.invoke(self.spec.name, args)


# Python's own messages use this name, as in "'Tool' object is not subscriptable".
ToolFunction.__name__ = ToolFunction.__qualname__ = "Tool"


class UnawaitedToolCall(Coroutine[Any, Any, Any]):
    """A coroutine that names the missing `await` wherever it is taken for the tool's result."""

    def __init__(
        self,
        toolbox: Toolbox,
        tool: str,
        start: Callable[[], Coroutine[Any, Any, Any]],
        block: Callable[[], Any],
    ) -> None:
        self.__name__ = self.__qualname__ = tool
        self._toolbox, self._start, self._block = toolbox, start, block
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        toolbox.unawaited[start] = (tool, toolbox.current_line())

    def _started(self) -> Coroutine[Any, Any, Any]:
        if self._coroutine is None:
            self._toolbox.unawaited.pop(self._start, None)
            self._coroutine = self._start()
        return self._coroutine

    def __await__(self) -> Generator[Any, None, Any]:
        return self._started().__await__()

    def send(self, value: Any, /) -> Any:
        return self._started().send(value)

    def throw(self, *error: Any) -> Any:
        return self._started().throw(*error)

    def close(self) -> None:
        self._started().close()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `inspect.iscoroutine`.
        return types.CoroutineType

    def __repr__(self) -> str:
        return f"<call of {self.__name__}, which needs `await`>"

    def _advice(self) -> str:
        return f"the call of {self.__name__} is used as a value. {NEEDS_AWAIT}"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(self._advice())

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._advice())

    def __bool__(self) -> bool:
        caller = sys._getframe(1).f_globals.get("__name__")
        return caller == "asyncio.base_tasks" or self._refuse()  # A task's repr asks.

    def __eq__(self, other: object) -> bool:
        return self is other if inspect.isawaitable(other) else self._refuse()

    __hash__ = object.__hash__


def value_of(result: object) -> object:
    """Return a call's result as it is, or make the tool call that it stands for."""
    if type(result) is not UnawaitedToolCall or result._coroutine:
        return result
    result.close()
    return result._block()


_OPERATORS = "add sub mul truediv floordiv mod pow and or"
_USES = "getitem setitem iter len contains str format int float index round abs neg lt le gt ge"
for _name in (*_USES.split(), *_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split())):
    setattr(UnawaitedToolCall, f"__{_name}__", UnawaitedToolCall._refuse)
