import gc
import urllib.parse

import pytest
from smolagents import FinalAnswerTool, tool
from smolagents.local_python_executor import InterpreterError

from tests.harness import TOKEN, Server, until
from toolcell import Sandbox, ToolcellError
from toolcell.integrations.smolagents import ToolcellExecutor

LIVE = """
import sqlite3
db = sqlite3.connect(':memory:')
db.execute('create table t as select 7')
numbers = (i for i in range(9))
n = 1
"""
CRASH = "import os; os._exit(9)"


@tool
def double(number: int) -> int:
    """Double a number.

    Args:
        number: What to double.
    """
    return 2 * number


@tool
def echo(value: object) -> object:
    """Return a value. It may be an image, so the sandbox wraps this tool.

    Args:
        value: What to return.
    """
    return value


def started(box, *tools, **variables):
    """Return an executor that has been sent what an agent sends, in the same order."""
    executor = ToolcellExecutor(box)
    executor.send_variables(variables)
    send_tools(executor, *tools)
    return executor


def send_tools(executor, *tools):
    executor.send_tools({it.name: it for it in (*tools, FinalAnswerTool())})


def error_of(executor, code):
    with pytest.raises(InterpreterError) as caught:
        executor(code)
    return str(caught.value)


def answer(executor, expression):
    """Return the final answer and the logs, after checking that the answer ended the step."""
    step = executor(f"final_answer({expression})\nprint('went on')")
    assert step.is_final_answer and "went on" not in step.logs
    return step.output, step.logs


def open_sessions(server):
    return len(server.events("session_started")) - len(server.events("session_ended"))


def test_connection_and_generator_live_on_between_steps_and_runs(box):
    executor = started(box)
    assert executor(LIVE).logs == ""
    assert answer(executor, "next(numbers)") == (0, "")
    executor.send_variables({"extra": 2})
    send_tools(executor)
    both = "[next(numbers), extra, *db.execute('select * from t').fetchone()]"
    assert answer(executor, both) == ([1, 2, 7], "")


@pytest.mark.parametrize("ending", ["while True: pass", CRASH])
def test_timeout_or_crash_rolls_back_and_the_next_step_names_the_loss(servers, ending):
    with Sandbox(servers("--timeout-s", 2).url, token=TOKEN) as box:
        executor = started(box, double, echo, given=(1, 2))
        executor(f"{LIVE}twice = double")
        stopped = error_of(executor, f"n = given = final_answer = 0\n{ending}")
        assert "as they were before this step" in stopped
        output, logs = answer(executor, "[n, repr(given), twice(2), echo(5)]")
        assert output == [1, "(1, 2)", 4, 5]
        assert "restarted" in logs and "db (" in logs and "numbers (" in logs
        assert executor("n").logs == ""


def test_variables_and_final_answer_survive_a_crash_in_the_first_step(box):
    executor = started(box, given=3)
    error_of(executor, CRASH)
    assert answer(executor, "given")[0] == 3


def test_step_that_fails_after_a_restart_is_told_what_was_lost(box):
    executor = started(box)
    executor(LIVE)
    error_of(executor, CRASH)
    error = error_of(executor, "db")
    assert "NameError" in error and "Not restored: db" in error


def test_variables_and_final_answer_survive_a_restart_of_the_server():
    with Server() as first, Sandbox(first.url, token=TOKEN) as box:
        executor = started(box, double, given=3)
        executor(LIVE)
        first.process.terminate()
        first.process.wait()
        with Server("--port", urllib.parse.urlsplit(first.url).port):
            output, logs = answer(executor, "double(n + given)")
    assert output == 8 and "the server was restarted" in logs


def test_tools_can_change_in_a_session_and_stay_changed_after_a_restart(box):
    executor = started(box, double)
    executor(LIVE)
    send_tools(executor, echo)
    assert executor("echo(next(numbers))").output == 0
    error_of(executor, CRASH)
    assert answer(executor, "echo(n)")[0] == 1
    assert "NameError" in error_of(executor, "double(1)")
    send_tools(executor, double)
    assert "NameError" in error_of(executor, "echo(1)")


