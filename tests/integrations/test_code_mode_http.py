"""Web requests from the programs of pydantic-ai, LangChain and OpenAI Agents."""

import asyncio
import base64
import contextlib
import json
import re
import sqlite3
from unittest import mock

import agents
import pytest
from agents.tracing import get_trace_provider
from agents.tracing.provider import DefaultTraceProvider
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langgraph.checkpoint.sqlite import SqliteSaver
from pydantic_ai import ToolApproved, ToolDenied, capture_run_messages
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import SkipToolExecution, UsageLimitExceeded

from tests.harness import PATIENCE_S, TOKEN, until
from tests.integrations import langchain_agents, openai_agents_app, pydantic_ai_shop
from tests.integrations.langchain_agents import APPROVE, REJECT, Chat
from tests.integrations.pydantic_ai_shop import Shop
from tests.integrations.test_code_mode import ask  # noqa: F401 - A fixture.
from tests.integrations.web_api import KEY
from toolcell import AsyncSandbox, Sandbox, ToolcellError
from toolcell.integrations import _pydantic_ai_history
from toolcell.integrations.langchain import ToolcellMiddleware
from toolcell.integrations.openai_agents import code_mode


def is_post(method):
    return method == "POST"


async def is_post_async(method):
    return method == "POST"


def request(api, path, method="POST"):
    """It imports nothing, and so is quick."""
    return f"call_tool('toolcell.http', {{'method': '{method}', 'url': '{api.url}{path}'}})"


