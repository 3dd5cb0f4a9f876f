"""What an attempt at a run learns from earlier attempts, and what it adds for later ones.

A recording is lines of JSON, each a `_Piece`. The client keeps them. A piece is sent before each
tool call, so that the recording explains every call that was made, however the run ends.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

import jsonrpc
from engine.link import Link
from toolcell._shared.decoding import DECODE_ERRORS

TICK = 0  # A reading of the clock that is a microsecond after the strand's last one.
_FLUSH_ITEMS = 4096
_MAX_JSON_BYTES_PER_CHAR = 8  # Six for an escape, and room for the envelope.
_IDS_PER_MESSAGE = 64


class Turn(NamedTuple):
    strand: str
    was_ready: bool  # Otherwise its wait timed out.
    was_taken: bool  # From a strand that had not given it up.


class _Piece(Struct, omit_defaults=True):
    seed: str = ""  # Starts a segment. Earlier turns from `first_turn` on are void.
    first_turn: int = 0
    turns: list[tuple[Turn, int]] = []  # Each with how often it occurs in a row.
    readings: dict[str, list[int]] = {}  # By site: nanoseconds, or -N for N ticks.
    calls: list[str] = []  # The names of those that were sent.
    monotonic_ns: int = 0
    start: dict[str, Any] = {}  # What a session's earlier steps had left, and its save lacks.


@dataclasses.dataclass
class Segment:
    """The part of the run that one attempt was the first to reach."""

    seed: str
    readings: dict[str, collections.deque[int]] = dataclasses.field(default_factory=dict)

    def next_reading(self, site: str) -> int | None:
        if not (left := self.readings.get(site)):
            return None
        if left[0] < -1:
            left[0] += 1
            return TICK
        return max(left.popleft(), TICK)


class Recording:
    """Call its methods with the link's lock held."""

    def __init__(
        self, data: bytes | bytearray, link: Link, monotonic_ns: Callable[[], int]
    ) -> None:
        self.turns: collections.deque[tuple[Turn, int]] = collections.deque()
        self.segments: dict[int, Segment] = {}  # By the number of the first turn.
        self.calls: set[str] = set()
        self.start: dict[str, Any] = {}
        self.monotonic_ns = self._turn_count = 0
        for line in data.splitlines():
            with contextlib.suppress(*DECODE_ERRORS):  # It was cut off, and so led to no call.
                self._load(msgspec.json.decode(line, type=_Piece))
        self._link, self._now = link, monotonic_ns
        self._piece, self._items = _Piece(), 0
        self._room = link.sizes.value_bytes // 2 - len(data)

    def _load(self, piece: _Piece) -> None:
        if piece.seed:
            while self._turn_count > piece.first_turn:
                turn, count = self.turns.pop()
                self._turn_count -= count
                if (kept := piece.first_turn - self._turn_count) > 0:
                    self.turns.append((turn, kept))
                    self._turn_count += kept
            self.segments = {n: it for n, it in self.segments.items() if n < piece.first_turn}
            self.segments[piece.first_turn] = Segment(piece.seed)
        self.turns += piece.turns
        self._turn_count += sum(count for _, count in piece.turns)
        for site, readings in piece.readings.items():
            segment = self.segments[max(self.segments)]
            segment.readings.setdefault(site, collections.deque()).extend(readings)
        self.calls.update(piece.calls)
        self.start |= piece.start
        self.monotonic_ns = piece.monotonic_ns

    def take_turn(self) -> None:
        turn, count = self.turns.popleft()
        if count > 1:
            self.turns.appendleft((turn, count - 1))

    def add_segment(self, first_turn: int, seed: str) -> Segment:
        self.flush()
        self._piece.seed, self._piece.first_turn = seed, first_turn
        return Segment(seed)

    def add_start(self, name: str, value: object) -> None:
        self._piece.start[name] = value

    def add_turn(self, turn: Turn) -> None:
        turns = self._piece.turns
        if turns and turns[-1][0] == turn:
            turns[-1] = turn, turns[-1][1] + 1
        else:
            turns.append((turn, 1))
            self._count_item()

    def add_reading(self, site: str, reading: int) -> None:
        readings = self._piece.readings.setdefault(site, [])
        if reading == TICK and readings and readings[-1] < 0:
            readings[-1] -= 1
        else:
            readings.append(reading or -1)
            self._count_item()

    def add_call(self, name: str) -> None:
        self._piece.calls.append(name)
        self.flush()

    def _count_item(self) -> None:
        self._items += 1
        if self._items >= _FLUSH_ITEMS:
            self.flush()

    def flush(self) -> None:
        piece, self._piece, self._items = self._piece, _Piece(), 0
        if piece == self._piece or self._room < 0:
            return
        piece.monotonic_ns = self._now()
        line = f"\n{jsonrpc.encode(piece).decode()}"  # The line before may have been cut off.
        step = self._link.sizes.message_bytes // _MAX_JSON_BYTES_PER_CHAR
        for start in range(0, len(line), step):
            self._send(jsonrpc.Record(line[start : start + step]))

    def report_abandoned(self, ids: Iterable[str]) -> None:
        left = list(ids)
        for start in range(0, len(left), _IDS_PER_MESSAGE):
            self._send(jsonrpc.Record(abandoned=tuple(left[start : start + _IDS_PER_MESSAGE])))

    def report_blocked(self) -> None:
        """The broker kills the process when it reads this."""
        self.flush()
        self._link.notify("record", jsonrpc.Record(blocked=True))

    def _send(self, record: jsonrpc.Record) -> None:
        if self._room >= 0:
            self._room -= self._link.notify("record", record)
            if self._room < 0:
                self._link.notify("record", jsonrpc.Record(full=True))
