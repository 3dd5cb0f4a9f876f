"""Patches that connect the interpreter to the engine: streams, builtins, hooks and asyncio."""

import _signal  # type: ignore[import-not-found]
import asyncio
import builtins
import sys
import threading
import warnings
from collections.abc import Callable
from types import CoroutineType, ModuleType
from typing import Any

from engine import pristine
from engine.compat.moments import JobStart, ProgramStart, ZygoteStart
from engine.language import errors, source
from engine.output import Streams
from engine.stdin import STDIN
from engine.tools.functions import ToolError

_UNAWAITED_HOOK = "_warn_unawaited_coroutine"  # The interpreter looks it up in `warnings`.
_warn_unawaited = vars(warnings)[_UNAWAITED_HOOK]
_asyncio_run: Callable[..., Any]  # What `_run_nested` has replaced.


def set_argv(_: ZygoteStart) -> None:
    sys.argv[:] = [source.SCRIPT]


def open_stdin(_: ZygoteStart) -> None:
    STDIN.open()


def add_tool_error(_: ZygoteStart) -> None:
    vars(builtins)["ToolError"] = ToolError


def report_thread_errors(_: ZygoteStart) -> None:
    threading.excepthook = errors.report_thread


def report_position_on_sigterm(_: str) -> None:
    # `signal.signal` is this call between conversions of enums, which cost a fork many page faults.
    _signal.signal(_signal.SIGTERM, errors.report_position)


def replace_streams(streams: Streams) -> None:
    stdout, stderr, _ = streams
    vars(sys).update(stdout=stdout, __stdout__=stdout, stderr=stderr, __stderr__=stderr)


class _MirroredBuiltins(ModuleType):
    """The class of the real `builtins`. It repeats each change in the program's own copy.

    These methods use no builtin, since any may have been replaced.
    """

    copy: dict[str, Any]

    def __setattr__(self, name: str, value: object) -> None:
        _remember_builtin(self, name)
        ModuleType.__setattr__(self, name, value)
        if name != "__class__":
            _MirroredBuiltins.copy[name] = value

    def __delattr__(self, name: str) -> None:
        _remember_builtin(self, name)
        ModuleType.__delattr__(self, name)
        _MirroredBuiltins.copy.pop(name, None)


def _remember_builtin(module: ModuleType, name: str) -> None:
    if name in module.__dict__:
        pristine.replaced_builtins.setdefault(name, module.__dict__[name])


def mirror_builtins(start: JobStart) -> None:
    _MirroredBuiltins.copy = vars(start.builtins)
    builtins.__class__ = _MirroredBuiltins


def stop_mirroring_builtins() -> None:
    builtins.__class__ = ModuleType


def catch_unawaited_coroutines(start: ProgramStart) -> None:
    """Report the program's own coroutines to the engine. A library's still get Python's warning."""
    if (report := start.on_unawaited) is None:
        return

    def hook(coroutine: "CoroutineType[Any, Any, Any]") -> None:
        own = coroutine.cr_code.co_filename.startswith(source.FILENAME_PREFIX)
        (report if own else _warn_unawaited)(coroutine)

    vars(warnings)[_UNAWAITED_HOOK] = hook


def restore_unawaited_warning() -> None:
    vars(warnings)[_UNAWAITED_HOOK] = _warn_unawaited


def allow_nested_asyncio_run(start: ProgramStart) -> None:
    global _asyncio_run  # noqa: PLW0603 - Read only now, since a preloaded module may wrap it.
    if start.has_top_level_await and asyncio.run is not _run_nested:
        _asyncio_run = asyncio.run
        vars(asyncio)["run"] = _run_nested


def _run_nested(main: Any, **options: Any) -> Any:
    """Run a new event loop to its end, while this thread's current loop and task stand still."""
    loop = asyncio._get_running_loop()
    if loop is None:
        return _asyncio_run(main, **options)
    # Since 3.14 the current task belongs to the thread, not the loop, and no other task can start
    # until it has been left.
    if task := asyncio.current_task(loop):
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        return _asyncio_run(main, **options)
    finally:
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(loop, task)


_run_nested.__module__, _run_nested.__qualname__ = "asyncio", "run"  # Its name in saved state.
