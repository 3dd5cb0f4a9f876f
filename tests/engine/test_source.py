"""The dialects that a program may be written in, and what its value is."""

import pytest

FAILING = "total = 1\nif total:\n    print('a\\nb')\n    total / 0\n"


def indented(text, indent):
    return "".join(indent + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (FAILING, 4),
        (FAILING.rstrip(), 4),
        (FAILING.replace("\n", "\r\n"), 4),
        (FAILING.replace("\n", "\r"), 4),
        (f"\ufeff{FAILING}", 4),
        (f"#!/usr/bin/env python\n# coding: latin-1\n{FAILING}", 6),
        (indented(FAILING, "    "), 4),
        ("# A comment.\n" + indented(FAILING, "\t"), 5),
        (f"```python\n{FAILING}```", 5),
        (f"\n```\n{FAILING}```\n\n", 6),
        (f"~~~py\n{FAILING}~~~\n".replace("\n", "\r\n"), 5),
        (indented(f"```python\n{FAILING}```", "  "), 5),
    ],
)
def test_wrapping_changes_neither_meaning_nor_line_numbers(client, code, line):
    result = client.result(code)
    assert (result["stdout"], result["error"]["line"]) == ("a\nb\n", line)
    assert "    total / 0\n" in result["error"]["traceback"]


@pytest.mark.parametrize(
    ("code", "value"),
    [
        ("", None),
        ("# Nothing.", None),
        ("x = 1", None),
        ("1; 2", 2),
        ("0", 0),
        ("if True:\n    1", None),
        ('"""\n```\ncode\n```\n"""', "\n```\ncode\n```\n"),
        ("k = 2\ndef f(): return [k * n for n in (1, 2)]\nf()", [2, 4]),
        ("return 1\n2", 1),
        ("return\n2", None),
        ("if False: return 1\n2", 2),
        ("for a in (1, 2):\n    for b in (3, 4):\n        return a, b\n0", [1, 3]),
        ("for a in ():\n    pass\nelse:\n    return 1\n2", 1),
        ("while True:\n    if False: return 1\n    break\n2", 2),
        ("try:\n    return 1\nexcept BaseException:\n    return 2", 1),
        ("try:\n    return 1\nfinally:\n    return 2", 2),
        ("match 1:\n    case 1: return 'one'\n2", "one"),
        ("x = 1\ndef f():\n    global x\n    x += 1\nf()\nreturn x", 2),
        ("import asyncio\nx = await asyncio.sleep(0, 1)\ndef f(): return x\nreturn f()", 1),
        ("async def g(): yield 1\nasync for n in g(): return n", 1),
        ("import asyncio\nasync with asyncio.Lock(): return 1", 1),
        ("import sys\nawait __import__('asyncio').sleep(0)\nsys.exit()\n1", None),
    ],
)
def test_value_is_the_last_expression_or_a_return(client, code, value):
    assert client.value(code) == value


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("print(1)\nx = (", 2),
        ("return 1\nbreak", 2),
        ("class A:\n    return 1", 2),
        ("def f():\n    await g()", 2),
        ("print(1)\nyield 1", 2),
    ],
)
def test_syntax_error_has_its_line_and_nothing_runs(client, code, line):
    result = client.result(code)
    error = result["error"]
    assert (error["type"], error["line"], result["stdout"]) == ("SyntaxError", line, "")
    assert code.splitlines()[line - 1].strip() in error["traceback"]


def test_inputs_are_variables(client):
    assert client.value("def f(): return rows[0] + n\nf()", inputs={"rows": [1], "n": 2}) == 3


def test_long_chain_of_operators_compiles(client):
    assert client.value(" + ".join(["len('a')"] * 1200)) == 1200
