"""The arguments of `session`, checked, and the requests that are made from them."""

from typing import cast

from toolcell._client.options import CALLBACKS, Options, ResumeOptions
from toolcell._client.request import PreparedRun, StepOrigin, can_pause
from toolcell._errors import bad_request
from toolcell._tools.tool import Tools, tools_by_name

_EXIT_WORK_S = 1
_GIVEN_ONCE = ("inputs", "files", "state")
_FOR_STEPS = (*CALLBACKS, "keep_state", "stdin", "check")  # Not for the session's own jobs.


class SessionJobs:
    def __init__(self, tools: Tools, setup: str | None, options: Options) -> None:
        self.tools = list(tools_by_name(tools).values())
        self.state = PreparedRun("", (), options, method="session").state
        self.has_state, self.has_setup = self.state is not None, bool(setup)
        self.options = _without(options, *_GIVEN_ONCE)  # What each step starts from.
        self.is_pausable = can_pause(self.tools, options)
        self._limits = _without(self.options, *_FOR_STEPS, "http")
        given = _without(options, *_FOR_STEPS, "state")
        # Kept, so that files are read once, and every process gets the same.
        self.setup = self._job("" if setup is None else setup, self.tools, given)
        has_data = bool(given.get("inputs") or given.get("files"))
        self._given = self._job("", self.tools, given) if has_data and self.has_state else None

    def callbacks(self, options: ResumeOptions) -> Options:
        """Return those in force for a call that has these options."""
        merged = self.options | _without(options)
        return cast(Options, {name: merged.get(name) for name in CALLBACKS if merged.get(name)})

    def step_options(self, options: Options) -> Options:
        return self.options | _without(options)

    def start(self, saved: bytes | None, callbacks: Options) -> list[tuple[str, PreparedRun]]:
        """Return what a new process runs first, each job with what to say if it fails.

        The state follows the setup, so that its variables win. It comes before the session's own
        inputs and files, as in a run, unless it is a save that has seen them.
        """
        state = self.state if saved is None else saved
        jobs = []
        if self.has_setup or state is None:
            self.setup.options = _without(self.setup.options, *CALLBACKS) | callbacks
            jobs.append(("the session's setup failed", self.setup))
        if state is not None:
            # Loading may take longer than any one step is allowed.
            options = _without(self._limits, "timeout_s", "cpu_s", "tool_wait_s")
            restore = self._job("", self.tools, options | {"state": state})
            jobs.append(("the session's state could not be loaded", restore))
        if saved is None and self._given:
            jobs.append(("the session's inputs could not be loaded", self._given))
        return jobs

    def step(self, code: str, tools: Tools | None, options: Options) -> PreparedRun:
        if options.get("state") is not None:
            raise bad_request("a step cannot take state: pass it to `session`")
        job = PreparedRun(code, self.tools if tools is None else tools, self.step_options(options))
        job.owner = self
        job.has_own_http = job.http is not self.options.get("http")
        # The process may keep what this step is allowed, and so saving and loading need as much.
        wanted_mb, own_mb = options.get("memory_mb"), self._limits.get("memory_mb")
        if own_mb and isinstance(wanted_mb, int) and wanted_mb > own_mb:
            del self._limits["memory_mb"]
        return job

    def adopt(self, job: PreparedRun, origin: StepOrigin) -> bool:
        """Make a checkpoint's step and setup this session's. Return whether the setup is new."""
        job.owner = origin.setup.owner = self
        self.is_pausable = self.setup.is_pausable = True
        old, new = self.setup, origin.setup
        if (old.code, old.inputs, old.files) == (new.code, new.inputs, new.files):
            return False
        self.setup, self.has_setup = new, bool(new.code)
        return True

    def save(self, callbacks: Options) -> PreparedRun:
        progress = _without(callbacks, "on_output")
        return self._job("", (), self._limits | progress | {"keep_state": True})

    def end(self, server_timeout_s: float, callbacks: Options) -> PreparedRun:
        timeout_s = min(_EXIT_WORK_S, server_timeout_s)
        return self._job("", (), self._limits | callbacks | {"timeout_s": timeout_s})

    def _job(self, code: str, tools: Tools, options: Options) -> PreparedRun:
        job = PreparedRun(code, tools, options)
        job.owner, job.is_pausable = self, self.is_pausable
        job.journal = None  # Only a step can pause.
        return job


def _without(options: ResumeOptions, *names: str) -> Options:
    """Leave out these options, and any that is None, which stands for the default."""
    return cast(Options, {k: v for k, v in options.items() if k not in names and v is not None})
