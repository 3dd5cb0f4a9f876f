"""From an attempt at a pausable run to its result and its checkpoint, and back to the next one."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast

import msgspec

from toolcell._client import checkpoint
from toolcell._client.checkpoint import Checkpoint, Manifest, Program
from toolcell._client.gate import Gate
from toolcell._client.journal import Decisions, Journal
from toolcell._client.options import Options, ResumeOptions
from toolcell._client.request import PreparedRun, StepOrigin
from toolcell._client.workers import in_thread
from toolcell._errors import ToolcellError, bad_request
from toolcell._http.options import Http
from toolcell._result import Result, RunError
from toolcell._shared.fitting import clip, short_list
from toolcell._shared.limits import LIMIT_NAMES
from toolcell._shared.redaction import Redactor
from toolcell._tools.tool import Tool, Tools, tools_by_name

_KEPT_OPTIONS = (*LIMIT_NAMES, "policy", "tool_style", "keep_state")
_DIGEST_CHARS = 16
_MAX_CAUSE_CHARS = 500


def restore(
    data: bytes,
    tools: Tools,
    decisions: Decisions,
    options: ResumeOptions,
    redactor: Redactor,
    session_http: Http | None = None,
) -> PreparedRun:
    """Return the next attempt at a checkpoint's run. This can be slow."""
    if unknown := options.keys() - ResumeOptions.__optional_keys__:
        raise TypeError(f"resume() got an unexpected keyword argument {min(unknown)!r}")
    stored = checkpoint.unpack(data)
    manifest, blobs = stored.manifest, stored.blobs
    offered = tools_by_name(tools)
    _check_tools(manifest.tools, _digests(offered))
    journal = Journal(manifest.run_key, manifest.calls)
    journal.record(blobs.get("recording", b""))
    journal.streamed = manifest.streamed
    journal.decide(decisions, redactor)

    def job(
        program: Program, prefix: str, changes: Mapping[str, object], http: Http | None
    ) -> PreparedRun:
        if program.http and not http:
            raise bad_request(
                "the checkpoint's run had `http`, which it does not hold: pass it again"
            )
        kept = {name: value for name, value in program.options.items() if name in _KEPT_OPTIONS}
        given = {name: value for name, value in changes.items() if value is not None}
        given["http"] = http if program.http else None
        made = PreparedRun(program.code, offered.values(), cast(Options, kept | given))
        made.preload(blobs.get(f"{prefix}inputs", b""), blobs.get(f"{prefix}files", b""))
        made.journal, made.is_pausable = None, True
        return made

    # The session's rules must not stand in for a step's own, which may have been narrower.
    http, has_own_http = options.get("http"), manifest.program.own_http
    run = job(manifest.program, "", options, http or (None if has_own_http else session_http))
    run.has_own_http = has_own_http or bool(
        session_http and run.http and http not in (None, session_http)
    )
    run.journal, run.stdin = journal, blobs.get("stdin", b"")
    if manifest.setup:
        setup = job(manifest.setup, "setup-", {}, session_http or http)
        run.origin = StepOrigin(setup, blobs.get("state"), manifest.state_dropped)
    else:
        run.state = blobs.get("state")
    return run


async def conclude(result: Result, run: PreparedRun, gate: Gate) -> Result:
    """Return an attempt's result as the caller gets it."""
    journal = run.journal
    assert journal
    has_ended = result.status in ("completed", "error")
    if gate.difference or (gate.expected and (has_ended or result.status == "paused")):
        result = _not_repeated(result, run, gate)
    elif has_ended or journal.broken:
        journal.abandon(journal.entries)
        if result.status == "paused":
            message = f"The program cannot wait for its calls, because {journal.broken}."
            result = result._with(status="error", error=RunError("JournalLimit", message))
        return result._with(calls=journal.calls())
    elif result.status == "paused" and not any(map(_needs_decision, journal.entries.values())):
        message = "The program was stopped because it paused with no call to wait for."
        result = result._with(status="crashed", error=RunError("Crash", message))
    elif result.status == "paused":
        dropped = run.origin.state_dropped if run.origin else {}
        result = result._with(
            error=None, state_dropped=list(dropped), state_dropped_reasons=dict(dropped)
        )
    return result._with(checkpoint=await in_thread(_pack, run))


