"""Has a patch take effect only while the job may use HTTP."""

import functools
from collections.abc import Callable
from typing import Any

from engine.compat.moments import JobStart
from engine.compat.native import Function
from engine.language.network import JOB
from engine.tools.http import HTTP


def use_calls(start: JobStart) -> None:
    HTTP.calls = start.calls


def with_http(owner: Any, name: str) -> Callable[[Function], None]:
    """Replace an attribute with the decorated function, which is given the original first."""

    def replace(function: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*arguments: Any, **options: Any) -> Any:
            if JOB.has_http:
                return function(original, *arguments, **options)
            return original(*arguments, **options)

        setattr(owner, name, replacement)

    return replace
