"""How many runs, sessions and connections fit the limits that the machine sets on this process."""

import contextlib
import resource
from pathlib import Path, PurePosixPath

import psutil

SPARE_EXECUTORS = 4  # So many wait in the pool. As many again may be starting or dying.
MAX_HANDSHAKES = 512

_OWN_DESCRIPTORS = 40
_DESCRIPTORS_PER_EXECUTOR = 6
_OWN_TASKS = 24  # The broker's threads, the keeper, the zygote and the spare executors.
_TASKS_PER_RUN = 32  # Ordinary thread pools. A run that takes more can leave others short.
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def share(run_bytes: int, max_runs: int | None, max_sessions: int | None) -> tuple[int, int, int]:
    """Return the most runs, sessions, and both together. What the operator has set stands.

    By default the two share what fits, and sessions leave an eighth of it to runs. Beside a
    `max_runs` that is set, they get what it leaves, but at least that eighth.
    """
    fitting = runs_that_fit(run_bytes)
    if max_sessions is None:
        eighth = max(1, fitting // 8)
        max_sessions = max(1, fitting - eighth)
        if not max_runs:
            return fitting, max_sessions, max(fitting, max_sessions + 1)
        max_sessions = min(max_sessions, max(eighth, fitting - max_runs))
    max_runs = max_runs or fitting
    return max_runs, max_sessions, max_runs + max_sessions


def runs_that_fit(run_bytes: int) -> int:
    """As many as fit in four fifths of the memory, half of the descriptors, and the tasks."""
    memory = min(
        [psutil.virtual_memory().total, *_cgroup_limits("memory", "max", "limit_in_bytes")]
    )
    tasks = [*_cgroup_limits("pids", "max"), resource.getrlimit(resource.RLIMIT_NPROC)[0]]
    counts = [memory * 4 // 5 // run_bytes, _descriptors() // 2 // _DESCRIPTORS_PER_EXECUTOR]
    counts += [(n - _OWN_TASKS) // _TASKS_PER_RUN for n in tasks if n != resource.RLIM_INFINITY]
    return max(1, min(counts))


def connections_that_fit(max_runs: int) -> int:
    """Leave descriptors for the executors, and an eighth for clients that must be told 503."""
    room = _descriptors_beside(0) - min(MAX_HANDSHAKES, _descriptors() // 8)
    each_with_a_run = room // (1 + _DESCRIPTORS_PER_EXECUTOR)
    fewest = _descriptors() // 16  # Their runs then wait for descriptors.
    return max(fewest, each_with_a_run, room - max_runs * _DESCRIPTORS_PER_EXECUTOR)


def handshakes_that_fit(max_runs: int, max_connections: int) -> int:
    room = _descriptors_beside(min(max_runs, max_connections)) - max_connections
    return min(MAX_HANDSHAKES, max(room, _descriptors() // 8))


def _descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def _descriptors_beside(runs: int) -> int:
    executors = runs + 2 * SPARE_EXECUTORS
    return _descriptors() - _OWN_DESCRIPTORS - executors * _DESCRIPTORS_PER_EXECUTOR


def _cgroup_limits(controller: str, *names: str) -> list[int]:
    """Return the limits of our cgroup and of each above it, in version 1 or 2: see cgroups(7).

    In a container the cgroup that is mounted as the root may be our own, so the root counts too.
    """
    folders = {_CGROUP_ROOT, _CGROUP_ROOT / controller}
    with contextlib.suppress(FileNotFoundError):  # A kernel without cgroups.
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = PurePosixPath(path.lstrip("/"))
                folders |= {_CGROUP_ROOT / controllers / each for each in (own, *own.parents)}
    limits = []
    for file in (folder / f"{controller}.{name}" for folder in folders for name in names):
        with contextlib.suppress(OSError, ValueError):  # There is none, or it says "max".
            limits.append(int(file.read_text()))
    return limits
