"""Shows a run as it happens, with anything that could control the terminal escaped.

The program's stdout and stderr go to ours. Tool calls, progress and notes go to stderr.
"""

import os
import re
import time
from typing import TextIO

from toolcell import Call, Result
from toolcell._shared.limits import MB

# Control characters, and Unicode's bidirectional controls. A carriage return is let through: CSV
# needs it, and it can overwrite only the program's own line.
_CONTROLS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LONG_TRANSFER_BYTES = 8 * MB
# How often a transfer's progress is shown on a terminal, and when stderr is a file or a pipe.
_REDRAW_INTERVAL_S = 0.1
_LOG_INTERVAL_S = 2


def escape_controls(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return " ".join(escape_controls(text).splitlines())


class Terminal:
    def __init__(self, stdout: TextIO, stderr: TextIO) -> None:
        self._streams = {"stdout": stdout, "stderr": stderr}
        self._shown: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._streamed_bytes = {"stdout": 0, "stderr": 0}
        self._unfinished: set[str] = set()  # The streams whose last line has not ended.
        self._next_progress = 0.0

    def show_output(self, output_bytes: int, stream: str, text: str) -> None:
        """Show streamed output, up to a quarter of the server's `output_bytes` for each stream.

        The server cuts the middle out of a long output. Only that much is sure to be the start of
        the final text as well, from which `show_result` continues without repeating anything.
        """
        room = output_bytes // 4 - self._streamed_bytes[stream]
        if room < 0:
            return
        data = text.encode()
        self._streamed_bytes[stream] += len(data)
        if len(data) > room:
            text = data[:room].decode(errors="ignore")
            text = text[: text.rfind("\n") + 1]
        self._shown[stream].append(text)
        self._write(stream, escape_controls(text))
        if len(data) > room:
            self.note(f"The rest of {stream} follows when the run ends.")

    def show_call(self, call: Call) -> None:
        if call.status == "running":
            self.note(f"-> {call}")
        elif call.error:
            self.note(f"<- {call.tool} failed: {call.error}")

    def show_transfer(self, direction: str, done: int, total: int) -> None:
        now = time.monotonic()
        if total < _LONG_TRANSFER_BYTES or (done < total and now < self._next_progress):
            return
        line = f"{direction} {done / MB:.1f} of {total / MB:.1f} MB"
        if self._streams["stderr"].isatty():
            self._write("stderr", f"\r{line}" + "\n" * (done == total))
            self._next_progress = now + _REDRAW_INTERVAL_S
        else:
            self.note(line)
            self._next_progress = now + _LOG_INTERVAL_S

    def note(self, text: str) -> None:
        self._write_line("stderr", one_line(text))

    def prompt(self, text: str) -> None:
        """The terminal's echo of the answer ends the line."""
        self._write("stderr", one_line(text))
        self._unfinished.discard("stderr")

    def show_result(self, result: Result) -> None:
        """Show what was not streamed: the tail of a long output, the value and the error."""
        for stream, text in ("stdout", result.stdout), ("stderr", result.stderr):
            shown = "".join(self._shown[stream])
            seen = os.path.commonprefix([shown, text])  # noqa: RUF071 - These are not paths.
            self._write(stream, escape_controls(text[len(seen) :]))
        if result.repr is not None:
            self._write_line("stdout", escape_controls(result.repr))
        if result.error:
            self._write_line("stderr", escape_controls(str(result.error)))
        for call in result.calls:
            if call.status == "running":
                self.note(f"{call} had not finished, and may still take effect")

    def _write_line(self, stream: str, text: str) -> None:
        """Write `text` on a line of its own, after ending any line that the program left open."""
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
