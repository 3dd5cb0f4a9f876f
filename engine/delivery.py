"""Offers what a finished program leaves beside its response, and waits until that is read."""

import itertools
from collections.abc import Iterable, Sequence

import msgspec

from engine.link import Link, latch
from engine.state.streams import Block, open_blocks
from engine.state.workspace import Entry, ReadError, Workspace
from jsonrpc import Blob, Delivery, Response
from toolcell._shared import archive

_MAX_DROPPED_CHARS = 256


class Parcel:
    """The blobs of one `deliver`."""

    def __init__(self, link: Link) -> None:
        self.dropped: list[tuple[str, str]] = []  # What state has not kept, and why.
        self._link = link
        self._offers: dict[str, Blob] = {}
        self._done = latch()
        self._failure: ReadError | None = None
        self._is_taken = False

    def add(self, field: str, size: int, blocks: Iterable[Block]) -> None:
        stream = open_blocks(blocks)

        def read(length: int) -> bytes | None:
            try:
                return None if self._failure else stream.read(length)
            except ReadError as error:
                self._failure = error
                self._finish()
                return None

        self._offers[field] = self._link.offer(size, read)

    def add_files(self, workspace: Workspace, entries: Sequence[Entry]) -> None:
        index = archive.index(entries)
        size = len(index) + sum(size for _, size in entries)
        self.add("files", size, itertools.chain([index], workspace.blocks(entries)))

    def deliver(self) -> bool:
        """Return whether the client has taken it.

        Raise ReadError if a blob cannot have the bytes that were announced. The transfer is then
        left unfinished, and the run's response ends it.
        """
        if not self._offers and not self.dropped:
            return True
        names, reasons = _fit(self.dropped, self._link.sizes.message_bytes // 2)
        delivery = Delivery(**self._offers, state_dropped=names, state_dropped_reasons=reasons)
        self._link.request("deliver", delivery, self._finish)
        self._link.wait(self._done)
        if self._failure:
            raise self._failure
        return self._is_taken

    def _finish(self, reply: Response | None = None) -> None:
        self._is_taken = bool(reply and not reply.error)
        if self._done.locked():
            self._done.release()


def _clip(text: str) -> str:
    return text[:_MAX_DROPPED_CHARS].encode(errors="backslashreplace").decode()


def _fit(
    dropped: Sequence[tuple[str, str]], max_bytes: int
) -> tuple[tuple[str, ...], dict[str, str]]:
    """Return as many names as fit and a count of the rest, and then as many reasons as fit."""
    names: list[str] = []
    for name, _ in dropped:
        max_bytes -= len(msgspec.json.encode(_clip(name))) + 1
        if max_bytes < 0:
            return (*names, f"and {len(dropped) - len(names)} more"), {}
        names.append(_clip(name))
    reasons: dict[str, str] = {}
    for name, (_, why) in zip(names, dropped, strict=True):
        max_bytes -= len(msgspec.json.encode({name: _clip(why)}))
        if max_bytes < 0:
            break
        reasons[name] = _clip(why)
    return tuple(names), reasons
