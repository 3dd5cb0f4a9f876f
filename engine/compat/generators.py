"""Gives each executor random generators of its own, in place of those that the preload made.

A generator whose seed looks as if it was written down is meant to repeat, and is left alone.
OpenSSL needs nothing here: it notices that an executor's pid is not the zygote's.
"""

import contextlib
import functools
import gc
import random
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

_MAX_FIXED_SEED = 2**96  # numpy draws 128 bits where it is given no seed.
_CLOCK_UNITS = (1, 10**3, 10**6, 10**9)  # In a second.
_RECENT_S = 3600

_Reseed = Callable[[], object]
_reseeds: list[_Reseed] = []


def find_after_preload(undo: contextlib.ExitStack) -> None:
    """A `random.Random` does not remember its seed, so watch what each is given."""
    seed = random.Random.seed
    unfixed: weakref.WeakValueDictionary[int, random.Random] = weakref.WeakValueDictionary()

    @functools.wraps(seed)
    def watched_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, a, version)
        if _is_fixed(a):
            unfixed.pop(id(self), None)
        else:
            unfixed[id(self)] = self

    def find() -> None:
        random.Random.seed = seed  # type: ignore[method-assign]
        _reseeds.extend(functools.partial(seed, generator) for generator in unfixed.values())
        _reseeds.extend(_numpy_generators())

    random.Random.seed = watched_seed  # type: ignore[method-assign]
    undo.callback(find)


def reseed(_: str) -> None:
    for function in _reseeds:
        function()


def _is_fixed(seed: object) -> bool:
    """Text and numbers are, unless the number is huge or was read from the clock."""
    if isinstance(seed, int | float) and abs(seed) < _MAX_FIXED_SEED:
        return not any(abs(time.time() * n - seed) < _RECENT_S * n for n in _CLOCK_UNITS)
    return isinstance(seed, str) or (isinstance(seed, list | tuple) and all(map(_is_fixed, seed)))


def _numpy_generators() -> Iterator[_Reseed]:
    """Seed sequences come first, since the others take their new state from them."""
    if (module := sys.modules.get("numpy.random")) is None:
        return
    kinds = (module.SeedSequence, module.BitGenerator, module.RandomState)
    objects = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    sequences, bit_generators, legacy = ([o for o in objects if isinstance(o, k)] for k in kinds)

    def is_random(sequence: Any) -> bool:
        return isinstance(sequence, module.SeedSequence) and not _is_fixed(sequence.entropy)

    def renew(sequence: Any) -> None:
        sequence.__init__(spawn_key=sequence.spawn_key, pool_size=sequence.pool_size)

    def restart(bits: Any) -> None:
        bits.state = type(bits)(bits._seed_seq).state

    def forget_cached_normal(state: Any) -> None:
        state.set_state(state._bit_generator.state)

    yield from (functools.partial(renew, each) for each in sequences if is_random(each))
    for each in bit_generators:
        if is_random(each._seed_seq):
            yield functools.partial(restart, each)
    for each in legacy:
        if is_random(each._bit_generator._seed_seq):
            yield functools.partial(forget_cached_normal, each)
