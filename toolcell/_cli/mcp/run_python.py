"""`run_python`, the one tool that `toolcell mcp` offers to its host.

Calls take turns in one session, so each sees what the last one left. The first call starts it.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import msgspec
from mcp import MCPError, types
from mcp.server import ServerRequestContext

from toolcell import AsyncSandbox, Call, Http, Result, ToolcellError
from toolcell._cli import host_files
from toolcell._cli.mcp.catalog import Catalog
from toolcell._cli.mcp.description import run_python_tool
from toolcell._cli.mcp.progress import Progress
from toolcell._cli.mcp.reply import reply, text_reply
from toolcell._cli.mcp.results import WHOLE
from toolcell._client.options import as_requested
from toolcell._client.workers import in_thread
from toolcell._shared.fitting import short_list
from toolcell.integrations._conversation import Conversation

_MAX_UNSAVED_LISTED = 20
_MAX_CANCELLED_CHARS = 6000


@dataclass(frozen=True)
class Folders:
    """The host's folders, from `--dir` and `--out`."""

    mounted: Sequence[str] = ()  # By their names in the working directory.
    out: Path | None = None


class _RunPythonArguments(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    code: str
    reset: bool | None = False


class RunPython:
    """The handlers of `tools/list` and `tools/call`."""

    def __init__(
        self, box: AsyncSandbox, catalog: asyncio.Task[Catalog], folders: Folders, http: Http | None
    ) -> None:
        self._box, self._catalog, self._folders, self._http = box, catalog, folders, http
        self._conversation = Conversation(box)
        self._lock = asyncio.Lock()
        self._unreported_calls: list[Call] = []  # Of runs whose results the host has not taken.

    async def list_tools(self, _: object, __: object) -> types.ListToolsResult:
        # Shielded, so that cancelling one request does not cancel the discovery that all share.
        catalog = await asyncio.shield(self._catalog)
        try:
            info = as_requested(await self._box.info(), {"http": self._http})
        except ToolcellError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        tool = run_python_tool(catalog, info, self._folders.mounted, self._folders.out)
        return types.ListToolsResult(tools=[tool])

    async def call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name != "run_python":
            raise MCPError(
                types.INVALID_PARAMS, f"the only tool is run_python, not {params.name!r}"
            )
        try:
            arguments = msgspec.convert(params.arguments or {}, _RunPythonArguments, strict=False)
        except msgspec.ValidationError as error:
            return text_reply(
                [f"run_python takes `code`, and optionally `reset`: {error}"], ok=False
            )
        progress = Progress()
        with progress.reporting(context.session.report_progress):
            async with self._lock:
                try:
                    answer = await _cancelled_once(self._run(arguments, progress))
                except asyncio.CancelledError:
                    self._unreported_calls += progress.calls.values()
                    raise
                self._unreported_calls = []
                return answer

    async def end_session(self) -> None:
        """Forget all runs. What an idle process writes as it exits still reaches `--out`."""
        ended, self._conversation = self._conversation, Conversation(self._box)
        if result := await ended.close():
            await self._save_files(result)

    async def _run(
        self, arguments: _RunPythonArguments, progress: Progress
    ) -> types.CallToolResult:
        catalog = await asyncio.shield(self._catalog)
        if arguments.reset:
            await self.end_session()
        try:
            result = await self._conversation.run(
                arguments.code, catalog.tools, http=self._http, on_call=progress.on_call
            )
        except ToolcellError as error:
            result = Result(
                status="crashed", stdout=f"The sandbox failed: {error}", calls=error.calls
            )
        lines = [*self._about_cancelled(), result.text(), *await self._save_files(result)]
        texts = ["\n".join(lines), *self._about_left_out(catalog)]
        return await reply(self._box, texts, result.ok, result.images)

    def _about_cancelled(self) -> list[str]:
        if not self._unreported_calls:
            return []
        heading = "An earlier run was cancelled."
        cancelled = Result(status="cancelled", stdout=heading, calls=self._unreported_calls)
        return [cancelled.text(_MAX_CANCELLED_CHARS), "", "This run:"]

    def _about_left_out(self, catalog: Catalog) -> list[str]:
        """Name the functions whose values have left out content in this run."""
        names = sorted(name for upstream in catalog.upstreams for name in upstream.incomplete)
        for upstream in catalog.upstreams:
            upstream.incomplete.clear()
        if not names:
            return []
        return [
            f"Content came beside the value of {short_list(names)}. If you need it, pass "
            f"{WHOLE}=True, and the function returns its whole MCP result."
        ]

    async def _save_files(self, result: Result) -> list[str]:
        """Save the result's files in `--out`, and return what to tell the model."""
        if not ((out := self._folders.out) and result.files):
            return []
        refused = await in_thread(host_files.save, out, result.files)
        unsaved = [f"Not saved: {name!r:.200}: {why:.200}" for name, why in refused.items()]
        saved = f"Files saved in {out}: {len(result.files) - len(refused)}"
        return [saved, *unsaved[:_MAX_UNSAVED_LISTED]]


async def _cancelled_once(work: Coroutine[Any, Any, types.CallToolResult]) -> types.CallToolResult:
    """mcp cancels a handler again at each `await`, which would keep a run from ending cleanly."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    finally:
        if task.cancel():
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])
