"""What a run holds inside a module, where state cannot keep it, and a later run would miss it."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from engine.state.pickles import CachedFunction

_DUCKDB_OBJECTS = """
    with listed as (
        select 'table' as kind, table_name as name, database_name from duckdb_tables()
        union all select 'view', view_name, database_name from duckdb_views() where not internal
    )
    select kind, name from listed join duckdb_databases() using (database_name)
    where path is null or path = ':memory:' order by all
"""

_Loss = tuple[str, str]  # A name and the reason.


def caches(variables: dict[str, Any]) -> dict[str, str]:
    """Name the caches that a replay will find empty, since it may then call a tool again."""
    return {
        f"the cache of {name}": "a cache is not saved"
        for name, value in variables.copy().items()
        if type(value) is CachedFunction and value.cache_info().currsize
    }


def losses(workspace: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, find in _MODULES:
        if module := sys.modules.get(name):
            found.update(find(module, workspace))
    return found


def _current_folder(_: Any, workspace: str) -> Iterator[_Loss]:
    try:
        moved = not os.path.samefile(".", workspace)
    except OSError:  # It was removed, or cannot be entered.
        moved = True
    if moved:
        yield "the current folder", "each run starts at the top of the workspace"


def _import_path(_: Any, workspace: str) -> Iterator[_Loss]:
    path = getattr(sys, "path", None)
    for entry in path if isinstance(path, list) else ():
        if isinstance(entry, str):
            folder = os.path.normpath(os.path.join(workspace, entry))
            if folder.startswith(f"{workspace}/"):
                yield (
                    f"sys.path entry {folder.removeprefix(f'{workspace}/')}",
                    "modules from it cannot be restored: add it and import them again",
                )


def _duckdb(duckdb: Any, _: str) -> Iterator[_Loss]:
    try:
        rows = duckdb.default_connection().sql(_DUCKDB_OBJECTS).fetchall()
    except Exception:  # A transaction has failed, or this module is the program's own.
        if hasattr(duckdb, "DuckDBPyConnection"):
            yield "DuckDB's default connection", "it is in memory: use duckdb.connect('a.db')"
        return
    for kind, name in rows:
        yield (
            f"DuckDB {kind} {name}",
            "the default connection is in memory: use duckdb.connect('a.db')",
        )


_MODULES: tuple[tuple[str, Callable[[Any, str], Iterator[_Loss]]], ...] = (
    ("os", _current_folder),
    ("sys", _import_path),
    ("duckdb", _duckdb),
)
