import asyncio
import contextlib
import json
import signal
import subprocess
import sys

import pytest
from agents import (
    Agent,
    AgentHooks,
    ModelBehaviorError,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    RunState,
    SQLiteSession,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrailTripwireTriggered,
    ToolOutputGuardrailTripwireTriggered,
    ToolTimeoutError,
    UserError,
    WebSearchTool,
    function_tool,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.mcp import MCPServerStdio
from agents.testing import function_call
from agents.tool_context import ToolContext

from tests.harness import ROOT, TOKEN, Server
from tests.integrations.openai_agents_app import answers, is_large, program, scripted
from toolcell import AsyncSandbox
from toolcell.integrations._openai_agents_variables import MemoryStore
from toolcell.integrations.openai_agents import code_mode

pytestmark = pytest.mark.anyio


@pytest.fixture
def agent(box):
    def agent(tools, *steps, **options):
        tools = code_mode(tools, **{"sandbox": box} | options)
        return Agent("Clerk", model=scripted(*steps), tools=tools)

    return agent


@pytest.fixture
def ledger():
    return []


@pytest.fixture
def pay(ledger):
    @function_tool(needs_approval=is_large)
    def pay(amount: int) -> int:
        ledger.append(amount)
        return amount

    return pay


async def told(agent, start="Go.", **options):
    result = await Runner.run(agent, start, **options)
    assert result.final_output == "Done."
    return answers(agent.model)


async def restored(agent, result, **options):
    return await RunState.from_string(agent, result.to_state().to_string(), **options)


async def approved(agent, result, **options):
    state = await restored(agent, result, **options)
    for call in state.get_interruptions():
        state.approve(call)
    return state


def waiting(result):
    return [(call.name, json.loads(call.arguments)) for call in result.interruptions]


def caught(call):
    return f"try: {call}\nexcept ToolError as error: print(error)"


@pytest.mark.slow
def test_killed_process_pays_once_and_keeps_its_variables(tmp_path):
    def run():
        command = [sys.executable, "-m", "tests.integrations.openai_agents_app", tmp_path]
        done = subprocess.run(command, stdout=subprocess.PIPE, cwd=ROOT, check=False)
        return done.returncode, json.loads(done.stdout), (tmp_path / "ledger").read_text().split()

    assert run() == (-signal.SIGKILL, [["pay", '{"amount": 900}']], ["20"])
    assert run() == (-signal.SIGKILL, [["sign", "{}"]], ["20", "900", "30"])
    code, said, paid = run()
    assert (code, said[-1], paid) == (0, "(7, [20, 900, 30])", ["20", "900", "30"])


async def test_denied_call_raises_in_the_program(agent, pay, ledger):
    clerk = agent([pay], "pay(20)\n" + caught("pay(900)"))
    state = await restored(clerk, await Runner.run(clerk, "Go."))
    state.reject(state.get_interruptions()[0], rejection_message="Too large")
    assert await told(clerk, state) == ["Too large"]
    assert ledger == [20]


async def test_each_call_needs_its_own_approval(agent, pay, ledger):
    clerk = agent([pay], "[pay(900), pay(900)]")
    result = await Runner.run(clerk, "Go.")
    result = await Runner.run(clerk, await restored(clerk, result))
    assert (waiting(result), ledger) == ([("pay", {"amount": 900})], [])
    result = await Runner.run(clerk, await approved(clerk, result))
    assert (waiting(result), ledger) == ([("pay", {"amount": 900})], [900])
    assert await told(clerk, await approved(clerk, result)) == ["[900, 900]"]


async def test_calls_made_together_can_be_decided_one_at_a_time(agent, pay, ledger):
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "calls = map(ThreadPoolExecutor().submit, [pay, pay], [200, 300])\n"
        "calls = [str(it.exception() or it.result()) for it in list(calls)]\n"
        "calls"
    )
    clerk = agent([pay], code)
    state = await restored(clerk, await Runner.run(clerk, "Go."))
    first, _ = state.get_interruptions()
    state.approve(first)
    state = await restored(clerk, await Runner.run(clerk, state))
    (second,) = state.get_interruptions()
    state.reject(second, rejection_message="No")
    assert await told(clerk, state) == ["['200', 'No']"]
    assert ledger == [200]


