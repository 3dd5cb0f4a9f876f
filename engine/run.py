"""One job from start to end: bring in its data, run its program, and hand over what it leaves.

Whatever the program does to the interpreter short of killing it, the job gets a response.
"""

import atexit
import io
import itertools
import signal
import sys
from collections.abc import Iterator

import msgspec

from engine import errors, outcome, output, source, state, workspace
from engine.link import Link, Source, latch
from engine.pickles import Scope
from engine.plots import GALLERY
from engine.program import Program
from engine.tools import Relay, Toolbox
from jsonrpc import Blob, Delivery, Job, ProgramError
from toolcell._shared import archive, names

# Enough for deep data, and too few to overflow the stack on a cycle whatever the program set.
_RECURSION_LIMIT = 5000
_MAX_DROPPED_CHARS = 256


class Run:
    def __init__(self, job: Job, link: Link, relay: Relay, files: workspace.Workspace) -> None:
        self._job, self._link, self._relay, self._workspace = job, link, relay, files
        self._toolbox = Toolbox(relay, job.tools or ())
        self._program = Program(job, self._toolbox, files.root)
        self._scope = Scope(self._program.namespace, self._toolbox)
        self._step = 1
        self._context = errors.Context(
            source.filename(self._step),
            job.policy,
            list(self._toolbox.functions),
            files.root,
            link.sizes.workspace_bytes,
        )
        GALLERY.room_bytes = link.sizes.value_bytes if job.chunks else 0

    def perform(self, *, last: bool = True) -> bytes:
        """Return the response. Only the `last` run takes figures and runs exit handlers."""
        job, sizes = self._job, self._link.sizes
        try:
            self._bring_in()
        except Exception as refusal:
            failure = errors.describe(refusal.with_traceback(None), self._context)
            return outcome.response(None, None, failure, sizes.message_bytes)
        value, error = self._execute()
        data, text = self._render(value)
        images = GALLERY.collect(value) if last else None
        del value
        if last:
            atexit._run_exitfuncs()
        self._program.exit()
        self._relay.close()
        output.flush_others()
        if job.chunks:
            large = data is not None and len(data) > sizes.message_bytes // 16
            self._hand_over(data if large else None, images)
            data = None if large else data
        return outcome.response(data, text, error, sizes.message_bytes)

    def _render(self, value: object) -> tuple[bytes | None, str | None]:
        if self._job.chunks:
            return outcome.render(value, self._link.sizes.value_bytes, "--max-value-mb")
        return outcome.render(value, self._link.sizes.message_bytes, "--max-message-bytes")

    def _fetch(self, blob: Blob) -> bytearray:
        data = bytearray()
        self._link.fetch(blob, data.extend)
        return data

    def _bring_in(self) -> None:
        """The state comes first, so that this run's files and inputs replace what it holds."""
        job, namespace = self._job, self._program.namespace
        if job.state_blob:
            restored = state.restore(self._fetch(job.state_blob), self._scope, self._workspace)
            self._step = restored.step + 1
            self._context.filename, self._context.lost = source.filename(self._step), restored.lost
            self._toolbox.sources.update(restored.sources)
            for name, kept in restored.sources.items():
                source.publish(name, kept.text)
        if job.files_blob:
            unpacker = workspace.Unpacker(self._workspace, job.files_blob.size)
            self._link.fetch(job.files_blob, unpacker.feed)
            # The state's imports have listed the workspace, perhaps within this clock tick.
            sys.path_importer_cache.pop(self._workspace.root, None)
        large = self._fetch(job.inputs_blob) if job.inputs_blob else b"{}"
        try:
            inputs = {name: msgspec.json.decode(raw) for name, raw in (job.inputs or {}).items()}
            inputs |= msgspec.json.decode(large, type=dict)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the inputs are not a usable JSON object: {error}") from None
        for name, value in inputs.items():
            if not name.isidentifier():
                raise ValueError(f"the input {name[:200]!r} is not a Python identifier")
            namespace[names.identifier(name)] = value

    def _execute(self) -> tuple[object, ProgramError | None]:
        try:
            try:
                value = self._program.run(self._context.filename)
            finally:
                _regain_control()
        except BaseException as error:
            return None, errors.describe(error, self._context)
        if unawaited := self._program.unawaited(value):
            return None, errors.never_awaited(unawaited, self._context.filename)
        return value, None

    def _hand_over(self, value: bytes | None, images: bytes | None) -> None:
        link, files = self._link, self._workspace
        contents: tuple[list[workspace.Entry], list[str]] = ([], [])
        if not files.is_empty():
            workspace.close_files()
            contents = files.scan()
        blobs: dict[str, bytes | bytearray | None] = {"value": value, "images": images}
        dropped = [name for name in self._context.lost if name not in self._program.namespace]
        if self._job.keep_state:
            self._scope.submodules |= state.imported_submodules(self._program.text)
            blobs["state"], left_out = state.pack(
                self._scope,
                self._program.variables(),
                files,
                contents,
                self._step,
                self._toolbox.sources,
                link.sizes.value_bytes,
            )
            dropped += left_out
        offers = {
            name: link.offer(len(data), _reader(iter([data])))
            for name, data in blobs.items()
            if data
        }
        if changed := files.changed(contents[0], link.sizes.workspace_bytes):
            index = archive.index(changed)
            size = len(index) + sum(size for _, size in changed)
            blocks = itertools.chain([index], files.blocks(changed))
            offers["files"] = link.offer(size, _reader(blocks))
        if offers or dropped:
            done = latch()
            named = _fitting(dropped, link.sizes.message_bytes // 2)
            link.request(
                "deliver", Delivery(**offers, state_dropped=named), lambda _: done.release()
            )
            link.wait(done)


def _regain_control() -> None:
    """Undo what a program may have left running in the interpreter."""
    sys.settrace(None)
    sys.setprofile(None)
    signal.setitimer(signal.ITIMER_REAL, 0)
    sys.setrecursionlimit(_RECURSION_LIMIT)


def _reader(blocks: Iterator[bytes | bytearray]) -> Source:
    held = memoryview(b"")

    def read(length: int) -> bytes:
        nonlocal held
        chunk = io.BytesIO()
        while missing := length - chunk.tell():
            held = held or memoryview(next(blocks))
            chunk.write(held[:missing])
            held = held[missing:]
        return chunk.getvalue()

    return read


def _fitting(dropped: list[str], max_bytes: int) -> tuple[str, ...]:
    """Return as many of the names as fit, and then a count of the rest."""
    fitting: list[str] = []
    for name in dropped:
        text = name[:_MAX_DROPPED_CHARS].encode(errors="backslashreplace").decode()
        max_bytes -= len(msgspec.json.encode(text)) + 1
        if max_bytes < 0:
            return (*fitting, f"and {len(dropped) - len(fitting)} more")
        fitting.append(text)
    return tuple(fitting)
