"""One request in progress: the thread that makes it reports here, and any other can stop it."""

import contextlib
import socket
import threading
from collections.abc import Iterator

from toolcell._http.errors import RequestError
from toolcell._shared.limits import MB

# Responses past this size take turns, so that a run's 64 requests do not each hold the largest.
_LARGE_BYTES = 4 * MB
LARGE_AT_ONCE = 4


class Transfer:
    def __init__(self, max_bytes: int, limit_name: str, large_turns: threading.Semaphore) -> None:
        """`large_turns` is shared by a run's requests."""
        self.was_sent = False
        self._max_bytes, self._limit_name, self._large_turns = max_bytes, limit_name, large_turns
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._is_stopped = self._has_turn = False

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._socket:
                # Not the method of an `SSLSocket`, which would change what the other thread uses.
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def check_running(self) -> None:
        if self._is_stopped:
            raise RequestError("ReadTimeout", "The request was stopped.")

    @contextlib.contextmanager
    def using(self, connected: socket.socket) -> Iterator[None]:
        """Within the block, `stop` wakes a thread that waits on this socket."""
        with self._lock:
            self.check_running()
            self._socket, self.was_sent = connected, True
        try:
            yield
        finally:
            with self._lock:
                self._socket = None
        self.check_running()  # A body that ends with its connection would seem to be whole.

    def check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise RequestError(
                "ReadError",
                f"The request was made, but its response is over the limit of "
                f"{self._max_bytes / MB:.3g} MB ({self._limit_name}). Ask for less at a time.",
                was_answered=True,
            )

    def grow_to(self, size: int) -> None:
        """Call this before holding so much of the body, compressed or not. It may wait."""
        self.check_size(size)
        if size > _LARGE_BYTES and not self._has_turn:
            self._has_turn = self._large_turns.acquire()
        self.check_running()

    def finish(self) -> None:
        if self._has_turn:
            self._large_turns.release()
