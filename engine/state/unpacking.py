"""Writes the files of an archive or a state into the workspace, as their bytes arrive."""

from collections.abc import Callable, Sequence

from engine.state.workspace import Entry, Workspace
from toolcell._shared import archive


class FileWriter:
    """Writes files into the workspace as their bytes arrive, one file after another.

    With `on_error`, a file that fails is removed and the others are still written.
    """

    def __init__(
        self,
        workspace: Workspace,
        entries: Sequence[Entry],
        on_error: Callable[[str, Exception], None] | None = None,
    ) -> None:
        self._workspace, self._on_error = workspace, on_error
        self._entries = list(reversed(entries))  # Those still to come, the next one last.
        self._written = 0
        self._failed = False

    def feed(self, view: memoryview) -> memoryview:
        """Return the bytes that follow the last file."""
        while self._entries and (view or not self._entries[-1][1]):
            name, size = self._entries[-1]
            piece, view = view[: size - self._written], view[size - self._written :]
            try:
                if not self._failed:
                    self._workspace.append(name, piece, new=not self._written)
            except (OSError, ValueError) as error:
                if self._on_error is None:
                    raise
                self._failed = True
                self._workspace.discard(name)
                self._on_error(name, error)
            self._written += len(piece)
            if self._written == size:
                self._entries.pop()
                self._written, self._failed = 0, False
        return view


class Unpacker:
    """Writes an archive into the workspace as its chunks arrive."""

    def __init__(self, workspace: Workspace, archive_bytes: int) -> None:
        self._workspace, self._archive_bytes = workspace, archive_bytes
        self._head = bytearray()
        self._files: FileWriter | None = None

    def feed(self, view: memoryview) -> None:
        if self._files is None:
            self._head += (data := bytes(view))
            enough = min(self._archive_bytes, archive.MAX_INDEX_BYTES)
            if b"\n" not in data and len(self._head) < enough:
                return
            entries, start = archive.read_index(self._head, self._archive_bytes)
            self._files = FileWriter(self._workspace, entries)
            view, self._head = memoryview(self._head)[start:], bytearray()
        self._files.feed(view)
