"""What a process keeps for its programs: `__main__`, its builtins and its tools.

A fresh run uses it once. Each step of a session finds it as the one before left it.
"""

from collections.abc import Sequence
from types import ModuleType

from engine.calls import CallQueue
from engine.compat import moments, patches
from engine.language import network, policy, source
from engine.link import Link
from engine.reloading import Reloader
from engine.state import saving
from engine.state.scope import Scope
from engine.tools.catalog import Catalog, show_if_stubs
from engine.tools.functions import Toolbox, ToolError, ToolFunction, value_of
from jsonrpc import Job, ToolSpec
from toolcell._shared.protocol import Policy


class Namespace:
    def __init__(self, link: Link, workspace: str) -> None:
        self.calls = CallQueue(link)
        self.toolbox = Toolbox(self.calls)
        self._catalog = Catalog(self.toolbox)
        self.results: list[object] = []  # A program appends its value.
        self.number = 0  # Of the last program, counting those that led to its state.
        self.unrestored: dict[str, str] = {}  # What its state has lost, and why.
        self.call_tool = self.toolbox.call_tool
        self._workspace = workspace
        self._main = ModuleType("__main__")
        self.names = vars(self._main)
        self.names.update(call_tool=self.call_tool, __file__=f"{workspace}/{source.SCRIPT}")
        self.unsaved_texts: list[str] = []  # The programs since the last save.
        self._submodules: set[str] = set()
        self._initial = dict(self.names)
        self._reloader: Reloader | None = None
        self._configured: tuple[Policy, Sequence[ToolSpec], bool, bool] | None = None
        self.builtins: dict[str, object] = {}
        self._hidden_builtins: dict[str, object] = {}  # By the tools of the same names.

    def configure(self, job: Job) -> None:
        """Put the job's policy, tools and `http` in place of the last job's."""
        wanted = job.policy, job.tools or (), bool(job.tools_blob), job.http
        if wanted == self._configured:
            return
        self._configured, network.JOB.has_http = wanted, job.http
        self._remove_tools()
        self.toolbox.set_tools(job.tools or ())
        functions = self.toolbox.functions
        module = policy.builtins_for(job.policy, list(functions))
        builtins = self.builtins = vars(module)
        builtins["search_tools"] = self._catalog.search_tools
        if job.policy != "strict":
            builtins["help"] = self._catalog.help
        self._hidden_builtins = {name: builtins[name] for name in functions if name in builtins}
        # Tools are builtins too, so that `del` brings back one that a variable has hidden.
        builtins.update(functions, call_tool=self.call_tool, ToolError=ToolError)
        builtins[source.RESULT], builtins[source.SHOW] = self.results, show_if_stubs
        builtins[source.VALUE] = value_of
        if job.session:
            self._reloader = self._reloader or Reloader(self._workspace)
            builtins["__import__"] = self._reloader.wrap(module.__import__)
        for name, function in functions.items():
            self.names.setdefault(name, function)
        self.names["__builtins__"] = self._initial["__builtins__"] = module
        start = moments.JobStart(
            self._workspace, job.policy, self._main, module, functions, self.calls
        )
        patches.apply(moments.JOB, start)

    def note_new_modules(self) -> None:
        """Call this before a session's step can edit the files that they came from."""
        if self._reloader:
            self._reloader.note_new_modules()

    def _remove_tools(self) -> None:
        for name in self.toolbox.functions:
            self.builtins.pop(name, None)
            if self._is_tool(name, self.names.get(name)):
                del self.names[name]
        self.builtins.update(self._hidden_builtins)

    def _is_tool(self, name: str, value: object) -> bool:
        return type(value) is ToolFunction and value.__name__ == name

    def scope(self) -> Scope:
        """Return what state is saved from, or restored into."""
        while self.unsaved_texts:
            self._submodules |= saving.imported_submodules(self.unsaved_texts.pop())
        initial = self._initial | self.toolbox.functions
        return Scope(self.names, initial, self.toolbox, self._submodules)

    def variables(self) -> list[str]:
        """Return the names that programs, their inputs or their state have bound."""
        return [
            name
            for name, value in list(self.names.items())
            if isinstance(name, str)
            and not (name.startswith("__") and name.endswith("__"))
            and not (name in self.toolbox.functions and self._is_tool(name, value))
            and not (name == "call_tool" and value is self.call_tool)
        ]
