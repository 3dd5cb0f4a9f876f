import dataclasses
import os
import re
import threading

import pandas
import PIL.Image
import psutil
import pytest
from hypothesis import example, given, strategies
from smolagents import ChatMessage, CodeAgent, FinalAnswerTool, LogLevel, MessageRole, Model, tool
from smolagents.local_python_executor import InterpreterError
from smolagents.memory import ActionStep

from tests.harness import TOKEN
from tests.integrations.web_api import KEY
from toolcell import Sandbox, ToolcellError
from toolcell._shared.names import identifier
from toolcell.integrations.smolagents import ToolcellExecutor, _python_name


class Scripted(Model):
    def __init__(self, steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage(MessageRole.ASSISTANT, f"<code>\n{next(self.steps)}\n</code>")


@dataclasses.dataclass
class Customer:
    name: str


@tool
def scale(number: float, factor: int = 2) -> float:
    """Multiply a number.

    Args:
        number: What to multiply.
        factor: By how much.
    """
    if not factor:
        raise ValueError("zero is no factor")
    return number * factor


@pytest.fixture
def agent(box):
    def agent(*steps, tools=(scale,), executor=None, **options):
        return CodeAgent(
            [*tools],
            Scripted(steps),
            executor=executor or ToolcellExecutor(box),
            verbosity_level=LogLevel.OFF,
            **options,
        )

    return agent


def steps(agent):
    return [step for step in agent.memory.steps if isinstance(step, ActionStep)]


def test_variables_functions_imports_and_files_last_between_steps_and_runs(agent):
    it = agent(
        "import math\nn = scale(4, factor=4)\nopen('note', 'w').write('!')",
        "def root(): return math.sqrt(n)",
        "last = root()\nfinal_answer(last)",
        "final_answer(f'{last}' + open('note').read())",
    )
    assert it.run("first") == 4
    assert it.run("second", reset=False) == "4.0!"


def test_tools_and_managed_agents_run_on_the_host_and_code_does_not(agent, tmp_path):
    seen = []
    (tmp_path / "private").write_text("x")

    @tool
    def note(text: str) -> int:
        """Keep a note.

        Args:
            text: The note.
        """
        seen.append(text)
        return os.getpid()

    clerk = agent("note(topic)\nfinal_answer('filed')", tools=[note], name="clerk", description="d")
    boss = agent(
        f"open({str(tmp_path / 'private')!r})",
        "report = clerk('file it', additional_args={'topic': 'tax'})",
        "final_answer([note('done'), report])",
        tools=[note],
        managed_agents=[clerk],
    )
    pid, report = boss.run("task")
    assert (pid, seen) == (os.getpid(), ["tax", "done"])
    assert "filed" in report
    assert re.search("(FileNotFound|Permission)Error", str(steps(boss)[0].error))


def test_logs_and_variables_survive_an_error_that_names_the_models_line(agent):
    it = agent("n = scale(1)\nprint('so far')\n1 / 0", "1 +", "final_answer(n)")
    assert it.run("task") == 2
    failed, unparsed, _ = steps(it)
    assert failed.observations == "Execution logs:\nso far\n"
    for part in "line 3", "ZeroDivisionError", "scale(number=1): succeeded":
        assert part in str(failed.error)
    assert "SyntaxError" in str(unparsed.error) and not unparsed.observations


def test_logs_and_earlier_variables_survive_a_kill(agent):
    it = agent("n = 1", "n = 2\nprint('bye')\nimport os; os._exit(9)", "final_answer(n)")
    assert it.run("task") == 1
    assert "bye" in steps(it)[1].observations
    assert "as they were before this step" in str(steps(it)[1].error)


def test_except_exception_cannot_swallow_the_final_answer(agent):
    it = agent("try:\n    final_answer(1)\nexcept Exception:\n    print('caught')\nprint('after')")
    assert it.run("task") == 1
    assert steps(it)[0].observations.startswith("Execution logs:\nLast output")


@pytest.mark.parametrize("handler", ["final_answer('wrong')", "1 / 0", "pass"])
def test_bare_except_cannot_change_the_final_answer(agent, handler):
    assert agent(f"try:\n    final_answer(1)\nexcept:\n    {handler}").run("task") == 1


@pytest.mark.parametrize(
    ("code", "answer"),
    [
        ("final_answer(None)", None),
        ("final_answer(answer='text')", "text"),
        ("final_answer({'a': (1, 2)})", {"a": [1, 2]}),
        ("def done(): final_answer(3)\ndone()", 3),
        ("list = dict = hasattr = SystemExit = 0\nfinal_answer([{'a': 1}])", [{"a": 1}]),
        ("import asyncio\nawait asyncio.sleep(0)\nfinal_answer(scale(2))", 4),
    ],
)
def test_final_answer_is_given_in_any_form(agent, code, answer):
    assert agent(code).run("task") == answer


def test_final_answer_still_works_after_a_step_made_it_a_variable(agent):
    assert agent("final_answer = 5", "final_answer(6)\n1 / 0").run("task") == 6


def test_tool_that_a_variable_hid_is_back_for_the_next_task(agent):
    it = agent("scale = scale(1)", "final_answer(scale)", "final_answer(scale(2))")
    assert (it.run("first"), it.run("second")) == (2, 4)


def test_failed_call_shows_only_the_models_own_lines(agent):
    it = agent("final_answer(object())", "final_answer(0)")
    it.run("task")
    error = str(steps(it)[0].error)
    assert "no JSON form" in error and error.count("  File ") == 1


def test_custom_final_answer_tool_decides_the_answer(agent):
    class Strict(FinalAnswerTool):
        def forward(self, answer):
            return Customer(answer.upper())

    it = agent("final_answer(1)", "final_answer('acme')", tools=[Strict()])
    assert it.run("task") == Customer("ACME")
    assert "upper" in str(steps(it)[0].error)


def test_agent_goes_on_after_a_check_rejects_its_answer(agent):
    checks = [lambda answer, *_, **__: answer == 2]
    it = agent("n = 1\nfinal_answer(n)", "final_answer(scale(n))", final_answer_checks=checks)
    assert it.run("task") == 2


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("scale('3')", "should be 'number'"),
        ("scale(factor=1)", "number is required"),
        ("scale(1, 0)", "ToolError: zero is no factor"),
        ("clerk('task', max_steps=1000)", "max_steps is not in"),
    ],
)
def test_bad_call_is_an_error_that_names_the_cause(agent, code, cause):
    it = agent(code, "final_answer(0)", managed_agents=[agent(name="clerk", description="d")])
    it.run("task")
    assert cause in str(steps(it)[0].error)


