"""toolcell as the executor of a smolagents `CodeAgent`.

Only the model's code enters the sandbox. Tools and managed agents run in this process, on checked
arguments. The final answer is recorded here too, so nothing that the code does afterwards can
change it. Pickles go into the sandbox, and nothing that comes out is unpickled.

Steps share one session. What the executor itself defines there is saved before the model's next
step, so it is back after a restart.
"""

import contextlib
import dataclasses
import inspect
import keyword
import pickle
import re
import sys
import unicodedata
import weakref
from types import SimpleNamespace
from typing import Any

from toolcell import Http, Result, Sandbox, Tool, ToolcellError
from toolcell.integrations import _http, _png, _smolagents_guest
from toolcell.integrations._conversation import Conversation, blocking
from toolcell.integrations._extras import needs_extra
from toolcell.integrations._smolagents_inputs import inputs, keywords, may_carry_images, schema
from toolcell.integrations._smolagents_output import Step, output

with needs_extra("smolagents"):
    from smolagents.agent_types import AgentType
    from smolagents.local_python_executor import (
        DEFAULT_MAX_LEN_OUTPUT,
        CodeOutput,
        InterpreterError,
        PythonExecutor,
    )
    from smolagents.tools import validate_tool_arguments
    from smolagents.utils import truncate_content

    from toolcell.integrations._smolagents_images import ImageBudget, pack_image

__all__ = ["ToolcellExecutor"]

_FINAL_ANSWER = "final_answer"
_INVALID_PARAMS = -32602  # The `code` of a `ToolcellError` for a bad request.
_DEFINED_NAME = re.compile(r"\b(?:def|class)\s+(\w+)")
_UNPICKLE = """
try:
    {name} = __import__("pickle").loads(__import__("base64").b64decode({name}))
    __copied__.append("{name}")
except Exception:
    del {name}
"""


