"""The tool calls of a pausable run: in a replay, the same ones are sent, and held ones wait.

The client answers every call at once or runs its tool. If a call must wait for a person, or for the
replay to catch up, the answer is that it is held. Once the replay has, it is asked for again.
"""

import _thread
import dataclasses
import functools

from engine import originals
from engine.calls import CallQueue, QueuedCall, Reply
from engine.link import Link
from engine.replay.recording import Recording
from engine.replay.turns import Turns
from jsonrpc import Failure
from toolcell._shared.protocol import Code

_MAX_HOLD_S = 5  # After that a pause comes first, however many other calls there are to make.
_ENDED = Failure(message="The call was not made: the program has ended.")


@dataclasses.dataclass(eq=False)
class _Call:
    name: str
    program: QueuedCall  # As the program made it.
    is_async: bool
    is_replayed: bool
    sent: QueuedCall | None = None
    held_id: str | None = None


class RecordedCalls:
    def __init__(self, link: Link, queue: CallQueue, recording: Recording, turns: Turns) -> None:
        self.changed_at = originals.monotonic()
        self._link, self._queue, self._recording, self._turns = link, queue, recording, turns
        self._unrepeated = set(recording.calls)
        self._open: dict[QueuedCall, _Call] = {}  # Those that the program is waiting for.
        self._delayed: list[_Call] = []  # To be sent, or asked for again, after the replay.
        self._held: dict[_Call, float] = {}  # For the rest of this attempt, and since when.
        self._abandoned: list[str] = []

    @property
    def has_caught_up(self) -> bool:
        return not self._unrepeated and not self._turns.is_replaying

    @property
    def is_waiting(self) -> bool:
        return bool(self._open)

    @property
    def only_held_are_left(self) -> bool:
        return bool(self._held) and self._queue.is_empty and (self.is_draining or not self._delayed)

    @property
    def is_draining(self) -> bool:
        """Whether new calls are kept back, so that the run can pause."""
        since = next(iter(self._held.values()), None)
        return since is not None and originals.monotonic() - since > _MAX_HOLD_S

    def call(self, call: QueuedCall, done: _thread.LockType) -> bool:
        """Make a call and wait for it. Return False if this thread is not recorded."""
        if not self.submit(call, is_async=False):
            return False
        if not self._turns.wait(lambda: not done.locked()):
            self._link.wait(done)
        return True

    def submit(self, call: QueuedCall, *, is_async: bool = True) -> bool:
        with self._link.lock:
            if not (strand := self._turns.current()):
                return False
            strand.calls += 1
            name = f"{strand.name}:{strand.calls}"
            made = self._open[call] = _Call(name, call, is_async, name in self._recording.calls)
            if made.is_replayed or (self.has_caught_up and not self.is_draining):
                self._send(made, call.thread)
            else:
                self._delayed.append(made)
        return True

    def cancel(self, call: QueuedCall) -> None:
        with self._link.lock:
            if made := self._open.pop(call, None):
                if made.sent and made.name not in self._unrepeated:
                    made.sent.cancelled = True
                if made.held_id:
                    self._held.pop(made, None)
                    self._abandoned.append(made.held_id)

    def advance(self) -> None:
        """Call this whenever a turn or a call has ended."""
        if self._abandoned:
            abandoned, self._abandoned = self._abandoned, []
            self._recording.flush()  # A replay must reach the point at which they were cancelled.
            self._recording.report_abandoned(abandoned)
        if self._delayed and self.has_caught_up and not self.is_draining:
            delayed, self._delayed = self._delayed, []
            for made in delayed:
                if made.program in self._open:
                    self._send(made)

    def give_up_replay(self) -> None:
        """The client alone will judge whether the calls are the same."""
        self._unrepeated.clear()

    def stop(self) -> None:
        for made in [*self._held, *self._delayed]:
            if self._open.pop(made.program, None):
                made.program.on_reply(_ENDED)

    def _send(self, made: _Call, thread: int = 0) -> None:
        def before_sending() -> None:
            self.changed_at = originals.monotonic()
            sent.cancelled = made.program not in self._open
            if made.is_replayed:
                self._unrepeated.discard(made.name)
            elif not self._turns.is_stopped:
                self._recording.add_call(made.name)

        on_reply = functools.partial(self._on_reply, made)
        args = b"" if made.held_id else made.program.args
        sent = made.sent = QueuedCall(
            made.program.tool, args, on_reply, False, thread, made.held_id, before_sending
        )
        self._queue.submit(sent)

    def _on_reply(self, made: _Call, reply: Reply) -> None:
        self.changed_at = originals.monotonic()
        if isinstance(reply, Failure) and reply.code == Code.HELD and not self._turns.is_stopped:
            is_first, made.held_id = not made.held_id, reply.message
            if made.program not in self._open:
                self._abandoned.append(made.held_id)
            elif made.is_replayed and is_first:
                self._delayed.append(made)
            else:
                self._held[made] = self.changed_at
        else:
            self._open.pop(made.program, None)
            if made.sent:  # These cycles would keep the arguments and the reply until a collection.
                made.sent.before_sending = None
                made.sent = None
            if made.is_async:
                self._turns.add_action(made.name, functools.partial(made.program.on_reply, reply))
            else:
                made.program.on_reply(reply)
        self._turns.dispatch()
