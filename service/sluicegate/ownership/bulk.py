"""Counts the tasks that match a filter, and retries, cancels or deletes them a batch at a time.

A call keeps no state but its cursor, which holds when it began and the sequence numbers that it has
yet to search. So any node can go on with it, and it meets each task once. Each batch is a commit of
its own, and the node's other writes get their turns in between.

A batch has up to 320 tasks, and checks the filter again in the commit that acts. With `confirm`,
the call begins before it counts. A cancel that filters by `state`, `waiting` or `error` also leaves
out the tasks that have started or ended an attempt since it began. A task's reason to wait can
change without either, and is judged as it is at the moment of the cancel.
"""

import math
import re

from msgspec.structs import replace

from sluicegate.errors import OutcomeUnknown, Unavailable
from sluicegate.models import machine
from sluicegate.models.filters import BulkAction, Filter
from sluicegate.models.names import invalid
from sluicegate.models.protocol import BULK_CURSOR, PAGE_CURSOR, BulkOutcome, Count
from sluicegate.ownership.committer import Committer
from sluicegate.ownership.endings import log_expired
from sluicegate.ownership.upkeep import TASKS_PER_PRUNE
from sluicegate.ownership.watchers import Watchers
from sluicegate.store.commands import Acted, Advance, Bulk, Command, Prune, R
from sluicegate.store.interface import Store
from sluicegate.store.search import MOST_CANDIDATES, Search, SeqRange

TASKS_PER_BATCH = 320  # A submit may wait behind two batches.
SECONDS_PER_PART = 1.0


class BulkCalls:
    """A method that runs out of time returns a cursor, from which the next call goes on."""

    def __init__(self, store: Store, committer: Committer, watchers: Watchers) -> None:
        self._store = store
        self._committer = committer
        self._watchers = watchers

    async def count(
        self, filter: Filter, cursor: str | None = None, seconds: float = math.inf
    ) -> Count:
        span = SeqRange(0, read_page_cursor(cursor))
        if cursor is None and filter == Filter(state=filter.state, kind=filter.kind):
            fitting = (
                tasks
                for kind, state, tasks in (await self._store.summary()).counts
                if filter.kind in (None, kind) and filter.state in (None, state)
            )
            return Count(sum(fitting), None)
        filter = await with_own_ids(self._store, filter)
        search = self._store.search(filter, machine.current.monotonic() + seconds)
        count, span = await _count(search, await search.narrow(span))
        return Count(count, None if span.is_empty else str(span.before))

    async def act(
        self,
        action: BulkAction,
        filter: Filter,
        dry_run: bool = False,
        cursor: str | None = None,
    ) -> BulkOutcome:
        check_bulk_filter(action, filter)
        deadline = machine.current.monotonic() + SECONDS_PER_PART
        began, span = await self._begin(cursor)
        filter = await with_own_ids(self._store, filter)
        search = self._store.search(replace(filter, action=action, began=began), deadline)
        span = await search.narrow(span)
        first_cursor = _cursor(began, span)
        if dry_run:
            count, span = await _count(search, span)
            is_done = span.is_empty
        else:
            count, span, is_done = await self._act(search, span)
        return BulkOutcome(count, None if is_done else _cursor(began, span), first_cursor)

    async def _begin(self, cursor: str | None) -> tuple[int, SeqRange]:
        if cursor is None:
            # `Advance` takes in the tasks that callers' own transactions have just committed.
            receipt = await self._store.commit([Advance(expected=self._committer.clock.expected())])
            log_expired(receipt.results[0])
            self._committer.wake()
            return receipt.now, SeqRange()
        if not (found := re.fullmatch(BULK_CURSOR, cursor)):
            raise invalid("cursor", "must be the next_cursor or first_cursor of an earlier answer")
        began, after, before = map(int, found.groups())
        return began, SeqRange(after, before)

    async def _act(self, search: Search, span: SeqRange) -> tuple[int, SeqRange, bool]:
        count, action = 0, search.filter.action
        # A retry starts with the oldest, so that each key's tasks keep their order. A cancel starts
        # with the newest, so that it never frees a key for a task that it is about to cancel.
        find = search.oldest if action == "retry" else search.newest
        prune = Prune(TASKS_PER_PRUNE, self._committer.clock.expected())
        try:
            while True:
                if action == "delete" and await self._commit(prune) > 0:
                    pass  # The children of the last batch go before any more roots do.
                elif span.is_empty:
                    return count, span, True
                else:
                    seqs, span = await find(span, TASKS_PER_BATCH)
                    acted = await self._commit(Bulk(search.filter, seqs)) if seqs else Acted(0)
                    count += acted.tasks
                    if acted.stopped_at and action == "retry":
                        span = SeqRange(acted.stopped_at - 1, span.before)
                    elif acted.stopped_at:
                        span = SeqRange(span.after, acted.stopped_at + 1)
                if search.is_late:
                    return count, span, False
        except Unavailable as fault:
            # Plain `Unavailable` would say that nothing was written.
            raise (OutcomeUnknown(str(fault)) if count else fault) from None

    async def _commit(self, command: Command[R]) -> R:
        try:
            result: R = (await self._store.commit([command])).results[0]
            return result
        finally:  # The commit may have been made even if its answer was lost.
            self._committer.wake_to_unwind()
            self._watchers.anything_changed()


def check_bulk_filter(action: BulkAction, filter: Filter) -> None:
    if filter == Filter():
        raise invalid("filters", f"give at least one, or ids; {action}_many never takes all")
    if filter.parent:
        raise invalid("parent", "matches only children, and a bulk call acts only on roots")


async def with_own_ids(store: Store, filter: Filter) -> Filter:
    """The filter, with each alias replaced by the id of the task that it stands for."""
    if filter.parent:
        [parent] = await store.own_ids([filter.parent])
        filter = replace(filter, parent=parent)
    return replace(filter, ids=await store.own_ids(filter.ids)) if filter.ids else filter


def read_page_cursor(cursor: str | None) -> int:
    if cursor is None:
        return SeqRange().before
    if not re.fullmatch(PAGE_CURSOR, cursor):
        raise invalid("cursor", "must be the next_cursor of an earlier page")
    return int(cursor)


def _cursor(began: int, span: SeqRange) -> str:
    return f"{began}.{span.after}.{span.before}"


async def _count(search: Search, span: SeqRange) -> tuple[int, SeqRange]:
    count = 0
    while not span.is_empty:
        seqs, span = await search.newest(span, 10 * MOST_CANDIDATES)
        count += len(seqs)
        if search.is_late:
            break
    return count, span
