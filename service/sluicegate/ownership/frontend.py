"""What a node and a connection have in common: a store, and the parts that answer callers."""

import asyncio
import contextvars
import logging
import os
from collections.abc import Callable, Coroutine
from functools import partial

from sluicegate.errors import Unavailable
from sluicegate.handlers.catalog import Catalog
from sluicegate.models import machine
from sluicegate.models.names import new_id
from sluicegate.models.settings import Settings
from sluicegate.ownership.admission import Admission
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.ownership.endings import log_expired
from sluicegate.ownership.grants import Grants
from sluicegate.ownership.operations import Operations
from sluicegate.ownership.schedules import Schedules
from sluicegate.ownership.steady_clock import SteadyClock
from sluicegate.ownership.upkeep import Totals
from sluicegate.ownership.watchers import Watchers
from sluicegate.store import create_store
from sluicegate.store.address import anchored, sqlite_path
from sluicegate.store.commands import Admit, Advance, Advanced
from sluicegate.store.sqlite.default import claim_default

log = logging.getLogger("sluicegate")

_NOT_THE_APPS = ("sluicegate", "functools")  # Any app may have our handlers, or a `partial`.


class Frontend:
    """Submits, reads and steers tasks, on the event loop that made it. `Node` adds the rest."""

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        on_news: Callable[[], None] | None = None,
        *,
        may_create: bool = False,
    ) -> None:
        """`on_news` is called when another process may have written to the store."""
        self.loop = asyncio.get_running_loop()
        self.process = os.getpid()
        self.settings = settings
        address = find_store(settings, catalog, may_create=may_create)
        store = self.store = (settings.store_factory or create_store)(
            address, new_id(), on_news, settings.clock, settings.schema
        )
        committer = self.committer = Committer(store, SteadyClock(settings))
        self.totals = Totals(committer)
        self.watchers = Watchers(store)
        self.grants = Grants(store, settings.clock)
        admission = partial(Admission, store, committer, self.watchers, settings, catalog.same_work)
        self.admission, self.backfills = admission(), admission(leaves_half=True)
        self._schedules = Schedules(store, committer, settings, catalog)
        self.operations = Operations(
            store,
            committer,
            self.admission,
            self.backfills,
            self.watchers,
            self._schedules,
            catalog,
            settings,
        )
        self._loops: list[asyncio.Task[None]] = []
        self.stopping = asyncio.Event()
        self.has_started = False
        self.has_failed = False

    @property
    def not_ready_because(self) -> str | None:
        fault = self.committer.fault
        return self.operations.closed_because or (str(fault) if fault else None)

    async def poll(self, until_idle: bool) -> float | None:
        """Commits what is pending. Returns the seconds until a task here is due, if one will be."""
        await self.committer.flush()
        return None

    def begin_stop(self) -> None:
        self._stop_taking_work("the service is stopping")

    async def drained(self) -> None:
        """Returns once no task runs here."""

    def _start_answering(self) -> None:
        self.has_started = True
        self._supervise(self._commit(), self.store.raise_when_lost())
        self._supervise(
            self.watchers.refresh(), self.watchers.sweep(), self.watchers.replies.refresh()
        )

    def _advance(self, commit: Commit) -> None:
        clock = self.committer.clock
        commit.succeeded.append(partial(clock.note, machine.current.uptime()))
        # A lone `Admit` may need no lock. Whoever claims the task advances first.
        is_only_a_submit = commit.has_only(Admit) and not self.committer.must_unwind
        if not (commit.is_probe or commit.is_for_journals or is_only_a_submit):
            self.committer.must_unwind = False
            commit.add(Advance(expected=clock.expected()), self._advanced)

    def _advanced(self, advanced: Advanced, _: int) -> None:
        log_expired(advanced)
        if advanced.unwound or advanced.expired:
            self.watchers.anything_changed()
            self.committer.wake_to_unwind()

    async def _commit(self) -> None:
        try:
            await self.committer.run()
        finally:
            self.admission.close()
            self.backfills.close()

    def _supervise(self, *loops: Coroutine[None, None, None]) -> None:
        """Runs loops until `_end_loops`. If one of them raises, the frontend fails."""
        for each in loops:
            # The context is fresh, so that nothing is inherited from whoever started the service.
            task = self.loop.create_task(each, name="sluicegate", context=contextvars.Context())
            task.add_done_callback(self._on_loop_ended)
            self._loops.append(task)

    def _on_loop_ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            reason = "a part of the service failed; it needs a restart"
            if isinstance(error, Unavailable):
                reason = str(error)
            log.critical("%s", reason, exc_info=error)
            self._fail(reason)

    def _fail(self, reason: str) -> None:
        self.has_failed = True
        self._stop_taking_work(reason)

    def _stop_taking_work(self, reason: str) -> None:
        self.operations.closed_because = self.operations.closed_because or reason
        self.stopping.set()
        self.watchers.begin_drain()

    async def _end_loops(self) -> None:
        for task in self._loops:
            task.cancel()
        await asyncio.wait(self._loops)


def find_store(settings: Settings, catalog: Catalog, *, may_create: bool) -> str:
    """The address to open. Raises `StoreError` if the default is missing, or is another app's."""
    address = anchored(settings.store, settings.folder)
    if settings.has_default_store:
        functions = (each.signature.function for each in catalog.handlers.values())
        modules = {getattr(each, "__module__", None) for each in functions}
        own = {each for each in modules if each and each.split(".")[0] not in _NOT_THE_APPS}
        claim_default(sqlite_path(address), own, may_create=may_create)
    return address
