"""No call is made twice or without its approval, whatever befalls a run or its checkpoint."""

import asyncio
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.compat.releases import RELEASES, unpack
from tests.harness import ROOT, TOKEN, Server
from tests.jail.takeover import TAKEOVER
from tests.ledger import Ledger
from toolcell import AsyncSandbox, Sandbox, Tool, ToolcellError
from toolcell._client import gate, journal

APPLICATION = """
import os, pathlib, signal, sys
from toolcell import Sandbox, Tool

def refund(order: int, key: str):
    with open("ledger", "a") as ledger:
        print(order, file=ledger)

tools = [Tool("refund", refund, needs_approval=lambda order: order > 1)]
code = '''
import uuid
for order in 1, 2, 3, 4:
    try: refund(order, str(uuid.uuid4()))
    except ToolError as error: print(order, error)
'''
stored, box = pathlib.Path("stored"), Sandbox.local()
if stored.exists():
    id, _, checkpoint = stored.read_bytes().partition(b" ")
    decision = {"approve": [id.decode()]} if sys.argv[1] == "yes" else {"deny": {id.decode(): "No"}}
    result = box.resume(checkpoint, tools, **decision)
else:
    result = box.run(code, tools)
if result.pending:
    stored.write_bytes(b"%b %b" % (result.pending[0].id.encode(), result.checkpoint))
    os.kill(os.getpid(), signal.SIGKILL)
print(result.status, result.stdout, end="")
"""


def ids(result):
    return [call.id for call in result.pending]


@pytest.mark.slow
def test_each_payment_is_made_once_though_the_application_is_killed_at_each_pause(tmp_path):
    def start(answer):
        command = [sys.executable, "-c", f"import sys; sys.path[0] = {str(ROOT)!r}\n{APPLICATION}"]
        done = subprocess.run([*command, answer], cwd=tmp_path, capture_output=True, check=False)
        return done.returncode, done.stdout, (tmp_path / "ledger").read_text().split()

    assert start("") == (-signal.SIGKILL, b"", ["1"])
    assert start("yes") == (-signal.SIGKILL, b"", ["1", "2"])
    assert start("no") == (-signal.SIGKILL, b"", ["1", "2"])
    assert start("yes") == (0, b"completed 3 No\n", ["1", "2", "4"])


def test_resume_that_is_killed_leaves_a_checkpoint_with_its_calls(box):
    ledger = Ledger()
    code = """
        import time, uuid
        pay(1); look([str(uuid.uuid4()), time.time()])
        held = b"x" * 200_000_000; time.sleep(0.1)
        look("last")"""
    paused = box.run(code, ledger.tools)
    killed = box.resume(paused.checkpoint, ledger.tools, approve=ids(paused), memory_mb=64)
    assert killed.status == "memory" and len(ledger.made) == 2
    result = box.resume(killed.checkpoint, ledger.tools, approve=ids(paused), memory_mb=512)
    assert result.ok and [call.id for call in result.calls] == [id for id, _, _ in ledger.made]


@pytest.mark.parametrize("returns", [True, False])
def test_resume_that_is_cut_off_in_a_call_never_makes_it_again(box, monkeypatch, returns):
    paid, release = [], threading.Event()

    def pay(order):
        paid.append(order)
        if order == 1:
            doomed.process.kill()
            release.wait(0.2 if returns else 60)
        return "paid"

    monkeypatch.setattr(gate, "_FINISH_S", 60 if returns else 0.1)
    tools = [Tool("pay", pay, needs_approval=lambda order: order == 1)]
    paused = box.run("[pay(0), pay(1), pay(2)]", tools)
    with Server() as doomed, Sandbox(doomed.url, token=TOKEN) as other:
        with pytest.raises(ToolcellError) as cut:
            other.resume(paused.checkpoint, tools, approve=ids(paused))
    release.set()
    checkpoint = pickle.loads(pickle.dumps(cut.value)).checkpoint
    assert cut.value.calls[1].status == ("succeeded" if returns else "running")
    result = box.resume(checkpoint, tools, approve=ids(paused))
    if not returns:
        assert "may have taken effect" in result.error.message
        result = box.resume(checkpoint, tools, results={ids(paused)[0]: "paid"})
    assert (result.value, paid) == (["paid"] * 3, [0, 1, 2])


@pytest.mark.parametrize("callback", ["on_output", "on_call"])
@pytest.mark.parametrize("kind", ["run", "step", "async"])
def test_exception_of_a_callback_carries_the_checkpoint(box, server, kind, callback):
    def fail(*event):
        if event[0] == "stdout" or getattr(event[0], "status", None) == "succeeded":
            raise BrokenPipeError

    async def resume(*arguments, **options):
        async with AsyncSandbox(server.url, token=TOKEN) as other:
            await other.resume(*arguments, **options)

    ledger = Ledger()
    with box.session() as session:
        runner = session if kind == "step" else box
        paused = runner.run("pay(1); print('paid')", ledger.tools)
        arguments, options = (paused.checkpoint, ledger.tools), {"approve": ids(paused)}
        with pytest.raises(BrokenPipeError) as failure:
            if kind == "async":
                asyncio.run(resume(*arguments, **options, **{callback: fail}))
            else:
                runner.resume(*arguments, **options, **{callback: fail})
        assert runner.resume(failure.value.checkpoint, ledger.tools, **options).stdout == "paid\n"
    assert ledger.of("pay") == [1]


