"""`surface.py PART` prints what users can rely on in the version in the current folder.

Each line is one fact. Adding a name, an optional argument or a flag only adds lines, while
removing or altering one takes a line away. It knows nothing of any version's private layout.
"""

import importlib
import inspect
import os
import pkgutil
import re
import runpy
import sys
import tomllib
import typing
from pathlib import Path

import click

import toolcell

PROJECT = tomllib.loads(Path("pyproject.toml").read_text())["project"]
SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__aenter__", "_repr_html_")


def describe_hint(where, hint):
    """Yield the values of each `Literal` in a hint, and the keys of each `TypedDict`."""
    if typing.get_origin(hint) is typing.Literal:
        yield from (f"{where} may be {value!r}" for value in typing.get_args(hint))
    elif typing.is_typeddict(hint):
        yield f"{where} requires {sorted(hint.__required_keys__)}"
        for key, inner in typing.get_type_hints(hint).items():
            yield f"{where} has {key}"
            yield from describe_hint(f"{where}.{key}", inner)
    else:
        for inner in typing.get_args(hint):
            yield from describe_hint(where, inner)


def describe_function(where, function):
    yield f"{where} is {'async' if inspect.iscoroutinefunction(function) else 'plain'}"
    required = []
    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, TypeError):  # Some frameworks have hints that only a type checker reads.
        signature = inspect.signature(function)
    for index, each in enumerate(signature.parameters.values()):
        variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        name = each.kind.description if variadic else each.name
        position = f" at {index}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
        yield f"{where} takes {name}, {each.kind.description}{position}"
        if each.default is not each.empty:
            yield f"{where}({name}) defaults to {each.default!r}"
        elif not variadic:
            required.append(name)
        yield from describe_hint(f"{where}({name})", each.annotation)
    yield f"{where} requires {required}"


def describe_module(module):
    for name in module.__all__:
        where, value = f"{module.__name__}.{name}", getattr(module, name)
        yield f"{where} is exported"
        if not inspect.isclass(value):
            yield from describe_function(where, value) if callable(value) else ()
            continue
        bases = [base for base in value.__mro__[1:] if not base.__name__.startswith("_")]
        yield from (f"{where} is a {base.__name__}" for base in bases)
        for member, attribute in inspect.getmembers(value):
            if not member.startswith("_") or member in SPECIAL_METHODS:
                yield f"{where}.{member} exists"
                if inspect.isfunction(attribute) or inspect.ismethod(attribute):
                    yield from describe_function(f"{where}.{member}", attribute)


def describe_command(where, command):
    yield f"{where} requires {[each.opts for each in command.params if each.required]}"
    for parameter in command.params:
        info = parameter.to_info_dict()
        for flag in (*info["opts"], *info["secondary_opts"]):
            for key in "default", "envvar", "nargs", "multiple", "is_flag":
                yield f"{where} {flag} has {key} {info.get(key)!r}"
            for key in "name", "min", "max", "min_open":
                yield f"{where} {flag} has type {key} {info['type'].get(key)!r}"
            yield from (f"{where} {flag} may be {each}" for each in info["type"].get("choices", ()))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from describe_command(f"{where} {name}", subcommand)


def sdk():
    yield from describe_module(toolcell)
    for instance in toolcell.Tool("name", lambda: None), toolcell.ToolcellError("message"):
        names = (name for name in dir(instance) if not name.startswith("_"))
        yield from (f"a {type(instance).__name__} has {name}" for name in names)
    yield from (f"{extra} is an extra" for extra in PROJECT["optional-dependencies"])


def integrations():
    for found in pkgutil.iter_modules(["toolcell/integrations"], "toolcell.integrations."):
        if "._" not in found.name:
            yield from describe_module(importlib.import_module(found.name))


def command_line():
    for name, entry in PROJECT["scripts"].items():
        yield from describe_command(name, pkgutil.resolve_name(entry))


def server_flags():
    """Start server.py, and stop it when it hands its flags to click."""

    class Found(BaseException):
        pass

    def stop(command, *_):
        raise Found(command)

    click.Command.parse_args = stop
    try:
        runpy.run_path("server.py", run_name="__main__")
    except Found as found:
        yield from describe_command("server.py", *found.args)


def variables():
    """Yield the variables that the source names, and the effect of those that `local` passes on."""
    for file in Path("server.py"), *Path("broker").rglob("*.py"), *Path("toolcell").rglob("*.py"):
        yield from (f"{name} is used" for name in re.findall(r'"(TOOLCELL_\w+)"', file.read_text()))
    numbers = "TIMEOUT_S CPU_S TOOL_WAIT_S MEMORY_MB OUTPUT_BYTES TOOL_CALLS"
    numbers += " MAX_RUNS MAX_VALUE_MB WORKSPACE_MB"
    os.environ |= {f"TOOLCELL_{name}": str(n) for n, name in enumerate(numbers.split(), 200)}
    mode = os.environ.get("TEST_MODES", "landlock").split(",")[-1]
    os.environ |= {"TOOLCELL_ISOLATION": mode, "TOOLCELL_POLICY": "full"}
    os.environ["TOOLCELL_PRELOAD"] = "wave"
    with toolcell.Sandbox.local() as box:
        info, preloaded = box.info(), box.run("import sys; 'wave' in sys.modules").value
    effects = {**info["limits"], "preloaded": preloaded}
    effects |= {"isolation": info["isolation"], "policy": info["policy"]}
    yield from (f"Sandbox.local() has {name} {value}" for name, value in effects.items())


if __name__ == "__main__":
    assert Path(toolcell.__file__).parents[1] == Path.cwd(), "this is another version's SDK"
    print(*globals()[sys.argv.pop()](), sep="\n")