@contextlib.asynccontextmanager
async def checkpoint_on_error(run: PreparedRun) -> AsyncIterator[None]:
    """Whatever cuts the run off, what it has done is not lost."""
    try:
        yield
    except Exception as error:
        if run.journal:
            await in_thread(attach_checkpoint, run, error)
        raise
    except asyncio.CancelledError as error:
        attach_checkpoint(run, error)
        raise


def attach_checkpoint(run: PreparedRun, error: BaseException) -> None:
    """Give it to any exception, such as a callback's. The attempt must have ended."""
    if (journal := run.journal) and journal.entries:
        if isinstance(error, ToolcellError):
            error.calls = journal.calls()
        vars(error)["checkpoint"] = None if journal.broken else _pack(run)


def _needs_decision(entry: checkpoint.Entry) -> bool:
    return entry.stage == "deferred" or (entry.stage == "waiting" and entry.approval == "needed")


def _not_repeated(result: Result, run: PreparedRun, gate: Gate) -> Result:
    what, cause = "waited" if result.status == "paused" else "ended", ""
    if result.status == "error" and (error := result.error):
        what, cause = "failed", f"\nIt failed with {error.type}: {error.message}"
    difference = gate.difference or f"It {what}, where before it had called {gate.expected}."
    if run.origin and (dropped := run.origin.state_dropped):
        difference += f" The session's save could not keep: {short_list(dropped)}."
    made = [
        str(call)
        for call in result.calls
        if call.status != "pending" and call.approval not in ("needed", "denied")
    ]
    message = (
        f"The program did not repeat itself when it was resumed, so no tool was run. {difference} "
        f"Calls made before then: {short_list(made) or 'none'}.{clip(cause, _MAX_CAUSE_CHARS)}"
    )
    return Result(
        status="error",
        run_id=result.run_id,
        stdout=result.stdout,
        stderr=result.stderr,
        truncated=result.truncated,
        error=RunError("ReplayError", message),
        usage=result.usage,
        calls=result.calls,
        state=run.state,
    )


def _pack(run: PreparedRun) -> bytes:
    journal, origin = run.journal, run.origin
    assert journal
    manifest = Manifest(
        journal.run_key,
        _program(run),
        _digests(run.tools),
        list(journal.entries.values()),
        journal.streamed,
    )
    blobs = {"inputs": run.inputs, "files": run.files, "stdin": run.stdin}
    blobs["recording"] = bytes(journal.recording)
    if origin:
        manifest.setup, manifest.state_dropped = _program(origin.setup), origin.state_dropped
        if origin.setup.code:  # Otherwise the state has all that they led to.
            blobs |= {"setup-inputs": origin.setup.inputs, "setup-files": origin.setup.files}
    blobs = {name: data for name, data in blobs.items() if data}
    if (state := origin.state if origin else run.state) is not None:
        blobs["state"] = state
    return checkpoint.pack(Checkpoint(manifest, blobs))


def _program(run: PreparedRun) -> Program:
    options: Mapping[str, Any] = run.options
    kept = {name: options[name] for name in _KEPT_OPTIONS if options.get(name) is not None}
    return Program(run.code, kept, bool(run.http), run.has_own_http)


def _digests(tools: Mapping[str, Tool]) -> dict[str, str]:
    return {name: _digest(tool.input_schema) for name, tool in tools.items()}


def _digest(schema: Mapping[str, Any]) -> str:
    """Cover the parameters' names, order and types, so that descriptions may be edited."""
    properties, required = schema.get("properties"), schema.get("required")
    parameters = properties.items() if isinstance(properties, Mapping) else ()
    shape = [
        [[name, it.get("type") if isinstance(it, Mapping) else None] for name, it in parameters],
        sorted(map(str, required)) if isinstance(required, list | tuple) else [],
    ]
    return hashlib.sha256(msgspec.json.encode(shape)).hexdigest()[:_DIGEST_CHARS]


def _check_tools(before: dict[str, str], now: dict[str, str]) -> None:
    changes = {
        "Missing": before.keys() - now.keys(),
        "New": now.keys() - before.keys(),
        "With other parameters": {name for name in before if now.get(name, "") != before[name]}
        & now.keys(),
    }
    if found := [f"{how}: {short_list(sorted(names))}." for how, names in changes.items() if names]:
        raise bad_request(f"the tools are not those of the checkpoint's run. {' '.join(found)}")
