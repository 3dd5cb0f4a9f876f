"""What a run leaves, and how it reads to a model and in a notebook.

All of its text came from the program. The HTML is escaped, and every list in `text()` is bounded.
"""

import base64
import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal[
    "completed", "error", "timeout", "memory", "crashed", "forbidden", "tool_limit", "cancelled"
]
CallStatus = Literal["running", "succeeded", "failed"]

_LISTED = 20
_CALL_CHARS = 200
_OUTCOMES = {"succeeded": "succeeded", "failed": "failed", "running": "may still take effect"}


@dataclass(frozen=True)
class Call:
    """One tool call. One that is `running` after its run has ended may still take effect."""

    tool: str
    args: dict[str, Any] | None  # None where they were unreadable, or too large to keep.
    status: CallStatus
    error: str | None = None

    def __str__(self) -> str:
        pairs = (self.args or {}).items()
        args = "..." if self.args is None else ", ".join(f"{k}={v!r}" for k, v in pairs)
        return f"{self.tool}({args if len(args) <= _CALL_CHARS else args[:_CALL_CHARS] + '...'})"


@dataclass(frozen=True)
class RunError:
    """Why a run failed: the program's exception, or what ended it from outside."""

    type: str
    message: str
    line: int | None = None
    traceback: str = ""

    def __str__(self) -> str:
        return self.traceback.rstrip() or f"{self.type}: {self.message}"


@dataclass(frozen=True)
class Usage:
    """What a run cost, measured outside the program."""

    wall_ms: float = 0
    cpu_ms: float = 0
    peak_memory_mb: float = 0
    tool_calls: int = 0


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, and all that it left."""

    status: Status
    run_id: str = ""
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    value: Any = field(default=None, repr=False)
    repr: str | None = None
    error: RunError | None = None
    usage: Usage = Usage()
    calls: list[Call] = field(default_factory=list, repr=False)
    files: dict[str, bytes] = field(default_factory=dict, repr=False)
    images: list[bytes] = field(default_factory=list, repr=False)
    state: bytes | None = field(default=None, repr=False)
    state_dropped: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.status == "completed"

    def text(self) -> str:
        """Return what to show the model that wrote the program."""
        parts = [self.stdout.rstrip("\n"), self.repr]
        if self.stderr:
            parts.append("stderr:\n" + self.stderr.rstrip("\n"))
        if self.error:
            parts.append(str(self.error))
        if self.files:
            sizes = (f"{name} ({len(data)} bytes)" for name, data in self.files.items())
            parts.append(f"Files written: {_some(sizes)}")
        if self.images:
            parts.append(f"Figures drawn: {len(self.images)}")
        if self.state_dropped:
            parts.append(f"Not kept for the next run: {_some(self.state_dropped)}")
        if self.calls and not self.ok:
            parts.append("These tool calls were already made, so do not repeat their effects:")
            parts.extend(_account(self.calls))
        elif running := [call for call in self.calls if call.status == "running"]:
            parts.append("The program ended before these tool calls did:")
            parts.extend(_account(running))
        return "\n".join(filter(None, parts)) or "The program ran and printed nothing."

    def _repr_html_(self) -> str:
        pictures = (
            f'<img src="data:image/png;base64,{base64.b64encode(image).decode()}">'
            for image in self.images
        )
        return f"<pre>{html.escape(self.text())}</pre>{''.join(pictures)}"


def _some(items: Iterable[str]) -> str:
    items = list(items)
    rest = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(item[:_CALL_CHARS] for item in items[:_LISTED]) + rest


def _account(calls: list[Call]) -> list[str]:
    """Name every tool and outcome, so that many reads cannot crowd out the one refund."""
    groups: dict[tuple[str, str], list[Call]] = {}
    for call in calls:
        groups.setdefault((call.tool, _OUTCOMES[call.status]), []).append(call)
    each = max(3, _LISTED // len(groups))
    lines = []
    for (tool, outcome), group in groups.items():
        lines += [f"- {call}: {outcome}" for call in group[:each]]
        if len(group) > each:
            lines.append(f"- {len(group) - each} more of {tool}: {outcome}")
    return lines
