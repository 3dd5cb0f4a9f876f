"""The tool through which pydantic-ai asks about a web request that needs approval.

The model is not shown it, and it sends nothing. It notes the approval in the history, and the
request is sent when its program goes on, with the arguments that the checkpoint holds.
"""

from typing import Any

from pydantic_ai import FunctionToolset, RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from toolcell import Call
from toolcell.integrations import _pydantic_ai_history as history
from toolcell.integrations._code_mode import HTTP_TOOL

TOOLSET_ID = "toolcell-http"


def toolset() -> FunctionToolset[Any]:
    description = "Approves a web request of a paused program."
    tool = Tool[Any].from_schema(_approve, HTTP_TOOL, description, {"type": "object"}, True)
    return FunctionToolset([tool], id=TOOLSET_ID)


def waiting(ctx: RunContext[Any], call: Call) -> history.Waiting:
    """A wrapper around the capability may have renamed the tool."""
    names = (name for name, it in ctx.tools.items() if it.toolset_id == TOOLSET_ID)
    return history.Waiting(next(names, HTTP_TOOL), call.args or {}, "approval", None, True)


async def _approve(ctx: RunContext[Any], /, **args: Any) -> str:
    asked = history.asked(ctx.messages, ctx.tool_call_id or "")
    if not (asked and asked.is_request and ctx.tool_call_approved):
        raise ToolFailed("The request was not sent: no paused program is waiting for it.")
    if args != asked.args:
        raise ToolFailed(
            "The request was not sent: it was approved only with other arguments, and a request "
            f"cannot be changed. Those were: {args}"
        )
    history.save_approval(ctx)
    return "Approved, but not sent until the program goes on."
