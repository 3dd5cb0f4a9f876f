"""Each matplotlib figure that is shown, saved or left open, once, as a PNG.

A figure that is captured again replaces its earlier picture, unless all that was drawn in it has
been cleared since: then it is being reused for another plot.
"""

import dataclasses
import functools
import io
import os
import sys
import weakref
from typing import Any

from engine import budget, output
from engine.budget import Budget, OutOfTimeError
from toolcell._shared import archive
from toolcell._shared.limits import MAX_FILES


@dataclasses.dataclass
class _Picture:
    png: bytes
    artists: "weakref.WeakSet[Any]"
    was_empty: bool


class Gallery:
    """Captures nothing while `max_bytes` is 0, as it is for a client that cannot take images."""

    def __init__(self) -> None:
        self.max_bytes = 0
        self._pictures: list[_Picture] = []
        self._latest: weakref.WeakKeyDictionary[Any, _Picture] = weakref.WeakKeyDictionary()
        self._last_shown: Any = None
        self._save: Any = None
        self._figure_type: Any = None

    def begin_step(self, max_bytes: int) -> None:
        """Forget the pictures of an earlier step, so that its figures can be shown again."""
        self.max_bytes = max_bytes
        if self._pictures:
            self._pictures.clear()
            self._latest.clear()

    def watch_figures(self, module: Any) -> None:
        """Patch `matplotlib.figure`. A backend of ours would be replaced by `use("Agg")`."""
        self._save, self._figure_type = module.Figure.savefig, module.Figure

        @functools.wraps(self._save)
        def savefig(figure: Any, fname: Any, **options: Any) -> None:
            self._save(figure, fname, **options)
            kind = options.get("format")
            if not self.max_bytes or kind in ("raw", "rgba"):  # An animation's frames.
                return
            named = isinstance(fname, str | os.PathLike) and str(fname).lower().endswith(".png")
            figure.stale = True
            self._capture(figure, fname if named and kind in (None, "png") else None)

        def show(figure: Any, warn: bool = True) -> None:
            self._capture(figure)

        module.Figure.savefig, module.Figure.show = savefig, show

    def watch_pyplot(self, pyplot: Any) -> None:
        save = pyplot.savefig

        @functools.wraps(pyplot.show)
        def show(*_: object, **__: object) -> None:
            if pyplot.get_fignums():
                self._last_shown = pyplot.gcf()
            for figure in _open_figures():
                self._capture(figure)
            pyplot.close("all")  # As closing the windows would, so that the next plot starts anew.

        @functools.wraps(save)
        def savefig(*arguments: Any, **options: Any) -> None:
            if pyplot.get_fignums() or self._last_shown is None:
                save(*arguments, **options)
            else:
                self._last_shown.savefig(*arguments, **options)

        pyplot.show, pyplot.savefig = show, savefig

    def _capture(self, figure: Any, saved_as: Any = None) -> None:
        if not self.max_bytes or len(figure.get_children()) < 2:  # The first is its background.
            return
        artists = weakref.WeakSet(_drawn(figure))
        earlier = self._latest.get(figure)
        if earlier and not (figure.stale and (artists or earlier.was_empty)):
            return
        if saved_as is None:
            buffer = io.BytesIO()
            self._save(figure, buffer, format="png", bbox_inches="tight")
            png = buffer.getvalue()
        else:
            with open(saved_as, "rb") as file:  # The program's path, so the patched `open`.
                png = file.read()
        figure.stale = False
        if earlier and (earlier.was_empty or not artists.isdisjoint(earlier.artists)):
            earlier.png, earlier.artists, earlier.was_empty = png, artists, not artists
        else:
            self._latest[figure] = _Picture(png, artists, was_empty=not artists)
            self._pictures.append(self._latest[figure])

    def has_figures(self, value: object) -> bool:
        if self._save is None:
            return False
        return bool(self._pictures or _open_figures() or isinstance(value, self._figure_type))

    def collect(self, value: object, allowance: Budget) -> bytes | None:
        """Close every figure and return the archive, with the program's value if it is a figure."""
        figures = _open_figures()
        if isinstance(value, self._figure_type):
            figures.append(value)
        for figure in figures if self.max_bytes else ():
            try:
                allowance.run(functools.partial(self._capture, figure))
            except BaseException as error:  # The program may have written an artist's `draw`.
                output.note(f"A figure could not be drawn: {budget.explain(error)}")
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.close("all")  # Otherwise a figure in saved state reopens in every later run.
        files: dict[str, bytes] = {}
        bytes_left = self.max_bytes
        for number, picture in enumerate(self._pictures, 1):
            bytes_left -= len(picture.png) + len('["figure-10000.png",9999999999],\n[]')
            if bytes_left < 0 or number > MAX_FILES:
                output.note(f"Figures from number {number} on are left out (--max-value-mb).")
                break
            files[f"figure-{number}.png"] = picture.png
        try:
            return allowance.run(lambda: archive.pack(files)) if files else None
        except (MemoryError, OutOfTimeError) as error:
            output.note(f"The figures are left out: {budget.explain(error)}.")
            return None


def _open_figures() -> list[Any]:
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    managers = helpers.Gcf.get_all_fig_managers() if helpers else []
    return [manager.canvas.figure for manager in sorted(managers, key=lambda each: each.num)]


def _drawn(figure: Any) -> list[Any]:
    kinds = ("lines", "collections", "patches", "images", "texts", "tables", "artists")
    holders = figure.axes or [figure]  # Beside axes, a figure's own title outlasts their plots.
    return [artist for each in holders for kind in kinds for artist in getattr(each, kind, ())]


GALLERY = Gallery()  # matplotlib is patched once in a process, perhaps in the zygote.
