"""The runs that wait for their turn: one line for each tenant, and the tenants in rotation."""

import asyncio
import itertools

from broker.executors.activity import Activity
from broker.executors.handle import Executor
from broker.identity import Identity


class Lease:
    """A place in the queue, and then a turn to run on one executor, until `Pool.lease` ends it."""

    def __init__(self, identity: Identity, limit_bytes: int, kept: Executor | None) -> None:
        self.identity, self.tenant, self.limit_bytes = identity, identity.tenant, limit_bytes
        self.kept = kept  # An executor that outlives the lease, until `Pool.release`.
        self.executor: Executor | None = None
        self.activity: Activity | None = None  # Set with `executor`.
        self.found_queue_full = False
        self.settled = asyncio.Event()  # Set when it leaves the queue.


class Queue:
    def __init__(self) -> None:
        self._lines: dict[str, dict[Lease, None]] = {}  # Only those that are not empty.
        self._steps: dict[str, dict[Lease, None]] = {}  # Of those, the ones that have an executor.
        self._served_at: dict[str, int] = {}
        self._turns = itertools.count(1)

    def __len__(self) -> int:
        return sum(map(len, self._lines.values()))

    def length(self, tenant: str) -> int:
        return len(self._lines.get(tenant, ()))

    def add(self, lease: Lease) -> None:
        for lines in (self._lines, self._steps) if lease.kept else (self._lines,):
            lines.setdefault(lease.tenant, {})[lease] = None

    def remove(self, lease: Lease) -> None:
        if lease.settled.is_set():
            return
        lease.settled.set()
        for lines in self._lines, self._steps:
            if lease in (line := lines.get(lease.tenant, {})):
                del line[lease]
                if not line:
                    del lines[lease.tenant]
        if lease.executor:
            self._served_at[lease.tenant] = next(self._turns)

    def heads(self, *, only_steps: bool) -> list[Lease]:
        """Return each tenant's first, beginning with the tenant that was served longest ago."""
        lines = self._steps if only_steps else self._lines
        tenants = sorted(lines, key=lambda tenant: self._served_at.get(tenant, 0))
        return [next(iter(lines[tenant])) for tenant in tenants]

    def refuse_one(self, newcomer: Lease) -> None:
        """Turn away the last of the longest line, so that a flood cannot keep others out."""
        line = max(self._lines[newcomer.tenant], *self._lines.values(), key=len)
        last = next(reversed(line))
        last.found_queue_full = True
        self.remove(last)