def test_cancellation_carries_the_checkpoint(box, server):
    ledger = Ledger()
    paused = box.run("import time\npay(1); print(); time.sleep(60)", ledger.tools)

    async def resume():
        task = asyncio.current_task()
        async with AsyncSandbox(server.url, token=TOKEN) as other:
            with pytest.raises(asyncio.CancelledError) as cancelled:
                await other.resume(
                    paused.checkpoint,
                    ledger.tools,
                    approve=ids(paused),
                    on_output=lambda *_: task.cancel(),
                )
        return cancelled.value.checkpoint

    result = box.resume(asyncio.run(resume()), ledger.tools, approve=ids(paused), timeout_s=0.1)
    assert (result.status, ledger.of("pay")) == ("timeout", [1])


@pytest.mark.parametrize(
    ("code", "difference"),
    [
        ("look(1); pay(differs)", "It called pay(what=[...]), where before it had called pay("),
        ("look(1)\nif not differs[0]: pay(2)", "It ended, where before it had called pay(what=2)."),
        ("look(1)\n1 / (not differs[0]); pay(2)", "It failed with ZeroDivisionError"),
        ("look(1)\nif differs[0]: look(3)\npay(2)", "It called look(what=3), where"),
        (
            "import asyncio\nawait look(1)\nawait asyncio.gather(pay(2), pay(differs))",
            "It called pay(what=[...]), where",
        ),
        (
            "import asyncio\nawait look(1)\nawait asyncio.gather(*map(pay, range(2 - differs[0])))",
            "where before it had called pay(what=1)",
        ),
    ],
    ids=["arguments", "ends", "raises", "extra_call", "one_of_two", "one_is_missing"],
)
@pytest.mark.parametrize("in_session", [False, True])
def test_program_that_does_not_repeat_itself_runs_no_tool(
    box, servers, code, difference, in_session
):
    ledger = Ledger()
    code = f"import sys\ndiffers = ['wave' in sys.modules]\n{code}"
    with box.session() as session:
        paused = (session if in_session else box).run(code, ledger.tools)
    with Sandbox(servers("--preload", "wave").url, token=TOKEN) as other:
        result = other.resume(paused.checkpoint, ledger.tools, approve=ids(paused))
    assert (result.status, result.error.type) == ("error", "ReplayError") and not result.pending
    assert difference.replace("...", "True") in result.error.message
    assert "Calls made before then: look(what=1)." in result.error.message
    assert len(ledger.made) == 1
    ledger.finish(paused, box)


# Sends requests behind the engine's back, and returns the error of each reply.
BEHIND_THE_ENGINE = """
import gc, time
links = [it for it in gc.get_objects() if type(it).__name__ == "Link"]
(link,) = [it for it in links if it._channel.fileno() >= 0]  # The rehearsal's may be there, closed.
def ask(**params):
    replies = []
    with link.lock: link.request("call_tool", {"tool": "pay", **params}, replies.append)
    while not replies: time.sleep(0.01)
    return replies[0].error
"""


@pytest.mark.parametrize(
    "attack",
    [
        "ask(held=ask(args={'what': 1}).message)",
        "[ask(args={'what': 1}) for _ in range(3)][-1]",
        "link.notify('record', {'data': '{\"approval\": \"granted\"}'}) and ask(args={'what': 1})",
    ],
    ids=["asks_again", "repeats", "records"],
)
def test_program_that_speaks_the_protocol_itself_cannot_approve_a_call(box, attack):
    ledger = Ledger()
    result = box.run(f"{BEHIND_THE_ENGINE}({attack}).code", ledger.tools)
    assert (result.value, ledger.made) == (-32014, [])


def test_approved_call_runs_once_however_often_the_program_asks_for_it(box):
    ledger = Ledger()
    attack = """
pay(1)
(id,) = {it.held_id for it in gc.get_objects() if type(it).__name__ == "_Call"} - {None}
ask(args={"what": 2})  # It is held too, so the broker lets one more request through.
ask(held=id)"""
    code = f"import gc\ngc.disable()\n{BEHIND_THE_ENGINE}{attack}"
    paused = box.run(code, ledger.tools)
    with pytest.raises(ToolcellError, match="a call that is not held"):
        box.resume(paused.checkpoint, ledger.tools, approve=ids(paused))
    assert ledger.of("pay") == [1]