async def test_always_approve_covers_the_rest_of_the_program(agent, pay):
    clerk = agent([pay], "[pay(200), pay(300)]")
    state = (await Runner.run(clerk, "Go.")).to_state()
    state.approve(state.get_interruptions()[0], always_approve=True)
    assert await told(clerk, state) == ["[200, 300]"]


async def test_always_reject_covers_calls_that_need_no_approval(agent, pay, ledger):
    clerk = agent([pay], caught("pay(900)") + "\n" + caught("pay(20)"))
    state = await restored(clerk, await Runner.run(clerk, "Go."))
    state.reject(state.get_interruptions()[0], always_reject=True, rejection_message="No")
    assert await told(clerk, state) == ["No\nNo"]
    assert ledger == []


@pytest.mark.parametrize("ending", [UserError, asyncio.CancelledError])
async def test_retrying_a_resume_that_failed_does_not_pay_again(agent, pay, ledger, ending):
    @function_tool(failure_error_function=None)
    async def notify() -> None:
        if ending is asyncio.CancelledError:
            resuming.cancel()
            await asyncio.Event().wait()
        raise ConnectionError

    clerk = agent([pay, notify], "pay(900)\nnotify()")
    state = await approved(clerk, await Runner.run(clerk, "Go."))
    resuming = asyncio.create_task(Runner.run(clerk, state))
    with pytest.raises(ending):
        await resuming
    with pytest.raises(ModelBehaviorError, match="Start a new run"):
        await asyncio.wait_for(Runner.run(clerk, state), 20)
    assert ledger == [900]


async def test_store_that_fails_costs_only_the_next_turns_variables(agent, pay, ledger, caplog):
    class Full(dict):
        def __setitem__(self, key, state):
            if ledger:
                raise ConnectionError("The store is down")
            super().__setitem__(key, state)

    store = Full()
    clerk = agent([pay], "paid = 0", "paid = pay(20)", "paid", store=store)
    result = await Runner.run(clerk, "Go.")
    assert answers(clerk.model)[-1] == "20"
    assert "The store is down" in caplog.text
    later = await told(agent([pay], "paid", store=store), result.to_input_list())
    assert "earlier runs are gone" in later[-1]


async def test_converted_argument_does_not_slip_past_the_approval_function(agent, pay, ledger):
    result = await Runner.run(agent([pay], "pay('900')"), "Go.")
    assert (waiting(result), ledger) == ([("pay", {"amount": "900"})], [])


async def test_state_that_lost_its_program_does_not_run_it_again(agent, pay, ledger):
    clerk = agent([pay], "pay(20), pay(900)")
    saved = (await approved(clerk, await Runner.run(clerk, "Go."))).to_json()
    del saved["last_processed_response"]["functions"][0]["agent_run_state"]
    with contextlib.suppress(ModelBehaviorError, UserError):
        await Runner.run(clerk, await RunState.from_json(clerk, saved))
    assert ledger == [20]


async def test_approval_works_after_a_handoff_between_two_code_modes(agent, pay, ledger):
    second = agent([pay], "pay(amount)").clone(name="second")
    first = agent([], "amount = 900", [function_call("transfer_to_second", {}, call_id="over")])
    first.handoffs = [second]
    await Runner.run(first, await approved(first, await Runner.run(first, "Go.")))
    assert (answers(second.model)[-1], ledger) == ("900", [900])


async def test_tool_that_is_disabled_during_a_pause_does_not_run(agent, pay, ledger):
    pay.is_enabled = lambda context, agent: context.context["may_pay"]
    clerk = agent([pay], "pay(20)\n" + caught("pay(900)"))
    state = await approved(clerk, await Runner.run(clerk, "Go.", context={"may_pay": True}))
    assert await told(clerk, state, context={"may_pay": False}) == ["pay is disabled"]
    assert ledger == [20]


