"""Runs, steps and tool calls have spans in the caller's trace, which hold none of their data."""

import asyncio
import inspect
import logging
import os
import signal
import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from tests.harness import PATIENCE_S, TOKEN, until
from tests.http.servers import WebServer
from tests.sdk.scripted import INFO, Exchange, Scripted
from toolcell import AsyncSandbox, Defer, Http, Sandbox, Tool, ToolcellError

SECRET = "hunter2"


class Traces:
    def __init__(self, **options):
        self._exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.span = self.provider.get_tracer("application").start_as_current_span

    def all(self):
        return sorted(self._exporter.get_finished_spans(), key=lambda span: span.start_time)

    def named(self, name):
        return [span for span in self.all() if span.name == name]

    def paths(self):
        """Each span that has ended, after its ancestors' names."""
        by_id = {span.context.span_id: span for span in self.all()}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return list(map(path, by_id.values()))


def outcome(span):
    """Return its status in toolcell's terms, and its type of error."""
    found = span.attributes
    error = found.get("error.type")
    assert span.status.status_code.name == ("ERROR" if error else "UNSET")
    return found.get("toolcell.status") or found.get("toolcell.call.status"), error


@pytest.fixture
def traces(monkeypatch, caplog):
    """Every test also shows that no span has `SECRET`, and that OpenTelemetry had no complaint."""
    traces = Traces()
    # A provider that is set in the usual way stays for the other tests of this process.
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: traces.provider)
    yield traces
    for span in traces.all():
        assert SECRET not in span.to_json()
        assert not span.events and not span.status.description
    logged = [it for it in caplog.get_records("call") if it.name.startswith("opentelemetry")]
    assert not [it.getMessage() for it in logged if it.levelno >= logging.WARNING]


@pytest.fixture(params=[Sandbox, AsyncSandbox])
def drive(request, server):
    """Call `test(box)`, which wraps each use of either kind of sandbox in `await done(...)`."""

    async def main(test):
        box = request.param(server.url, token=TOKEN)
        try:
            return await test(box)
        finally:
            await done(box.close())

    return lambda test: asyncio.run(main(test))


async def done(value):
    return await value if inspect.isawaitable(value) else value


def echo(text: str) -> str:
    return text


def test_run_and_call_have_the_documented_attributes(traces, run):
    result = run(
        f"print({SECRET!r}); echo(word)", [echo], inputs={"word": SECRET}, files={SECRET: SECRET}
    )
    span, call = traces.all()
    assert result.value == SECRET
    assert traces.paths() == ["toolcell.run", "toolcell.run > execute_tool echo"]
    assert dict(span.attributes) == {
        "toolcell.status": "completed",
        "toolcell.run_id": result.run_id,
        **{f"toolcell.usage.{name}": value for name, value in vars(result.usage).items()},
    }
    assert dict(call.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "echo",
        "gen_ai.tool.type": "function",
        "toolcell.call.id": result.calls[0].id,
        "toolcell.call.status": "succeeded",
    }
    assert (call.kind, call.instrumentation_scope.name) == (trace.SpanKind.INTERNAL, "toolcell")
    assert (outcome(span), outcome(call)) == (("completed", None), ("succeeded", None))
    assert span.start_time < call.start_time < call.end_time < span.end_time


@pytest.mark.parametrize("pausable", [False, True])
def test_spans_that_tools_start_are_children_of_their_calls(traces, drive, pausable):
    def plain():
        with traces.span("in plain"):
            pass

    async def awaited():
        await asyncio.sleep(0)
        with traces.span("in awaited"):
            pass

    async def test(box):
        with traces.span("agent") as agent:
            await done(box.run("plain(); awaited()", [plain, awaited], pausable=pausable))
            assert trace.get_current_span() is agent

    drive(test)
    assert traces.paths() == [
        "agent",
        "agent > toolcell.run",
        "agent > toolcell.run > execute_tool plain",
        "agent > toolcell.run > execute_tool plain > in plain",
        "agent > toolcell.run > execute_tool awaited",
        "agent > toolcell.run > execute_tool awaited > in awaited",
    ]


