"""Opens a state as its chunks arrive, in little more memory than its variables need.

Files go straight to the workspace. Pickles wait until the checksum has matched, and each block of
one is freed once it has been read. What cannot be restored is named, and the rest is unaffected.
"""

import contextlib
import hashlib
import mmap
from collections.abc import Iterator
from typing import NamedTuple

from engine import budget, memory
from engine.budget import Budget
from engine.language.source import Source
from engine.state import format
from engine.state.format import Manifest, StateError
from engine.state.loading import Loader
from engine.state.pickles import Needs
from engine.state.reopening import HeldFiles
from engine.state.scope import Scope
from engine.state.unpacking import FileWriter
from engine.state.workspace import Workspace
from toolcell._shared.limits import MB

_LARGE_BYTES = 64 * MB  # Such a variable may not fit if loading it makes a copy.


class Restored(NamedTuple):
    step: int
    sources: dict[str, Source]
    dropped: dict[str, str]  # The reason for each name.


class Restorer:
    """Pass it every chunk with `feed`, and then call `finish`, which alone raises StateError."""

    def __init__(self, workspace: Workspace, state_bytes: int) -> None:
        self._workspace, self._state_bytes = workspace, state_bytes
        self._head = bytearray()  # The three lines, until they are complete.
        self._newlines = 0
        self._digest = hashlib.sha256()
        self._checksum = b""
        self._error: StateError | None = None
        self._manifest: Manifest | None = None
        self._files = FileWriter(workspace, [])
        self._pickles = memory.private_map(1)
        self._dropped: dict[str, str] = {}
        self._held: HeldFiles | None = None

    def feed(self, view: memoryview) -> None:
        if self._checksum:
            self._digest.update(view)
        elif self._error:
            return
        else:
            self._head += view
            self._newlines += bytes(view).count(b"\n")
            if self._newlines < 3 and len(self._head) < self._state_bytes:
                return
            view = self._read_head()
        if self._manifest:
            self._pickles.write(self._files.feed(view))

    def _read_head(self) -> memoryview:
        """Return the bytes that follow it."""
        head, self._head = memoryview(self._head), bytearray()
        try:
            title, self._checksum, start = format.read_title(head)
            self._digest.update(title)
            self._digest.update(head[start:])
            self._manifest, start = format.read_manifest(head, start, self._state_bytes)
        except StateError as error:
            self._error = error
            return head[:0]
        if self._workspace.changes:
            self._held = HeldFiles(self._workspace.root, (name for name, _ in self._manifest.files))
            self._dropped |= self._held.lost
        for name in self._manifest.folders:
            try:
                self._workspace.make_folder(name)
            except (OSError, ValueError) as error:
                self._drop(name, error)
        self._files = FileWriter(self._workspace, self._manifest.files, self._drop)
        self._pickles = memory.private_map(1 + sum(each.size for each in self._manifest.variables))
        return head[start:]

    def _drop(self, name: str, error: BaseException) -> None:
        self._dropped[name] = f"it could not be restored: {budget.explain(error)}"

    def finish(self, scope: Scope, allowance: Budget) -> Restored:
        if not self._checksum and not self._error:  # It was empty.
            self._read_head()
        if self._checksum and self._digest.hexdigest().encode() != self._checksum:
            raise format.damaged("its checksum does not match")
        if self._error:
            raise self._error
        assert self._manifest
        if self._held:
            self._held.finish()
        loader, end = Loader(scope), 0
        for number, variable in enumerate(self._manifest.variables):
            start, end = end, end + variable.size
            if variable.needs is Needs.BYTECODE and self._manifest.bytecode != format.BYTECODE:
                why = "it holds code that another version of Python saved"
                self._dropped |= dict.fromkeys(variable.names, why)
                continue
            try:
                is_large = variable.size > _LARGE_BYTES
                with allowance.replacing(variable.size) if is_large else contextlib.nullcontext():
                    value = loader.load(number, self._consume(start, end))
                if variable.set_tables:
                    loader.restore_set_order(number)
            except BaseException as error:  # A pickle runs code of the program's, or a library's.
                for name in variable.names:
                    self._drop(name, error)
                for _ in self._consume(start, end):  # Make room for the others.
                    pass
            else:
                scope.namespace.update(dict.fromkeys(variable.names, value))
        self._pickles.close()
        return Restored(self._manifest.step, self._manifest.sources, self._dropped)

    def _consume(self, start: int, end: int) -> Iterator[bytes]:
        while start < end:
            first = start - start % MB
            block = self._pickles[start : min(end, first + MB)]
            start += len(block)
            if start == first + MB:
                self._pickles.madvise(mmap.MADV_DONTNEED, first, MB)
            yield block
