"""A call's id: the same whenever one run makes the same call for the same time."""

import collections
import hashlib

from toolcell._client.workers import in_thread

_LARGE_BYTES = 2**18
_ID_CHARS = 32


class CallIds:
    def __init__(self, run_key: str) -> None:
        self._run_key = run_key
        self._occurrences: collections.Counter[str] = collections.Counter()

    async def next(self, tool: str, args: bytes) -> str:
        digest = _sha256(args) if len(args) < _LARGE_BYTES else await in_thread(_sha256, args)
        call = f"{digest} {tool}"
        self._occurrences[call] += 1
        return _sha256(f"{self._run_key} {self._occurrences[call]} {call}".encode())[:_ID_CHARS]


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