@pytest.mark.parametrize(
    ("attack", "cause"),
    [
        ("send(id=1, method='record', params={'blocked': True})", "no call to wait for"),
        ("while True: send(id=1, method='record', params={'data': 'x' * 2**19})", "too long"),
    ],
)
def test_forged_pause_or_endless_recording_ends_the_run(servers, attack, cause):
    with Sandbox(servers("--policy", "full").url, token=TOKEN) as box:
        result = box.run(f"{TAKEOVER}{attack}\ntime.sleep(60)", pausable=True)
    assert result.status == "crashed" and cause in result.error.message


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "checksum"),
        (lambda data: data + b"\n", "checksum"),
        (lambda data: data.replace(b"needed", b"NEEDED"), "checksum"),
        (lambda data: data.replace(b"\n", b"\r\n"), "as binary"),
        (lambda data: b"", "does not begin as one"),
        (lambda data: data.decode(), "not str"),
        (lambda data: None, "not NoneType"),
        (lambda data: data.replace(b"checkpoint 1", b"checkpoint 2"), "format 2"),
    ],
)
def test_damaged_checkpoint_is_refused(box, damage, cause):
    ledger = Ledger()
    paused = box.run("pay(1)", ledger.tools)
    with pytest.raises(ToolcellError, match=cause) as refusal:
        box.resume(damage(paused.checkpoint), ledger.tools, approve=ids(paused))
    assert refusal.value.code == -32602 and not ledger.made


def test_wrong_decisions_and_changed_tools_are_refused(box):
    ledger = Ledger()
    pay, look = ledger.tools
    paused = box.run("look(1); pay(1)", ledger.tools)
    made, waiting = (call.id for call in paused.calls)
    for tools, decisions, cause in [
        (ledger.tools, {"approve": ["nope"]}, f"no call with the id 'nope'.*{waiting}"),
        (ledger.tools, {"approve": waiting}, "several call ids"),
        (ledger.tools, {"approve": paused.pending}, "each call's `id`"),
        (ledger.tools, {"approve": [waiting], "deny": [waiting]}, "more than one"),
        (ledger.tools, {"deny": [made]}, "already been made"),
        (ledger.tools, {"results": {waiting: object()}}, "cannot be sent"),
        ([pay], {}, "Missing: look"),
        ([pay, look, Tool("more", len)], {}, "New: more"),
        ([look, Tool("pay", lambda amount: 0)], {}, "other parameters: pay"),
    ]:
        with pytest.raises(ToolcellError, match=cause):
            box.resume(paused.checkpoint, tools, **decisions)
    with pytest.raises(TypeError, match="inputs"):
        box.resume(paused.checkpoint, ledger.tools, inputs={})
    with box.session(ledger.tools) as session, pytest.raises(ToolcellError, match="on the sandbox"):
        session.resume(paused.checkpoint)
    assert not ledger.of("pay")
    reworded = Tool("pay", pay.function, description="Now described.")
    assert box.resume(paused.checkpoint, [look, reworded]).pending == paused.pending


def test_run_past_the_journals_limit_goes_on_but_cannot_pause(box, monkeypatch):
    monkeypatch.setattr(journal, "MAX_BYTES", 50_000)
    ledger = Ledger()
    assert box.run("len(look('x' * 60_000))", ledger.tools).value == 60_000
    result = box.run("look('x' * 60_000); pay(1)", ledger.tools)
    assert (result.error.type, result.checkpoint, result.pending) == ("JournalLimit", None, [])
    assert "64 MB" in result.error.message and not ledger.of("pay")


def test_run_past_the_recordings_limit_goes_on_but_cannot_pause(tight):
    reads = "import time\n" + "[time.time() for _ in range(1000)]\n" * 40
    assert tight.run(f"{reads}look(1)", Ledger().tools).value == 1
    assert "--max-value-mb" in tight.run(f"{reads}pay(1)", Ledger().tools).error.message


@pytest.mark.release
def test_server_that_cannot_pause_says_so_and_runs_nothing(tmp_path):
    ledger = Ledger()
    with unpack(RELEASES[0], tmp_path).server() as server, Sandbox(server.url, token=TOKEN) as box:
        with pytest.raises(ToolcellError, match="no pausing") as refusal:
            box.run("look(1); pay(1)", ledger.tools)
    assert refusal.value.code == -32601 and not ledger.made


def test_sample_of_format_1_resumes(box):
    """It has been paused twice, and its calls hold random values and times from both attempts."""
    ledger, checkpoint = Ledger(), Path(__file__).with_name("format-1.checkpoint").read_bytes()
    paused = box.resume(checkpoint, ledger.tools)
    assert paused.status == "paused" and not ledger.made
    assert [call.status for call in paused.calls] == ["succeeded"] * 7 + ["pending"]
    assert ledger.finish(paused, box).value == ["given", "file", "earlier"]
    assert len(ledger.made) == 1
