"""The global generators of `random` and numpy in a pausable run.

Each takes a new seed from every segment, so that it repeats up to a pause and is fresh after it.
One that a program has seeded is left alone, and a session records where its earlier steps left it.
"""

import random
import sys
import tempfile
import uuid
from collections.abc import Callable
from typing import Any

from engine.replay.recording import Recording

Derive = Callable[[str, int], bytes]

RANDOM, NUMPY = "random", "numpy.random"
seeded: set[str] = set()  # By the programs of this process.

_SEED_BYTES = 32
_MULTICAST_BIT = 1 << 40  # RFC 9562 has it mark a node that is no network card's.
_global: Any = vars(random)["_inst"]


class Generators:
    def __init__(self, recording: Recording, derive: Derive) -> None:
        self._recording, self._derive = recording, derive
        self._starts = dict(recording.start)  # Until each has been put in place.

    def begin(self, *, is_first_attempt: bool) -> None:
        """Call this in the first segment."""
        if is_first_attempt:
            if RANDOM in seeded:
                self._recording.add_start(RANDOM, _global.getstate())
            if NUMPY in seeded and (numpy := sys.modules.get(NUMPY)):
                name, key, *rest = numpy.get_state()
                self._recording.add_start(NUMPY, [name, key.tolist(), *rest])
            else:
                seeded.discard(NUMPY)
        else:
            seeded.clear()
            seeded.update(self._starts.keys() & {RANDOM, NUMPY})
            if state := self._starts.get(RANDOM):
                _global.setstate((state[0], tuple(state[1]), state[2]))
        vars(tempfile)["_name_sequence"] = None
        node = int.from_bytes(self._derive("node", 6)) | _MULTICAST_BIT
        vars(uuid).update(_node=node, _generate_time_safe=None, _last_timestamp=None)

    def reseed(self) -> None:
        if RANDOM not in seeded:
            _global.seed(int.from_bytes(self._derive(RANDOM, _SEED_BYTES)))
            seeded.discard(RANDOM)
        numpy = sys.modules.get(NUMPY)
        if hasattr(numpy, "MT19937"):  # Otherwise a thread is importing it.
            self.reseed_numpy(numpy)

    def reseed_numpy(self, numpy: Any) -> None:
        if state := self._starts.pop(NUMPY, None):
            numpy.set_state(tuple(state))
        elif NUMPY not in seeded:
            numpy.set_state(numpy.MT19937(int.from_bytes(self._derive(NUMPY, _SEED_BYTES))).state)
            seeded.discard(NUMPY)
