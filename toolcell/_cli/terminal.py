"""Shows a run as it happens. Nothing that a program wrote can act on the terminal.

The program's two streams go to ours. Tool calls, progress and notes go to stderr.
"""

import os
import re
import time
from typing import TextIO

from toolcell._result import Call, Result

# Control characters, and the marks that reorder text. A carriage return reaches only the program's
# own line, and CSV needs it.
_ACTIVE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MB = 2**20
_LONG_TRANSFER_BYTES = 8 * _MB
_REDRAW_S = 0.1
_LOG_S = 2


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return " ".join(inert(text).splitlines())


class Terminal:
    def __init__(self, stdout: TextIO, stderr: TextIO) -> None:
        self._streams = {"stdout": stdout, "stderr": stderr}
        self._shown: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._streamed_bytes = {"stdout": 0, "stderr": 0}
        self._unfinished: set[str] = set()  # The streams whose last line has not ended.
        self._next_progress = 0.0

    def output(self, output_bytes: int, stream: str, text: str) -> None:
        """Show no more than the head that is sure to be kept, or the tail could repeat it."""
        room = output_bytes // 4 - self._streamed_bytes[stream]
        if room < 0:
            return
        data = text.encode()
        self._streamed_bytes[stream] += len(data)
        if len(data) > room:
            text = data[:room].decode(errors="ignore")
            text = text[: text.rfind("\n") + 1]
        self._shown[stream].append(text)
        self._write(stream, inert(text))
        if len(data) > room:
            self.note(f"The rest of {stream} follows when the run ends.")

    def call(self, call: Call) -> None:
        if call.status == "running":
            self.note(f"-> {call}")
        elif call.error:
            self.note(f"<- {call.tool} failed: {call.error}")

    def transfer(self, direction: str, done: int, total: int) -> None:
        now = time.monotonic()
        if total < _LONG_TRANSFER_BYTES or (done < total and now < self._next_progress):
            return
        line = f"{direction} {done / _MB:.1f} of {total / _MB:.1f} MB"
        if self._streams["stderr"].isatty():
            self._write("stderr", f"\r{line}" + "\n" * (done == total))
            self._next_progress = now + _REDRAW_S
        else:
            self.note(line)
            self._next_progress = now + _LOG_S

    def note(self, text: str) -> None:
        self._line("stderr", one_line(text))

    def finish(self, result: Result) -> None:
        """Show what was not streamed: the tail of a long output, the value and the error."""
        for stream, text in ("stdout", result.stdout), ("stderr", result.stderr):
            shown = "".join(self._shown[stream])
            seen = os.path.commonprefix([shown, text])  # noqa: RUF071 - These are not paths.
            self._write(stream, inert(text[len(seen) :]))
        if result.repr is not None:
            self._line("stdout", inert(result.repr))
        if result.error:
            self._line("stderr", inert(str(result.error)))
        for call in result.calls:
            if call.status == "running":
                self.note(f"{call} had not finished, and may still take effect")

    def _line(self, stream: str, text: str) -> None:
        one_screen = all(each.isatty() for each in self._streams.values())
        if stream in self._unfinished or (one_screen and self._unfinished):
            text = f"\n{text}"
            self._unfinished -= set(self._streams) if one_screen else set()
        self._write(stream, f"{text}\n")

    def _write(self, stream: str, text: str) -> None:
        if text:
            self._streams[stream].write(text)
            self._streams[stream].flush()
            (self._unfinished.discard if text.endswith("\n") else self._unfinished.add)(stream)
