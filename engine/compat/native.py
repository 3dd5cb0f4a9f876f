"""Replaces functions that are written in C, in place, so that every name for one is affected.

A module that has done `from time import time`, or a variable in saved state, cannot be reached in
any other way. The layouts are those of CPython's `methodobject.h`.
"""

import ctypes
import gc
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

from engine import c_api

Function = Callable[..., Any]

_METH_VARARGS_AND_KEYWORDS = 0x0001 | 0x0002
_kept: list[object] = []  # The patched functions point into these.


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_void_p),
    )


class _FunctionObject(ctypes.Structure):
    _fields_ = (
        ("header", ctypes.c_char * object.__basicsize__),
        ("definition", ctypes.c_void_p),
        ("self", ctypes.c_void_p),
        ("module", ctypes.c_void_p),
        ("weak_references", ctypes.c_void_p),
        ("vectorcall", ctypes.c_void_p),
    )


def replace_function(function: Function, make: Callable[[Function], Function]) -> Function:
    """Have a module's built-in function call `make(original)` instead. Return the original.

    It becomes `PyObject_Call`, with the replacement as its `self`. That is made a module, so that
    the function is still shown and pickled by its name.
    """
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    if type(function) is not BuiltinFunctionType:  # A session's earlier step has replaced it.
        return function
    fields = _FunctionObject.from_address(id(function))
    if ctypes.sizeof(fields) != type(function).__basicsize__ or fields.self != id(
        function.__self__
    ):
        raise RuntimeError("this Python's built-in functions have a layout that is not known")
    new_function = c_api.function("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)
    original: Function = new_function(fields.definition, fields.self, fields.module)
    kind = type("module", (ModuleType,), {"__call__": staticmethod(make(original))})
    target, old = kind(function.__module__), _MethodDef.from_address(fields.definition)
    call = ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p).value
    definition = _MethodDef(old.name, call, _METH_VARARGS_AND_KEYWORDS, old.doc)
    c_api.function("Py_IncRef", None, ctypes.py_object)(target)
    _kept.append(definition)
    changes = ctypes.addressof(definition), id(target), None
    fields.definition, fields.self, fields.vectorcall = changes  # No other thread runs in between.
    return original


def replace_class_method(kind: type, name: str, replacement: Function) -> None:
    """Replace a class method of a built-in type, which `setattr` refuses to do."""
    (attributes,) = gc.get_referents(kind.__dict__)
    _kept.append(attributes[name])
    attributes[name] = _ClassMethod(name, replacement)
    c_api.function("PyType_Modified", None, ctypes.py_object)(kind)


class _ClassMethod:
    """Unlike `classmethod`, once bound it is pickled as a built-in method is."""

    def __init__(self, name: str, function: Function, owner: type | None = None) -> None:
        self.__name__, self._function, self._owner = name, function, owner
        self.__qualname__ = f"{owner.__qualname__}.{name}" if owner else name

    def __eq__(self, other: object) -> bool:
        return type(other) is _ClassMethod and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self.__qualname__)

    def __get__(self, instance: object, owner: type) -> "_ClassMethod":
        return self if self._owner else _ClassMethod(self.__name__, self._function, owner)

    def __call__(self, /, *arguments: object, **options: object) -> Any:
        return self._function(self._owner, *arguments, **options)

    def __reduce__(self) -> tuple[Function, tuple[object, str]]:
        return getattr, (self._owner, self.__name__)
