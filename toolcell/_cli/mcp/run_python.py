"""`run_python`, the one tool that `toolcell mcp` offers to its host.

Calls take turns in one session, so each sees what the last one left. The first call starts it.
"""

import asyncio
import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from mcp import MCPError, types

from toolcell import AsyncSandbox, Result, ToolcellError
from toolcell._cli import host_files
from toolcell._cli.mcp.catalog import Catalog
from toolcell._client.workers import in_thread
from toolcell._shared import png
from toolcell._shared.limits import MB
from toolcell._tools.definition import definition
from toolcell.integrations._conversation import Conversation

_MAX_IMAGES = 10
_MAX_IMAGE_BYTES = 3 * MB  # Model APIs refuse much larger images, and the text with them.
_MAX_IMAGE_SIDE_PIXELS = 8000  # Likewise.
_MAX_UNSAVED_LISTED = 20
_SESSION_NOTE = (
    "Runs share one live process, as in a notebook, so connections, open files and settings carry "
    "over too, unless a result says that they were lost."
)
_RESET_SCHEMA = {
    "type": "boolean",
    "description": "Forget the variables and files of earlier runs before this one.",
    "default": False,
}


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

    def __init__(self, box: AsyncSandbox, catalog: asyncio.Task[Catalog], folders: Folders) -> None:
        self._box, self._catalog, self._folders = box, catalog, folders
        self._conversation = Conversation(box)
        self._lock = asyncio.Lock()

    async def list_tools(self, _: object, __: object) -> types.ListToolsResult:
        # Shielded, so that cancelling one request does not cancel the discovery that all share.
        catalog = await asyncio.shield(self._catalog)
        try:
            info = await self._box.info()
        except ToolcellError as error:
            raise MCPError(types.INTERNAL_ERROR, str(error)) from None
        notes = [_SESSION_NOTE] if info["limits"].get("max_sessions") else []
        tool = definition(catalog.tools, info, keep_state=True, notes=notes + self._notes(catalog))
        tool["input_schema"]["properties"]["reset"] = _RESET_SCHEMA
        return types.ListToolsResult(tools=[types.Tool(**tool)])

    def _notes(self, catalog: Catalog) -> list[str]:
        notes = ["Figures drawn with matplotlib come back as images."]
        notes += [f"The user's folder is at {name}/, read-only." for name in self._folders.mounted]
        if out := self._folders.out:
            notes.append(f"Files that it writes are also saved for the user, in {out}.")
        if any(tool.output_schema is None for tool in catalog.tools):
            notes.append(
                "A function that returns Any gives text, or a dict or list if the text was JSON."
            )
        for name, cause in catalog.unavailable.items():
            notes.append(f"The functions of the server {name} are missing, because {cause}")
        return notes

    async def call_tool(
        self, _: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name != "run_python":
            raise MCPError(
                types.INVALID_PARAMS, f"the only tool is run_python, not {params.name!r}"
            )
        try:
            arguments = msgspec.convert(params.arguments or {}, _RunPythonArguments, strict=False)
        except msgspec.ValidationError as error:
            return _reply([f"run_python takes `code`, and optionally `reset`: {error}"], ok=False)
        async with self._lock:
            return await self._run(arguments)

    async def end_session(self) -> None:
        """Forget all runs. What an idle process writes as it exits still reaches `--out`."""
        ended, self._conversation = self._conversation, Conversation(self._box)
        if result := await ended.close():
            await self._save_files(result)

    async def _run(self, arguments: _RunPythonArguments) -> types.CallToolResult:
        tools = (await asyncio.shield(self._catalog)).tools
        if arguments.reset:
            await self.end_session()
        try:
            result = await self._conversation.run(arguments.code, tools)
        except ToolcellError as error:
            cut_off = Result(
                status="crashed", stdout=f"The sandbox failed: {error}", calls=error.calls
            )
            return _reply([cut_off.text()], ok=False)
        lines = [result.text(), *await self._save_files(result)]
        images = [image for image in result.images if _can_be_shown(image)][:_MAX_IMAGES]
        if left_out := len(result.images) - len(images):
            lines.append(
                f"Figures not shown: {left_out}. A run can show {_MAX_IMAGES}, "
                f"of {_MAX_IMAGE_BYTES // MB} MB and {_MAX_IMAGE_SIDE_PIXELS} pixels a side each."
            )
        return _reply(lines, result.ok, images)

    async def _save_files(self, result: Result) -> list[str]:
        """Save the result's files in `--out`, and return what to tell the model."""
        if not ((out := self._folders.out) and result.files):
            return []
        refused = await in_thread(host_files.save, out, result.files)
        unsaved = [f"Not saved: {name!r:.200}: {why:.200}" for name, why in refused.items()]
        saved = f"Files saved in {out}: {len(result.files) - len(refused)}"
        return [saved, *unsaved[:_MAX_UNSAVED_LISTED]]


def _can_be_shown(image: bytes) -> bool:
    return len(image) <= _MAX_IMAGE_BYTES and max(png.dimensions(image)) <= _MAX_IMAGE_SIDE_PIXELS


def _reply(lines: list[str], ok: bool, images: Sequence[bytes] = ()) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(text="\n".join(lines))]
    for image in images:
        data = base64.b64encode(image).decode()
        content.append(types.ImageContent(data=data, mime_type="image/png"))
    return types.CallToolResult(content=content, is_error=not ok)
