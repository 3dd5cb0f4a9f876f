"""Makes runs take turns when too many compute at once, by pausing the rest.

Left to the kernel, a crowd that woke together would take the broker's CPU just when it must watch
their memory, and a tenant would get CPU in proportion to its number of runs.
"""

import itertools
from collections.abc import Iterable

from broker.executors.activity import Activity
from broker.machine import CORES

MAX_RUNNING = 4 * CORES


def by_tenant(activities: Iterable[Activity]) -> list[Activity]:
    """Return each tenant's first, then each one's second, and so on."""
    lines: dict[str, list[Activity]] = {}
    for activity in activities:
        lines.setdefault(activity.tenant, []).append(activity)
    return [it for rank in itertools.zip_longest(*lines.values()) for it in rank if it]


class Turns:
    def __init__(self) -> None:
        self._places = MAX_RUNNING
        self._running: set[Activity] = set()
        self._paused: dict[Activity, None] = {}  # The next to run comes first.

    def assign(self, ranked: list[Activity], places: int) -> None:
        """Let the first `places` run, and pause the others. `ranked` has all that are paused."""
        self._places = places
        self._running, self._paused = set(ranked[:places]), dict.fromkeys(ranked[places:])
        for activity in self._paused:
            activity.pause()
        for activity in self._running:
            activity.resume()

    def ask(self, activity: Activity) -> None:
        """Give a run that is waking a place, or pause it. Each tenant is sure of one."""
        if len(self._running) < self._places or all(
            it.tenant != activity.tenant for it in self._running
        ):
            self._running.add(activity)
        else:
            self._paused[activity] = None
            activity.pause()

    def pass_on(self, activity: Activity) -> None:
        """Give its place, if it has one, to the next in line."""
        self._running.discard(activity)
        if self._paused and len(self._running) < self._places:
            del self._paused[following := next(iter(self._paused))]
            self._running.add(following)
            following.resume()

    def leave(self, activity: Activity) -> None:
        self._paused.pop(activity, None)
        activity.resume()
        self.pass_on(activity)
