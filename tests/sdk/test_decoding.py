"""What a program's value and arguments may cost the client once they are decoded."""

import asyncio
import copy
import dataclasses
import gc
import pickle
import tracemalloc

import msgspec
import pytest

from tests.harness import TOKEN
from tests.sdk.scripted import INFO, LIMITS, Scripted
from toolcell import Result, Sandbox, Tool, ToolcellError
from toolcell._shared.limits import MB

NESTED = b"[" * 50 + b"]" * 50
LARGE_LIMITS = INFO | {"limits": LIMITS | {"max_value_mb": 64, "tool_calls": 10_000}}


def count(items):
    return len(items)


def traced(work):
    """Return what `work` returns, the megabytes that it left allocated, and the most at once."""
    tracemalloc.start()
    try:
        return work(), *(size / MB for size in tracemalloc.get_traced_memory())
    finally:
        tracemalloc.stop()


@pytest.fixture
def frugal(server):
    with Sandbox(server.url, token=TOKEN, max_decoded_mb=10) as box:
        yield box


@pytest.mark.slow
def test_twenty_million_lists_are_refused_as_an_argument_and_as_the_value(python):
    data = b'{"items":[' + b"[]," * 19_999_999 + b"[]]}"

    def script(exchange):
        params = {"tool": "count", "args_blob": {"id": 0, "size": len(data)}}
        exchange.send(id="call", method="call_tool", params=params)
        reply = exchange.serve_reads([data], until="call")
        exchange.deliver(value=data)
        exchange.complete(stdout=str(reply))

    with Scripted(script, info=LARGE_LIMITS) as server:
        code = f"""
import toolcell
box = toolcell.Sandbox({server.url!r})
print(box.run("", [toolcell.Tool("count", lambda items: len(items))]).text())
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
        argument, value, *_, peak_kb = python(code).splitlines()
    assert "over 1024 MB once decoded (max_decoded_mb)" in argument
    assert value.startswith("DeliveryError") and "over 1024 MB once decoded" in value
    assert int(peak_kb) < 300 * 1024


def test_lists_nested_fifty_deep_are_refused_and_the_connection_lives():
    def script(exchange):
        exchange.deliver(value=b"[" + b",".join([NESTED] * 240_000) + b"]")
        exchange.complete()

    with Scripted(script, lambda it: it.complete(value=1), info=LARGE_LIMITS) as server:
        with Sandbox(server.url) as box:
            assert "max_decoded_mb" in box.run("1").text()
            assert box.run("1").value == 1
        assert len(server.requests) == 1


@pytest.mark.parametrize("size", [200_000, 600_000], ids=["in the message", "in a blob"])
def test_bound_can_be_set(frugal, size):
    result = frugal.run(f"open('kept', 'w').close(); [[]] * {size}")
    assert (result.error.type, result.value, list(result.files)) == (
        "DeliveryError",
        None,
        ["kept"],
    )
    assert "over 10 MB" in result.text()
    (call,) = frugal.run(f"count([[]] * {size})", [count]).calls
    assert call.status == "failed" and "over 10 MB" in call.error
    assert frugal.run("count([[]] * 50_000)", [count]).value == 50_000


@pytest.mark.parametrize("bound", [0, float("nan"), float("inf")])
def test_bound_must_be_a_size(bound):
    with pytest.raises(ToolcellError, match="max_decoded_mb"):
        Sandbox("ws://127.0.0.1", max_decoded_mb=bound)


def test_calls_in_flight_share_the_bound(frugal):
    release = asyncio.Event()

    async def hold(items):
        await release.wait()

    async def let_go():
        release.set()

    code = """
import asyncio
first = asyncio.ensure_future(hold([[]] * 60_000))
await asyncio.sleep(0)
try: await count([[]] * 60_000)
except ToolError as error: print(error)
await let_go()
await first
await count([[]] * 60_000)
"""
    result = frugal.run(code, [hold, let_go, count], tool_style="async")
    assert "make fewer calls at once" in result.stdout and result.value == 60_000


def test_records_of_calls_are_bounded_once_decoded(box, monkeypatch):
    monkeypatch.setattr("toolcell._client.arguments._MAX_RECORDED_DECODED_BYTES", 20 * MB)
    code = "x = []\nfor _ in range(49): x = [x]\nfor _ in range(12): count([x] * 600)\ncount([1])"
    kept = [call.args is not None for call in box.run(code, [count]).calls]
    assert 3 <= sum(kept) <= 8 and kept[-1]


def test_records_of_errors_are_bounded(box, monkeypatch):
    monkeypatch.setattr("toolcell._client.calls._MAX_RECORDED_ERROR_CHARS", 5000)
    code = "[len(call_tool({'tool': 'fail'})['error']['message']) for _ in range(2)]"
    result = box.run(code, [Tool("fail", lambda: {}["x" * 3000])])
    assert min(result.value) > 3000 and [len(it.error) > 3000 for it in result.calls] == [1, 0]


@pytest.mark.parametrize("call", ["fail(items)", "async_fail(items)", "fail(items, extra=1)"])
def test_arguments_of_failed_calls_do_not_wait_for_the_garbage_collector(box, call):
    def fail(items):
        raise ValueError

    async def async_fail(items):
        raise ValueError

    code = f"items = [[]] * 30_000\nfor _ in range(8):\n try: {call}\n except Exception: pass"
    gc.disable()
    try:
        _, _, peak_mb = traced(lambda: box.run(code, [fail, async_fail]))
    finally:
        gc.enable()
    assert peak_mb < 9  # The arguments of one call take 2 MB.


def test_collector_does_not_run_while_a_value_is_decoded(box):
    result, passes = box.run("[[]] * 100_000"), []
    gc.callbacks.append(lambda *_: passes.append(1))
    try:
        assert len(result.value) == 100_000
    finally:
        gc.callbacks.pop()
    assert len(passes) < 20 and gc.isenabled()


def test_unread_value_costs_only_its_bytes(box):
    def run_and_show():
        result = box.run("[[]] * 500_000")
        assert result.ok and result.text() and repr(result) and result._repr_html_()
        return result

    result, _, peak_mb = traced(run_and_show)
    assert peak_mb < 12  # Decoded, it takes 32 MB.
    assert result.value is result.value and len(result.value) == 500_000


@pytest.mark.parametrize(
    "read",
    [
        lambda result: pickle.loads(pickle.dumps(result)).value,
        lambda result: copy.deepcopy(result).value,
        lambda result: dataclasses.replace(result, stdout="").value,
        lambda result: dataclasses.asdict(result)["value"],
        lambda result: vars(result)["value"],
        lambda result: msgspec.to_builtins(result)["value"],
        lambda result: msgspec.json.decode(msgspec.json.encode(result))["value"],
    ],
    ids=range(7),
)
def test_result_with_an_unread_value_is_an_ordinary_dataclass(box, read):
    assert read(box.run("list(range(10_000))")) == list(range(10_000))


def test_result_with_an_unread_value_compares_and_is_frozen(box):
    result = box.run("list(range(10_000))")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.value = 1
    same = {name: getattr(result, name) for name in ("status", "run_id", "repr", "usage")}
    assert result == Result(**same, value=list(range(10_000))) != Result(**same)


def test_state_is_held_once(box):
    code = "import os; data = os.urandom(24 * 2**20)"
    result, _, peak_mb = traced(lambda: box.run(code, keep_state=True))
    assert type(result.state) is bytes and peak_mb < 1.6 * len(result.state) / MB
    later, _, peak_mb = traced(lambda: box.run("len(data)", state=result.state))
    assert later.value == 24 * MB and peak_mb < 12