class ToolcellExecutor(PythonExecutor):  # type: ignore[misc]
    """Pass it as `CodeAgent(executor=ToolcellExecutor())`. Each agent needs one of its own."""

    def __init__(
        self,
        sandbox: Sandbox | None = None,
        *,
        http: Http | None = None,
        max_image_pixels: int = _png.MAX_PIXELS,
    ) -> None:
        """Without `sandbox`, start a local one, which `cleanup` stops.

        `max_image_pixels` limits the images from the model's code that this process holds at once.
        With `http`, also pass `instructions=executor.instructions` to the agent.
        """
        self._http = _http.without_approvals(http, "smolagents")
        self._max_image_pixels = max_image_pixels
        self._images = ImageBudget(max_image_pixels)
        self.state = {"_print_outputs": ""}  # Where the agent looks for logs after an error.
        self._sandbox = sandbox or Sandbox.local()
        self._owns_sandbox = sandbox is None
        self._conversation = Conversation(self._sandbox)
        self._agent_tools: dict[str, Any] = {}
        self._tools: list[Tool] = []
        self._wrapped: set[str] = set()  # The tools that need `_toolcell_wrap` in the sandbox.
        self._to_restore: set[str] = set()  # The tools that a variable may be hiding.
        self._may_answer = {_FINAL_ANSWER}  # And the model's functions that may lead to it.
        self._answers: list[object] = []
        self._unshown_logs = ""  # From our own code's steps, for the model's next.
        self._running = False

    @property
    def instructions(self) -> str:
        """What the code may reach. An executor cannot add that to the agent's prompt itself."""
        about = _http.about_network(self._http)
        return f"{about} Those modules are authorized too." if self._http else about

    def send_tools(self, tools: dict[str, Any]) -> None:
        """Offer the agent's tools and managed agents as functions."""
        self._check_idle()
        self._images = ImageBudget(self._max_image_pixels)  # The agent sends them for each run.
        self._agent_tools = dict(tools)
        self._tools = [self._wrap_tool(name, tool) for name, tool in tools.items()]
        self._to_restore |= {*tools, *self._wrapped}  # A withdrawn tool's wrapper must go too.
        self._wrapped = {
            name for name, tool in tools.items() if name == _FINAL_ANSWER or may_carry_images(tool)
        }

    def send_variables(self, variables: dict[str, Any]) -> None:
        """Define each as a copy, or as its JSON form if the sandbox does not have its class."""
        self._check_idle()
        values = {_python_name(key): _unwrap_agent_type(value) for key, value in variables.items()}
        copied = self._send_pickled(values)
        for name, value in values.items():
            if name not in copied:
                try:
                    self._run_setup("", {name: value})
                except ToolcellError as error:
                    raise _bad_request(f"{name} cannot enter the sandbox: {error}") from None
        dropped = blocking(self._conversation.save()) if values else {}
        if name := next((name for name in values if name in dropped), ""):
            raise _bad_request(f"{name} cannot be kept in the sandbox: {dropped[name]}")

    def __call__(self, code_action: str) -> CodeOutput:
        """Run one step. If it fails, raise InterpreterError and leave its logs in `state`."""
        self._check_idle()
        self.state["_print_outputs"] = ""
        self._restore_tools()
        self._answers = []
        self._images.start_step()
        if not self._may_answer.isdisjoint(re.findall(r"\w+", code_action)):
            # The step may assign to that name, or leave a thread or a task that will call it.
            self._to_restore |= self._wrapped & {_FINAL_ANSWER}
            self._may_answer.update(_DEFINED_NAME.findall(code_action))
        step = Step(code_action)
        self._running = True
        try:
            result = self._run(step.code)
        finally:
            self._running = False
        failed = not result.ok and not self._answers
        logs = self._unshown_logs + _logs(result, step.as_written(result.stderr), not failed)
        self._unshown_logs = ""
        logs = self.state["_print_outputs"] = truncate_content(logs, DEFAULT_MAX_LEN_OUTPUT)
        if failed:
            if error := result.error:
                error = dataclasses.replace(error, traceback=step.as_written(error.traceback))
            failure = dataclasses.replace(
                result, stdout="", stderr="", error=error, state_dropped=[]
            )
            raise InterpreterError(failure.text())
        if self._answers:
            return CodeOutput(self._answers[0], logs, is_final_answer=True)
        return CodeOutput(output(result), logs, is_final_answer=False)

    def cleanup(self) -> None:
        """End the session, and stop the sandbox if this executor started it.

        With a shared sandbox, a later step goes on from the session's last save.
        """
        if not self._owns_sandbox:
            blocking(self._conversation.suspend("the agent had closed it"))
            return
        with contextlib.closing(self._sandbox):
            blocking(self._conversation.close())

    def _check_idle(self) -> None:
        if self._running:
            raise _bad_request(
                "this executor is in the middle of a step. Give each agent a ToolcellExecutor "
                "of its own; they can share a Sandbox."
            )

    def _run(self, code: str, inputs: dict[str, object] | None = None) -> Result:
        options: dict[str, Any] = {"inputs": inputs, "tool_style": "sync", "http": self._http}
        return blocking(self._conversation.run(code, self._tools, **options))

    def _run_setup(self, code: str, inputs: dict[str, object] | None = None) -> Result:
        """Run our own code apart from any step, so that a step's line numbers stay the model's."""
        result = self._run(code, inputs)
        self._unshown_logs += _logs(result, result.stderr, with_note=True)
        if not result.ok:
            raise _bad_request(result.text())
        return result

    def _send_pickled(self, values: dict[str, object]) -> list[str]:
        """Send `values` as pickles, and return the names of those that the sandbox could load."""
        pickles: dict[str, object] = {}
        for name, value in values.items():
            with contextlib.suppress(Exception):  # A value's own methods can raise anything.
                pickles[name] = pickle.dumps(value)
        if not pickles:
            return []
        attempts = "".join(_UNPICKLE.format(name=name) for name in pickles)
        return list(self._run_setup(f"__copied__ = []{attempts}__copied__", pickles).value)

    def _restore_tools(self) -> None:
        if not self._to_restore:
            return
        lines = [inspect.getsource(_smolagents_guest), "await _toolcell_mark_leftovers()"]
        for tool in sorted(self._to_restore):
            name = _python_name(tool)
            # Deleting the variable brings back the tool that it hid.
            lines += [f"{name} = None", f"del {name}"]
            if tool in self._wrapped:
                lines.append(f"{name} = _toolcell_wrap({name!r}, {name == _FINAL_ANSWER})")
        self._run_setup("\n".join([*lines, "del _toolcell_wrap, _toolcell_mark_leftovers"]))
        with contextlib.suppress(ToolcellError):  # Then the next step tries again.
            blocking(self._conversation.save())
            self._to_restore = set()

    def _wrap_tool(self, name: str, tool: Any) -> Tool:
        # An open session keeps its tools alive. If they kept the executor alive, one that is never
        # cleaned up would hold its place on the server.
        executor = weakref.proxy(self)

        def call(**args: Any) -> Any:
            return executor._call_tool(name, args)

        return Tool(name, call, schema(tool), tool.description)

    def _call_tool(self, name: str, args: dict[str, Any]) -> object:
        answers = self._answers  # A call that outlives its step must not answer the next.
        if name == _FINAL_ANSWER and not self._running:
            raise RuntimeError("the step that could give the final answer has ended")
        if answers:
            raise RuntimeError("the final answer has already been given")
        tool = self._agent_tools[name]
        args = self._images.unpack(keywords(tool, args))
        validate_tool_arguments(SimpleNamespace(inputs=inputs(tool)), args)
        result = tool(**args)
        if name == _FINAL_ANSWER:
            answers.append(result)
            return None
        return pack_image(_unwrap_agent_type(result))


def _bad_request(message: str) -> ToolcellError:
    return ToolcellError(message, _INVALID_PARAMS)


def _python_name(name: str) -> str:
    """Return what a program calls the tool `name`, by the rule in docs/programs.md."""
    letters = unicodedata.normalize("NFKC", name)
    word = "".join(letter if f"a{letter}".isidentifier() else "_" for letter in letters)
    if keyword.iskeyword(word):
        return f"{word}_"
    return word if word.isidentifier() else f"_{word}"


def _unwrap_agent_type(value: Any) -> object:
    return value.to_raw() if isinstance(value, AgentType) else value


def _folded(stream: str, printed: str) -> str:
    """Fold redraws and repeats as `Result.text` does, and keep the last line's end."""
    if not printed.strip():
        return printed
    if stream == "stdout":
        text = Result(status="completed", stdout=printed).text(sys.maxsize)
    else:
        text = (
            Result(status="completed", stderr=printed).text(sys.maxsize).removeprefix("stderr:\n")
        )
    return text + printed[len(printed.rstrip("\n")) :]


def _logs(result: Result, stderr: str, with_note: bool) -> str:
    logs = _folded("stdout", result.stdout) + _folded("stderr", stderr)
    if result.state_dropped:
        names, reasons = result.state_dropped, result.state_dropped_reasons
        note = Result(status="completed", state_dropped=names, state_dropped_reasons=reasons)
        logs += note.text() + "\n"
    return f"{result.session_note}\n{logs}" if with_note and result.session_note else logs
