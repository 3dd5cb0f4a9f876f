"""Approvals, denials and deferred results, as a caller of `run` and `resume` sees them."""

import asyncio
import datetime
import pickle
import threading

import pytest

from tests.harness import TOKEN, until
from tests.ledger import Ledger
from toolcell import AsyncSandbox, Call, Defer, Sandbox, Tool, ToolcellError, current_call


def approve_all(box, paused, tools, **options):
    ids = [call.id for call in paused.pending]
    return box.resume(paused.checkpoint, tools, approve=ids, **options)


def test_paused_result_shows_what_waits_and_what_was_done(run):
    ledger = Ledger()
    paused = run("print(look(1)); pay({'order': 2})", ledger.tools)
    assert (paused.status, paused.ok, paused.error, paused.stdout) == ("paused", False, None, "1\n")
    assert paused.pending == [Call("pay", {"what": {"order": 2}}, "pending")]
    assert paused.calls == [Call("look", {"what": 1}, "succeeded"), *paused.pending]
    assert "- pay(what={'order': 2}): needs approval" in paused.text()
    assert pickle.loads(pickle.dumps(paused)).checkpoint == paused.checkpoint
    assert not ledger.of("pay")


def test_paused_run_holds_nothing_on_the_server(servers):
    server = servers("--max-runs", 1)
    with Sandbox(server.url, token=TOKEN) as box:
        ids = [box.run("pay(1)", Ledger().tools).run_id for _ in range(3)]
    until(lambda: server.metric("toolcell_runs_in_flight") == 0)
    events = until(lambda: [e for e in server.events("run_finished") if e["run_id"] == ids[0]])
    assert events[0]["outcome"] == "paused"


def test_each_call_is_listed_once_and_keeps_its_id(box):
    ledger = Ledger()
    first = box.run("[look(1, 0.01), pay(1), pay(1), look(1)]", ledger.tools)
    second = approve_all(box, first, ledger.tools)
    assert second.status == "paused" and ledger.of("pay") == [1]  # The same call needs its own.
    last = approve_all(box, second, ledger.tools)
    assert (last.value, last.checkpoint, last.pending) == ([1] * 4, None, [])
    assert [call.id for call in last.calls] == [id for id, _, _ in ledger.made]
    assert [call.id for call in last.calls[:2]] == [call.id for call in first.calls]
    assert [call.approval for call in last.calls] == [None, "granted", "granted", None]
    assert last.calls[0].duration_ms == first.calls[0].duration_ms >= 10
    assert box.run("look(1, 0.01)", ledger.tools).calls[0].id != first.calls[0].id


def test_call_has_an_id_and_a_duration_in_a_run_that_cannot_pause(run):
    async def asynchronous():
        return current_call().id

    def plain():
        return current_call().id

    result = run("[plain(), plain(), asynchronous()]", [plain, asynchronous])
    assert result.value == [call.id for call in result.calls] and len(set(result.value)) == 3
    assert all(call.duration_ms >= 0 for call in result.calls) and current_call() is None


def test_calls_can_be_approved_denied_or_left_pending(box):
    ledger = Ledger()
    code = "import asyncio\nawait asyncio.gather(*map(pay, range(4)), return_exceptions=True)"
    paused = box.run(code, ledger.tools)
    yes, no, silent, later = (call.id for call in paused.pending)
    paused = box.resume(paused.checkpoint, ledger.tools, approve=[yes], deny={no: "Too large"})
    assert [call.id for call in paused.pending] == [silent, later]
    result = box.resume(paused.checkpoint, ledger.tools, deny=[silent], results={later: "by hand"})
    assert (
        result.repr == "[0, ToolError('Too large'), ToolError('The call was denied.'), 'by hand']"
    )
    assert ledger.of("pay") == [0] and result.calls[1].approval == "denied"


def test_question_gets_converted_arguments_and_defaults(box):
    asked = []

    def book(day: datetime.date, /, seats: int = 2):
        return "booked"

    async def slowly(**arguments):
        asked.append(arguments)
        return arguments["seats"] > 2

    tools = [Tool("book", book, needs_approval=slowly)]
    paused = box.run("book('2030-01-02'); book('2030-01-02', 3)", tools)
    day = datetime.date(2030, 1, 2)
    assert asked == [{"day": day, "seats": 2}, {"day": day, "seats": 3}]
    assert paused.pending[0].args == {"day": "2030-01-02", "seats": 3}
    assert approve_all(box, paused, tools).value == "booked" and len(asked) == 2


