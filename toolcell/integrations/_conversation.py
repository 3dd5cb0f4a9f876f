"""A model's steps, in a live session where the server grants one, and otherwise in fresh runs.

Either way variables and files last, and a step that is stopped leaves them as they were. No step
runs twice, and whatever is lost between two steps is in the next result's `session_note`.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any, TypeVar

from toolcell import AsyncSandbox, AsyncSession, Result, Sandbox, Session, Tool, ToolcellError

T = TypeVar("T")

_REFUSALS = (-32012, -32601)  # The server has its limit of sessions, or is too old for any.
_MAX_NAMES_LISTED = 20
_MAX_NAME_CHARS = 200


class Conversation:
    """For one caller at a time. With a blocking `Sandbox`, pass each coroutine to `blocking`."""

    def __init__(self, sandbox: Sandbox | AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._session: Session | AsyncSession | None = None  # From the first step on.
        self._session_has_run = self._session_was_refused = False
        self._state: bytes | None = None  # What the next run, or the next session, starts from.
        self._dropped: dict[str, str] = {}  # By the last run.
        self._note = ""  # For the next result.

    async def run(self, code: str, tools: Sequence[Tool], **options: Any) -> Result:
        result = await self._run_in_session(code, tools, options)
        if result is None:
            result = await self._run_afresh(code, tools, options)
        if note := self._note:
            self._note = ""
            note = f"{note}\n{result.session_note}".rstrip()
            result = dataclasses.replace(result, restarted=True, session_note=note)
        return result

    async def save(self) -> dict[str, str]:
        """Wait until the last step is saved. Return the names left out, each with the reason."""
        if self._session is None:
            return self._dropped
        await _outcome(self._session.save())
        return self._session.state_dropped

    async def suspend(self, cause: str) -> None:
        """End the session but keep its save. `cause` tells the model why, after "because"."""
        if (session := self._session) and self._session_has_run:
            lost = "What the latest steps changed may be lost. "
            for warning in "", lost:  # `save` reports a loss once, then gives the save before it.
                with contextlib.suppress(ToolcellError):
                    self._state, lost = await _outcome(session.save()), warning
                    break
            self._note = (
                f"The session was restarted before this step, because {cause}. {lost}"
                "Threads, tasks and settings inside modules were not kept."
                f"{_not_restored(session.state_dropped)}"
            )
        await self.close()

    async def close(self) -> Result | None:
        """End the session. Return what its exit printed and wrote, if it was alive."""
        session, self._session = self._session, None
        self._session_has_run = self._session_was_refused = False
        return await _outcome(session.close()) if session else None

    async def _run_in_session(
        self, code: str, tools: Sequence[Tool], options: dict[str, Any]
    ) -> Result | None:
        """Return None if the server refuses a session, which it does before the step starts."""
        if self._session_was_refused:
            return None
        try:
            self._session = self._session or self._sandbox.session(
                tools, state=self._state, autosave=True, rollback=True
            )
            result: Result = await _outcome(self._session.run(code, tools, **options))
        except ToolcellError as error:
            if error.code not in _REFUSALS:
                raise
            await self.suspend("its process had ended, and the server now refuses a live session")
            self._session_was_refused = True
            return None
        self._session_has_run = True
        return result

    async def _run_afresh(
        self, code: str, tools: Sequence[Tool], options: dict[str, Any]
    ) -> Result:
        before = self._state
        result: Result = await _outcome(
            self._sandbox.run(code, tools, state=before, keep_state=True, **options)
        )
        self._state, reasons = result.state, result.state_dropped_reasons
        self._dropped = {name: reasons.get(name, "") for name in result.state_dropped}
        if result.state == before:
            note = "Variables and files are as they were before this step."
            return dataclasses.replace(result, session_note=note)
        return result


def blocking(work: Coroutine[Any, Any, T]) -> T:
    """Finish a coroutine of a conversation on a `Sandbox`, where it blocks and never suspends."""
    try:
        work.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    work.close()
    raise TypeError("this needs a Sandbox, not an AsyncSandbox")


async def _outcome(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value


def _not_restored(dropped: dict[str, str]) -> str:
    named = [f"{name} ({why})"[:_MAX_NAME_CHARS] for name, why in dropped.items()]
    more = " and more" if len(named) > _MAX_NAMES_LISTED else ""
    return f" Not restored: {', '.join(named[:_MAX_NAMES_LISTED])}{more}." if named else ""
