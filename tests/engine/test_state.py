"""A run continues from state, which keeps what it can and names the rest."""

import random

import pytest

from tests.engine.conftest import completed


def add(a: int, b: int):
    return a + b


def keep(box, code, **options):
    return completed(box.run(code, keep_state=True, **options))


KEPT = {
    "data": ("a = {'k': [1, (2.5, None)], 3: {b'x'}}", "a == {'k': [1, (2.5, None)], 3: {b'x'}}"),
    "imports": (
        "import json as j, xml.dom.minidom\nfrom math import floor",
        "j.dumps(floor(1.5)) == '1' and bool(xml.dom.minidom.parseString('<a/>'))",
    ),
    "two names": ("a = b = []", "a is b"),
    "shared part": (
        "row = {}\nrows = [row]\nby = {1: rows, 2: lambda r=row: r}",
        "by[1][0] is row is by[2]() and by[1] is rows",
    ),
    "part with no name": ("a = [[]]\nb = (a[0],)\nc = [b]", "a[0] is b[0] is c[0][0]"),
    "cycle": ("a, b = [], []\na.append(b); b.append(a)", "a[0] is b and b[0] is a"),
    "new globals": ("n = 1\ndef bump():\n    global n\n    n += 1", "n = 5; bump(); n == 6"),
    "later global": ("f = lambda: later", "later = True; f()"),
    "shared closure": (
        "def make(n=0):\n    def up():\n        nonlocal n\n        n += 1\n"
        "    return up, lambda: n\nup, read = make(); up()",
        "up(); read() == 2",
    ),
    "decorators": (
        "import functools\n@functools.lru_cache(8)\n"
        "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "half = functools.partial(round, ndigits=1)",
        "fib(30) == 832040 and fib.cache_info().maxsize == 8 and half(0.26) == 0.3",
    ),
    "single dispatch": (
        "import functools\n@functools.singledispatch\ndef f(x): return 0\n"
        "f.register(list, lambda x: 1 + f(x[0])); f([1])",
        "f.register(str, lambda x: 2); (f(None), f([0]), f([''])) == (0, 1, 3)",
    ),
    "classes": (
        "import abc, functools\nclass A(abc.ABC):\n    made = []\n"
        "    def __init__(self): self.made.append(self)\n"
        "    @property\n    def one(self): return 1\n"
        "    @functools.cached_property\n    def two(self): return 2\n"
        "class B(A):\n    def __init__(self): super().__init__()\nb = B()",
        "type(b) is B and A.made == [b] and B().one + b.two == 3 and len(A.made) == 2",
    ),
    "dataclass": (
        "import dataclasses as d\n@d.dataclass\nclass P:\n    x: int\n"
        "    y: list = d.field(default_factory=list)\np = P(1)",
        "@d.dataclass\nclass Q(P):\n    z: int = 0\np == P(1) and d.astuple(Q(2)) == (2, [], 0)",
    ),
    "slots": (
        "import dataclasses as d\n@d.dataclass(slots=True, frozen=True)\nclass P:\n    x: int\n"
        "seen = {P(1)}",
        "P(1) in seen",
    ),
    "enum and named tuple": (
        "import collections, enum\nclass E(enum.Enum):\n    A = 1\n"
        "    def low(self): return self.name.lower()\n"
        "N = collections.namedtuple('N', 'e')\nn = N(E.A)",
        "type(n) is N and n.e is E.A is E(1) and n.e.low() == 'a'",
    ),
    "typing": (
        "from typing import *\nT = TypeVar('T')\nclass Box(Generic[T]): pass\n"
        "class Row(TypedDict):\n    a: Optional[int]\nclass N(NamedTuple):\n    a: Box[int]",
        "Row(a=1) == {'a': 1} and N(1).a == 1 and isinstance(Box[int](), Box)",
    ),
    "names of types": (
        "import sys, typing\nId, P = typing.NewType('Id', int), typing.ParamSpec('P')\n"
        "exec('type Ids = list[Id]' if sys.version_info >= (3, 12) else 'Ids = list[Id]')\n"
        "def f(ids: Ids, call: typing.Callable[P, Id]): return Id(ids[0])",
        "f([1], None) == 1 and f.__annotations__['call'].__args__ == (P, Id)",
    ),
    "exception": (
        "class Late(Exception):\n    def __init__(self, a, b): super().__init__(a + b)\n"
        "e = Late('x', 'y')",
        "type(e) is Late and str(e) == 'xy'",
    ),
    "built-in exceptions": (
        "a, b = SystemExit(2), StopIteration(3)\nc = UnicodeDecodeError('x', b'x', 0, 1, 'why')",
        "(a.code, b.value, c.reason) == (2, 3, 'why')",
    ),
    "library objects": (
        "import collections, datetime, decimal, io, logging, pathlib, random, re\n"
        "d = collections.defaultdict(lambda: 7); r = random.Random(1); p = re.compile('a')\n"
        "rest = datetime.date.min, decimal.Decimal(1), pathlib.Path('a'), logging.getLogger('a')\n"
        "s = io.StringIO('text')",
        "(d[0], r.random(), p.pattern, s.read()) == (7, random.Random(1).random(), 'a', 'text')",
    ),
    "pydantic": (
        "import pydantic\nclass M(pydantic.BaseModel):\n    a: int\nm = M(a=1)",
        "m == M(a='1') and m.model_dump() == {'a': 1}",
    ),
    "own module": (
        "open('lib.py', 'w').write('class K: pass')\n"
        "import importlib; importlib.invalidate_caches()\nimport lib\nk = lib.K()",
        "type(k) is lib.K",
    ),
    "workspace": (
        "import os\nos.makedirs('empty/too'); open('a', 'w').write('x')",
        "open('a').read() == 'x' and os.path.isdir('empty/too')",
    ),
    "database": (
        "import sqlite3\nsqlite3.connect('d').executescript('create table t(a)').close()",
        "sqlite3.connect('d').execute('select * from t').fetchall() == []",
    ),
}