@pytest.mark.parametrize(
    ("question", "code", "cause"),
    [
        (True, "pay(1, 'soon')", "bad argument 'delay_s'"),
        (lambda what: 1 / what, "pay(0)", "division by zero"),
        (lambda amount: True, "pay(0)", "amount"),
        (True, "pay('x' * 2**20)", "too large to show"),
    ],
    ids=["invalid", "question_raises", "question_is_wrong", "too_large"],
)
def test_call_that_cannot_be_asked_about_fails_and_does_not_run(box, question, code, cause):
    ledger = Ledger(question)
    result = box.run(code, ledger.tools)
    assert (result.error.type, ledger.made, result.checkpoint) == ("ToolError", [], None)
    assert cause in result.error.message


def test_pending_call_shows_arguments_that_are_too_large_for_other_records(box):
    ledger = Ledger()
    paused = box.run("len(pay('x' * 900_000))", ledger.tools)
    assert len(paused.pending[0].args["what"]) == ledger.finish(paused, box).value == 900_000


def test_deferred_result_arrives_later(box):
    started = []

    def report():
        started.append(current_call().id)
        raise Defer

    assert "pausable=True" in box.run("report()", [report]).error.message
    paused = box.run("report()['day']", [report], pausable=True)
    (call,) = paused.pending
    assert (call.id, call.approval) == (started[1], None)
    with pytest.raises(ToolcellError, match="belongs in `results`"):
        box.resume(paused.checkpoint, [report], approve=[call.id])
    assert box.resume(paused.checkpoint, [report]).pending == [call]
    results = {call.id: {"day": datetime.date(2030, 1, 2)}}
    assert box.resume(paused.checkpoint, [report], results=results).value == "2030-01-02"
    assert len(started) == 2


def test_tool_can_ask_for_approval_itself(box):
    async def careful():
        if current_call().approval != "granted":
            raise Defer(needs_approval=True)
        return "done"

    paused = box.run("careful()", [careful], pausable=True)
    assert paused.pending[0].approval == "needed"
    assert approve_all(box, paused, [careful]).value == "done"


def test_secrets_stay_out_of_the_checkpoint(server):
    tools = [Tool("key", lambda: "is s3cr3t-key"), *Ledger().tools]
    with Sandbox(server.url, token=TOKEN, secrets=["s3cr3t-key"]) as box:
        paused = box.run("key(); pay(1)", tools)
        assert b"s3cr3t" not in paused.checkpoint and TOKEN.encode() not in paused.checkpoint
        results = {paused.pending[0].id: "s3cr3t-key"}
        assert box.resume(paused.checkpoint, tools, results=results).value == "[hidden]"


def test_output_is_streamed_once_and_callbacks_get_only_what_is_new(box):
    ledger, streamed, events = Ledger(), {"stdout": "", "stderr": ""}, []

    def on_output(stream, text):
        streamed[stream] += text

    options = {"on_output": on_output, "on_call": lambda call: events.append(call.status)}
    code = """
        import sys
        for n in range(3):
            print("é", look(n), end=" "); print(n, file=sys.stderr); print(pay(n))"""
    result = box.run(code, ledger.tools, **options)
    assert streamed["stdout"] == "é 0 "
    while result.pending:
        result = approve_all(box, result, ledger.tools, **options)
    assert streamed == {"stdout": "é 0 0\né 1 1\né 2 2\n", "stderr": "0\n1\n2\n"}
    assert streamed == {"stdout": result.stdout, "stderr": result.stderr}
    assert events == ["running", "succeeded", "pending", "running", "succeeded"] * 3