THREAD = """
import threading
go = threading.Event()
def late():
    go.wait()
    final_answer('stale')
"""
START_THREAD = "thread = threading.Thread(target=late)\nthread.start()"
TASK = """
import asyncio
go = asyncio.Event()
async def late():
    await go.wait()
    final_answer('stale')
task = asyncio.create_task(late())
"""


@pytest.mark.parametrize(
    ("earlier", "wait"),
    [
        ([THREAD + START_THREAD], "thread.join()"),
        ([THREAD, START_THREAD], "thread.join()"),
        ([TASK], "await asyncio.wait([task])\nprint(task.exception())"),
    ],
    ids=["thread", "thread_started_later", "task"],
)
def test_thread_or_task_of_an_earlier_step_cannot_give_the_final_answer(box, earlier, wait):
    executor = started(box)
    for code in earlier:
        executor(code)
    step = executor(f"go.set()\n{wait}")
    assert not step.is_final_answer and "from an earlier step" in step.logs
    assert answer(executor, "'fresh'")[0] == "fresh"


def test_thread_of_the_same_step_can_give_the_final_answer(box):
    executor = started(box)
    executor(THREAD)
    assert executor(f"{START_THREAD}\ngo.set()\nthread.join()").is_final_answer


def test_final_answer_still_ends_a_step_after_an_earlier_one_rebound_builtins(box):
    executor = started(box)
    executor("hasattr = any = SystemExit = Exception = final_answer = 0")
    assert answer(executor, "[1]")[0] == [1]


def test_variable_too_large_to_survive_a_restart_is_refused(servers):
    server = servers("--max-state-mb", 1, "--max-value-mb", 4)
    with Sandbox(server.url, token=TOKEN) as box, pytest.raises(ToolcellError, match="big cannot"):
        started(box, big="x" * 2**21)


def test_cleanup_ends_the_session_and_a_later_step_goes_on_from_its_save():
    with Server() as server, Sandbox(server.url, token=TOKEN) as box:
        executor = started(box, double)
        executor(LIVE)
        until(lambda: open_sessions(server) == 1)
        executor.cleanup()
        executor.cleanup()
        until(lambda: open_sessions(server) == 0)
        output, logs = answer(executor, "double(n)")
    assert output == 2 and "Not restored: db" in logs


def test_executor_that_is_never_cleaned_up_gives_up_its_session_when_it_is_collected():
    with Server() as server, Sandbox(server.url, token=TOKEN) as box:
        executor = started(box, double)
        executor("double(1)")
        until(lambda: open_sessions(server) == 1)
        del executor
        gc.collect()
        until(lambda: open_sessions(server) == 0)


def test_without_a_session_variables_tools_and_the_final_answer_still_work(sessionless):
    with Sandbox(sessionless.url, token=TOKEN) as box:
        executor = started(box, double, echo, given=(1, 2))
        assert "Not kept for the next run: db" in executor(LIVE).logs
        assert "as they were before this step" in error_of(executor, f"n = 2\n{CRASH}")
        executor.cleanup()
        assert answer(executor, "[double(n), echo(repr(given))]") == ([2, "(1, 2)"], "")


def test_second_executor_works_while_the_first_holds_the_last_session():
    with Server("--max-sessions", 1) as server, Sandbox(server.url, token=TOKEN) as box:
        first, second = started(box), started(box)
        assert first(LIVE).logs == ""
        assert "Not kept" in second(LIVE).logs
        assert (first("next(numbers)").output, second("n").output) == (0, 1)


def test_step_can_run_an_event_loop_of_its_own_to_the_final_answer(box):
    executor = started(box, double)
    executor("import asyncio\nasync def main(): final_answer(double(2))")
    assert executor("asyncio.run(main())").output == 4