def test_nested_run_is_a_child_of_the_call_that_started_it(traces, drive):
    async def test(box):
        def plain():
            return box.run("echo('a')", [echo]).value

        async def awaited():
            return (await box.run("echo('a')", [echo])).value

        inner = Tool("inner", plain if isinstance(box, Sandbox) else awaited)
        return await done(box.run("await inner()", [inner], tool_style="async"))

    assert drive(test).value == "a"
    assert traces.paths()[-1] == (
        "toolcell.run > execute_tool inner > toolcell.run > execute_tool echo"
    )


def test_runs_and_calls_at_the_same_time_keep_their_own_parents(traces, drive):
    all_called = threading.Barrier(4, timeout=PATIENCE_S)

    def meet(name: str):
        all_called.wait()
        with traces.span(name):
            pass

    async def agent(box, name):
        code = f"import asyncio; await asyncio.gather(meet('{name}1'), meet('{name}2'))"
        with traces.span(name):
            return await done(await asyncio.to_thread(box.run, code, [meet], tool_style="async"))

    assert all(it.ok for it in drive(lambda box: asyncio.gather(agent(box, "a"), agent(box, "b"))))
    assert {f"{x} > toolcell.run > execute_tool meet > {x}{n}" for x in "ab" for n in "12"} <= set(
        traces.paths()
    )
    assert len({traces.named(name)[0].parent.span_id for name in ("a1", "a2", "b1", "b2")}) == 4


def test_callbacks_run_within_the_runs_span(traces, run):
    seen = []
    run("print(1)", on_output=lambda *_: seen.append(trace.get_current_span().name))
    assert set(seen) == {"toolcell.run"}


def test_each_step_belongs_to_its_own_caller_and_so_does_a_restart(traces, drive):
    async def test(box):
        with traces.span("open"):
            session = await done(box.session([echo], setup="echo('a')", autosave=True))
        for name, code in ("first", "import os; os._exit(1)"), ("second", "echo('b')"):
            with traces.span(name):
                await done(session.run(code))
        await done(session.close())

    drive(test)
    assert [path for path in traces.paths() if "toolcell" in path] == [
        "open > toolcell.start_session",
        "open > toolcell.start_session > execute_tool echo",
        "first > toolcell.step",
        "second > toolcell.step",
        "second > toolcell.step > toolcell.start_session",
        "second > toolcell.step > toolcell.start_session > execute_tool echo",
        "second > toolcell.step > execute_tool echo",
    ]
    steps = traces.named("toolcell.step")
    assert list(map(outcome, steps)) == [("crashed", "Crash"), ("completed", None)]


@pytest.mark.parametrize(
    ("code", "options", "expected"),
    [
        (f"{{}}[{SECRET!r}]", {}, ("error", "KeyError")),
        (f"raise type({SECRET!r}, (Exception,), {{}})", {}, ("error", "_OTHER")),
        (f"call_tool({SECRET!r}, {{}})", {}, ("error", "ToolError")),
        (f"echo({SECRET}=1)", {"check": True}, ("error", "CheckError")),
        ("while True: pass", {"timeout_s": 0.05}, ("timeout", "Timeout")),
    ],
)
def test_failed_run_has_a_type_that_the_program_cannot_invent(traces, box, code, options, expected):
    box.run(code, [echo], **options)
    assert list(map(outcome, traces.all())) == [expected]


@pytest.mark.parametrize("pausable", [False, True])
def test_failed_call_has_its_type_and_not_its_message(traces, box, pausable):
    def fail():
        raise PermissionError(SECRET)

    code = (
        "for call in fail, unsendable, lambda: echo([]):\n  try: call()\n  except ToolError: pass"
    )
    box.run(code, [fail, Tool("unsendable", lambda: threading.Lock), echo], pausable=pausable)
    assert list(map(outcome, traces.all())) == [
        ("completed", None),
        ("failed", "PermissionError"),
        ("succeeded", "_OTHER"),
        ("failed", "ValueError"),
    ]


