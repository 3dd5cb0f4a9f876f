"""All that the LangChain adapter reads from LangGraph's internals.

A middleware is told neither what other middleware its agent has nor which node runs the tools. Both
are found here, from the configuration of the running task. If they cannot be, nothing runs.
"""

import dataclasses
import inspect
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from langchain.agents.middleware import AgentMiddleware
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.prebuilt import ToolNode
from langgraph.types import Command

Middleware = AgentMiddleware[Any, Any, Any]

_CALL = "__pregel_call"
_CHECKPOINTER = "__pregel_checkpointer"
_RESUME_MAP = "__pregel_resume_map"
_RESUMING = "__pregel_resuming"
_SCRATCHPAD = "__pregel_scratchpad"
_SEND = "__pregel_send"
_TASK_ID = "__pregel_task_id"
_memories = weakref.WeakKeyDictionary[object, dict[str, Any]]()  # By the invocation's loop.


class GraphTask:
    """One run of one node of an agent."""

    def __init__(self, config: RunnableConfig) -> None:
        self.config = config
        self._settings = settings = config.get("configurable", {})
        try:
            self._loop = _loop_of(settings)
            nodes = self._loop.nodes
            self.tool_node: ToolNode = nodes["tools"].bound
            self.checkpointer: BaseCheckpointSaver[Any] | None = settings[_CHECKPOINTER]
            self.namespace: str = settings["checkpoint_ns"]
            self.after_model: list[Middleware] = [
                (node.bound.func or node.bound.afunc).__self__
                for name, node in nodes.items()
                if name.endswith(".after_model")
            ]
        except (AttributeError, KeyError) as error:
            raise RuntimeError(
                "ToolcellMiddleware cannot find its agent's tools and middleware. It needs an "
                "agent from create_agent, and may not support this version of LangGraph"
            ) from error

    @property
    def thread_id(self) -> str:
        return str(self._settings["thread_id"])

    @property
    def memory(self) -> dict[str, Any]:
        """What is put here lasts until the invocation ends, even without a checkpointer."""
        return _memories.setdefault(self._loop, {})

    def take_answers(self) -> dict[str, Any]:
        """Return what this invocation's `Command(resume=...)` gave, by the id of its interrupt.

        `interrupt()` is not used for this. It matches answers by position, and can give an earlier
        one, or one that was sent twice, to a later question.
        """
        if (by_id := self._settings.get(_RESUME_MAP)) is not None:
            return dict(by_id)
        shown = [
            interrupt.id
            for task_id, channel, value in list(self._loop.checkpoint_pending_writes)
            if (task_id, channel) == (self._settings[_TASK_ID], "__interrupt__")
            for interrupt in value
        ]
        if len(shown) != 1 or not self._was_resumed():
            return {}
        answer = self._settings[_SCRATCHPAD].get_null_resume(True)
        return {} if answer is None else {shown[0]: answer}

    def _was_resumed(self) -> bool:
        """A resume value stays in the checkpointer, where a later `invoke(None)` would find it."""
        loop = self._loop
        while loop.is_nested:
            if loop.config["configurable"].get(_CALL) is _refuse_task:
                return False
            loop = _loop_of(loop.config["configurable"])
        return isinstance(loop.input, Command) and loop.input.resume is not None


class InterruptScope:
    """A configuration in which `interrupt()` and subgraphs get only the answers given here."""

    def __init__(
        self,
        task: GraphTask,
        namespace: str,
        answers: Sequence[Any],
        subgraph_answers: Mapping[str, Any] | None = None,
    ) -> None:
        self.interrupts = 0  # How often `interrupt()` was called, other than in a subgraph.
        settings = task.config["configurable"]
        scratchpad = dataclasses.replace(
            settings[_SCRATCHPAD],
            resume=list(answers),
            get_null_resume=lambda consume=False: None,
            interrupt_counter=self._count_interrupt,
            subgraph_counter=itertools.count().__next__,
        )

        def send(writes: Sequence[tuple[str, Any]]) -> None:
            settings[_SEND]([write for write in writes if write[0] != "__resume__"])

        self.config = task.config.copy()
        self.config["configurable"] = settings | {
            "checkpoint_ns": namespace,
            _SCRATCHPAD: scratchpad,
            _RESUME_MAP: dict(subgraph_answers or {}),
            _RESUMING: subgraph_answers is not None,
            _SEND: send,
            _CALL: _refuse_task,
        }

    def _count_interrupt(self) -> int:
        self.interrupts += 1
        return self.interrupts - 1


def middleware_behind(handler: Any) -> Iterator[Middleware]:
    """Yield the middleware that the `handler` of a `wrap_model_call` goes through."""
    handler = inspect.unwrap(handler)
    if isinstance(owner := getattr(handler, "__self__", None), AgentMiddleware):
        yield owner
    elif inspect.isfunction(handler):
        cells = zip(handler.__code__.co_freevars, handler.__closure__ or (), strict=True)
        for name, cell in cells:
            if name in ("outer", "inner"):
                yield from middleware_behind(cell.cell_contents)


def _loop_of(settings: Mapping[str, Any]) -> Any:
    return settings[_CALL].keywords["schedule_task"].__self__


def _refuse_task(*args: object, **options: object) -> NoReturn:
    """LangGraph stores a task's result by position, so one call could be given another's."""
    raise RuntimeError(
        "a tool that uses LangGraph's @task cannot be called from a program: leave it out of "
        "ToolcellMiddleware(tools=...)"
    )
