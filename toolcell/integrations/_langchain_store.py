"""A program's progress, kept in the agent's checkpointer.

A node's own writes are saved only if it returns, so a program has a namespace of its own in the
thread. Each write here has finished before the interrupt or the tool call that depends on it.
"""

import asyncio
import dataclasses
import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import empty_checkpoint

from toolcell import Call
from toolcell.integrations._langchain_graph import GraphTask

_CHANNEL = "toolcell"
_MAX_ARGUMENT_CHARS = 200


@dataclass
class Record:
    """Its fields hold only what every checkpointer can serialize."""

    namespace: str  # Under which the subgraphs of its tools keep their checkpoints.
    checkpoint: bytes | None = None
    calls: list[str] = field(default_factory=list)  # Those of the checkpoint, from `encode_calls`.
    waiting: dict[str, dict[str, Any]] = field(default_factory=dict)  # By the call's id.
    notes: list[str] = field(default_factory=list)
    outcome: dict[str, Any] | None = None


class ProgramStore:
    """Without a checkpointer it stores nothing."""

    def __init__(self, task: GraphTask, key: str, *, blocking: bool) -> None:
        self._task, self._blocking = task, blocking
        self._namespace = f"toolcell:{key}"
        self._saved: RunnableConfig | None = None
        self._version: Any = None
        self._lock = asyncio.Lock()
        self._logged = 0

    async def load(self) -> tuple[Record, list[Call]]:
        """Return the latest record, and the calls that were logged after it."""
        stored = self._task.checkpointer and await self._use("get_tuple", self._address())
        if not stored:
            return Record(self._task.namespace), []
        self._saved = stored.config
        self._version = stored.checkpoint["channel_versions"][_CHANNEL]
        entries = sorted(value for _, _, value in stored.pending_writes or ())
        self._logged = entries[-1][0] if entries else 0
        latest = {call.id: call for call in decode_calls(text for _, text in entries)}
        return Record(**stored.checkpoint["channel_values"][_CHANNEL]), list(latest.values())

    async def save(self, record: Record) -> None:
        if not (checkpointer := self._task.checkpointer):
            return
        self._version = checkpointer.get_next_version(self._version, None)
        checkpoint = empty_checkpoint()
        if self._saved:  # The latest is the greatest id, and this machine's clock may be behind.
            previous = uuid.UUID(self._saved["configurable"]["checkpoint_id"])
            checkpoint["id"] = max(checkpoint["id"], str(uuid.UUID(int=previous.int + 1)))
        checkpoint["channel_values"] = {_CHANNEL: dict(vars(record))}
        checkpoint["channel_versions"] = versions = {_CHANNEL: self._version}
        metadata = {"source": "update", "step": 0, "parents": {}}
        address = self._saved or self._address()
        self._saved = await self._use("put", address, checkpoint, metadata, versions)

    async def log(self, call: Call, status: Any) -> None:
        """Note how far a call has got, in case this process dies before the next `save`."""
        if not self._task.checkpointer:
            return
        async with self._lock:
            if not self._saved:
                await self.save(Record(self._task.namespace))
        self._logged += 1
        entry = [self._logged, *encode_calls([dataclasses.replace(call, status=status)])]
        await self._use("put_writes", self._saved, [(_CHANNEL, entry)], str(uuid.uuid4()))

    def _address(self) -> RunnableConfig:
        return {
            "configurable": {"thread_id": self._task.thread_id, "checkpoint_ns": self._namespace}
        }

    async def _use(self, method: str, *args: object) -> Any:
        if self._blocking:
            return await asyncio.to_thread(getattr(self._task.checkpointer, method), *args)
        return await getattr(self._task.checkpointer, f"a{method}")(*args)


def encode_calls(calls: Iterable[Call]) -> list[str]:
    """Keep enough of each to tell the model what was done."""

    def short(value: object) -> object:
        text = str(value)
        return value if len(text) <= _MAX_ARGUMENT_CHARS else f"{text[:_MAX_ARGUMENT_CHARS]}..."

    return [
        json.dumps(
            {
                "id": call.id,
                "tool": call.tool,
                "args": call.args and {name: short(value) for name, value in call.args.items()},
                "status": call.status,
                "approval": call.approval,
            }
        )
        for call in calls
    ]


def decode_calls(texts: Iterable[str]) -> list[Call]:
    return [Call(**json.loads(text)) for text in texts]