def test_name_that_is_no_tools_gets_no_span_even_if_the_server_passes_it_on(traces):
    def play(run):
        run.send(id="call", method="call_tool", params={"tool": SECRET, "args": {}})
        assert "error" in run.receive()
        run.complete()

    with Scripted(play) as server, Sandbox(server.url) as box:
        assert box.run("1").calls[0].tool == SECRET
    assert traces.paths() == ["toolcell.run"]


def test_exception_ends_the_span_with_its_type(traces, run):
    def on_output(*_):
        raise LookupError(SECRET)

    with pytest.raises(ToolcellError, match=SECRET):
        run("1", files={f"../{SECRET}": ""})
    with pytest.raises(LookupError):
        run("print(1)", on_output=on_output)
    assert list(map(outcome, traces.all())) == [(None, "ToolcellError"), (None, "LookupError")]
    assert not trace.get_current_span().get_span_context().is_valid


def test_cancelling_ends_the_run_and_its_call_without_an_error(traces, server):
    async def main():
        async def hang():
            task.cancel()
            await asyncio.Event().wait()

        async with AsyncSandbox(server.url, token=TOKEN) as box:
            task = asyncio.create_task(box.run("await hang()", [hang]))
            await asyncio.wait([task])
            assert task.cancelled()
            assert list(map(outcome, traces.all())) == [("cancelled", None), ("running", None)]

    asyncio.run(main())


def test_ctrl_c_ends_the_run_and_a_call_that_has_not_returned(traces, box):
    released = threading.Event()

    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)
        released.wait(PATIENCE_S)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            box.run("interrupt()", [interrupt])
        assert outcome(*traces.named("toolcell.run")) == ("cancelled", None)
        until(lambda: len(traces.all()) == 2)
    finally:
        signal.signal(signal.SIGINT, previous)
        released.set()
    assert outcome(traces.all()[1]) == ("running", None)


@pytest.mark.parametrize("name", ["toolcell.run", "toolcell.step"])
def test_resume_is_a_new_span_with_only_the_calls_that_are_made_in_it(traces, drive, name):
    tools = [echo, Tool("pay", lambda: 1, needs_approval=True)]

    async def test(box):
        runner = box if name == "toolcell.run" else await done(box.session())
        with traces.span("ask"):
            paused = await done(runner.run(f"echo({SECRET!r}); pay()", tools))
        with traces.span("approve"):
            await done(runner.resume(paused.checkpoint, tools, approve=[paused.pending[0].id]))

    drive(test)
    assert [path for path in traces.paths() if "execute_tool" in path] == [
        f"ask > {name} > execute_tool echo",
        f"ask > {name} > execute_tool pay",
        f"approve > {name} > execute_tool pay",
    ]
    runs, (held, made) = traces.named(name), traces.named("execute_tool pay")
    assert list(map(outcome, runs)) == [("paused", None), ("completed", None)]
    assert [it.attributes.get("toolcell.resumed") for it in runs] == [None, True]
    assert (outcome(held), outcome(made)) == (("pending", None), ("succeeded", None))
    assert [it.attributes["toolcell.call.approval"] for it in (held, made)] == ["needed", "granted"]
    assert held.attributes["toolcell.call.id"] == made.attributes["toolcell.call.id"]


def test_deferred_call_is_no_error_and_its_result_gets_no_second_span(traces, box):
    def later():
        raise Defer(SECRET)

    paused = box.run("later()", [later], pausable=True)
    box.resume(paused.checkpoint, [later], results={paused.pending[0].id: SECRET})
    assert [outcome(it) for it in traces.all()] == [
        ("paused", None),
        ("pending", None),
        ("completed", None),
    ]


