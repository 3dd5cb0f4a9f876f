"""A web request that needs approval, asked and answered as `HumanInTheLoopMiddleware` would.

A request is none of the agent's tools, so no middleware sees it. It can only be sent as it was
shown or not at all, and so takes neither `edit` nor `respond`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.middleware.human_in_the_loop import ApproveDecision, RejectDecision
from pydantic import TypeAdapter

from toolcell import Call

_DECISIONS = ("approve", "reject")


def question(
    call: Call, reviewers: Sequence[HumanInTheLoopMiddleware[Any, Any, Any]]
) -> tuple[str | None, dict[str, Any]]:
    """Return the name of the batch that it joins, if it joins one, and its interrupt's fields."""
    args = call.args or {}
    description = f"A program wants to send {args.get('method')} {args.get('url')}"
    action = {"name": call.tool, "args": args, "description": description}
    if reviewers and reviewers[0].interrupt_mode == "per_call":
        value = {"type": "tool_approval", "tool_call_id": call.id, **action}
        schema = TypeAdapter[Any](ApproveDecision | RejectDecision).json_schema()
        return None, {"id": call.id, "value": value, "response_schema": schema}
    config = {"action_name": call.tool, "allowed_decisions": [*_DECISIONS]}
    batch = {"action_requests": [action], "review_configs": [config]}
    return reviewers[0].name if reviewers else call.tool, {"id": call.id, "value": batch}


def denial(decision: object) -> str | None:
    """Return the program's error message, or None if the request is approved."""
    if not isinstance(decision, Mapping) or decision.get("type") not in _DECISIONS:
        raise ValueError(
            f"the decision {decision!r} is not allowed for a web request: its type must be one "
            f"of {[*_DECISIONS]}"
        )
    if decision["type"] == "approve":
        return None
    reason = f", with the reason: {message}" if (message := decision.get("message")) else "."
    return f"The user rejected the request{reason}"
