"""Patches through which a pausable run reads clocks, entropy and folders.

They stay for the life of the process, and change nothing for a thread that is not being recorded.
"""

import _random
import datetime
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Self

from engine import originals
from engine.compat import native
from engine.compat.moments import PausableStart
from engine.compat.native import Function
from engine.replay import attempt, generators, sources

_CLOCKS = {
    "time": time.CLOCK_REALTIME,
    "monotonic": time.CLOCK_MONOTONIC,
    "perf_counter": time.CLOCK_MONOTONIC,
}


def _now_ns(clock: int) -> int:
    if recorded := attempt.current():
        return recorded[0].sources.read_clock(recorded[1], clock)
    return sources.real_ns(clock)


def _now_s() -> float:
    return _now_ns(time.CLOCK_REALTIME) // 1000 / 1e6


def record_clocks(_: PausableStart) -> None:
    def replace(name: str, make: Callable[[Function], Function]) -> None:
        original = native.replace_function(getattr(time, name), make)
        if hasattr(originals, name):
            setattr(originals, name, original)

    def replace_clock(name: str, clock: int) -> None:
        replace(name, lambda _: lambda: _now_ns(clock) / 1e9)
        replace(f"{name}_ns", lambda _: lambda: _now_ns(clock))

    def of_seconds(original: Function) -> Function:
        return lambda seconds=None, /: original(_now_s() if seconds is None else seconds)

    def asctime(original: Function) -> Function:
        return lambda *moment: original(*moment or [time.localtime()])

    def strftime(original: Function) -> Function:
        return lambda format, /, *moment: original(format, *moment or [time.localtime()])

    def gettime(original: Function) -> Function:
        return lambda it, /: _now_ns(it) / 1e9 if it in _CLOCKS.values() else original(it)

    def gettime_ns(original: Function) -> Function:
        originals.clock_gettime_ns = original  # At once, since the replacement calls it.
        return lambda it, /: _now_ns(it) if it in _CLOCKS.values() else original(it)

    replace("clock_gettime_ns", gettime_ns)
    replace("clock_gettime", gettime)
    for name, clock in _CLOCKS.items():
        replace_clock(name, clock)
    for name in ("gmtime", "localtime", "ctime"):
        replace(name, of_seconds)
    replace("asctime", asctime)
    replace("strftime", strftime)


def record_dates(_: PausableStart) -> None:
    def now(kind: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.datetime:
        return kind.fromtimestamp(_now_s(), tz)

    def utcnow(kind: type[datetime.datetime]) -> datetime.datetime:
        return now(kind, datetime.UTC).replace(tzinfo=None)

    native.replace_class_method(datetime.datetime, "now", now)
    native.replace_class_method(datetime.datetime, "utcnow", utcnow)
    native.replace_class_method(datetime.date, "today", lambda kind: kind.fromtimestamp(_now_s()))


def derive_entropy(_: PausableStart) -> None:
    def make(original: Function) -> Function:
        def draw(size: int, *flags: int, **options: int) -> Any:
            if (recorded := attempt.current()) and isinstance(size, int) and size > 0:
                return recorded[0].sources.draw(recorded[1], size)
            return original(size, *flags, **options)

        return draw

    originals.urandom = native.replace_function(os.urandom, make)
    native.replace_function(os.getrandom, make)


def watch_random(start: PausableStart) -> None:
    """Without a seed, the C code would ask the kernel itself."""
    seed, setstate = _random.Random.seed, _random.Random.setstate
    shared = vars(sys.modules["random"])["_inst"]
    if start.may_have_seeded:
        generators.seeded.update([generators.RANDOM, generators.NUMPY])

    def watched_seed(self: _random.Random, n: object = None, /) -> None:
        if self is shared:
            (generators.seeded.discard if n is None else generators.seeded.add)(generators.RANDOM)
        seed(self, int.from_bytes(os.urandom(32)) if n is None else n)

    def watched_setstate(self: _random.Random, state: Any, /) -> None:
        if self is shared:
            generators.seeded.add(generators.RANDOM)
        setstate(self, state)

    _random.Random.seed = watched_seed  # type: ignore[method-assign]
    _random.Random.setstate = watched_setstate  # type: ignore[method-assign]
    _process.is_watching = True
    if numpy := sys.modules.get(generators.NUMPY):
        watch_numpy(numpy)


class _Process:
    is_watching = False


_process = _Process()


def watch_numpy(numpy: ModuleType) -> None:
    if not _process.is_watching:
        return

    def watch(original: Function) -> Function:
        @functools.wraps(original)
        def watched(*arguments: object, **options: object) -> Any:
            generators.seeded.add(generators.NUMPY)
            return original(*arguments, **options)

        watched.__module__, watched.__qualname__ = numpy.__name__, original.__name__
        return watched

    vars(numpy).update(seed=watch(numpy.seed), set_state=watch(numpy.set_state))
    if current := attempt.under_way():
        current.generators.reseed_numpy(numpy)


def sort_folders(_: PausableStart) -> None:
    def listdir(original: Function) -> Function:
        def sorted_listdir(*path: object, **options: object) -> Any:
            names = original(*path, **options)
            return sorted(names) if attempt.under_way() else names

        return sorted_listdir

    def scandir(original: Function) -> Function:
        def sorted_scandir(*path: object, **options: object) -> Any:
            entries = original(*path, **options)
            return _SortedEntries(entries) if attempt.under_way() else entries

        return sorted_scandir

    for name, make in ("listdir", listdir), ("scandir", scandir):
        function = getattr(originals, name)
        setattr(originals, name, native.replace_function(function, make))
        os.supports_fd.add(function)  # Its hash has changed.


class _SortedEntries:
    def __init__(self, entries: Any) -> None:
        with entries:
            self._left: Iterator[object] = iter(sorted(entries, key=lambda entry: entry.name))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> object:
        return next(self._left)

    def close(self) -> None:
        self._left = iter(())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
