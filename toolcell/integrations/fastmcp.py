"""toolcell as the sandbox of FastMCP's code mode.

The FastMCP server's tools run in its own process, in the context of the request that sent the
program.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from toolcell import AsyncSandbox, Http, Result, Tool
from toolcell.integrations import _http, _png, _png_scaling
from toolcell.integrations._extras import needs_extra

with needs_extra("fastmcp"):
    from fastmcp.exceptions import ToolError
    from fastmcp.utilities.types import Image

__all__ = ["ToolcellProvider"]

# FastMCP gives programs a `call_tool`, but toolcell reserves that name for its own function. So
# FastMCP's is offered under this alias, and every program starts from a saved state in which
# `call_tool` is a variable that refers to the alias.
_ALIAS = "call_tool_"
# FastMCP copies and serializes an answer several times, on the server's event loop.
_MAX_ANSWER_ITEMS = 10_000_000
_MAX_EXACT_CHARS = 20_000  # Longer output is folded and cut.
_CONTAINER_ITEMS = 4  # A list or a dict costs it as much as this many more items.
_MAX_IMAGE_BYTES = 700_000  # As base64, under the 1 MB that Claude Desktop accepts in a result.
_ABOUT_EXECUTE = (
    "Run Python code in a sandbox, and get back what it returns or else what it prints. Do as much "
    "as you can in one piece of code. It can await `call_tool(tool_name, params)`, "
    "`read_resource(uri)` and `get_prompt(name, arguments)`."
)


class ToolcellProvider:
    """Pass it as `CodeMode(sandbox_provider=ToolcellProvider())`."""

    def __init__(
        self,
        sandbox: AsyncSandbox | None = None,
        *,
        http: Http | None = None,
        max_image_pixels: int = _png.MAX_PIXELS,
        max_answer_items: int = _MAX_ANSWER_ITEMS,
        max_image_bytes: int = _MAX_IMAGE_BYTES,
    ) -> None:
        """Without `sandbox`, the first program starts a local one, which ends with this object.

        `max_image_pixels` limits the plots of one program, which the client has to decode.
        They are scaled to fit in `max_image_bytes` together.
        `max_answer_items` limits the items of all the lists and dicts in its value.
        With `http`, also pass `execute_description=provider.execute_description` to `CodeMode`.
        """
        self._http = _http.without_approvals(http, "FastMCP's code mode")
        self._max_image_pixels, self._max_answer_items = max_image_pixels, max_answer_items
        self._max_image_bytes = max_image_bytes
        self._sandbox = sandbox or AsyncSandbox.local()
        self._state_with_alias: bytes | None = None

    @property
    def execute_description(self) -> str:
        """It says what programs may reach, which a provider cannot add to `CodeMode`'s own."""
        return f"{_ABOUT_EXECUTE} {_http.about_network(self._http)}"

    async def run(
        self,
        code: str,
        *,
        inputs: dict[str, Any] | None = None,
        external_functions: dict[str, Callable[..., Any]] | None = None,
    ) -> Any:
        """Return the program's value, or else what it printed. Raise ToolError if it fails."""
        functions = external_functions or {}
        tools = [
            Tool(_ALIAS if name == "call_tool" else name, it) for name, it in functions.items()
        ]
        state = None
        if "call_tool" in functions:
            if self._state_with_alias is None:
                first = await self._sandbox.run(f"call_tool = {_ALIAS}", tools, keep_state=True)
                self._state_with_alias = _raise_if_failed(first).state
            state = self._state_with_alias
        result = _raise_if_failed(
            await self._sandbox.run(code, tools, inputs=inputs, state=state, http=self._http)
        )
        answer = await asyncio.to_thread(_answer, result, self._max_answer_items)
        if not result.images:
            return answer
        images = await self._plots(result.images)
        return images if answer is None else [answer, *images]

    async def _plots(self, images: list[bytes]) -> list[Image | str]:
        """Return the plots that fit, and then a note about any that were scaled or left out."""
        kept, cause = await asyncio.to_thread(_png.fitting, images, self._max_image_pixels)
        shown, notes = await _png_scaling.scaled_to_fit(self._sandbox, kept, self._max_image_bytes)
        if cause:
            notes.append(f"Plots left out: {len(images) - len(kept)}, as {cause}.")
        plots: list[Image | str] = [Image(data=data, format="png") for data in shown]
        return [*plots, "\n".join(notes)] if notes else plots


def _answer(result: Result, max_items: int) -> Any:
    if result.value is None:
        if result.repr or len(result.stdout) <= _MAX_EXACT_CHARS:
            return result.repr or result.stdout or None
        return Result(status="completed", stdout=result.stdout).text(_MAX_EXACT_CHARS)
    pending, room = [result.value], max_items
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            if (room := room - len(value) - _CONTAINER_ITEMS) < 0:
                return (
                    f"{result.repr}\nThe value is abridged, as it counts as over {max_items} items "
                    "(max_answer_items). Return a summary, or a part of it."
                )
            pending += value.values() if isinstance(value, dict) else value
    return result.value


def _raise_if_failed(result: Result) -> Result:
    if not result.ok:
        raise ToolError(result.text())
    return result
