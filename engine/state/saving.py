"""Chooses what goes into a state, and names the rest with the reason.

A save stays inside the run's limits and leaves the variables as they are. The state is never
joined into one copy: it refers to the arrays themselves, and reads the files as it is sent.
"""

import contextlib
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from engine import output
from engine.budget import Budget, OutOfTimeError
from engine.language.source import Source
from engine.state import dumping, format, pickles, trial
from engine.state.pickles import Pickle
from engine.state.scope import Scope
from engine.state.streams import Block
from engine.state.workspace import Contents, ReadError, Workspace
from toolcell._shared.limits import MB

_BYTES_PER_S = 100 * MB  # A low estimate of the rate at which state is hashed and sent.
_VERIFIED_BYTES = MB


class SizeLimit(NamedTuple):
    max_bytes: int
    name: str  # Of the setting.
    variables_bytes: int  # They must fit the next run's memory, beside the modules that they need.


class Saver:
    def __init__(
        self,
        scope: Scope,
        workspace: Workspace,
        contents: Contents,
        limit: SizeLimit,
        allowance: Budget,
    ) -> None:
        self._scope, self._workspace = scope, workspace
        self._limit, self._allowance = limit, allowance
        self._files, self._folders = dict(contents.files), contents.empty_folders
        self._pickles: list[Pickle] = []
        self._may_try = True
        self._dropped_variables: dict[str, str] = {}
        self._dropped_files = dict(contents.left_out)
        self._too_large = f"the state would be over {limit.max_bytes / MB:g} MB, see {limit.name}"

    @property
    def dropped(self) -> list[tuple[str, str]]:
        """The name and reason of each variable, and then each file, that `save` left out."""
        return sorted(self._dropped_variables.items()) + sorted(self._dropped_files.items())

    def save(
        self,
        names: Sequence[str],
        step: int,
        sources: Mapping[str, Source],
        *,
        has_threads: bool,
        in_session: bool,
    ) -> tuple[int, Iterator[Block]]:
        """Return the state's size and its bytes, which raise ReadError if a part has changed."""
        # A trial redirects the process's output and forbids it files, which lasting threads need.
        self._may_try = not (has_threads and in_session)
        self._pickle(names)
        while True:
            manifest = self._fit(step, sources)
            if has_threads:
                self._copy_buffers()
            try:
                checksum = self._checksum(manifest)
                break
            except ReadError as error:
                del self._files[error.name]
                self._dropped_files[error.name] = error.why
        if any(why == self._too_large for _, why in self.dropped):
            output.note(
                f"The state may take {self._limit.max_bytes} bytes ({self._limit.name}), so its "
                "largest parts are not kept. Delete the variables and files that later steps do "
                "not need."
            )
        size = format.HEAD_BYTES + len(manifest) + self._payload_bytes()
        return size, self._blocks(manifest, checksum, verify=has_threads)

    def _pickle(self, names: Sequence[str]) -> None:
        while True:
            self._pickles.clear()
            self._pickles, failed = dumping.dump(
                self._scope, names, self._limit.max_bytes, self._allowance
            )
            self._dropped_variables |= {
                name: why or self._too_large for name, why in failed.items()
            }
            tried = self._pickles if self._may_try else []
            if self._drop(trial.failures(self._scope, tried, self._allowance)):
                return
            names = self._kept_names()

    def _kept_names(self) -> list[str]:
        return [name for each in self._pickles for name in each.names]

    def _drop(self, reasons: Mapping[int, str]) -> bool:
        """Return False if the rest must be pickled again, since a part of theirs was in these."""
        for number, why in reasons.items():
            self._dropped_variables |= dict.fromkeys(self._pickles[number].names, why)
            self._pickles[number] = pickles.placeholder(self._pickles[number].needs)
        return all(each.uses.isdisjoint(reasons) for each in self._pickles)

    def _payload_bytes(self) -> int:
        return sum(self._files.values()) + sum(each.size for each in self._pickles)

    def _fit(self, step: int, sources: Mapping[str, Source]) -> bytes:
        """Drop the largest parts until the rest can be sent. Return the manifest's line."""
        while True:
            used = set().union(*(each.filenames for each in self._pickles))
            manifest = format.manifest(
                step,
                {name: source for name, source in sources.items() if name in used},
                self._folders,
                list(self._files.items()),
                self._pickles,
            )
            max_bytes, why = self._limit.max_bytes, self._too_large
            left_s, time_limit = self._allowance.seconds_left()
            if (sendable := max(left_s * _BYTES_PER_S, MB)) < max_bytes:
                max_bytes = int(sendable)
                why = f"the run has too little time left, see {time_limit}"
            excess = format.HEAD_BYTES + len(manifest) + self._payload_bytes() - max_bytes
            over_memory = sum(each.size for each in self._pickles) - self._limit.variables_bytes
            if excess > 0 and (self._files or self._pickles or self._folders):
                self._shed(excess, why, self._files)
            elif over_memory > 0:
                self._shed(over_memory, "the variables would take over half of memory_mb", {})
            else:
                return manifest

    def _shed(self, excess: int, why: str, files: Mapping[str, int]) -> None:
        parts: list[tuple[int, int | str]] = [(size, name) for name, size in files.items()]
        parts += [(each.size, number) for number, each in enumerate(self._pickles) if each.names]
        reasons = {}
        for size, part in sorted(parts, key=lambda each: (-each[0], isinstance(each[1], str))):
            if excess <= 0:
                break
            excess -= size
            if isinstance(part, str):
                excess -= len(msgspec.json.encode(part))
                del self._files[part]
                self._dropped_files[part] = why
            else:
                reasons[part] = why
        if not parts:
            self._dropped_files |= dict.fromkeys(self._folders, why)
            self._pickles, self._folders = [], []
        elif not self._drop(reasons):
            self._pickle(self._kept_names())

    def _copy_buffers(self) -> None:
        """Copy the arrays that a thread could change. Any that do not fit are verified as sent."""
        for each in self._pickles:
            if any(isinstance(chunk, memoryview) for chunk in each.chunks):
                with contextlib.suppress(MemoryError, OutOfTimeError):
                    self._allowance.run(each.copy_buffers)

    def _payload(self) -> Iterator[Block]:
        yield from self._workspace.blocks(self._files.items())
        for each in self._pickles:
            yield from each.chunks

    def _checksum(self, manifest: bytes) -> bytes:
        digest = hashlib.sha256(format.TITLE + manifest)
        for block in self._payload():
            digest.update(block)
        return digest.hexdigest().encode()

    def _blocks(self, manifest: bytes, checksum: bytes, *, verify: bool) -> Iterator[Block]:
        yield b"%b%b\n" % (format.TITLE, checksum)
        if not verify:
            yield manifest
            yield from self._payload()
            return
        digest = hashlib.sha256(format.TITLE + manifest)
        held = manifest  # One block behind, so that a state which has changed is never complete.
        for block in self._payload():
            for start in range(0, len(block), _VERIFIED_BYTES):
                yield held
                digest.update(held := bytes(block[start : start + _VERIFIED_BYTES]))
        if digest.hexdigest().encode() != checksum:
            raise ReadError("the state", "a thread changed it while it was being sent")
        yield held


def imported_submodules(text: str) -> set[str]:
    """Return the dotted names in a program that are modules."""
    return set(re.findall(r"\b\w+(?:\.\w+)+", text)) & sys.modules.keys()