@pytest.mark.parametrize("name", KEPT)
def test_state_keeps_through_two_more_runs(box, name):
    code, check = KEPT[name]
    first = keep(box, code)
    second = keep(box, "", state=first.state)
    assert first.state_dropped == second.state_dropped == []
    assert completed(box.run(check, state=second.state)).value is True


def test_frames_that_shared_memory_stay_independent(data_box):
    code = """
        import numpy as np, pandas as pd
        a = pd.DataFrame({"n": [1, 2], "s": ["x", "y"], "c": pd.Categorical([1, 2])})
        others = [a.rename(columns=str), a.reset_index(drop=True), a.assign(), a[["n", "s", "c"]]]
        same, array = a, np.arange(3)"""
    check = """
        for other in others: other.iloc[0] = other.iloc[1]
        array[0] = 9
        a.iloc[0].tolist(), array, same is a"""
    result = data_box.run(check, state=keep(data_box, code).state)
    assert completed(result).value == [[1, "x", 1], [9, 1, 2], True]


def test_what_cannot_be_kept_is_named_and_the_rest_is_kept(jailed_box):
    code = """
        import sqlite3, threading
        rows = [1]
        log, lazy, db = open("log", "w"), (n for n in rows), sqlite3.connect(":memory:")
        mixed = [rows, threading.Lock()]
        class Stubborn:
            def __reduce__(self): raise SystemExit
        stubborn = Stubborn()
        log.write("kept")"""
    first = keep(jailed_box, code)
    assert first.state_dropped == ["db", "lazy", "log", "mixed", "stubborn"]
    later = jailed_box.run("rows, open('log').read(), 'lazy' in globals()", state=first.state)
    assert completed(later).value == [[1], "kept", False]


def test_kept_function_calls_the_new_runs_tools_in_its_own_style(box):
    def subtract(a: int, b: int):
        return a - b

    subtract.__name__ = "add"
    state = keep(box, "def plain(): return add(5, 1) + 0\nalias = add", tools=[add]).state
    state = keep(box, "async def later(): return await add(5, 2)", tools=[add], state=state).state
    for code in (
        "plain(), await later(), await alias(5, 3)",
        "import asyncio\nplain(), asyncio.run(later()), alias(5, 3)",
    ):
        assert completed(box.run(code, tools=[subtract], state=state)).value == [4, 3, 2]


def test_decorated_tool_is_kept(box):
    code = """
        import functools
        @functools.wraps(add)
        def twice(*args): return 2 * add(*args)
        cached = functools.cache(add)"""
    state = keep(box, code, tools=[add]).state
    assert completed(box.run("twice(1, 2), cached(1, 2)", tools=[add], state=state)).value == [6, 3]


def test_tool_of_an_earlier_run_is_gone(box):
    state = keep(box, "alias = add", tools=[add]).state
    assert box.run("add(1, 2)", state=state).error.type == "NameError"
    assert box.run("alias(a=1, b=2)", state=state).error.type == "ToolError"


def test_error_in_a_kept_function_shows_both_programs(box):
    state = keep(box, "\n\ndef invert(n):\n    return 1 / n").state
    error = box.run("invert(0)", state=state).error
    assert error.line == 1
    assert "line 4, in invert\n    return 1 / n" in error.traceback


def test_new_inputs_and_files_replace_kept_ones(box):
    state = keep(box, "", inputs={"a": 1, "b": 1}, files={"f": b"old", "g": b"old"}).state
    code = "a, b, open('f').read(), open('g').read()"
    result = completed(box.run(code, state=state, inputs={"a": 2}, files={"f": b"new"}))
    assert (result.value, result.files, result.state) == ([2, 1, "new", "old"], {}, None)


@pytest.mark.parametrize(("code", "n"), [("n = 2\n1 / 0", 2), ("n = 2\nexit(1)", 2), ("n = (", 1)])
def test_state_survives_an_error(box, code, n):
    failed = box.run(code, state=keep(box, "n = 1").state, keep_state=True)
    assert failed.status == "error"
    assert box.run("n", state=failed.state).value == n


def test_after_a_kill_the_state_is_the_one_that_went_in(box):
    state = keep(box, "n = 1").state
    killed = box.run("n = 2\nwhile True: pass", state=state, keep_state=True, cpu_s=0.1)
    assert (killed.status, killed.state) == ("timeout", state)


def test_state_past_the_limit_sheds_its_largest_parts_and_names_the_flag(tight):
    code = "huge = bytes(2**21)\nlarge = [bytes(700_000)]\nalias = [large[0][:9]]\nsmall = 1"
    first = keep(tight, code, files={"a": random.randbytes(600_000), "b": b"1"})
    assert first.state_dropped == ["huge", "large"]
    assert "--max-value-mb" in first.stderr
    code = "import os\nsmall, len(alias), sorted(os.listdir())"
    assert completed(tight.run(code, state=first.state)).value == [1, 1, ["a", "b"]]


def test_kept_function_obeys_the_new_runs_policy(box):
    state = keep(box, "def read(): return open('a')").state
    assert "strict" in box.run("read()", state=state, policy="strict").error.message