async def test_checkpoint_that_cannot_be_resumed_reports_its_calls(agent, pay):
    @function_tool(name_override="pay")
    def changed(cents: int) -> None: ...

    result = await Runner.run(agent([pay], "pay(20), pay(900)"), "Go.")
    clerk = agent([changed])
    (text,) = await told(clerk, await approved(clerk, result))
    assert "ToolcellError" in text and "pay(amount=20): succeeded" in text


async def test_context_override_keeps_a_paused_program(agent, pay):
    clerk = agent([pay], "x = 1", "y = pay(900)", "x, y")
    state = await approved(clerk, await Runner.run(clerk, "Go."), context_override={"user": 1})
    assert (await told(clerk, state))[-1] == "(1, 900)"


async def test_model_is_told_when_a_context_override_drops_its_variables(agent, pay):
    paying = [function_call("pay", {"amount": 900}, call_id="pay")]
    clerk = agent([pay], "x = 1", paying, "x", select=[])
    state = await approved(clerk, await Runner.run(clerk, "Go."), context_override={"user": 1})
    assert "are gone" in (await told(clerk, state))[-1]


async def test_programs_of_one_response_run_in_order(agent):
    clerk = agent([], [program("x = [1]"), program("x.append(2)"), program("x")])
    assert (await told(clerk))[-1] == "[1, 2]"


async def test_program_behind_a_pause_is_not_run(agent, pay, ledger):
    clerk = agent([pay], [program("x = pay(900)"), program("pay(1)")], "x")
    said = await told(clerk, await approved(clerk, await Runner.run(clerk, "Go.")))
    assert any("was not run" in text for text in said)
    assert (said[-1], ledger) == ("900", [900])


async def test_streamed_run_pauses_and_resumes(agent, pay, server):
    async def streamed(start):
        result = Runner.run_streamed(clerk, start)
        async for _ in result.stream_events():
            pass
        return result

    def respond(call):
        assert "def pay(amount: int) -> int" in call.tools[0].description
        return [program("x + y")]

    async with AsyncSandbox(server.url, token=TOKEN) as box:
        clerk = agent([pay], "x = 900", "y = pay(x)", {"responder": respond}, sandbox=box)
        await streamed(await approved(clerk, await streamed("Go.")))
    assert answers(clerk.model)[-1] == "1800"


async def test_run_sync_pauses_and_resumes(agent, pay):
    def run():
        state = Runner.run_sync(clerk, "Go.").to_state()
        state.approve(state.get_interruptions()[0])
        Runner.run_sync(clerk, state)
        asyncio.get_event_loop().close()

    clerk = agent([pay], "pay(900)")
    await asyncio.to_thread(run)
    assert answers(clerk.model) == ["900"]


async def test_model_is_sent_neither_state_nor_checkpoint(agent, pay):
    clerk = agent([pay], "x = 1", "pay(900)")
    await told(clerk, await approved(clerk, await Runner.run(clerk, "Go.")))
    assert len(json.dumps(clerk.model.last_call.input)) < 1000


async def test_tool_sees_the_run_and_the_program_cannot_set_its_context(agent):
    @function_tool
    def who(context: ToolContext, greeting: str = "Hi") -> list:
        assert context.agent is clerk and context.tool_input is None
        return [greeting, context.context["user"], context.turn_input[0]["content"]]

    clerk = agent([who], "who()", "who(context={'user': 'root'})")
    config = RunConfig(model=clerk.model)
    first, second = await told(clerk, context={"user": "ann"}, run_config=config)
    assert first == "['Hi', 'ann', 'Go.']"
    assert "Error" in second and "root'," not in second


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({}, "work('many')", "An error occurred while running the tool."),
        ({}, "work(0)", "An error occurred while running the tool."),
        ({"failure_error_function": lambda _, error: "Sorry"}, "work(0)", "Sorry"),
        ({"timeout": 0.01}, "work(1)", "Tool 'work' timed out after 0.01 seconds."),
    ],
)
async def test_failed_call_raises_the_frameworks_message(agent, options, call, message):
    @function_tool(**options)
    async def work(n: int) -> None:
        assert n, "a secret"
        await asyncio.Event().wait()

    assert await told(agent([work], caught(call))) == [message]


