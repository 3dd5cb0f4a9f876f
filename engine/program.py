"""One program as `__main__`, from its first statement to what Python does at exit."""

import asyncio
import contextlib
import gc
import inspect
import sys
import threading
import warnings
from collections.abc import Coroutine
from types import CoroutineType, ModuleType
from typing import Any, TypeGuard

from engine import policy, source, tmp
from engine.source import Source
from engine.tools import Tool, Toolbox, ToolError
from jsonrpc import Job

SCRIPT = "program.py"  # No such file exists, but programs ask for `__file__` and `sys.argv[0]`.


class Program:
    def __init__(self, job: Job, toolbox: Toolbox, workspace: str) -> None:
        self.text = source.tidy(job.code)
        self._last_line: int | None = None
        self._job, self._toolbox = job, toolbox
        self._may_call_tools = bool(toolbox.functions) or "call_tool" in self.text
        self._results: list[object] = []
        provided = {**toolbox.functions, "call_tool": toolbox.call_tool}
        builtins = policy.builtins_for(job.policy, list(toolbox.functions))
        # Tools are builtins too, so that `del` brings back one that a variable has hidden.
        vars(builtins).update({source.RESULT: self._results, "ToolError": ToolError}, **provided)
        main = sys.modules["__main__"] = ModuleType("__main__")
        self.namespace = vars(main)
        self.namespace.update(provided, __builtins__=builtins, __file__=f"{workspace}/{SCRIPT}")
        self._call_tool = provided["call_tool"]
        policy.refuse_processes(job.policy != "full")
        tmp.enter(workspace if job.policy != "full" else None)

    def run(self, filename: str) -> object:
        """Return the program's value, or raise what it raised."""
        toolbox, style = self._toolbox, self._job.tool_style
        source.publish(filename, self.text)
        source.publish(self.namespace["__file__"], self.text)
        tree = source.parse(self.text, filename)
        self._last_line = tree.body[-1].lineno if tree.body else None
        toolbox.asynchronous = style == "async" or (
            style == "auto"
            and source.is_asynchronous(tree, self.text, [*toolbox.functions, "call_tool"])
        )
        toolbox.filename = filename
        toolbox.sources[filename] = Source(self.text, toolbox.asynchronous)
        if self._may_call_tools:
            vars(warnings)["_warn_unawaited_coroutine"] = toolbox.note_unawaited
        code = source.build(tree, filename)
        try:
            started = eval(code, self.namespace)
            if code.co_flags & inspect.CO_COROUTINE:
                _run_top_level(started)
        except SystemExit as exit:
            if exit.code is not None and not (isinstance(exit.code, int) and exit.code == 0):
                raise
        if threading.active_count() > 1:
            vars(threading)["_shutdown"]()  # Ends idle pools, and joins the other threads.
        value = self._results[-1] if self._results else None
        self._results.clear()
        return value

    def unawaited(self, value: object) -> list[tuple[str, int | None]]:
        """Return the name and line of each call that still waits for its `await`, and end it."""
        calls = list(self._toolbox.unawaited.values())
        if _never_started(value):  # A bare `main()`.
            calls.append((value.__name__, self._last_line))
            value.close()
        if self._may_call_tools and "async def" in self.text:
            for each in [each for each in gc.get_objects() if type(each) is CoroutineType]:
                if _never_started(each) and each.cr_code.co_filename == self._toolbox.filename:
                    calls.append((each.__name__, each.cr_code.co_firstlineno))
                    each.close()
        return calls

    def variables(self) -> list[str]:
        """Return the names that the program, its inputs or its state have bound."""
        return [
            name
            for name, value in list(self.namespace.items())
            if isinstance(name, str)
            and not (name.startswith("__") and name.endswith("__"))
            and not (type(value) is Tool and value is self._toolbox.functions.get(name))
            and not (name == "call_tool" and value is self._call_tool)
        ]

    def exit(self) -> None:
        """Run the finalisers of variables that nothing can use any more."""
        if not self._job.keep_state and threading.active_count() == 1:
            for name in self.variables():
                if hasattr(type(self.namespace.get(name)), "__del__"):
                    del self.namespace[name]
            if "__del__" in self.text:
                _finalise_own_objects()


def _never_started(value: object) -> "TypeGuard[CoroutineType[Any, Any, Any]]":
    return type(value) is CoroutineType and inspect.getcoroutinestate(value) == inspect.CORO_CREATED


def _finalise_own_objects() -> None:
    """Reach those inside containers, without the time that freeing every variable would take."""
    gc.collect()
    for each in gc.get_objects():
        if type(each).__module__ == "__main__" and hasattr(type(each), "__del__"):
            with contextlib.suppress(BaseException):
                each.__del__()


def _run_top_level(program: Coroutine[Any, Any, Any]) -> None:
    """Run a program that has top-level `await`, and let it call `asyncio.run` as well."""
    run = asyncio.run

    def run_nested(main: Any, **options: Any) -> Any:
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            return run(main, **options)
        finally:
            asyncio._set_running_loop(outer)

    run_nested.__module__, run_nested.__qualname__ = "asyncio", "run"  # Its name in state.
    vars(asyncio)["run"] = run_nested
    run(program)
