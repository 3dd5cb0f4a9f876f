"""Calls of tools, in every form, bound as they would be if they ran and held against the schema."""

import ast
import dataclasses
import functools
from collections.abc import Iterator

from engine.check import literals
from engine.check.findings import Finding, Kind, closest, quote
from engine.check.literals import Partial, Unknown
from engine.check.survey import Survey
from engine.language import network, policy
from engine.tools import schemas
from engine.tools.functions import ToolFunction
from toolcell._shared import names
from toolcell._shared.protocol import HTTP_TOOL

_USAGE = "Call it as call_tool('name', {'argument': value})."


@dataclasses.dataclass(frozen=True)
class ToolCall:
    tool: ToolFunction
    args: object  # As `literals.read` gives them.
    raises: bool = True  # Otherwise a failure is the result `{"error": ...}`.


class _CannotBindError(Exception):
    pass


class _NoSuchToolError(Exception):
    pass


class Calls:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self.bound: dict[ast.AST, ToolCall] = {}
        self.findings: list[Finding] = []
        for node in survey.nodes:
            if isinstance(node, ast.Call):
                self.findings += self._check(node)

    def _check(self, node: ast.Call) -> Iterator[Finding]:
        tool = self._survey.tool(node.func)
        if not tool and not self._survey.is_call_tool(node.func):
            return
        # The form that returns its failure is guarded in a program that looks for one.
        is_guarded = not tool and bool(node.args) and isinstance(node.args[0], ast.Dict)
        is_guarded = is_guarded and self._looks_for_errors
        try:
            positional, keywords = _arguments(node)
            if tool:
                call: ToolCall | None = ToolCall(tool, _bind(tool, positional, keywords))
            else:
                call = None if positional is None else self._bind_call_tool(positional, keywords)
        except _CannotBindError as error:
            yield Finding(Kind.CALL, node, functools.partial(_explain_binding, tool, str(error)))
            return
        except _NoSuchToolError as error:
            if not is_guarded:
                yield Finding(Kind.CALL, node, functools.partial(self._explain_name, str(error)))
            return
        if call:
            self.bound[node] = call
            schema = call.tool.schema
            if not is_guarded and (misfits := literals.Matcher(schema).misfits(call.args, schema)):
                yield Finding(Kind.CALL, node, functools.partial(_explain, call.tool, misfits))

    @functools.cached_property
    def _looks_for_errors(self) -> bool:
        return any(type(it) is ast.Constant and it.value == "error" for it in self._survey.nodes)

    def _bind_call_tool(
        self, positional: list[object], keywords: dict[str, object]
    ) -> ToolCall | None:
        """This follows `Toolbox.call_tool`."""
        if len(positional) > 2:
            raise _CannotBindError(f"takes 2 positional arguments but got {len(positional)}")
        name, args = [*positional, None, None][:2]
        raises = not isinstance(name, dict)
        if isinstance(name, dict):
            if args not in (None, Unknown()) or keywords or not name.keys() <= {"tool", "args"}:
                raise _CannotBindError("takes a dict with only the keys 'tool' and 'args'")
            request, absent = name, Unknown() if isinstance(name, Partial) else None
            name, args = request.get("tool", absent), request.get("args", absent)
        elif name is None:
            name = keywords.pop("tool", Unknown() if isinstance(keywords, Partial) else None)
        if literals.type_of(name) not in (None, "string"):
            raise _CannotBindError("needs the name of a tool")
        if literals.type_of(args) not in (None, "null", "object"):
            raise _CannotBindError("takes a tool's arguments as a dict")
        tools = self._survey.tools
        if not isinstance(name, str) or not tools:  # A client that lists none may answer any name.
            return None
        tool = tools.get(names.identifier(name))
        if not tool or name not in (tool.spec.name, tool.__name__):
            if name in self._survey.tested or (name == HTTP_TOOL and network.JOB.has_http):
                return None
            raise _NoSuchToolError(name)
        if keywords.keys() == {"args"} and literals.type_of(keywords["args"]) in (None, "object"):
            is_certain = args is None and not isinstance(keywords, Partial)
            if args in (None, Unknown()):
                return ToolCall(tool, keywords["args"] if is_certain else Unknown(), raises)
        if isinstance(keywords, Partial):  # They may replace any of `args`.
            return ToolCall(tool, keywords, raises)
        merged = (args if isinstance(args, dict) else {}) | keywords
        is_whole = args is None or type(args) is dict
        return ToolCall(tool, merged if is_whole else Partial(merged), raises)

    def _explain_name(self, name: str) -> str:
        tools = self._survey.tools
        close = closest(name, tools)
        advice = f"Did you mean {tools[close].usage()}?" if close else None
        return f"there is no tool {quote(name)}. {advice or policy.suggest_tools(list(tools))}"


def _arguments(node: ast.Call) -> tuple[list[object] | None, dict[str, object]]:
    """Return the positional arguments, or None if there is a `*`, and the keywords."""
    keywords: dict[str, object] = {}
    is_whole = True
    for keyword in node.keywords:
        value = literals.read(keyword.value)
        given = {keyword.arg: value} if keyword.arg else value
        is_whole &= type(given) is dict
        for name, each in given.items() if isinstance(given, dict) else ():
            if name in keywords:
                raise _CannotBindError(f"got two values for the argument {quote(name)}")
            keywords[name] = each
    is_starred = ast.Starred in map(type, node.args)
    positional = None if is_starred else [literals.read(it) for it in node.args]
    return positional, keywords if is_whole else Partial(keywords)


def _bind(
    tool: ToolFunction, positional: list[object] | None, keywords: dict[str, object]
) -> object:
    is_whole = positional is not None and not isinstance(keywords, Partial)
    try:
        if positional and len(positional) == 1 and not keywords:
            lone = positional[0]
            may_be_whole = literals.type_of(lone) in (None, "object")
            if may_be_whole and not schemas.bind(tool.schema, [{}], {}):  # It is the whole object.
                return lone if is_whole else Unknown()
        args = schemas.bind(tool.schema, positional or [], keywords)
    except TypeError as error:
        raise _CannotBindError(error) from None
    return args if is_whole else Partial(args)


def _explain_binding(tool: ToolFunction | None, problem: str) -> str:
    if not tool:
        return f"call_tool() {problem}. {_USAGE}"
    return f"{tool.__name__}() {problem}. Call it as {tool.usage()}."


def _explain(tool: ToolFunction, misfits: list[literals.Misfit]) -> str:
    parts = []
    for misfit in misfits[:3]:
        place = f"{tool.__name__}()"
        if misfit.path:
            first, *rest = map(quote, misfit.path)
            place = f"{place} argument {first}{''.join(f'[{it}]' for it in rest)}"
        parts.append(f"{place} {misfit.explain()}")
    return f"{' '.join(dict.fromkeys(parts))} Call it as {tool.usage()}."
