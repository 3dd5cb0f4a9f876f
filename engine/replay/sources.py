"""The clocks and the entropy of a pausable run.

Each is kept apart by strand and by site: the program's line, and the module that asks. So a library
that reads them more often in one attempt, as when it has to be imported, disturbs nothing else.
"""

import collections
import hashlib
import sys
import time
from types import FrameType

from engine import originals
from engine.language.source import FILENAME_PREFIX
from engine.link import Link
from engine.replay.recording import TICK, Recording, Segment
from engine.replay.turns import Strand

_EXACT_READINGS = 1000  # At one site. After that, a loop must not fill the recording.
_TICK_NS = 1000
_MAX_LAG_NS = 1_000_000
_OWN_MODULES = ("engine.replay.", "engine.compat.")


class _Monotonic:
    """The process's monotonic clock, which after a replay goes on from where the run was paused."""

    offset_ns = 0

    def now_ns(self) -> int:
        return originals.clock_gettime_ns(time.CLOCK_MONOTONIC) + self.offset_ns

    def set(self, now_ns: int) -> None:
        self.offset_ns += now_ns - self.now_ns()


MONOTONIC = _Monotonic()


def real_ns(clock: int) -> int:
    if clock == time.CLOCK_MONOTONIC:
        return MONOTONIC.now_ns()
    return originals.clock_gettime_ns(clock)


class Sources:
    def __init__(self, link: Link, recording: Recording) -> None:
        self._lock, self._recording = link.lock, recording
        self._segment = Segment("")
        self._uses: collections.Counter[str] = collections.Counter()  # By site, in this segment.
        self._last_ns: dict[tuple[str, int], int] = {}  # By strand and clock.
        self._latest_monotonic_ns = recording.monotonic_ns
        if recording.monotonic_ns:
            MONOTONIC.set(recording.monotonic_ns)

    def begin(self, segment: Segment) -> None:
        self._segment = segment
        self._uses.clear()

    def resume_clock(self) -> None:
        """Leave out the time that the replay has taken."""
        if self._recording.monotonic_ns:
            MONOTONIC.set(self._latest_monotonic_ns)

    def read_clock(self, strand: Strand, clock: int) -> int:
        site = f"{clock} {_site(strand)}"
        with self._lock:
            last_ns = self._last_ns.get((strand.name, clock), 0)
            self._uses[site] += 1
            if (reading := self._segment.next_reading(site)) is None:
                reading = real_ns(clock)
                if clock == time.CLOCK_MONOTONIC:
                    self._latest_monotonic_ns = reading
                is_close = _TICK_NS <= reading - last_ns <= _MAX_LAG_NS
                if is_close and self._uses[site] > _EXACT_READINGS:
                    reading = TICK
                self._recording.add_reading(site, reading)
            now_ns = last_ns + _TICK_NS if reading == TICK else reading
            self._last_ns[strand.name, clock] = now_ns
            return now_ns

    def draw(self, strand: Strand, size: int) -> bytes:
        site = _site(strand)
        with self._lock:
            self._uses[site] += 1
            purpose = f"{self._uses[site]} {site}"
        return self.derive(purpose, size)

    def derive(self, purpose: str, size: int) -> bytes:
        text = f"{self._segment.seed} {purpose}"
        return hashlib.shake_256(text.encode(errors="replace")).digest(size)


def _site(strand: Strand) -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and _module_of(frame).startswith(_OWN_MODULES):
        frame = frame.f_back
    asker = _module_of(frame) if frame else ""
    while frame:
        if frame.f_code.co_filename.startswith(FILENAME_PREFIX):
            return f"{strand.name} {frame.f_lineno} {asker}"
        if frame.f_code.co_name == "<module>" and (module := _module_of(frame)) != "__main__":
            return f"import {module} {asker}"
        frame = frame.f_back
    return f"{strand.name} {asker}"


def _module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if type(name) is str else ""
