"""All that a confined executor is left with."""

import dataclasses
import mmap
import socket

from jsonrpc import Sizes


@dataclasses.dataclass(frozen=True)
class Cell:
    """Descriptors 1 and 2 are pipes that the broker reads, and 0 is /dev/null.

    The working directory is the empty workspace, which HOME and TMPDIR name too.
    """

    channel: socket.socket
    stdout_buffer: mmap.mmap  # The broker appends what is in it to stdout after the kill.
    sizes: Sizes
    mounts: tuple[str, ...]  # Names in the workspace that are the operator's, and read-only.
    warm: bool  # No run is waiting for this executor.
