"""The host paths that a program may read: the interpreter's libraries and little else."""

import os
import sys
import sysconfig
from pathlib import Path

# Not /dev/zero: a shared mapping of it is memory that the resident size does not show.
DEVICES = ("/dev/null", "/dev/random", "/dev/urandom")
_DATA = (
    *sysconfig.get_config_var("TZPATH").split(os.pathsep),
    "/usr/share/zoneinfo",
    "/usr/lib/locale",
)


def import_paths() -> list[str]:
    """Return `sys.path` without the checkout, or any other project that is installed editable."""
    passed_on = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [
        path
        for path in sys.path
        if path in passed_on
        or Path(path).name in ("site-packages", "dist-packages", "lib-dynload")
        or path == sysconfig.get_path("stdlib")
    ]


def folders() -> list[str]:
    """Return the folders to expose, none inside another."""
    wanted = {*import_paths(), *_DATA, *_library_folders()}
    wanted |= {os.path.realpath(path) for path in wanted}
    outermost: list[str] = []
    for path in sorted(filter(os.path.isdir, wanted)):
        if not any(Path(path).is_relative_to(other) for other in outermost):
            outermost.append(path)
    return outermost


def _library_folders() -> set[str]:
    """Return where shared libraries come from, judged by those that are loaded."""
    mapped = [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    found = {os.path.dirname(path) for path in mapped if ".so" in os.path.basename(path)}
    if sys.base_prefix != "/usr":  # An interpreter of its own, as conda's, brings libraries too.
        found.add(f"{sys.base_prefix}/lib")
    return found
