"""A program's tool calls, made through the agent's own tool node.

A call that is interrupted waits in the program's checkpoint, and starts again with its answers, as
a node would. Each interrupt has an id of its own, and an answer reaches only the call that asked.
"""

import asyncio
import contextlib
import copy
import functools
import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, ToolCall, ToolMessage
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, GraphInterrupt, is_invalid_resume
from langgraph.runtime import get_runtime
from langgraph.types import Command, Interrupt

from toolcell import Call, Defer, Tool, current_call
from toolcell.integrations import _langchain_requests as requests
from toolcell.integrations._code_mode import call_failed
from toolcell.integrations._langchain_graph import GraphTask, InterruptScope
from toolcell.integrations._langchain_store import ProgramStore, Record
from toolcell.integrations._langchain_tools import program_tool, value_of

T = TypeVar("T")

# A call goes through a stage for each `HumanInTheLoopMiddleware`, named after it, and then this.
_TOOL_STAGE = ""
_EDIT_NOTICE_END = "\n\nTool response:"


class Dispatcher:
    """It keeps, in `record.waiting`, these for each call that has been interrupted.

    `stage` is where it stopped, and `questions` the interrupts that have no answer yet.
    `in_subgraph` says whether a subgraph raised them. `answers` has those so far, by stage.
    `is_request` marks a web request.
    """

    def __init__(
        self,
        task: GraphTask,
        state: Mapping[str, Any],
        store: ProgramStore,
        record: Record,
        *,
        blocking: bool,
    ) -> None:
        self.error: Exception | None = None  # For the agent's caller, once the run has stopped.
        self.answered: set[str] = set()  # The calls that may start again.
        self.denied: dict[str, str] = {}  # Rejected web requests, each with its message.
        self._task, self._state, self._store, self._record = task, state, store, record
        self._blocking = blocking
        self._reviewers = [m for m in task.after_model if isinstance(m, HumanInTheLoopMiddleware)]
        self._subgraph_answers: dict[str, dict[str, Any]] = {}

    def tool(self, tool: BaseTool) -> Tool:
        async def function(**args: Any) -> object:
            call = current_call()
            assert call
            return await self._call(call, tool, args)

        return program_tool(tool, function)

    def ask_about(self, request: Call) -> None:
        batch, question = requests.question(request, self._reviewers)
        waiting = {"stage": batch or _TOOL_STAGE, "questions": [question], "is_request": True}
        self._record.waiting[request.id] = waiting

    def interrupts(self) -> list[Interrupt]:
        return [interrupt for interrupt, _ in self._questions()]

    def take_answers(self) -> None:
        answers = self._task.take_answers()
        for interrupt, call_ids in self._questions():
            if interrupt.id not in answers:
                continue
            answer = answers[interrupt.id]
            stage = self._record.waiting[call_ids[0]]["stage"]
            shares = [answer] if stage == _TOOL_STAGE else _split(answer, interrupt.value)
            for call_id, share in zip(call_ids, shares, strict=True):
                self.answered.add(call_id)
                if (waiting := self._record.waiting[call_id]).get("is_request"):
                    decision = share if stage == _TOOL_STAGE else share["decisions"][0]
                    if message := requests.denial(decision):
                        self.denied[call_id] = message
                elif waiting["in_subgraph"]:
                    self._subgraph_answers.setdefault(call_id, {})[interrupt.id] = share
                else:
                    waiting["answers"].setdefault(stage, []).append(share)

    def _questions(self) -> list[tuple[Interrupt, list[str]]]:
        """Return each open interrupt with its calls. A reviewer's calls share one, as usual."""
        found = []
        reviews: dict[str, dict[str, Interrupt]] = {}
        for call_id, waiting in self._record.waiting.items():
            for interrupt in (Interrupt(**question) for question in waiting["questions"]):
                if waiting["stage"] == _TOOL_STAGE:
                    found.append((interrupt, [call_id]))
                else:
                    reviews.setdefault(waiting["stage"], {})[call_id] = interrupt
        return found + [(_merge(list(batch.values())), list(batch)) for batch in reviews.values()]

    async def _call(self, call: Call, tool: BaseTool, args: dict[str, Any]) -> object:
        if self.error and not is_invalid_resume(self.error):
            raise call_failed("The call was not made, because the agent is stopping.")
        self.answered.discard(call.id)
        stages = {_TOOL_STAGE, *(reviewer.name for reviewer in self._reviewers)}
        for stage in self._record.waiting.get(call.id, {}).get("answers", ()):
            if stage not in stages:  # Its decision, which may be a rejection, would go unread.
                raise call_failed(f"The call was not made: the agent no longer has {stage}.")
        request = ToolCall(name=tool.name, args=args, id=call.id, type="tool_call")
        state = dict(self._state)
        message, raised = None, _Raised(call.id)
        for reviewer in self._reviewers:
            review = functools.partial(self._review, reviewer, request, state)
            update = await self._in_stage(call, reviewer.name, review)
            replies = [it for it in update.pop("messages", ()) if isinstance(it, ToolMessage)]
            if replies:
                message = replies[0]
                break
            state |= update  # An edit, which the reviewer's `wrap_tool_call` applies.
        if message is None:
            message = await self._run_and_log(call, request, state, raised)
            if tool.handle_tool_error:  # No callback hears of the one class that this catches.
                raised.name = raised.name or "ToolException"
        message = self._without_edit_notice(call, message)
        if message.status == "error":
            raise call_failed(message.text, raised.name)
        return value_of(message, tool)

    async def _run_and_log(
        self, call: Call, request: ToolCall, state: dict[str, Any], raised: "_Raised"
    ) -> ToolMessage:
        await self._store.log(call, "running")
        try:
            message = await self._in_stage(
                call, _TOOL_STAGE, lambda: self._dispatch(request, state, raised)
            )
        except Exception as error:
            await self._store.log(call, "pending" if isinstance(error, Defer) else "failed")
            raise
        with contextlib.suppress(Exception):  # A call that has worked must not seem to have failed.
            await self._store.log(call, "failed" if message.status == "error" else "succeeded")
        return message

    async def _in_stage(self, call: Call, stage: str, work: Callable[[], Awaitable[T]]) -> T:
        """Await `work()` with this call's answers, or defer the call if it is interrupted."""
        waiting = self._record.waiting.get(call.id, {"answers": {}, "stage": None})
        answers = waiting["answers"].get(stage, [])
        is_resumed = waiting["stage"] == stage
        scope = InterruptScope(
            self._task,
            f"{self._record.namespace}|{stage or call.tool}:{call.id}",
            answers,
            self._subgraph_answers.get(call.id, {}) if is_resumed else None,
        )
        token = var_child_runnable_config.set(scope.config)
        try:
            outcome = await work()
        except GraphInterrupt as interrupted:
            self._record.waiting[call.id] = {
                "stage": stage,
                "answers": waiting["answers"],
                "in_subgraph": scope.interrupts <= len(answers),
                "questions": [
                    {"id": it.id, "value": it.value, "response_schema": it.response_schema}
                    for it in interrupted.args[0]
                ],
            }
            raise Defer(needs_approval=True) from None
        except Defer:
            raise call_failed(f"{call.tool} raised Defer: here it must use interrupt()") from None
        except (GraphBubbleUp, _NotForProgramsError) as error:
            self.error = _NotForProgramsError(
                f"{call.tool} was called from a program, and it or a middleware gave a Command "
                "that cannot be applied there. The tool may have acted. Leave "
                "it out of ToolcellMiddleware(tools=...)"
            )
            raise self.error from error
        except Exception as error:
            if not is_resumed or not is_invalid_resume(error):
                raise
            if not waiting["in_subgraph"]:
                answers.pop()  # The question stays open.
            self.error = self.error or error
            raise Defer(needs_approval=True) from None
        finally:
            var_child_runnable_config.reset(token)
        if stage != _TOOL_STAGE and scope.interrupts < len(answers):
            raise call_failed(f"The call was not made: {stage} no longer takes its decision.")
        return outcome

    async def _review(
        self, reviewer: HumanInTheLoopMiddleware[Any, Any, Any], request: ToolCall, state: Any
    ) -> dict[str, Any]:
        """Show the middleware the call as if the model had made it."""
        shown = AIMessage("", tool_calls=[copy.deepcopy(request)])
        state = state | {"messages": [*state["messages"], shown]}
        if self._blocking:
            update = reviewer.after_model(state, get_runtime()) or {}
        else:
            update = await reviewer.aafter_model(state, get_runtime()) or {}
        if update.get("jump_to") in ("model", "end"):
            raise call_failed(f"The call was not made: {reviewer.name} stopped it.")
        messages = [shown, *update.get("messages", ())]
        revised = [it for it in messages if isinstance(it, AIMessage)][-1]
        is_answered = any(isinstance(it, ToolMessage) for it in messages)
        if not is_answered and request not in revised.tool_calls:
            raise call_failed(f"The call was not made: {reviewer.name} removed or rewrote it.")
        return update

    async def _dispatch(
        self, request: ToolCall, state: dict[str, Any], raised: "_Raised"
    ) -> ToolMessage:
        node = self._task.tool_node
        config = merge_configs(var_child_runnable_config.get(), {"callbacks": [raised]})
        given = {"__type": "tool_call_with_context", "tool_call": request, "state": state}
        if self._blocking:
            output = await asyncio.to_thread(node.invoke, given, config)
        else:
            output = await node.ainvoke(given, config)
        match output:
            case {"messages": [ToolMessage() as message]}:
                return message
            case [
                Command(update={"messages": [ToolMessage() as message], **rest}) as command
            ] if not (rest or command.goto or command.graph):
                return message
        raise _NotForProgramsError

    def _without_edit_notice(self, call: Call, message: ToolMessage) -> ToolMessage:
        """The notice that a reviewer changed the call is for the model, and is not its result."""
        content = message.content
        first = content if isinstance(content, str) else next(iter(content), "")
        text = first if isinstance(first, str) else first.get("text", "")
        notices = tuple(it.edit_notice for it in self._reviewers if it.edit_notice)
        if call.id not in self._record.waiting or not text.startswith(notices):
            return message
        notice, _, rest = text.partition(_EDIT_NOTICE_END)
        self._record.notes.append(f"{call}: {notice}")
        result = rest.removeprefix("\n") if isinstance(content, str) else content[1:]
        return message.model_copy(update={"content": result})