def test_inputs_files_state_and_large_results_are_in_the_checkpoint(tight, tmp_path):
    ledger = Ledger()
    state = tight.run("earlier = 1; open('old', 'w').write('o')", keep_state=True).state
    (path := tmp_path / "given").write_text("g")
    code = """
        open("log", "a").write("once")
        size = len(look("x" * 200_000))
        pay([earlier, len(rows), open("old").read(), open("given").read(), size])"""
    options = {"inputs": {"rows": [0] * 50_000}, "files": {"given": path}, "keep_state": True}
    paused = tight.run(code, ledger.tools, state=state, **options)
    assert paused.state == state
    path.unlink()
    result = ledger.finish(paused, tight)
    assert (result.value, result.files) == ([1, 50_000, "o", "g", 200_000], {"log": b"once"})
    assert tight.run("size", state=result.state).value == 200_000


def test_async_sandbox_resumes_runs_and_steps(server):
    ledger = Ledger()

    async def main():
        async with AsyncSandbox(server.url, token=TOKEN) as box, box.session(ledger.tools) as it:
            assert (await approve_all(box, await box.run("pay(1)", ledger.tools), ledger.tools)).ok
            await it.run("x = 2")
            assert (await approve_all(it, await it.run("pay(x)"), None)).value == 2

    asyncio.run(main())
    assert ledger.of("pay") == [1, 2]


def test_many_runs_pause_and_resume_at_once(box):
    ledgers = [Ledger() for _ in range(12)]
    code = "import uuid\n[pay(str(uuid.uuid4())) for _ in range(3)]"
    threads = [
        threading.Thread(target=lambda it=it: it.finish(box.run(code, it.tools), box))
        for it in ledgers
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len({what for it in ledgers for what in it.of("pay")}) == 36


def test_step_resumes_in_its_session_in_another_and_on_the_sandbox(box):
    ledger = Ledger()
    setup = (
        "import sqlite3, uuid\ndb = sqlite3.connect(':memory:'); key = str(uuid.uuid4()); look(n)"
    )
    step = "total += pay([key, total])[1]; db.execute('select 1'); total"
    with box.session(ledger.tools, setup=setup, inputs={"n": "setup"}) as session:
        session.run("total = 3; numbers = (n for n in [1])")
        paused = session.run(step)
        assert paused.state_dropped == ["db", "numbers"]
        resumed = approve_all(session, paused, None)
        assert (resumed.value, resumed.restarted) == (6, True)
        assert "Not restored: db" in resumed.text() and not session.run("total").restarted
    with box.session(ledger.tools) as other:
        assert approve_all(other, paused, None).value == other.run("total").value == 6
    assert box.run("total", state=approve_all(box, paused, ledger.tools).state).value == 6
    assert ledger.of("look") == ["setup"] * 4


def test_new_session_does_not_run_its_setup_twice_for_a_resume(box):
    ledger = Ledger()
    with box.session(ledger.tools, setup="look(0)") as session:
        session.run("x = 1")
        paused = session.run("pay(x)")
    with box.session(ledger.tools, setup="look(0)") as session:
        assert approve_all(session, paused, None).value == 1
    assert ledger.of("look") == [0, 0]


def test_session_goes_on_without_a_paused_step_and_can_go_back_to_it(box):
    ledger = Ledger()
    with box.session(autosave=False) as session:
        session.run("x = 1")
        paused = session.run("x = 2; pay(x)", ledger.tools)
        later = session.run("y = x; y")
        assert later.value == 1 and "has not been resumed" in later.text()
        resumed = approve_all(session, paused, ledger.tools)
        assert resumed.value == 2 and "since this one was paused is lost" in resumed.text()
        assert session.run("'y' in globals()").value is False


def test_setup_cannot_make_a_call_that_needs_approval(box):
    ledger = Ledger()
    with pytest.raises(ToolcellError, match="pay needs approval"):
        box.session(ledger.tools, setup="pay(1)")
    assert not ledger.made


def test_thread_of_an_earlier_step_cannot_make_a_call_that_needs_approval(box):
    ledger = Ledger()
    with box.session(ledger.tools, setup="import concurrent.futures, threading") as session:
        start = "go = threading.Event(); pool = concurrent.futures.ThreadPoolExecutor()"
        assert session.run(f"{start}\nlater = pool.submit(lambda: go.wait() and pay(1))").ok
        assert "outlived its step" in session.run("go.set(); later.result()").error.message
    assert not ledger.made
