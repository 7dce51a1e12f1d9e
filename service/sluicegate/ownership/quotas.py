"""A node's part in quotas. The store keeps their counts and lines: see `rules/_quotas.sql`."""

import asyncio
import logging
from collections.abc import Awaitable, Coroutine, Mapping
from contextlib import suppress
from typing import Any, Protocol

from sluicegate.durable.journal import Journal, Usage
from sluicegate.errors import InvalidCall
from sluicegate.models.quotas import Quota
from sluicegate.models.time import to_micros, to_seconds
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.watchers import Watchers
from sluicegate.store import commands
from sluicegate.store.commands import ClaimedTask, DeclaredQuota, EndedStep, Offer, StartingStep

log = logging.getLogger("sluicegate")


class QuotaKeeper:
    """Adds an `Offer` to each commit that may claim, and asks for one when time frees a quota."""

    def __init__(self, declared: Mapping[str, Quota], lease: Lease, committer: Committer) -> None:
        self._undeclared = [*map(_as_declared, declared.values())]
        self._lease = lease
        self._committer = committer
        self._timer: asyncio.TimerHandle | None = None
        self.due_at: int | None = None

    def add_to(self, commit: Commit) -> None:
        if commit.commands(commands.Advance):
            commit.add(Offer(self._undeclared, sweeps=self._lease.is_due), self._offered)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _offered(self, due_at: int | None, now: int) -> None:
        self._undeclared, self.due_at = [], due_at
        self.close()
        if due_at is not None:
            seconds = to_seconds(max(due_at - now, 0))
            self._timer = asyncio.get_running_loop().call_later(seconds, self._committer.wake)


class _StoredJournal(Journal, Protocol):
    """What quotas need of `ownership.journal.StoredJournal`, which imports this module."""

    task: ClaimedTask

    async def request(self, command: Any, item: object, size: int) -> Any: ...

    def in_background(self, work: Coroutine[Any, Any, bool]) -> asyncio.Task[bool]: ...


class StoredQuotas:
    """See `durable.journal.Quotas`. A step's writes go one after another, so none overtakes."""

    def __init__(
        self, journal: _StoredJournal, declared: Mapping[str, Quota], watchers: Watchers
    ) -> None:
        self._journal = journal
        self._declared = declared
        self._watchers = watchers
        self._latest: dict[str, asyncio.Task[bool]] = {}  # Each gives whether its step has slots.

    def acquire(self, step: str, uses: dict[str, int]) -> Awaitable[bool]:
        for quota in uses:
            if quota not in self._declared:
                raise InvalidCall(f"the step {step!r} cannot run: {self._undeclared(quota)}")
        return asyncio.shield(self._then(step, self._acquire(self._latest.get(step), step, uses)))

    def free(self, step: str, usage: Usage, *, gives_up: bool = False) -> None:
        for quota in usage.holds.keys() - self._declared.keys():
            log.error("Retry(quota=) holds nothing: %s", self._undeclared(quota))
        self._then(step, self._free(self._latest.get(step), step, usage, gives_up))

    def _then(self, step: str, write: Coroutine[Any, Any, bool]) -> asyncio.Task[bool]:
        task = self._latest[step] = self._journal.in_background(write)
        return task

    async def _acquire(
        self, earlier: asyncio.Task[bool] | None, step: str, uses: dict[str, int]
    ) -> bool:
        await _has_slots(earlier)
        journal, task, line = self._journal, self._journal.task, " ".join(sorted(uses))
        starting = StartingStep(task.seq, task.claim, step, line, uses, journal.version)
        match await journal.request(commands.Acquire, starting, 0):
            case "started":
                return True
            case quota, most:
                raise InvalidCall(
                    f"the step {step!r} needs {uses[quota]:,} of the quota {quota!r}, whose rate"
                    f" allows {most:,} in a whole period: raise the rate, or split the work"
                )
        self._watchers.changed([task.id])
        await journal.refresh()
        return False

    async def _free(
        self, earlier: asyncio.Task[bool] | None, step: str, usage: Usage, gives_up: bool
    ) -> bool:
        journal, has_slots = self._journal, await _has_slots(earlier)
        if earlier and gives_up and not has_slots:
            journal.write((step, 0), "delay", action="give_up")
        holds = {name: to_micros(s) for name, s in usage.holds.items() if name in self._declared}
        if has_slots or gives_up or holds:
            ended = EndedStep(journal.task.seq, journal.task.claim, step, usage.used, holds)
            await journal.request(commands.Free, ended, 0)
        return False

    def _undeclared(self, quota: str) -> str:
        return (
            f"no quota is named {quota!r}; declare it with service.quota({quota!r}, ...)."
            f" The quotas are: {', '.join(self._declared) or '(none)'}"
        )


async def _has_slots(write: asyncio.Task[bool] | None) -> bool:
    with suppress(InvalidCall):
        return write is not None and await write
    return False


def _as_declared(quota: Quota) -> DeclaredQuota:
    units, period = (quota.rate[0], to_micros(quota.rate[1])) if quota.rate else (None, None)
    return DeclaredQuota(quota.name, quota.limit, units, period)