class _Raised(BaseCallbackHandler):
    """Notes the class of a tool's exception, which the node or a middleware may turn into text."""

    run_inline = True

    def __init__(self, call_id: str) -> None:
        self.name, self._call_id = "", call_id

    def on_tool_error(self, error: BaseException, **more: Any) -> None:
        if more.get("tool_call_id") == self._call_id:
            self.name = type(error).__name__


class _NotForProgramsError(TypeError):
    """A call's outcome would change the agent's state or route."""


def _merge(reviews: Sequence[Interrupt]) -> Interrupt:
    ids = " ".join(review.id for review in reviews)
    value = {
        name: [item for review in reviews for item in review.value[name]]
        for name in ("action_requests", "review_configs")
    }
    return Interrupt(reviews[0].value | value, hashlib.sha256(ids.encode()).hexdigest()[:32])


def _split(answer: Any, request: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each call's part of the answer to a merged review. A wrong answer runs no call."""
    configs = request["review_configs"]
    decisions = answer.get("decisions") if isinstance(answer, Mapping) else None
    if not isinstance(decisions, list | tuple) or len(decisions) != len(configs):
        raise ValueError(
            f'resume with {{"decisions": [...]}}, with one for each of the {len(configs)} '
            "action requests"
        )
    for decision, config in zip(decisions, configs, strict=True):
        allowed = config["allowed_decisions"]
        if not isinstance(decision, Mapping) or decision.get("type") not in allowed:
            raise ValueError(
                f"the decision {decision!r} is not allowed for {config['action_name']}: its type "
                f"must be one of {allowed}"
            )
    return [{**answer, "decisions": [decision]} for decision in decisions]
