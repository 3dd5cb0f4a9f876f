"""Run the Python that a model wrote in a jail, from which it can call your tools.

The names below are imported on first use. Executors import this package too, for `_shared`, and the
container image holds nothing else of it.
"""

import importlib
from typing import TYPE_CHECKING

from toolcell._shared import __version__ as __version__

__all__ = [
    "AsyncSandbox",
    "AsyncSession",
    "Call",
    "Defer",
    "Http",
    "Result",
    "RunError",
    "Sandbox",
    "Session",
    "Tool",
    "ToolcellError",
    "Usage",
    "current_call",
]

if TYPE_CHECKING:
    from toolcell._errors import Defer, ToolcellError
    from toolcell._http.options import Http
    from toolcell._result import Call, Result, RunError, Usage
    from toolcell._sandbox import AsyncSandbox, Sandbox
    from toolcell._session import AsyncSession, Session
    from toolcell._tools.context import current_call
    from toolcell._tools.tool import Tool
else:
    _MODULE_OF = {
        "AsyncSandbox": "_sandbox",
        "AsyncSession": "_session",
        "Call": "_result",
        "Defer": "_errors",
        "Http": "_http.options",
        "Result": "_result",
        "RunError": "_result",
        "Sandbox": "_sandbox",
        "Session": "_session",
        "Tool": "_tools.tool",
        "ToolcellError": "_errors",
        "Usage": "_result",
        "current_call": "_tools.context",
    }

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'toolcell' has no attribute {name!r}")
        return getattr(importlib.import_module(f"toolcell.{_MODULE_OF[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
