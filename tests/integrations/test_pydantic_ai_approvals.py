"""A program's call that needs approval is one of pydantic-ai's own deferred calls."""

import asyncio
import json
import signal
import subprocess
import sys

import pytest
from pydantic_ai import (
    CallDeferred,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    RunContext,
    Tool,
    ToolApproved,
    ToolDenied,
    UsageLimits,
    capture_run_messages,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks, ProcessHistory
from pydantic_ai.conversation_store import InMemoryConversationStore
from pydantic_ai.exceptions import ApprovalRequired, RunCancelled, UserError
from pydantic_ai.messages import repair_messages, sanitize_messages
from pydantic_ai.ui.vercel_ai import VercelAIAdapter

from tests.harness import ROOT, TOKEN, Server
from tests.integrations.pydantic_ai_shop import NEXT, REFUNDS, Shop, answers, shown, stored
from toolcell import Sandbox

ALL_PAID = [(1, 20), (2, 900), (3, 30), (4, 800)]
ALL_DONE = "['paid 1', 'paid 2', 'paid 3', 'paid 4']"
TOGETHER = """
import asyncio
results = await asyncio.gather(*(refund(n, 500) for n in (1, 2, 3)), return_exceptions=True)
[str(it) for it in results]
"""


@pytest.mark.slow
def test_each_payment_is_made_once_across_killed_processes_and_new_servers(tmp_path):
    lines = []
    for pauses in True, True, False:
        with Server() as server:
            module = "tests.integrations.pydantic_ai_shop"
            command = [sys.executable, "-m", module, server.url, tmp_path]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
                lines.append(process.stdout.readline().strip())
                if pauses:
                    process.kill()
            assert process.returncode == (-signal.SIGKILL if pauses else 0)
    assert lines == [
        "[('refund', {'order': 2, 'amount': 900})]",
        "[('refund', {'order': 4, 'amount': 800})]",
        ALL_DONE,
    ]
    assert (tmp_path / "ledger").read_text() == "1 20\n2 900\n3 30\n4 800\n"


def test_denial_raises_in_the_program(box):
    shop = Shop(box)
    paused = shop.run(REFUNDS)
    assert list(paused.output.metadata.values()) == [{"reason": "over 100"}]
    told = shop.answer(paused, ToolDenied("Too large")).output
    assert "ToolError: Too large" in told and "refund(order=1, amount=20): succeeded" in told
    assert shop.paid == [(1, 20)]


def test_calls_of_one_pause_are_approved_denied_and_edited_one_by_one(box):
    shop = Shop(box)
    paused = shop.run(TOGETHER)
    assert [args["order"] for _, args in shown(paused)] == [1, 2, 3]
    done = shop.answer(paused, True, False, ToolApproved(override_args={"order": 3, "amount": 200}))
    assert done.output.splitlines() == [
        "['paid 1', 'The tool call was denied.', 'paid 3']",
        "refund(order=3, amount=500) was changed when it was approved, to "
        "refund(order=3, amount=200).",
    ]
    assert sorted(shop.paid) == [(1, 500), (3, 200)]


def test_model_is_told_of_an_edit_after_later_pauses_and_with_no_other_program(box):
    shop = Shop(box)
    edit = ToolApproved(override_args={"order": 7, "amount": 200})
    done = shop.answer(shop.answer(shop.run(REFUNDS), edit), False)
    assert done.output.count("to refund(order=7, amount=200).") == 1
    assert shop.answer(shop.run("refund(5, 900)", after=done), True).output == "'paid 5'"
    assert b"toolcell" not in ModelMessagesTypeAdapter.dump_json(shop.requests[-1][0])


def test_approval_covers_one_call_and_not_its_twin(box):
    made = []

    def wipe(disk: str) -> None:
        made.append(disk)

    shop = Shop(box, Tool(wipe, requires_approval=True))
    first = shop.run("wipe('a'); wipe('a')")
    second = shop.answer(first, True)
    assert shown(first) == shown(second) == [("wipe", {"disk": "a"})] and made == ["a"]
    stale = answers(first, True) | {"message_history": stored(second)}
    with pytest.raises(UserError):
        shop.agent.run_sync(**stale)
    assert made == ["a"]


def test_approval_of_a_program_does_not_approve_its_calls(box):
    hooks = Hooks()

    @hooks.on.before_tool_execute
    async def review(ctx, *, call, tool_def, args):
        if call.tool_name == "run_python" and not ctx.tool_call_approved:
            raise ApprovalRequired
        return args

    shop = Shop(box, capabilities=[hooks])
    paused = shop.answer(shop.run("refund(1, 900)"), True)
    assert (shown(paused), shop.paid) == ([("refund", {"order": 1, "amount": 900})], [])
    told = shop.answer(shop.answer(paused, True), False).output
    assert "Since then, refund(order=1, amount=900): succeeded" in told
    assert shop.paid == [(1, 900)]


def test_history_without_answers_pauses_again(box):
    shop = Shop(box)
    paused = shop.run(REFUNDS)
    again = shop.run(None, after=paused)
    assert again.output == paused.output and shop.paid == [(1, 20)]


def test_deferred_call_runs_once_and_takes_its_result(box):
    jobs = []

    def export(table: str) -> int:
        jobs.append(table)
        raise CallDeferred({"job": 7})

    shop = Shop(box, export)
    paused = shop.run("export('orders') + 1")
    (call,) = paused.output.calls
    assert (call.tool_name, paused.output.metadata[call.tool_call_id]) == ("export", {"job": 7})
    results = DeferredToolResults(calls={call.tool_call_id: 41})
    assert shop.run(None, after=paused, deferred_tool_results=results).output == "42"
    assert jobs == ["orders"]


def test_approved_call_that_fails_raises_in_the_program(box):
    tried = []

    def wire() -> None:
        tried.append(None)
        raise OSError("The bank is closed")

    shop = Shop(box, Tool(wire, requires_approval=True))
    told = shop.answer(shop.run("wire()"), True).output
    assert "ToolError: The bank is closed" in told and "wire(): failed" in told
    assert len(tried) == 1


def test_handler_answers_inline_and_a_pause_is_no_model_request(box):
    asked = []

    def approve(ctx, requests):
        asked.extend(call.args["order"] for call in requests.approvals)
        return requests.build_results(approve_all=True)

    shop = Shop(box, capabilities=[HandleDeferredToolCalls(approve)])
    done = shop.run(REFUNDS, usage_limits=UsageLimits(request_limit=2))
    assert (done.output, asked, shop.paid, done.usage.requests) == (ALL_DONE, [2, 4], ALL_PAID, 2)


def test_model_is_sent_one_call_and_one_result_and_nothing_saved(box):
    shop = Shop(box, instructions="Be kind.")
    before = shop.run("secret = 'x' * 99")
    done = shop.answer(shop.answer(shop.run(REFUNDS, after=before), True), True)
    assert shop.run("len(secret)", after=done).output == "99"
    messages, _ = shop.requests[3]
    assert [len(message.parts) for message in messages] == [1] * 7
    assert messages[-1].parts[0].tool_call_id == messages[-2].parts[0].tool_call_id
    assert (messages[-1].parts[0].content, messages[-1].instructions) == (ALL_DONE, "Be kind.")
    for messages, _ in shop.requests:
        assert b"toolcell" not in ModelMessagesTypeAdapter.dump_json(messages)


def test_history_may_be_stored_as_each_runs_new_messages(box):
    shop, history, options = Shop(box), [], {"user_prompt": f"done = {REFUNDS}"}
    for _ in range(3):
        result = shop.agent.run_sync(message_history=history, **options)
        history += ModelMessagesTypeAdapter.validate_json(result.new_messages_json())
        if not isinstance(result.output, str):
            options = {"deferred_tool_results": result.output.build_results(approve_all=True)}
    assert shop.agent.run_sync("done", message_history=history).output == ALL_DONE
    assert shop.paid == ALL_PAID


def test_program_after_a_paused_one_is_not_run_and_other_calls_are_kept(box):
    def close_account() -> str:
        return "closed"

    shop = Shop(box, Tool(close_account, requires_approval=True), moved=["refund"])
    first = shop.run(f"x = 1{NEXT}refund(x, 900){NEXT}refund(2, 5){NEXT}!close_account")
    assert shown(first) == [("close_account", {})]
    _, paid, skipped, closed = shop.answer(shop.answer(first, True), True).output.split(NEXT)
    assert (paid, closed, shop.paid) == ("'paid 1'", "closed", [(1, 900)])
    assert "was not run" in skipped


def test_pause_outlasts_a_change_of_tools(box):
    def added() -> None: ...

    paused = Shop(box).run("refund(1, 900)")
    assert Shop(box, added).answer(paused, True).output == "'paid 1'"


def test_abandoned_pause_tells_the_model_what_was_paid(box):
    shop = Shop(box)
    paused = shop.run(REFUNDS, after=shop.run("x = 7"))
    assert shop.agent.run_sync("x", message_history=repair_messages(stored(paused))).output == "7"
    told = shop.requests[-1][0][6].parts[0].content
    assert "refund(order=1, amount=20): succeeded" in told and shop.paid == [(1, 20)]


def test_result_reaches_the_model_when_its_own_call_is_trimmed_away(box):
    shop = Shop(box, capabilities=[ProcessHistory(lambda messages: messages[-2:])])
    assert shop.answer(shop.run("refund(1, 900)"), True).output == "'paid 1'"


@pytest.mark.parametrize("ending", ["stop_server()", "import os; os.abort()"])
def test_resume_that_is_cut_off_tells_the_model_what_was_paid(ending):
    with Server() as server, Sandbox(server.url, token=TOKEN) as box:

        def stop_server() -> None:
            server.process.kill()
            server.process.wait()

        shop = Shop(box, stop_server)
        paused = shop.run(f"refund(1, 20); refund(2, 900); refund(3, 30); {ending}; refund(4, 5)")
        told = shop.answer(paused, True).output
    assert shop.paid == ALL_PAID[:3]
    assert all(f"(order={n}, amount={amount}): succeeded" in told for n, amount in shop.paid)


def test_resume_without_a_server_tells_the_model_what_was_paid(box):
    paused = Shop(box).run(REFUNDS)
    with Server() as server:
        pass
    with Sandbox(server.url, token=TOKEN) as unreachable:
        shop = Shop(unreachable)
        told = shop.answer(paused, True).output
    assert shop.paid == [(2, 900)]
    assert all(f"(order={n}, amount={amount}): succeeded" in told for n, amount in ALL_PAID[:2])


def test_cancelled_resume_leaves_a_history_that_says_what_was_paid(box):
    async def cancel(ctx: RunContext) -> None:
        ctx.cancel()
        await asyncio.Event().wait()

    shop = Shop(box, cancel)
    paused = shop.run("refund(1, 20); refund(2, 900); refund(3, 30); cancel()")
    with capture_run_messages() as messages, pytest.raises(RunCancelled):
        shop.answer(paused, True)
    shop.agent.run_sync("1", message_history=messages)
    told = shop.requests[-1][0][2].parts[0].content
    assert shop.paid == ALL_PAID[:3]
    assert all(f"(order={n}, amount={amount}): succeeded" in told for n, amount in shop.paid)


@pytest.mark.parametrize("declared", [False, True])
def test_streamed_run_pauses_and_resumes(box, declared):
    def wire() -> str:
        return "sent"

    agent = Shop(box, Tool(wire, requires_approval=True)).agent
    code, value = ("wire()", "'sent'") if declared else ("refund(1, 900)", "'paid 1'")

    async def stream(*prompt, **options):
        async with agent.run_stream(*prompt, **options) as result:
            return await result.get_output(), stored(result)

    async def converse():
        requests, history = await stream(f"x = {code}")
        results = requests.build_results(approve_all=True)
        _, history = await stream(message_history=history, deferred_tool_results=results)
        return (await stream("x", message_history=history))[0]

    assert asyncio.run(converse()) == value


def test_streamed_pause_at_an_approval_and_a_deferred_call_starts_the_job_once(box):
    jobs = []

    def wire() -> None: ...

    def export() -> None:
        jobs.append(None)
        raise CallDeferred

    agent = Shop(box, Tool(wire, requires_approval=True), export).agent

    async def stream():
        async with agent.run_stream("import asyncio; await asyncio.gather(wire(), export())") as it:
            await it.get_output()
        return stored(it)

    history = asyncio.run(stream())
    ids = {call.tool_name: call.tool_call_id for call in history[-1].tool_calls}
    results = DeferredToolResults(approvals={ids["wire"]: True}, calls={ids["export"]: 5})
    done = agent.run_sync(message_history=history, deferred_tool_results=results)
    assert (done.output, len(jobs)) == ("[None, 5]", 1)


def test_checkpoint_is_neither_sent_to_a_browser_nor_taken_from_one(box):
    shop = Shop(box)
    paused = shop.run(REFUNDS)
    assert "toolcell_" not in repr(VercelAIAdapter.dump_messages(paused.all_messages()))
    given = answers(paused, True)
    ids = list(given["deferred_tool_results"].approvals)
    with pytest.warns(UserWarning, match="metadata was dropped"):
        given["message_history"] = sanitize_messages(stored(paused), resolved_tool_call_ids=ids)
    assert shop.agent.run_sync(**given).output == "paid 2"  # The program has not gone on.
    assert shop.paid == ALL_PAID[:2]


def test_browser_approves_the_inner_call_of_a_stored_conversation(box):
    shop, store = Shop(box), InMemoryConversationStore()

    async def post(*messages):
        body = json.dumps({"trigger": "submit-message", "id": "chat", "messages": messages})
        adapter = VercelAIAdapter(
            shop.agent,
            VercelAIAdapter.build_run_input(body.encode()),
            sdk_version=6,
            manage_message_history="server",
            conversation_store=store,
            conversation_scope="ann",
        )
        chunks = [chunk async for chunk in adapter.run_stream()]
        assert "toolcell_" not in repr(chunks)
        return chunks

    async def converse():
        prompt = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "refund(1, 900)"}]}
        chunks = await post(prompt)
        (id,) = (it.tool_call_id for it in chunks if it.type == "tool-approval-request")
        call = [it for it in chunks if it.type == "tool-input-available"][-1]
        assert (call.tool_call_id, call.tool_name) == (id, "refund")
        part = {
            "type": "tool-refund",
            "toolCallId": id,
            "state": "approval-responded",
            "input": call.input,
            "approval": {"id": id, "approved": True},
        }
        chunks = await post(prompt, {"id": "2", "role": "assistant", "parts": [part]})
        return "".join(it.delta for it in chunks if it.type == "text-delta")

    assert asyncio.run(converse()) == "'paid 1'"
    assert shop.paid == [(1, 900)]