@pytest.mark.parametrize("needs_approval", [False, lambda: False])
def test_web_request_has_its_method_host_and_status_and_no_more(traces, box, needs_approval):
    code = """
import requests
requests.post(f"{url}/{word}?q={word}", data=word, headers={"X-Word": word})
requests.request(word, f"{url}/missing")
requests.get(url.replace("http:", "https:"))
"""
    with WebServer(tls=False) as web:
        web.routes["/missing"] = lambda it: it.reply(SECRET, 404, reason=SECRET)
        url = f"http://127.0.0.1:{web.port}"
        http = Http([url], needs_approval=needs_approval)
        box.run(code, http=http, inputs={"url": url, "word": SECRET})
    found, missing, refused = traces.named("execute_tool toolcell.http")
    assert {k: v for k, v in found.attributes.items() if not k.startswith("toolcell.")} == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "toolcell.http",
        "gen_ai.tool.type": "extension",
        "http.request.method": "POST",
        "http.response.status_code": 200,
        "server.address": "127.0.0.1",
        "server.port": web.port,
    }
    assert missing.attributes["http.request.method"] == "_OTHER"
    assert "server.address" not in refused.attributes
    assert list(map(outcome, (found, missing, refused))) == [
        ("succeeded", None),
        ("succeeded", "404"),
        ("failed", "Refused"),
    ]
    assert not any(it.all("traceparent") for it in web.requests)


def test_trace_id_is_in_the_servers_log(traces, server, drive):
    async def test(box):
        session, results = await done(box.session()), []
        for runner in box, session, session:
            with traces.span("agent") as span:
                result = await done(runner.run("echo('a')", [echo]))
            results.append((result.run_id, f"{span.get_span_context().trace_id:032x}"))
        return results

    for run_id, trace_id in drive(test):
        for name in "tool_call", "run_finished":
            assert logged(server, name, run_id)["trace_id"] == trace_id


def logged(server, name, run_id):
    def find():
        return [it for it in server.events(name) if it["run_id"] == run_id]

    until(find)
    return find()[0]


@pytest.mark.parametrize(("features", "is_sent"), [(["trace"], True), (["state"], False)])
def test_trace_id_is_sent_only_to_a_server_that_knows_it(traces, features, is_sent):
    with Scripted(Exchange.complete, info=INFO | {"features": features}) as server:
        with Sandbox(server.url) as box:
            assert box.run("1").ok
    assert ("trace_id" in server.exchanges[0].params) == is_sent


def test_retries_are_one_span_without_an_error(traces):
    with Scripted(lambda run: run.fail(-32010), Exchange.complete) as server:
        with Sandbox(server.url) as box:
            box.run("1")
    assert len(server.exchanges) == 2
    assert list(map(outcome, traces.all())) == [("completed", None)]


def test_trace_that_is_not_sampled_has_no_spans_but_is_in_the_log(monkeypatch, server, box):
    traces = Traces(sampler=ALWAYS_OFF)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: traces.provider)
    with traces.span("agent") as span:
        result = box.run("echo('a')", [echo])
    trace_id = logged(server, "run_finished", result.run_id)["trace_id"]
    assert (int(trace_id, 16), traces.all()) == (span.get_span_context().trace_id, [])


@pytest.mark.parametrize(
    ("before", "imported"),
    [
        ("sys.modules['opentelemetry'] = None", False),
        ("", False),
        ("import opentelemetry.trace", True),
    ],
    ids=["not installed", "not imported", "no provider"],
)
def test_without_tracing_nothing_is_imported_or_sent(server, python, before, imported):
    code = f"""
import sys
{before}
from toolcell import Sandbox, Tool
with Sandbox({server.url!r}, token={TOKEN!r}) as box, box.session() as session:
    for runner in box, session:
        result = runner.run("one()", [Tool("one", lambda: 1)])
        assert result.value == 1
print(result.run_id, "opentelemetry.trace" in sys.modules)
"""
    run_id, was_imported = python(code).split()
    assert was_imported == str(imported)
    assert "trace_id" not in logged(server, "run_finished", run_id)
