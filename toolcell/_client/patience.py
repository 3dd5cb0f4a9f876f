"""How long work that the server has refused is tried again.

It gets `retry_s`. That does not run out while the server is working through the same sandbox's
other runs, so a batch of any size waits its turn.
"""

import contextlib
import math
import time
from collections.abc import Iterator


class Progress:
    """The attempts of one sandbox. Until one is answered, it may be running or in the queue."""

    def __init__(self) -> None:
        self.unanswered: set[object] = set()
        self.served_at = -math.inf

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        self.unanswered.add(attempt := object())
        try:
            yield
            self.served_at = time.monotonic()
        finally:
            self.unanswered.remove(attempt)


class Patience:
    """Make it at the first refusal. Give no `progress` for work that other runs are waiting for."""

    def __init__(self, retry_s: float, progress: Progress | None) -> None:
        self._retry_s, self._progress = retry_s, progress if retry_s else None
        self._refused_at = time.monotonic()
        self._awaited: set[object] | None = None

    def has_run_out(self) -> bool:
        progress = self._progress or Progress()
        if time.monotonic() < max(self._refused_at, progress.served_at) + self._retry_s:
            self._awaited = None
            return False
        # Only those of this moment, or attempts that are all refused would wait for each other.
        if self._awaited is None:
            self._awaited = set(progress.unanswered)
        return self._awaited.isdisjoint(progress.unanswered)
