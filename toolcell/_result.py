"""The result of a run, and how it is shown to a model and in a notebook.

All of its text came from the program, so the HTML is escaped and every list in `text()` is bounded.
Users' pickles name this module and its classes, so neither can be renamed or moved.
"""

import base64
import html
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from toolcell._shared import program_json

Status = Literal[
    "completed",
    "error",
    "timeout",
    "memory",
    "crashed",
    "forbidden",
    "tool_limit",
    "cancelled",
    "paused",
]
CallStatus = Literal["running", "succeeded", "failed", "pending"]
Approval = Literal["needed", "granted", "denied"]

_MAX_LISTED = 20
_MAX_ITEM_CHARS = 200
_MIN_ARGUMENT_CHARS = 40  # Room for a UUID in quotes.
_MAX_CALL_GROUPS = 40
_MAX_FURTHER_CALLS_CHARS = 8000  # For the arguments of the calls that get no line of their own.
_OUTCOMES = {"succeeded": "succeeded", "failed": "failed", "running": "may still take effect"}


@dataclass(frozen=True)
class Call:
    """One tool call. One that is `running` after its run has ended may still take effect."""

    tool: str
    args: dict[str, Any] | None  # None where they were unreadable, or too large to keep.
    status: CallStatus
    error: str | None = None
    id: str = field(default="", repr=False, compare=False)  # The same in every resume of its run.
    duration_ms: float | None = field(default=None, repr=False, compare=False)
    approval: Approval | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.tool}({_arguments(self)})"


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


