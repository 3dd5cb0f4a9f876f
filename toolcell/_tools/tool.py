"""A function that a program may call, under a name and a schema that the model can be shown."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from toolcell._errors import bad_request
from toolcell._shared import names
from toolcell._shared.extras import missing_extra
from toolcell._tools.signature import name_of, signature_of


class Tool:
    """A plain or async function, called with the program's arguments as keywords.

    A schema or description that is not given is taken from the function's hints or docstring. With
    `validate`, arguments must also match `input_schema`. That needs the `jsonschema` extra.

    A call that `needs_approval` pauses the run. That may be a plain or async function, which is
    given those of the call's arguments that it has parameters for.
    """

    needs_approval: bool | Callable[..., object] = False

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        input_schema: Mapping[str, Any] | bool | None = None,
        description: str | None = None,
        *,
        output_schema: Mapping[str, Any] | bool | None = None,
        validate: bool = False,
        needs_approval: bool | Callable[..., object] = False,
    ) -> None:
        try:
            self._signature = signature = signature_of(function)
        except (TypeError, ValueError) as error:
            raise bad_request(f"{name} cannot be a tool: {error}") from None
        input_schema, output_schema = _as_object(input_schema), _as_object(output_schema)
        self.name = name
        self.function = function
        self.input_schema = signature.input_schema if input_schema is None else dict(input_schema)
        self.description = signature.description if description is None else description
        self.output_schema = (
            signature.output_schema if output_schema is None else dict(output_schema)
        )
        # A schema given by hand limits which arguments a program can set. See `Signature.bind`.
        self._shown = None if input_schema is None else input_schema.get("properties")
        self._closed = (
            self.input_schema.get("additionalProperties") is False
            and "patternProperties" not in self.input_schema
        )
        if self._closed and input_schema is not None:
            self._shown = self._shown or ()
        self._validate = _validator(name, self.input_schema) if validate else None
        self.needs_approval = needs_approval

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, {self.function!r})"

    def _spec(self, *, with_result: bool) -> dict[str, object]:
        """Return this tool as a member of `tools` in the `execute` request."""
        spec: dict[str, object] = {"name": self.name, "input_schema": self.input_schema}
        if self.description:
            spec["description"] = self.description
        if with_result and self.output_schema:
            spec["output_schema"] = self.output_schema
        return spec

    def _call(self, args: dict[str, Any]) -> object:
        """Check and convert a program's arguments, then call the function with them."""
        positional, keywords = self._bind(args)
        return self.function(*positional, **keywords)

    def _ask(self, args: dict[str, Any]) -> object:
        """Check and convert a program's arguments, then say whether the call needs approval."""
        given = self._signature.by_name(*self._bind(args))
        if not callable(question := self.needs_approval):
            return question
        for name, schema in self.input_schema.get("properties", {}).items():
            if isinstance(schema, Mapping) and "default" in schema:
                given.setdefault(name, schema["default"])
        wanted = inspect.signature(question).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in wanted.values()):
            given = {name: value for name, value in given.items() if name in wanted}
        by_position = [name for name, it in wanted.items() if it.kind is it.POSITIONAL_ONLY]
        return question(*[given.pop(name) for name in by_position if name in given], **given)

    def _bind(self, args: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        try:
            if self._validate:
                self._validate(args)
            return self._signature.bind(args, self._shown, self._closed)
        except ValueError as error:
            raise ValueError(f"{names.identifier(self.name)}() {error}") from None


def _as_object(schema: Mapping[str, Any] | bool | None) -> Mapping[str, Any] | None:
    """In JSON Schema, `true` allows every value and `false` none."""
    if isinstance(schema, bool):
        return {} if schema else {"not": {}}
    return schema


def _validator(name: str, schema: Mapping[str, Any]) -> Callable[[dict[str, Any]], None]:
    try:
        from toolcell._tools.validation import SchemaValidator
    except ImportError as error:
        raise missing_extra("validate=True", "jsonschema", error) from None
    try:
        return SchemaValidator(schema).validate
    except ValueError as error:
        raise bad_request(f"{name} cannot be a tool: its input_schema {error}") from None


Tools = Iterable[Tool | Callable[..., Any]]


def tools_by_name(tools: Tools) -> dict[str, Tool]:
    """Return the tools by name, refusing two that a program could not tell apart."""
    if not isinstance(tools, Iterable):
        raise bad_request(f"tools must be a list of functions or Tool objects, not {tools!r}")
    found: dict[str, Tool] = {}
    for item in tools:
        tool = item if isinstance(item, Tool) else Tool(_default_name(item), item)
        name = names.identifier(tool.name)
        if name in names.RESERVED:
            raise bad_request(f"a tool cannot be named {name}: every program has that name")
        if name in found:
            raise bad_request(f"two tools would both be the function {name}: rename one")
        found[name] = tool
    return {tool.name: tool for tool in found.values()}


def _default_name(function: Callable[..., Any]) -> str:
    if not callable(function) or inspect.isclass(function):
        raise bad_request(f"tools must be a list of functions or Tool objects, not of {function!r}")
    name = name_of(function)
    if not name.isidentifier():
        raise bad_request(f"{function!r} has no name: pass it as Tool(name, function)")
    return name
