"""What the broker and the zygote tell each other. No program, result or token is part of it."""

from typing import Literal

from msgspec import Struct

from jsonrpc import Sizes

Mode = Literal["namespaces", "landlock"]

MAX_THREADS = 256
MAX_DESCRIPTORS = 64
MAX_FILES = 10_000
MAX_DEPTH = 128  # Of folders, in landlock mode.

MAX_PACKET_BYTES = 65536
SELF = 0x7A11C0DE  # In a filter, stands for the pid of the executor that loads it.


class JailError(Exception):
    """A layer could not be set up. The message names the step and the cause."""


class Plan(Struct, frozen=True):
    """The first packet on the zygote's stdin. It comes with the janitor's socket."""

    mode: Mode
    sizes: Sizes
    address_space_bytes: int
    landlock_abi: int  # 0 where the kernel has no Landlock.
    executor_filter: bytes
    zygote_filter: bytes
    workspaces: str  # In landlock mode, the host folder that holds one folder for each executor.
    mounts: dict[str, str]  # The name in the workspace, and the host folder.
    preload: tuple[str, ...]


class Spawn(Struct, frozen=True, tag=True):
    """Comes with four descriptors: the socket, stdout, stderr and the stdout buffer."""

    id: int
    warm: bool  # Nobody is waiting, so there is time to rehearse.


class Started(Struct, frozen=True, tag=True):
    """The zygote takes requests."""


class Failed(Struct, frozen=True, tag=True):
    """The executor `id` could not be forked or, without an id, the zygote could not start."""

    reason: str
    id: int | None = None


class Spawned(Struct, frozen=True, tag=True):
    """Comes with the executor's pidfd."""

    id: int


class Exited(Struct, frozen=True, tag=True):
    id: int
    code: int  # The exit status, or the signal's number negated.
    cpu_s: float
    peak_bytes: int


Event = Started | Failed | Spawned | Exited
