"""Finds the tasks that match a filter, newest first, in steps that each read a bounded number.

No index covers every mix of filters, and no planner knows which of a filter's values is rare. So
each step takes candidates from one *source*, which is an index for one part of the filter, and
checks them against the whole. No match lies between two candidates, so any source may go on from
where another stopped. They take turns, and the rarest value then sets the pace.

Some sources are *walks*, which cost only the candidates that they give. The others sort all that
they hold, which is cheap for a rare value. A walk goes first, and finds a common value at once.
"""

import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from sluicegate.models import machine
from sluicegate.models.filters import Filter
from sluicegate.models.tasks import TaskState
from sluicegate.store.rows import Row

Query = Callable[..., Awaitable[Sequence[Row]]]

MOST_CANDIDATES = 2000
SPARSE = 40  # A walk gives up its turn when it has more candidates than this for each match.
# Tasks are numbered in the order of their acceptance, but for those that were accepted at about the
# same moment in callers' transactions. A search by time looks this many numbers further.
DISORDER = 500

_UNFINISHED = (TaskState.QUEUED, TaskState.RUNNING, TaskState.CANCELLING)


class SeqRange(NamedTuple):
    """The sequence numbers between two others."""

    after: int = 0
    before: int = 2**63 - 1

    @property
    def is_empty(self) -> bool:
        return self.before - self.after <= 1


@dataclass(frozen=True)
class Search:
    """Each method returns sequence numbers of matches, and the range that it has not searched.

    Once `machine.current.monotonic()` has passed the deadline, each takes only one step.
    """

    query: Query
    filter: Filter
    deadline: float = math.inf

    @property
    def is_late(self) -> bool:
        return machine.current.monotonic() >= self.deadline

    async def narrow(self, within: SeqRange) -> SeqRange:
        """The part of a range that can hold a match now."""
        [(first, last, at_until)] = await self.query("bounds", moment=self.filter.until)
        before = last + 1 if at_until is None else min(last + 1, at_until + DISORDER)
        return SeqRange(max(within.after, first - 1), min(within.before, before))

    async def newest(self, within: SeqRange, most: int) -> tuple[list[int], SeqRange]:
        found: list[int] = []
        after, before = within
        asked = msgspec.json.encode(self.filter).decode()
        # `narrow` leaves a margin of tasks that are too new, which the first walk must get past.
        wanted = min(most + (0 if self.filter.until is None else DISORDER), MOST_CANDIDATES)
        live_after = await self._live_after(after)
        turns = itertools.cycle(_sources(self.filter))
        source, is_walk = next(turns)
        while True:
            [(candidates, lowest, text)] = await self.query(
                "find",
                filter=asked,
                source=source,
                after=after,
                live_after=live_after,
                before=before,
                most=wanted,
            )
            matches = sorted(msgspec.json.decode(text, type=list[int]), reverse=True)
            found += matches
            before = lowest if candidates == wanted else after
            if len(found) > most:
                return found[:most], SeqRange(after, found[most - 1])
            if len(found) == most or before == after or self.is_late:
                return found, SeqRange(after, before)
            if not is_walk or len(matches) * SPARSE < candidates:
                source, is_walk = next(turns)
            wanted = min(4 * wanted, MOST_CANDIDATES)

    async def oldest(self, within: SeqRange, most: int) -> tuple[list[int], SeqRange]:
        """Sources give the newest first, so this searches all of a short range at the old end."""
        found: list[int] = []
        length = most
        while not within.is_empty and len(found) < most:
            end = min(within.after + length + 1, within.before)
            matches, rest = await self.newest(SeqRange(within.after, end), 4 * most)
            if rest.is_empty:
                found += reversed(matches)
                within, length = SeqRange(end - 1, within.before), 4 * length
                if self.is_late:
                    break
            else:
                length = max(length // 8, 1)
        if len(found) > most:
            within = SeqRange(found[most - 1], within.before)
        return found[:most], within

    async def _live_after(self, after: int) -> int:
        """An unfinished task is dated by its acceptance, so `since` bounds its number."""
        if self.filter.since is None:
            return after
        [(_, _, at_since)] = await self.query("bounds", moment=self.filter.since)
        return max(after, int(at_since) - DISORDER)


def _sources(asked: Filter) -> list[tuple[str, bool]]:
    """The names of the sources that apply, and whether each is a walk."""
    if asked.ids is not None:
        return [("ids", False)]
    is_live = asked.state in _UNFINISHED or asked.waiting or asked.action == "cancel"
    if asked.tree is not None:
        return [("parent", True) if asked.parent else ("tree", False)]
    if asked.namespace:  # The indexes of keys and ids would miss those that are in the namespace.
        asked = msgspec.structs.replace(asked, key=None, id_prefix=None)
    walks = [name for name in ("parent", "key", "error", "group") if getattr(asked, name)]
    others = {
        "counts": asked.state or asked.kind or asked.waiting or asked.roots or asked.action,
        "id_prefix": asked.id_prefix,
        "time": asked.since is not None or asked.until is not None,
    }
    return [(name, True) for name in walks or ["live" if is_live else "tasks"]] + [
        (name, False) for name, applies in others.items() if applies
    ]
