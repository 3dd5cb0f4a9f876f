import json
import signal
import subprocess
import sys

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import ValidationError

from tests.harness import ROOT, TOKEN, Server
from tests.integrations.langchain_agents import (
    APPROVE,
    REJECT,
    Chat,
    ScriptedModel,
    replies,
    script,
)
from toolcell import Sandbox, ToolcellError
from toolcell.integrations.langchain import ToolcellMiddleware

both_ways = pytest.mark.parametrize("method", ["invoke", "ainvoke"])

TOGETHER = "import asyncio\nawait asyncio.gather({}, return_exceptions=True)"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def tools(paid):
    def pay(order: int) -> int:
        """Pay without asking."""
        paid.append(order)
        return order

    def refund(order: int) -> int:
        """Pay, once a reviewer agrees."""
        return pay(order)

    def confirm(order: int) -> str:
        """Ask twice, and then pay."""
        answers = interrupt({"order": order}) + interrupt({"again": order})
        pay(order)
        return answers

    return [pay, refund, confirm]


@pytest.fixture
def reviewed(box, tools):
    def reviewed(method="invoke", order=1, sandbox=box, **options):
        reviewer = HumanInTheLoopMiddleware({"refund": True}, **options)
        return Chat(tools, [reviewer, ToolcellMiddleware(sandbox)][::order], method)

    return reviewed