def holds_key(stored):
    """Checkpoints and variables are stored in base64."""
    texts = re.findall(rb"[A-Za-z\d+/]{100,}", stored)
    decoded = [base64.b64decode(text[: len(text) // 4 * 4]) for text in texts]
    return any(KEY.encode() in each for each in (stored, *decoded))


# Each of these makes a new agent for every turn, from nothing but what the framework has stored.
# It yields that and the waiting call, is sent whether to approve, and at last yields the answer.


def with_pydantic_ai(box, code, http, _):
    result = Shop(box, code_mode={"http": http()}).run(code)
    while not isinstance(result.output, str):
        (call,) = pydantic_ai_shop.shown(result)
        is_approved = yield result.all_messages_json(), call
        shop = Shop(box, code_mode={"http": http()})
        result = shop.answer(result, is_approved or ToolDenied("Too large"))
    messages, info = shop.requests[-1]
    assert [tool.name for tool in info.function_tools] == ["run_python"] and len(messages) == 3
    yield result.all_messages_json(), result.output


def with_langchain(box, code, http, folder):
    def turn(method, argument):
        path = folder / "threads.db"
        with contextlib.closing(sqlite3.connect(path, check_same_thread=False)) as connection:
            middleware = [ToolcellMiddleware(box, http=http())]
            chat = Chat([], middleware, checkpointer=SqliteSaver(connection))
            chat.config = {"configurable": {"thread_id": "refunds"}}
            method(chat, argument)
        return chat, path.read_bytes()

    chat, stored = turn(Chat.run, code)
    while chat.interrupts:
        (action,) = chat.interrupts[0].value["action_requests"]
        is_approved = yield stored, (action["name"], action["args"])
        chat, stored = turn(Chat.decide, APPROVE if is_approved else REJECT)
    yield stored, chat.text


def with_openai_agents(box, code, http, _):
    async def turn(stored, is_approved):
        model = openai_agents_app.scripted(*([] if stored else [code]))
        agent = agents.Agent("Clerk", model=model, tools=code_mode(sandbox=box, http=http()))
        start = await agents.RunState.from_string(agent, stored) if stored else "Go."
        for call in start.get_interruptions() if stored else ():
            if is_approved:
                start.approve(call)
            else:
                start.reject(call, rejection_message="Too large")
        result = await agents.Runner.run(agent, start)
        return result.interruptions, result.to_state().to_string(), model

    waiting, stored, model = asyncio.run(turn(None, None))
    while waiting:
        (call,) = waiting
        is_approved = yield stored.encode(), (call.name, json.loads(call.arguments))
        waiting, stored, model = asyncio.run(turn(stored, is_approved))
    yield stored.encode(), openai_agents_app.answers(model)[0]


FRAMEWORKS = [with_pydantic_ai, with_langchain, with_openai_agents]


def test_program_reaches_what_the_description_names_with_a_key_it_cannot_read(ask, api):  # noqa: F811
    shown, told = ask([], api.posts(1), http=api.http())
    assert api.sent == ["/orders", "/refunds/1"] and "'body': '[1]'" in told
    assert f"127.0.0.1:{api.port}" in shown and "It has no network" not in shown
    assert KEY not in shown + told


@pytest.mark.parametrize("question", [is_post, pytest.param(is_post_async, marks=pytest.mark.slow)])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_request_waits_across_restarts_and_is_sent_once_if_approved(
    framework, question, box, api, tmp_path
):
    turns = framework(box, api.posts(1, 2, 3), lambda: api.http(needs_approval=question), tmp_path)
    (stored, call), sent = next(turns), ["/orders"]
    for order, is_approved in (1, True), (2, False), (3, True):
        name, args = call
        assert (name, args["method"], args["body"]) == ("toolcell.http", "POST", f"[{order}]")
        assert args["url"] == f"{api.url}/refunds/{order}"
        assert api.sent == sent and not holds_key(stored)
        sent += [f"/refunds/{order}"] * is_approved
        stored, call = turns.send(is_approved)
    assert api.sent == sent and not holds_key(stored)
    assert re.search(r"(?s)'body': '\[1\]'.*Too large.*'body': '\[3\]'", call)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_approved_request_is_not_sent_by_an_agent_that_has_lost_http(framework, box, api, tmp_path):
    given = iter([api.http(needs_approval=True)])
    turns = framework(box, request(api, "/a"), lambda: next(given, None), tmp_path)
    next(turns)
    try:
        told = turns.send(True)[1]
    except ToolcellError as error:
        told = str(error)
    assert "http" in told and api.sent == []


def test_pydantic_ai_request_that_is_approved_with_other_arguments_is_not_sent(box, api):
    shop = Shop(box, code_mode={"http": api.http(needs_approval=True)})
    edit = ToolApproved(override_args={"method": "POST", "url": f"{api.url}/b"})
    told = shop.answer(shop.run(request(api, "/a")), edit).output
    assert "a request cannot be changed" in told and api.sent == []


def test_pydantic_ai_result_from_a_hook_is_no_approval(box, api):
    class Skips(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            if call.tool_name == "toolcell.http":
                raise SkipToolExecution("a dry run")
            return args

    http = api.http(needs_approval=True)
    shop = Shop(box, code_mode={"http": http}, capabilities=[Skips()])
    result = shop.run(request(api, "/a"))
    if not isinstance(result.output, str):
        result = shop.answer(result, True)
    assert "a dry run" in result.output and api.sent == []


def test_pydantic_ai_model_cannot_send_a_request_through_the_hidden_tool(box, api):
    told = Shop(box, code_mode={"http": api.http()}).run("!toolcell.http").output
    assert "no paused program is waiting" in told


def test_pydantic_ai_asks_about_a_request_and_a_tool_together(box, api):
    shop = Shop(box, code_mode={"http": api.http(needs_approval=True)})
    code = f"import asyncio\nawait asyncio.gather(refund(1, 900), {request(api, '/a')})"
    paused = shop.run(code)
    assert [name for name, _ in pydantic_ai_shop.shown(paused)] == ["refund", "toolcell.http"]
    done = shop.answer(paused, True, True)
    assert "paid 1" in done.output and api.sent == ["/a"]
    # With the model's own call trimmed away, a provider is sent our turns.
    trimmed = _pydantic_ai_history.for_model(done.all_messages()[3:])
    names = {getattr(part, "tool_name", None) for message in trimmed for part in message.parts}
    assert "toolcell_http" in names and "toolcell.http" not in names


def test_pydantic_ai_tells_the_model_of_requests_made_before_its_run_was_stopped(box, api):
    def stop() -> None:
        raise UsageLimitExceeded("enough")

    shop = Shop(box, stop, code_mode={"http": api.http()})
    with capture_run_messages() as messages, pytest.raises(UsageLimitExceeded):
        shop.run(f"{request(api, '/a')}\nstop()")
    shop.agent.run_sync("1", message_history=messages)
    assert re.search(r"/a.*succeeded|succeeded.*/a", str(shop.requests[-1][0]))


def refund(order: int) -> int:
    """Refund an order."""
    return order


def test_langchain_request_joins_the_batch_of_a_tool_and_takes_no_edit(box, api):
    http = api.http(needs_approval=True)
    middleware = [HumanInTheLoopMiddleware({"refund": True}), ToolcellMiddleware(box, http=http)]
    code = f"import asyncio\nawait asyncio.gather(refund(7), {request(api, '/a')})"
    chat = Chat([refund], middleware, "ainvoke").run(code)
    assert [args.get("order") or args["method"] for args in chat.asked] == [7, "POST"]
    with pytest.raises(ValueError, match=r"not allowed for toolcell\.http"):
        chat.decide(APPROVE, {"type": "respond", "message": "ok"})
    assert api.sent == []
    assert chat.decide(APPROVE, APPROVE).text.startswith("[7, ") and api.sent == ["/a"]


def test_langchain_request_follows_a_reviewer_in_per_call_mode(box, api):
    reviewer = HumanInTheLoopMiddleware({"refund": True}, interrupt_mode="per_call")
    middleware = [reviewer, ToolcellMiddleware(box, http=api.http(needs_approval=True))]
    chat = Chat([refund], middleware).run(request(api, "/a"))
    (asked,) = chat.interrupts
    assert (asked.value["type"], asked.value["name"]) == ("tool_approval", "toolcell.http")
    assert "reject" in str(asked.response_schema)
    with pytest.raises(ValueError, match="not allowed for a web request"):
        chat.resume({asked.id: "yes"})
    assert api.sent == []
    assert "200" in chat.resume({asked.id: APPROVE}).text and api.sent == ["/a"]


def test_langchain_refuses_a_middleware_that_would_seem_to_guard_requests(box, api):
    reviewer = HumanInTheLoopMiddleware({"toolcell.http": True})
    with pytest.raises(ValueError, match=r"Http\(needs_approval"):
        Chat([], [reviewer, ToolcellMiddleware(box, http=api.http())]).run(request(api, "/a"))
    assert api.sent == []


@pytest.mark.anyio
@pytest.mark.parametrize("kind", [pytest.param(Sandbox, marks=pytest.mark.slow), AsyncSandbox])
async def test_langchain_does_not_repeat_the_requests_of_a_program_that_was_cut_off(
    kind, server, api
):
    api.routes["/slow"] = lambda handler: handler.hang()
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_context if kind is Sandbox else stack.push_async_exit
        enter(box := kind(server.url, token=TOKEN))
        chat = Chat([], [ToolcellMiddleware(box, http=api.http())])
        script = langchain_agents.script(f"{request(api, '/a')}\n{request(api, '/slow')}")
        running = asyncio.create_task(chat.agent.ainvoke(script, chat.config))
        await asyncio.to_thread(until, lambda: len(api.requests) == 2, PATIENCE_S)
        running.cancel()
        await asyncio.wait([running])
        (told,) = langchain_agents.replies(await chat.agent.ainvoke(None, chat.config))
    assert "/a'): succeeded" in told and "/slow'): may still take effect" in told
    assert api.sent == ["/a", "/slow"]


def test_langchain_request_can_be_approved_again_if_no_server_was_reached(box, api, monkeypatch):
    def busy(*args, **options):
        raise ToolcellError("the server is busy", retryable=True)

    chat = Chat([], [ToolcellMiddleware(box, http=api.http(needs_approval=True))])
    chat.run(request(api, "/a"))
    with monkeypatch.context() as patch, pytest.raises(ToolcellError, match="busy"):
        patch.setattr(Sandbox, "resume", busy)
        chat.decide(APPROVE)
    assert "200" in chat.decide(APPROVE).text and api.sent == ["/a"]


@pytest.fixture
def spans():
    """All that OpenAI Agents would export, which goes nowhere."""
    provider, before, processor = DefaultTraceProvider(), get_trace_provider(), mock.Mock()
    provider.set_disabled(False)
    provider.register_processor(processor)
    agents.set_trace_provider(provider)
    yield lambda: str([call.args[0].export() for call in processor.on_span_end.call_args_list])
    agents.set_trace_provider(before)


@pytest.mark.anyio
@pytest.mark.parametrize(("decision", "sent"), [("approve", ["/a", "/b"]), ("reject", [])])
async def test_openai_agents_lasting_decision_covers_later_requests_and_no_span_has_the_key(
    decision, sent, box, api, spans
):
    code = "\n".join(
        f"try: print({request(api, it)})\nexcept ToolError: pass" for it in ("/a", "/b")
    )
    tools = code_mode(sandbox=box, http=api.http(needs_approval=True))
    agent = agents.Agent("Clerk", model=openai_agents_app.scripted(code), tools=tools)
    state = (await agents.Runner.run(agent, "Go.")).to_state()
    getattr(state, decision)(*state.get_interruptions(), **{f"always_{decision}": True})
    result = await agents.Runner.run(agent, state)
    assert not result.interruptions and api.sent == sent
    assert "toolcell.http" in spans() and KEY not in spans()