def test_every_import_that_the_prompt_promises_works_and_lasts(agent):
    modules = agent(additional_authorized_imports=["numpy"]).authorized_imports
    it = agent(
        f"import {', '.join(modules)}",
        f"final_answer([module.__name__ for module in ({', '.join(modules)})])",
        additional_authorized_imports=["numpy"],
    )
    assert it.run("task") == modules
    assert str(modules) in it.system_prompt and "queue" in modules


def test_additional_args_arrive_as_themselves_or_else_as_json(agent):
    it = agent("final_answer([int(table['n'].sum()), repr(pair), customer])")
    table = pandas.DataFrame({"n": [1, 2]})
    given = {"table": table, "pair": (1, {2: 3}), "customer": Customer("acme")}
    assert it.run("task", additional_args=given) == [3, "(1, {2: 3})", {"name": "acme"}]


def test_additional_arg_that_cannot_travel_is_named(agent):
    with pytest.raises(ToolcellError, match="lock cannot enter the sandbox"):
        agent().run("task", additional_args={"lock": threading.Lock()})


@pytest.mark.parametrize("kind", ["object", "image"])
def test_images_travel_to_tools_from_tools_and_as_the_answer(agent, kind):
    @tool
    def widen(image: PIL.Image.Image) -> PIL.Image.Image:
        """Double an image's width.

        Args:
            image: The image.
        """
        return image.resize((image.width * 2, image.height))

    widen.inputs["image"]["type"] = widen.output_type = kind
    it = agent("wide = widen(photo)", "final_answer(wide.rotate(90, expand=True))", tools=[widen])
    answer = it.run("task", additional_args={"photo": PIL.Image.new("RGB", (2, 3), "red")}).to_raw()
    assert (answer.size, answer.getpixel((0, 0))) == ((3, 4), (255, 0, 0))