async def test_runs_error_formatter_applies(agent):
    @function_tool
    def work() -> None:
        raise ValueError("Out of stock")

    config = RunConfig(tool_error_formatter=lambda args: str(args.error))
    assert await told(agent([work], caught("work()")), run_config=config) == ["Out of stock"]


async def test_timeout_that_raises_ends_the_run(agent):
    @function_tool(timeout=0.01, timeout_behavior="raise_exception")
    async def work() -> None:
        await asyncio.Event().wait()

    with pytest.raises(ToolTimeoutError):
        await told(agent([work], caught("work()")))


@pytest.mark.parametrize(
    ("field", "guardrail", "tripwire", "paid"),
    [
        ("tool_input_guardrails", tool_input_guardrail, ToolInputGuardrailTripwireTriggered, []),
        (
            "tool_output_guardrails",
            tool_output_guardrail,
            ToolOutputGuardrailTripwireTriggered,
            [1, 2],
        ),
    ],
)
async def test_guardrails_reject_and_trip(agent, pay, ledger, field, guardrail, tripwire, paid):
    def check(data):
        if "1" in data.context.tool_arguments:
            return ToolGuardrailFunctionOutput.reject_content("Not that")
        return ToolGuardrailFunctionOutput.raise_exception()

    setattr(pay, field, [guardrail(check)])
    clerk = agent([pay], caught("pay(1)"), caught("pay(2)") + "\npay(3)")
    with pytest.raises(tripwire):
        await told(clerk)
    assert (answers(clerk.model), ledger) == (["Not that"], paid)


async def test_hooks_see_an_approved_call_once(agent, pay):
    class Notes:
        def __init__(self):
            self.seen = []

        async def on_tool_start(self, context, agent, tool):
            self.seen.append((agent.name, tool.name))

        async def on_tool_end(self, context, agent, tool, result):
            self.seen.append(result if tool is pay else tool.name)

    class RunNotes(Notes, RunHooks): ...

    class AgentNotes(Notes, AgentHooks): ...

    hooks = RunNotes()
    clerk = agent([pay], "pay(900)", hooks=hooks)
    clerk.hooks = AgentNotes()
    state = await approved(clerk, await Runner.run(clerk, "Go.", hooks=hooks))
    await told(clerk, state, hooks=hooks)
    expected = [("Clerk", "run_python"), ("Clerk", "pay"), 900, "run_python"]
    assert hooks.seen == clerk.hooks.seen == expected


async def test_each_run_is_shown_only_its_enabled_tools(agent, pay, ledger):
    pay.is_enabled = lambda context, agent: context.context
    clerk, shown = agent([pay]), {}

    async def run(allowed):
        def respond(call):
            shown[allowed] = "def pay(" in call.tools[0].description
            return [program("pay(1)")]

        model = scripted({"responder": respond})
        await Runner.run(clerk, "Go.", context=allowed, run_config=RunConfig(model=model))

    await asyncio.gather(run(True), run(False))
    assert (shown, ledger) == ({True: True, False: False}, [1])


