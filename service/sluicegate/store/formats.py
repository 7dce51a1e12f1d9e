"""A store's SQL files: migrations, which make its tables, and rules, which use them.

What a released migration makes never changes. Rules belong to the code, and change with it.
"""

import logging
import re
from importlib.resources import files
from typing import NamedTuple

from sluicegate.errors import StoreError
from sluicegate.store import constants, matching

log = logging.getLogger("sluicegate")

OLD_NODES_ARE_RUNNING = (
    "nodes of an earlier release are using it, and it cannot be upgraded under them;"
    " this node starts as soon as they have stopped"
)


class MustWait(Exception):
    """The store cannot be opened yet. The message says why."""


class Step(NamedTuple):
    title: str
    sql: str


def scripts(dialect: str, folder: str, **values: object) -> dict[str, str]:
    """The files of one folder by name, with the constants and `values` filled in.

    Those whose names begin with `_` hold what several share, and come first.
    """
    values |= constants.IN_RULES | matching.IN_RULES
    found = sorted((files(__package__) / dialect / folder).iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".sql"): re.sub(
            r"\{([A-Z_]+)\}", lambda name: str(values[name[1]]), file.read_text("utf-8")
        )
        for file in found
    }


def check_usable(store: str, format: int, oldest_code: int) -> None:
    """A newer store is usable for as long as it says that code of our format may use it."""
    if oldest_code > constants.FORMAT:
        raise StoreError(
            f"{store} has format {format}, and this Sluicegate knows up to {constants.FORMAT}:"
            " upgrade Sluicegate"
        )


def steps_from(dialect: str, format: int) -> list[Step]:
    """What brings a store up to date. A line such as `-- Step: copying` begins a step."""
    steps: list[Step] = []
    for script in [*scripts(dialect, "migrations").values()][format:]:
        parts = ["preparing", *re.split(r"(?m)^-- Step: (.*)$", script)]
        steps += map(Step, parts[::2], parts[1::2])
    return steps


def show_progress(store: str, steps: list[Step], index: int) -> None:
    # It is a warning so that a host with no logging set up still says why it is slow to start.
    log.warning("upgrading %s, step %d of %d: %s", store, index + 1, len(steps), steps[index].title)