@dataclass(frozen=True)
class EncodedValue:
    """JSON that has been checked. Given as a `Result`'s value, it is decoded when first read."""

    data: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Result:
    """How a run ended, and everything that it produced."""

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
    state_dropped_reasons: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    restarted: bool = field(default=False, repr=False, compare=False)
    session_note: str = field(default="", repr=False, compare=False)
    checkpoint: bytes | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        fields = vars(self)
        if isinstance(fields["value"], EncodedValue):
            fields["_value_json"] = fields.pop("value").data

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattribute__(self, name):
            if name in ("value", "__dict__"):  # `vars` and some serializers use the latter.
                _decode_value(self)
            return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # With the value decoded, so that any release can load the pickle.

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Give a pickle from an earlier release the fields that it lacks."""
        vars(self).update({"state_dropped_reasons": {}, "restarted": False, "session_note": ""})
        vars(self).update({"checkpoint": None} | fields)

    def _with(self, **changes: object) -> "Result":
        """As `dataclasses.replace`, but a large value stays undecoded."""
        copy = object.__new__(Result)
        object.__setattr__(copy, "__dict__", object.__getattribute__(self, "__dict__") | changes)
        return copy

    @property
    def ok(self) -> bool:
        return self.status == "completed"

    @property
    def pending(self) -> list[Call]:
        """The calls at which the run is paused: for an approval, or for a deferred result."""
        return [call for call in self.calls if call.status == "pending" and self.status == "paused"]

    def text(self) -> str:
        """Return what to show the model that wrote the program."""
        parts = [self.stdout.rstrip("\n"), self.repr]
        if self.stderr:
            parts.append("stderr:\n" + self.stderr.rstrip("\n"))
        if self.error:
            parts.append(str(self.error))
        if self.files:
            sizes = (f"{name} ({len(data)} bytes)" for name, data in self.files.items())
            parts.append(f"Files written: {short_list(sizes)}")
        if self.images:
            parts.append(f"Figures drawn: {len(self.images)}")
        if self.state_dropped:
            why = self.state_dropped_reasons
            named = (
                f"{name} ({why[name]})" if name in why else name for name in self.state_dropped
            )
            parts.append(f"Not kept for the next run: {short_list(named)}")
        if pending := [call for call in self.calls if call.status == "pending"]:
            state = "is paused at" if self.status == "paused" else "was stopped while waiting for"
            parts.append(f"The program {state} these tool calls:")
            parts.extend(_call_lines(pending))
        made = [call for call in self.calls if call.status != "pending"]
        if made and not self.ok:
            parts.append("These tool calls were already made, so do not repeat their effects:")
            parts.extend(_call_lines(made))
        elif running := [call for call in self.calls if call.status == "running"]:
            parts.append("The program ended before these tool calls did:")
            parts.extend(_call_lines(running))
        text = "\n".join(filter(None, parts)) or "The program ran and printed nothing."
        ordered = (self.session_note, text) if self.restarted else (text, self.session_note)
        return "\n".join(filter(None, ordered))

    def _repr_html_(self) -> str:
        pictures = (
            f'<img src="data:image/png;base64,{base64.b64encode(image).decode()}">'
            for image in self.images
        )
        return f"<pre>{html.escape(self.text())}</pre>{''.join(pictures)}"


def _decode_value(result: Result) -> None:
    fields = object.__getattribute__(result, "__dict__")
    if (data := fields.get("_value_json")) is not None:
        fields.setdefault("value", program_json.decode_checked(data))  # Threads may race.
        fields.pop("_value_json", None)


def clip(text: str, max_chars: int) -> str:
    return text if len(text) <= max_chars else f"{text[:max_chars]}..."


def short_list(items: Iterable[str]) -> str:
    items = list(items)
    rest = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(item[:_MAX_ITEM_CHARS] for item in items[:_MAX_LISTED]) + rest


def _arguments(call: Call) -> str:
    """Show a call's arguments. A long one is cut, so that it does not hide an id that follows."""
    if call.args is None:
        return "..."
    pairs = [(name, repr(value)) for name, value in call.args.items()]
    text = ", ".join(f"{name}={value}" for name, value in pairs)
    if len(text) > _MAX_ITEM_CHARS and len(pairs) > 1:
        share = max(_MIN_ARGUMENT_CHARS, _MAX_ITEM_CHARS // (len(pairs) + 1))
        text = ", ".join(f"{name}={clip(value, share)}" for name, value in pairs)
    return clip(text, _MAX_ITEM_CHARS)


def _outcome(call: Call) -> str:
    if call.status == "pending":
        return "needs approval" if call.approval == "needed" else "no result yet"
    if call.status == "failed" and call.approval in ("needed", "denied"):
        return "denied" if call.approval == "denied" else "not approved, and not run"
    return _OUTCOMES[call.status]


def _call_lines(calls: list[Call]) -> list[str]:
    """For each tool and outcome, list a few calls and then the arguments of the others.

    The smallest groups are served first, so that a hundred lookups cannot hide one refund.
    """
    groups: dict[tuple[str, str], list[Call]] = {}
    for call in calls:
        groups.setdefault((call.tool, _outcome(call)), []).append(call)
    shown = sorted(groups, key=lambda key: len(groups[key]))[:_MAX_CALL_GROUPS]
    per_group = max(3, _MAX_LISTED // len(shown))
    blocks, room = {}, _MAX_FURTHER_CALLS_CHARS
    for index, (tool, outcome) in enumerate(shown):
        group = groups[tool, outcome]
        block = blocks[tool, outcome] = [f"- {call}: {outcome}" for call in group[:per_group]]
        if further := group[per_group:]:
            listed = _argument_lists(further, room // (len(shown) - index))
            room = max(0, room - len(listed))
            block.append(f"- {len(further)} more of {tool}: {outcome}, in this order: {listed}")
    lines = [line for key in groups for line in blocks.get(key, ())]
    if others := [key for key in groups if key not in blocks]:
        counts = (f"{len(groups[key])} of {key[0]} ({key[1]})" for key in others)
        lines.append(f"- Other calls: {short_list(counts)}")
    return lines


def _argument_lists(calls: list[Call], room: int) -> str:
    """List the arguments of as many calls as fit, and always of the last: it shows the progress."""
    last = f"({_arguments(calls[-1])})"
    listed: list[str] = []
    for call in calls[:-1]:
        text = f"({_arguments(call)})"
        room -= len(text) + len(", ")
        if room < len(last):
            listed.append(f"{len(calls) - 1 - len(listed)} not shown")
            break
        listed.append(text)
    return ", ".join([*listed, last])