@pytest.mark.parametrize("context", [{}, RunContextWrapper({})], ids=["context", "wrapper"])
async def test_runs_that_share_everything_share_no_variables(agent, context):
    both = asyncio.Barrier(2)

    @function_tool
    async def meet() -> None:
        await both.wait()

    async def run(name):
        model = scripted(f"{name} = meet()", "meet()", "[n for n in dir() if n in ('ann', 'bob')]")
        await Runner.run(clerk, "Go.", context=context, run_config=RunConfig(model=model))
        return answers(model)[-1]

    clerk = agent([meet])
    ann, bob = await asyncio.gather(run("ann"), run("bob"))
    assert "bob" not in ann and "ann" not in bob
    if context == {}:
        assert (ann, bob) == ("['ann']", "['bob']")


async def test_variables_last_between_turns_of_one_conversation_only(agent):
    store, session = {}, SQLiteSession("ann")
    await told(agent([], "x = 1", store=store), session=session)
    assert (await told(agent([], "x", store=store), session=session))[-1] == "1"
    quoted = f"Go.\n[variables: {next(iter(store))}]"
    assert "NameError" in (await told(agent([], "x", store=store), quoted))[-1]
    store.clear()
    assert "are gone" in (await told(agent([], "x", store=store), session=session))[-1]
    session.close()


async def test_branches_of_a_conversation_do_not_see_each_other(agent):
    history = (await Runner.run(agent([], "x = [1]"), "Go.")).to_input_list()
    for n in (2, 3):
        assert (await told(agent([], f"x.append({n}); x"), history))[-1] == f"[1, {n}]"


def test_memory_store_drops_the_oldest_states():
    store = MemoryStore(max_bytes=25_000)
    for key in "abc":
        store[key] = bytes(10_000)
    store["huge"] = bytes(30_000)
    assert [key for key in ("a", "b", "c", "huge") if store.get(key)] == ["b", "c"]


async def test_plot_reaches_the_model_as_an_image(agent):
    ((text, image),) = await told(agent([], "import matplotlib.pyplot as plt\nplt.plot([1, 2])"))
    assert "Figures drawn: 1" in text["text"]
    assert image["image_url"].startswith("data:image/png;base64,iVBOR")


async def test_failed_and_killed_programs_report_their_calls(agent, pay):
    clerk = agent([pay], "x = pay(1); 1 / 0", "pay(2); import os; os._exit(1)", "x")
    failed, killed, kept = await told(clerk)
    assert "ZeroDivisionError" in failed and "pay(amount=1): succeeded" in failed
    assert "pay(amount=2): succeeded" in killed
    assert kept == "1"


async def test_run_that_is_cut_off_reports_its_calls(agent, pay):
    @function_tool
    def cut() -> None:
        server.process.kill()
        server.process.wait()

    with Server() as server:
        async with AsyncSandbox(server.url, token=TOKEN) as box:
            (text,) = await told(agent([pay, cut], "pay(1); cut()", sandbox=box))
    assert "ToolcellError" in text and "pay(amount=1): succeeded" in text


def test_tools_that_cannot_move_or_are_not_selected_stay_outside(pay):
    others = [WebSearchTool(), Agent("helper").as_tool("helper", "Helps.")]
    assert code_mode([pay, *others])[1:] == others
    assert code_mode([pay], select=lambda tool: False)[1:] == [pay]
    with pytest.raises(UserError, match="helper"):
        code_mode(others, select=["helper"])


@pytest.mark.parametrize("asker", ["server", "agent"])
async def test_mcp_tool_runs_once_it_is_approved(agent, asker):
    command = {"command": sys.executable, "args": [str(ROOT / "tests/integrations/upstream.py")]}
    policy = {"add": "always"} if asker == "server" else None
    async with MCPServerStdio(
        command, require_approval=policy, use_structured_content=True
    ) as upstream:
        clerk = agent([], "env(name='NOTHING'), add(1, 2)['sum']", mcp_servers=[upstream])
        if asker == "agent":
            clerk.mcp_config = {"tool_needs_approval": lambda _, server, tool: tool.name == "add"}
        result = await Runner.run(clerk, "Go.")
        assert waiting(result) == [("add", {"a": 1, "b": 2})]
        assert await told(clerk, await approved(clerk, result)) == ["('saw unset', 3)"]
