"""Where a conversation's variables are kept between the programs of an OpenAI agent.

During a run they are in its `RunContextWrapper.tool_input`. Of what a `RunState` saves, that is the
only thing which belongs to one run, which a tool can read and write, and which no model is sent.

Between turns the framework keeps only the history. So each answer ends with a random key, under
which the next turn finds the variables in a store.
"""

import asyncio
import base64
import logging
import re
import secrets
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Protocol

from agents import RunContextWrapper, get_current_trace

TOOL_NAME = "run_python"

_MEMBER = "toolcell_state"
_KEY_LINE = re.compile(r"\n\[variables: ([0-9a-f]{32})\]\Z")
_MAX_STORED_BYTES = 256 * 2**20
_ENTRY_BYTES = 256  # Counted for each key, so that tiny states are bounded too.

_log = logging.getLogger("toolcell.integrations")


class Store(Protocol):
    """Holds variables between turns, as a dict or a Redis client does. Threads call it."""

    def get(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, state: bytes, /) -> None: ...


class MemoryStore:
    """Drops the states that were written longest ago, once all of them pass `max_bytes`."""

    def __init__(self, max_bytes: int = _MAX_STORED_BYTES) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._states: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str, /) -> bytes | None:
        with self._lock:
            return self._states.get(key)

    def __setitem__(self, key: str, state: bytes, /) -> None:
        with self._lock:
            if (old := self._states.pop(key, None)) is not None:
                self._bytes -= len(old) + _ENTRY_BYTES
            if len(state) + _ENTRY_BYTES <= self._max_bytes:
                self._states[key] = state
                self._bytes += len(state) + _ENTRY_BYTES
            while self._bytes > self._max_bytes:
                self._bytes -= len(self._states.popitem(last=False)[1]) + _ENTRY_BYTES


class Variables(dict[str, Any]):
    """A run's `tool_input`, with the state of its programs as one more member.

    Runs that share a wrapper would share all of this. They are told apart by their traces, and
    from then on nothing is read from that wrapper or saved in it.
    """

    def __init__(
        self, wrapper: RunContextWrapper[Any], *, resumed: bool = False, shared: bool = False
    ) -> None:
        super().__init__(wrapper.tool_input if isinstance(wrapper.tool_input, dict) else {})
        self.lock = asyncio.Lock()
        self.paused_call_id: str | None = None
        self._wrapper = weakref.ref(wrapper)
        self._trace = None if resumed else get_current_trace()  # A resume may be tried twice.
        self._shared = shared
        self._key = secrets.token_hex(16)
        # `from_string` leaves out `tool_input` when it is given a `context_override`.
        self._lost = resumed and _MEMBER not in self
        self._state = None if shared else base64.b64decode(self.get(_MEMBER, "")) or None
        if self._state is None:
            self[_MEMBER] = ""

    @classmethod
    def attach(cls, wrapper: RunContextWrapper[Any]) -> None:
        """Give the run its own `Variables`. A `RunState` starts with those of its result."""
        held = wrapper.tool_input
        if isinstance(held, cls) and held._wrapper() is wrapper:
            if not held._is_of_this_run():
                wrapper.tool_input = cls(wrapper, shared=True)
        elif held is None or isinstance(held, dict):
            being_restored = not wrapper.turn_input
            wrapper.tool_input = cls(wrapper, resumed=being_restored or _MEMBER in (held or ()))

    @classmethod
    def of(cls, context: RunContextWrapper[Any]) -> "Variables":
        held = context.tool_input
        if isinstance(held, cls) and held._is_of_this_run():
            return held
        return cls(context, shared=True)

    async def load(self, history: Sequence[Any], store: Store) -> tuple[bytes | None, bool]:
        """Return the state to start from, and whether there was one that is now gone."""
        if self._state is not None or self._lost:
            return self._state, self._state is None
        if self._shared or (key := _latest_key(history)) is None:
            return None, False
        state = await asyncio.to_thread(store.get, key)
        return state, state is None

    async def save(self, state: bytes, store: Store) -> None:
        self._state = state
        if not self._shared:
            self[_MEMBER] = base64.b64encode(state).decode()
            try:
                await asyncio.to_thread(store.__setitem__, self._key, state)
            except Exception:  # The program's calls are made, so the model must get its answer.
                _log.exception("the store failed, so variables may not last until the next turn")
                self._key = secrets.token_hex(16)  # Or the next turn would get older ones.

    def forget(self) -> None:
        self._state, self._lost, self[_MEMBER] = None, True, ""

    def key_line(self, history: Sequence[Any]) -> str:
        """Return the last line of an answer. There always is one, so a program cannot forge it."""
        unchanged = self._state is None and not (self._lost or self._shared)
        return f"[variables: {(unchanged and _latest_key(history)) or self._key}]"

    def _is_of_this_run(self) -> bool:
        return self._trace is None or self._trace is get_current_trace()


def without_variables(tool_input: Any) -> Any:
    if not isinstance(tool_input, Variables):
        return tool_input
    return {name: value for name, value in tool_input.items() if name != _MEMBER} or None


def _latest_key(history: Sequence[Any]) -> str | None:
    """Look only at the answers of `run_python`: a user or another tool could write anything."""
    key, names = None, {}
    for item in history:
        kind = item.get("type") if isinstance(item, dict) else None
        if kind == "function_call":
            names[item.get("call_id")] = item.get("name")
        elif kind == "function_call_output" and names.get(item.get("call_id")) == TOOL_NAME:
            text = item.get("output")
            if isinstance(text, list) and text:
                text = text[0].get("text")
            if isinstance(text, str) and (found := _KEY_LINE.search(text)):
                key = found[1]
    return key
