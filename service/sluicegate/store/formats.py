"""Reads a store's SQL files.

`schema.sql` makes a new store, and a migration brings a store of an earlier format up to it. Rules
write to the tables and queries read them. Both belong to the code, and change with it.

PostgreSQL's rules are installed under a hash of their text, and SQLite's for each connection. So
releases of one format run side by side, and a rule leaves alone the blockers that it does not know.
"""

import logging
import re
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

from sluicegate.errors import StoreError
from sluicegate.store import constants, matching

log = logging.getLogger("sluicegate")

OLD_NODES_ARE_RUNNING = (
    "nodes of an earlier release are using it, and it cannot be upgraded under them;"
    " this node starts as soon as they have stopped"
)

_FILES = files(__package__)
_INDEX = re.compile(r"(?ms)^CREATE (UNIQUE )?INDEX (.*?;)$")
_QUERY = re.compile(r"(?ms)^QUERY \((.*?)\)\s+RETURNS \((.*?)\) AS$(.*)")


class MustWait(Exception):
    """The store cannot be opened yet. The message says why."""


class MigrationStep(NamedTuple):
    title: str
    sql: str


class SharedQuery(NamedTuple):
    """A read that both stores run, from a file `QUERY (parameters) RETURNS (columns) AS select`.

    The types are PostgreSQL's. The select writes a parameter as `:name`.
    """

    parameters: str
    columns: str
    select: str


def scripts(dialect: str, folder: str, **values: object) -> dict[str, str]:
    """The files of one folder by name, with the constants and `values` filled in.

    Files whose names begin with `_` hold what several others share, and come first.
    """
    found = sorted((_FILES / dialect / folder).iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".sql"): _read(file, **values) for file in found}


def shared_queries(**spellings: str) -> dict[str, SharedQuery]:
    """The files of `queries/` by name. `spellings` fill in what the dialects write differently."""
    texts = scripts(".", "queries", **spellings)
    return {name: SharedQuery(*_QUERY.findall(text)[0]) for name, text in texts.items()}


def schema(dialect: str) -> str:
    return _read(_FILES / dialect / "schema.sql")


def migration(dialect: str, format: int) -> list[MigrationStep]:
    """What brings a store up to date. A line such as `-- Step: copying` begins a step.

    A migration alters the tables that stay. It takes the rest from `schema.sql`, where it says
    `{MISSING_TABLES}` and `{MISSING_INDEXES}`.
    """
    new = re.sub(r"(?m)^INSERT .*", "", schema(dialect))
    script = _read(
        _FILES / dialect / "migrations" / f"from_{format}.sql",
        MISSING_TABLES=_INDEX.sub("", new).replace("CREATE TABLE", "CREATE TABLE IF NOT EXISTS"),
        MISSING_INDEXES="\n".join(
            f"CREATE {unique}INDEX IF NOT EXISTS {rest}" for unique, rest in _INDEX.findall(new)
        ),
    )
    parts = ["preparing", *re.split(r"(?m)^-- Step: (.*)$", script)]
    return list(map(MigrationStep, parts[::2], parts[1::2]))


def refuse_later_format(store: str, format: int) -> None:
    if format > constants.FORMAT:
        raise StoreError(
            f"{store} has format {format}, and this Sluicegate knows up to {constants.FORMAT}:"
            " upgrade Sluicegate"
        )


def show_progress(store: str, steps: list[MigrationStep], index: int) -> None:
    # A warning, so that a host with no logging set up still says why it is slow to start.
    log.warning("upgrading %s, step %d of %d: %s", store, index + 1, len(steps), steps[index].title)


def _read(file: Traversable, **values: object) -> str:
    values |= constants.IN_RULES | matching.IN_RULES
    return re.sub(r"\{([A-Z_]+)\}", lambda name: str(values[name[1]]), file.read_text("utf-8"))
