"""Log events go to stderr, as JSON unless it is a terminal, and never make the server wait.

Events hold sizes, hashes and names. No token, program, argument or result is logged, and so no
exception's message or local variables either.
"""

import collections
import contextlib
import datetime
import json
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable

import structlog

_MAX_BACKLOG = 10_000
_BATCH_S = 0.05  # To wake the thread costs more than to render an event.
_LAST_WRITE_S = 1.0
_LEVELS = ("info", "warning", "error")

_Fields = dict[str, object]


class _Log:
    """Renders and writes in a thread. While the reader stalls, events are counted and dropped."""

    def __init__(self) -> None:
        self._levels: tuple[str, ...] = ()
        self._backlog: collections.deque[tuple[_Fields, float]] = collections.deque()
        self._dropped = 0
        self._stopping = False
        self._wake = threading.Event()

    def info(self, event: str, /, **fields: object) -> None:
        self._accept("info", event, fields)

    def warning(self, event: str, /, **fields: object) -> None:
        self._accept("warning", event, fields)

    def error(self, event: str, /, **fields: object) -> None:
        self._accept("error", event, fields)

    def start(self, level: str) -> None:
        self._levels = _LEVELS[_LEVELS.index(level) :]
        self._thread = threading.Thread(target=self._write, args=[_renderer()], daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        self._thread.join(_LAST_WRITE_S)

    def _accept(self, level: str, event: str, fields: _Fields) -> None:
        if level not in self._levels:
            return
        if len(self._backlog) >= _MAX_BACKLOG:
            self._dropped += 1
        else:
            fields["event"] = event
            if self._dropped:
                fields["events_dropped_before"], self._dropped = self._dropped, 0
            fields["level"] = level
            self._backlog.append((fields, time.time()))
        if not self._wake.is_set():
            self._wake.set()

    def _write(self, render: Callable[[_Fields], str]) -> None:
        while self._backlog or not self._stopping:
            self._wake.wait()
            time.sleep(_BATCH_S)  # Most events precede a response, which should go out first.
            if not self._stopping:
                self._wake.clear()
            lines = []
            for _ in range(len(self._backlog)):
                fields, at = self._backlog.popleft()
                moment = datetime.datetime.fromtimestamp(at, datetime.UTC)
                fields["timestamp"] = moment.isoformat().replace("+00:00", "Z")
                lines.append(f"{render(fields)}\n")
            data = memoryview("".join(lines).encode(errors="backslashreplace"))
            with contextlib.suppress(OSError):  # A log that nobody reads must not stop runs.
                while data:
                    data = data[os.write(2, data) :]


def _renderer() -> Callable[[_Fields], str]:
    if not os.isatty(2):
        return json.JSONEncoder(default=repr).encode
    # As reprs, since a tool's name is the program's text.
    console = structlog.dev.ConsoleRenderer(repr_native_str=True)
    return lambda fields: console(None, "", fields)


log = _Log()  # Silent until `start`.


class _Forwarder(logging.Handler):
    """Takes what asyncio reports, without the text, which may quote a message."""

    def emit(self, record: logging.LogRecord) -> None:
        log_fault(record.name, record.exc_info[1] if record.exc_info else None)


def start(level: str) -> contextlib.ExitStack:
    """Return a context whose end writes out the backlog."""
    log.start(level)
    logging.basicConfig(handlers=[_Forwarder()], level=logging.ERROR)
    stack = contextlib.ExitStack()
    stack.callback(log.stop)
    return stack


def log_fault(where: str, error: BaseException | None) -> None:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    stack = [f"{os.path.basename(frame.f_code.co_filename)}:{line}" for frame, line in frames]
    log.error("server_fault", where=where, type=type(error).__name__, stack=stack)
