"""One `run_python` call of a LangChain agent, from its start through its pauses to its end.

LangGraph starts the call afresh at each resume. It then goes on from what the checkpointer holds,
or tells the model what was done. It never repeats a tool call that finished.
"""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.errors import GraphInterrupt

from toolcell import Call, Result, RunError, ToolcellError
from toolcell.integrations._code_mode import HTTP_TOOL, Runner, plots
from toolcell.integrations._langchain_calls import Dispatcher
from toolcell.integrations._langchain_graph import GraphTask
from toolcell.integrations._langchain_store import (
    ProgramStore,
    Record,
    decode_calls,
    encode_calls,
)


class Program:
    def __init__(
        self, runner: Runner, task: GraphTask, key: str, state: Mapping[str, Any], *, blocking: bool
    ) -> None:
        self._runner, self._task, self._state, self._blocking = runner, task, state, blocking
        self._key, self._store = key, ProgramStore(task, key, blocking=blocking)

    async def run(
        self, code: str, tools: Sequence[BaseTool], variables: bytes | None
    ) -> dict[str, Any]:
        """Return its `text`, `images`, `ok` and `variables`, or raise `GraphInterrupt`."""
        record, logged = await self._store.load()
        if outcome := record.outcome or self._task.memory.get(self._key):
            return outcome
        if any(call.status != "pending" for call in logged):
            calls = {call.id: call for call in (*decode_calls(record.calls), *logged)}
            return await self._finish(record, _cut_off("the agent stopped", list(calls.values())))
        dispatcher = Dispatcher(
            self._task, self._state, self._store, record, blocking=self._blocking
        )
        if record.checkpoint:
            try:
                dispatcher.take_answers()
            except ValueError as error:
                raise ValueError(_still_paused(error, decode_calls(record.calls))) from None
            if not dispatcher.answered:
                raise GraphInterrupt(dispatcher.interrupts())
        result = await self._go_on(code, tools, variables, record, dispatcher)
        if result.status == "paused":
            for request in (call for call in result.pending if call.tool == HTTP_TOOL):
                dispatcher.ask_about(request)
            record.checkpoint, record.calls = result.checkpoint, encode_calls(result.calls)
            record.waiting = {call.id: record.waiting[call.id] for call in result.pending}
            await self._store.save(record)
            raise dispatcher.error or GraphInterrupt(dispatcher.interrupts())
        outcome = await self._finish(record, result)
        if dispatcher.error:
            self._task.memory[self._key] = outcome  # In case a middleware tries the program again.
            raise dispatcher.error
        return outcome

    async def _go_on(
        self,
        code: str,
        tools: Sequence[BaseTool],
        variables: bytes | None,
        record: Record,
        dispatcher: Dispatcher,
    ) -> Result:
        """Run or resume it. If that is cut off, try once more from the newer checkpoint."""
        offered = [dispatcher.tool(tool) for tool in tools]
        checkpoint, calls = record.checkpoint, decode_calls(record.calls)
        may_retry = True
        while True:
            try:
                if checkpoint is None:
                    return await self._runner.run(code, offered, variables, self._log_request)
                approved = dispatcher.answered - dispatcher.denied.keys()
                approve = [call.id for call in calls if call.id in approved]
                return await self._runner.resume(
                    checkpoint, offered, self._log_request, approve=approve, deny=dispatcher.denied
                )
            except ToolcellError as error:
                calls = error.calls or calls
                if not calls:
                    raise
                if error.retryable and checkpoint is record.checkpoint:
                    # Nothing ran, so the same answer can be given again.
                    message = _still_paused(error, calls)
                    raise ToolcellError(message, error.code, retryable=True) from error
                if not (may_retry and error.checkpoint):
                    return _cut_off(str(error), calls)
                checkpoint, may_retry = error.checkpoint, False

    async def _log_request(self, call: Call) -> None:
        await self._store.log(call, call.status)

    async def _finish(self, record: Record, result: Result) -> dict[str, Any]:
        images, left_out = plots(result)
        outcome = {
            "text": "\n".join(filter(None, [result.text(), *record.notes, left_out])),
            "images": [base64.b64encode(image).decode() for image in images],
            "ok": result.ok,
            "variables": result.state,
        }
        if result.calls:  # Otherwise it does no harm to run it again.
            await self._store.save(Record(record.namespace, outcome=outcome))
        return outcome


def _still_paused(error: Exception, calls: list[Call]) -> str:
    """The calls are listed in case a middleware passes the error on to the model."""
    return f"{error}\n{Result(status='paused', calls=calls).text()}"


def _cut_off(cause: str, calls: list[Call]) -> Result:
    message = f"The program did not finish, and its variables were not kept: {cause}"
    return Result(status="crashed", error=RunError("CutOff", message), calls=calls)