def step_in_new_process(folder, server, given):
    module = "tests.integrations.langchain_agents"
    command = [sys.executable, "-m", module, folder, server.url, json.dumps(given)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return json.loads(done.stdout or "null")


@pytest.mark.slow
def test_killed_process_resumes_against_a_new_server_and_pays_once(server, tmp_path):
    code = "total + refund(1, 20) + refund(2, 900) + refund(3, 30)"
    with Server() as first:
        asked = step_in_new_process(tmp_path, first, ["total = 1000", code])
    assert asked == [{"order": 2, "amount": 900}]
    assert (tmp_path / "ledger").read_text().split() == ["1"]
    assert step_in_new_process(tmp_path, server, {"decisions": [APPROVE]}) == "1950"
    assert (tmp_path / "ledger").read_text().split() == ["1", "2", "3"]


@pytest.mark.slow
def test_process_killed_during_a_resume_tells_the_model_what_was_done(server, tmp_path):
    step_in_new_process(tmp_path, server, ["refund(1, 20), refund(2, 900), refund(666, 5)"])
    assert step_in_new_process(tmp_path, server, {"decisions": [APPROVE]}) is None
    text = step_in_new_process(tmp_path, server, {"decisions": [APPROVE]})
    assert (tmp_path / "ledger").read_text().split() == ["1", "2", "666"]
    assert "refund(order=1, amount=20): succeeded" in text
    assert "refund(order=2, amount=900): succeeded" in text
    assert "refund(order=666, amount=5): may still take effect" in text


@pytest.mark.parametrize(("method", "order"), [("invoke", 1), ("ainvoke", -1)])
def test_reviewer_is_asked_in_its_usual_format_at_each_pause(reviewed, paid, method, order):
    chat = reviewed(method, order).run("x = pay(1), refund(2), refund(2)", "x")
    assert chat.interrupts[0].value == {
        "action_requests": [
            {
                "name": "refund",
                "args": {"order": 2},
                "description": "Tool execution requires approval\n\n"
                "Tool: refund\nArgs: {'order': 2}",
            }
        ],
        "review_configs": [
            {"action_name": "refund", "allowed_decisions": ["approve", "edit", "reject", "respond"]}
        ],
    }
    assert (set(chat.output), paid) == ({"messages", "__interrupt__"}, [1])
    assert (chat.decide(APPROVE).asked, paid) == ([{"order": 2}], [1, 2])
    assert (chat.decide(APPROVE).text, paid) == ("(1, 2, 2)", [1, 2, 2])
    assert all(it.values.keys() != {"toolcell"} for it in chat.agent.get_state_history(chat.config))


def test_denied_call_does_not_run_and_the_model_learns_what_did(reviewed, paid):
    text = reviewed().run("pay(1), refund(2)").decide(REJECT).text
    assert "Too large" in text and "pay(order=1): succeeded" in text
    assert paid == [1]


def test_calls_made_together_share_a_request_and_get_their_own_decisions(reviewed, paid):
    chat = reviewed().run(TOGETHER.format("*[refund(n) for n in range(4)]"))
    edit = {"type": "edit", "edited_action": {"name": "refund", "args": {"order": 20}}}
    decisions = [APPROVE, REJECT, edit, {"type": "respond", "message": "30"}]
    value, *_, notice = chat.decide(*[decisions[it["order"]] for it in chat.asked]).text.split("\n")
    assert value.startswith("[0, ToolError(") and value.endswith("20, 30]")
    assert notice.startswith("refund(order=2): Note: a human reviewer replaced")
    assert sorted(paid) == [0, 20]


def test_wrong_decision_runs_nothing_and_can_be_given_again(reviewed, paid):
    chat = reviewed().run("refund(1)")
    for decisions in [APPROVE, APPROVE], [{"type": "maybe"}]:
        with pytest.raises(ValueError, match="decision"):
            chat.decide(*decisions)
    assert paid == []
    assert (chat.decide(APPROVE).text, paid) == ("1", [1])


def test_wrong_decision_that_reaches_the_model_says_what_was_done(box, tools, paid):
    reviewer = HumanInTheLoopMiddleware({"refund": True})
    chat = Chat(tools, [ToolRetryMiddleware(max_retries=0), reviewer, ToolcellMiddleware(box)])
    (asked,) = chat.run("pay(1), refund(2)").interrupts
    text = chat.resume({asked.id: {"decisions": [{"type": "maybe"}]}}).text
    assert "pay(order=1): succeeded" in text and paid == [1]


def test_rejected_call_is_not_made_once_its_reviewer_is_gone(box, reviewed, tools, paid):
    paused = reviewed().run("pay(1), refund(2)")
    chat = Chat(tools, [ToolcellMiddleware(box)], checkpointer=paused.agent.checkpointer)
    chat.config = paused.config
    assert "no longer has HumanInTheLoopMiddleware" in chat.decide(REJECT).text
    assert paid == [1]


@pytest.mark.parametrize("in_place", [False, True])
def test_call_that_a_reviewer_removes_is_not_made(box, tools, paid, in_place):
    class NoRefunds(HumanInTheLoopMiddleware):
        def after_model(self, state, runtime):
            message = state["messages"][-1] if in_place else state["messages"][-1].model_copy()
            message.tool_calls = [it for it in message.tool_calls if it["name"] != "refund"]
            return None if in_place else {"messages": [message]}

    chat = Chat(tools, [NoRefunds({}), ToolcellMiddleware(box)])
    assert "NoRefunds removed or rewrote it" in chat.run("pay(1), refund(2)").text
    assert paid == [1]


@pytest.mark.parametrize(("method", "order"), [("invoke", -1), ("ainvoke", 1)])
def test_per_call_mode_has_an_interrupt_for_each_call(reviewed, paid, method, order):
    chat = reviewed(method, order, interrupt_mode="per_call")
    chat.run(TOGETHER.format("refund(1), refund(2)"))
    one, two = sorted(chat.interrupts, key=lambda it: it.value["args"]["order"])
    assert one.value["type"] == "tool_approval" and one.response_schema
    with pytest.raises(ValidationError):
        chat.resume({two.id: {"type": "maybe"}})
    assert (chat.resume({two.id: APPROVE}).interrupts, paid) == ([one], [2])
    assert "Too large" in chat.resume(REJECT).text
    assert paid == [2]


@both_ways
def test_tool_that_interrupts_gets_its_own_answers(box, tools, paid, method):
    chat = Chat(tools, [ToolRetryMiddleware(), ToolcellMiddleware(box)], method)
    chat.run("await pay(0)\n" + TOGETHER.format("confirm(1), confirm(2)"))
    for key, answers in ("order", {1: "a", 2: "b"}), ("again", {1: "c", 2: "d"}):
        chat.resume({it.id: answers[it.value[key]] for it in chat.interrupts})
    assert (chat.text, sorted(paid)) == ("['ac', 'bd']", [0, 1, 2])


def test_review_of_the_program_and_of_a_tool_that_also_asks_stay_apart(box, tools, paid):
    reviewer = HumanInTheLoopMiddleware({"run_python": True, "confirm": True})
    chat = Chat(tools, [reviewer, ToolcellMiddleware(box)]).run("confirm(1)")
    assert chat.asked == [{"code": "confirm(1)"}]
    assert chat.decide(APPROVE).asked == [{"order": 1}]
    assert (chat.decide(APPROVE).resume("a").resume("b").text, paid) == ("'ab'", [1])


def test_answer_is_never_applied_to_a_later_call(reviewed, paid):
    chat = reviewed().run("refund(1), refund(2)")
    first = chat.interrupts[0].id
    chat.decide(APPROVE)
    assert chat.send(None).asked == [{"order": 2}]
    assert chat.resume({first: {"decisions": [APPROVE]}}).asked == [{"order": 2}]
    assert paid == [1]


def test_programs_sent_together_pause_apart(reviewed, paid):
    chat = reviewed().run(["pay(1), refund(2)", "pay(3), refund(4)", "pay(5)"])
    ids = {it.value["action_requests"][0]["args"]["order"]: it.id for it in chat.interrupts}
    assert chat.resume({ids[4]: {"decisions": [APPROVE]}}).asked == [{"order": 2}]
    assert len(replies(chat.decide(REJECT).output)) == 3
    assert sorted(paid) == [1, 3, 4, 5]


def test_updating_the_state_during_a_pause_repeats_no_call(reviewed, paid):
    chat = reviewed().run("pay(1), refund(2)")
    chat.agent.update_state(chat.config, {"messages": []})
    assert chat.send(None).asked == [{"order": 2}]
    assert (chat.decide(APPROVE).text, paid) == ("(1, 2)", [1, 2])


def test_same_program_in_a_later_turn_needs_its_own_approval(reviewed, paid):
    chat = reviewed().run("refund(1)").decide(APPROVE)
    assert (chat.run("refund(1)").asked, paid) == ([{"order": 1}], [1])


def test_agent_pauses_inside_another_graph(box, tools, paid):
    middleware = [HumanInTheLoopMiddleware({"refund": True}), ToolcellMiddleware(box)]
    graph = StateGraph(MessagesState)
    graph.add_node("agent", create_agent(ScriptedModel(), tools, middleware=middleware))
    chat = Chat([], [])
    chat.agent = graph.add_edge(START, "agent").compile(InMemorySaver())
    chat.run("pay(1), refund(2), refund(3)").decide(APPROVE)
    assert (chat.send(None).asked, paid) == ([{"order": 3}], [1, 2])
    assert (chat.decide(APPROVE).text, paid) == ("(1, 2, 3)", [1, 2, 3])


def test_subagent_in_a_tool_goes_on_from_its_own_pause(box, tools, paid):
    middleware = [HumanInTheLoopMiddleware({"refund": True}), ToolcellMiddleware(box)]
    subagent = create_agent(ScriptedModel(), tools, middleware=middleware)

    def delegate(order: int) -> str:
        """Have another agent pay."""
        return replies(subagent.invoke(script(f"pay({order})", f"refund({order + 1})")))[-1]

    chat = Chat([delegate], [ToolcellMiddleware(box)]).run("delegate(10), delegate(20)")
    assert chat.decide(APPROVE).asked == [{"order": 21}]
    assert (chat.decide(APPROVE).text, paid) == ("('11', '21')", [10, 11, 20, 21])


def test_tool_that_uses_a_task_is_refused(box):
    def lookup() -> int:
        """Look up."""
        return task(lambda: 1)().result()

    assert "leave it out" in Chat([lookup], [ToolcellMiddleware(box)]).run("lookup()").text


def test_without_a_checkpointer_a_reviewed_call_still_does_not_run(box, tools, paid):
    middleware = [ToolcellMiddleware(box), HumanInTheLoopMiddleware({"refund": True})]
    chat = Chat(tools, middleware, checkpointer=None).run("refund(1)")
    assert (chat.asked, paid) == ([{"order": 1}], [])


def test_resume_that_is_killed_tells_the_model_what_was_done(reviewed, paid):
    text = reviewed().run("refund(1)\nimport os\nos._exit(1)").decide(APPROVE).text
    assert "refund(order=1): succeeded" in text
    assert paid == [1]


@pytest.mark.parametrize("failures", [1, 2])
def test_resume_that_is_cut_off_repeats_no_call(server, tools, paid, failures):
    with Server() as doomed, Sandbox(server.url, token=TOKEN) as other:

        def pay_and_stop_server(order: int) -> int:
            """Pay."""
            paid.append(order)
            doomed.process.kill()
            doomed.process.wait()
            return order

        class Replicas(Sandbox):
            resumes = 0
            info = other.info

            def resume(self, *args, **options):
                self.resumes += 1
                return (super() if self.resumes <= failures else other).resume(*args, **options)

        reviewer = HumanInTheLoopMiddleware({"refund": True})
        with Replicas(doomed.url, token=TOKEN) as box:
            chat = Chat([*tools, pay_and_stop_server], [reviewer, ToolcellMiddleware(box)])
            text = chat.run("refund(1), pay_and_stop_server(2), pay(3)").decide(APPROVE).text
    if failures == 1:
        assert (text, paid) == ("(1, 2, 3)", [1, 2, 3])
    else:
        assert "refund(order=1): succeeded" in text and "server(order=2): succeeded" in text
        assert paid == [1, 2]


def test_resume_that_reaches_no_server_leaves_the_program_paused(server, reviewed, paid):
    class Busy(Sandbox):
        is_busy = True

        def resume(self, *args, **options):
            if self.is_busy:
                raise ToolcellError("the server is busy", retryable=True)
            return super().resume(*args, **options)

    with Busy(server.url, token=TOKEN) as box:
        chat = reviewed(sandbox=box).run("pay(1), refund(2)")
        with pytest.raises(ToolcellError, match=r"pay\(order=1\): succeeded"):
            chat.decide(APPROVE)
        box.is_busy = False
        assert (chat.decide(APPROVE).text, paid) == ("(1, 2)", [1, 2])


@pytest.mark.slow
def test_example_pauses_and_finishes():
    command = [sys.executable, ROOT / "examples" / "langchain_agent.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == [
        "Paid 20 for order 1",
        "Approving refund {'order': 2, 'amount': 900}",
        "Paid 900 for order 2",
        "Refunded 920 in all.",
    ]