@pytest.mark.parametrize(
    ("code", "output"),
    [("1 + 1", 2), ("'a'", "a"), ("{'a': [1]}", {"a": [1]}), ("range(3)", "range(0, 3)")],
)
def test_last_expression_is_the_steps_output(box, code, output):
    assert ToolcellExecutor(box)(code).output == output


def logs_after_losing_a_generator(box):
    executor = ToolcellExecutor(box)
    logs = executor("numbers = (n for n in [1])").logs
    with pytest.raises(InterpreterError):
        executor("import os; os._exit(9)")
    return logs + executor("1").logs


def test_variable_that_cannot_be_kept_is_named_in_the_logs(box):
    assert "numbers" in logs_after_losing_a_generator(box)


def test_logs_say_why_a_variable_cannot_be_kept(box):
    assert "generator" in logs_after_losing_a_generator(box)


def test_long_logs_are_cut_as_smolagents_cuts_them(box):
    logs = ToolcellExecutor(box)("print('x' * 200_000 + 'end')").logs
    assert len(logs) < 51_000 and logs.endswith("end\n")


def test_strict_policy_still_has_variables_tools_and_a_final_answer(agent, servers):
    with Sandbox(servers("--policy", "strict").url, token=TOKEN) as strict:
        it = agent("final_answer(scale(n))", executor=ToolcellExecutor(strict))
        assert it.run("task", additional_args={"n": 4}) == 8


def test_one_executor_for_two_agents_is_refused(agent, box):
    shared = ToolcellExecutor(box)
    clerk = agent("final_answer(1)", executor=shared, name="clerk", description="d")
    boss = agent("clerk('task')", "final_answer(2)", executor=shared, managed_agents=[clerk])
    assert boss.run("task") == 2
    assert "of its own" in str(steps(boss)[0].error)


def test_cleanup_stops_its_own_sandbox_and_no_other(agent, box):
    before = set(psutil.Process().children())
    with agent("final_answer(1)", executor=ToolcellExecutor()) as it:
        assert it.run("task") == 1
        (started,) = set(psutil.Process().children()) - before
    assert not started.is_running()
    ToolcellExecutor(box).cleanup()
    assert box.run("1").ok


@given(strategies.text())
@example("get-weather")
@example("from")
@example("2fa")
@example("\N{LATIN SMALL LIGATURE FI}nally")
def test_adapter_names_a_tool_as_the_sandbox_does(name):
    assert _python_name(name) == identifier(name)


def test_large_value_is_shown_by_its_repr_and_text_with_dots_is_not_taken_for_one(box):
    executor = ToolcellExecutor(box)
    assert executor("[[0] * 100_000]").output.endswith("...]]")
    assert executor("['wait...']").output == ["wait..."]


def test_code_reaches_the_api_that_the_instructions_name(agent, box, api):
    executor = ToolcellExecutor(box, http=api.http())
    code = f"final_answer(requests.get('{api.url}/a').text)"
    it = agent("import requests", code, executor=executor, instructions=executor.instructions)
    answer = it.run("Go.")
    assert api.sent == ["/a"] and "Authorization" in answer
    assert f"127.0.0.1:{api.port}" in it.system_prompt and KEY not in it.system_prompt + answer
    assert "no network" in ToolcellExecutor(box).instructions


def test_http_that_needs_approvals_is_refused_at_once(box, api):
    with pytest.raises(ValueError, match="smolagents has no way to ask"):
        ToolcellExecutor(box, http=api.http(needs_approval=lambda method: False))
    with pytest.raises(TypeError, match=r"toolcell\.Http, not list"):
        ToolcellExecutor(box, http=[api.url])
