"""One start of a service: how its parts are wired together, and how it stops."""

import asyncio
import contextvars
import logging
import os
from collections.abc import Coroutine, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sluicegate.durable.branches import following_handlers
from sluicegate.errors import StoreError, Unavailable
from sluicegate.execution.host import withhold_from_forks
from sluicegate.execution.processes.origin import Describe
from sluicegate.execution.stalls import StallWatch
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.versions import source_digest
from sluicegate.models import machine
from sluicegate.models.names import new_id
from sluicegate.models.settings import Settings
from sluicegate.ownership.admission import Admission
from sluicegate.ownership.announcements import Announcements
from sluicegate.ownership.committer import Committer
from sluicegate.ownership.dispatch import Dispatcher
from sluicegate.ownership.finding import find_store
from sluicegate.ownership.journal import Journals
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.operations import Operations
from sluicegate.ownership.outcomes import Outcomes
from sluicegate.ownership.pruner import Pruner
from sluicegate.ownership.rollups import RollupKeeper
from sluicegate.ownership.schedules import Schedules
from sluicegate.ownership.steering import Steering
from sluicegate.ownership.totals import Totals
from sluicegate.ownership.watchers import Watchers
from sluicegate.schedules.schedule import Schedule
from sluicegate.schedules.scheduler import Scheduler
from sluicegate.store import create_store, is_postgres
from sluicegate.store.commands import Renewed

log = logging.getLogger("sluicegate")

HINT_INTERVAL = 0.01
STORE_PATIENCE = 2.0  # This is how long a shutdown waits for the store.


class Node:
    is_member = True  # It has a lease, so other nodes know of it and send it news.

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        state: Any,
        describe: Describe | None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.process = os.getpid()
        self.settings = settings
        handlers = catalog.handlers
        self._hinted = asyncio.Event()
        self._expects_staged_task = False
        address = find_store(settings, catalog, may_create=settings.concurrency > 0)
        store = self.store = (settings.store_factory or create_store)(
            address,
            new_id(),
            self._hinted.set if self.is_member else None,
            settings.clock,
            settings.schema,
        )
        # Another process may be in another folder, so a file is given by its whole path.
        self.settings_elsewhere = (
            settings if is_postgres(settings.store) else replace(settings, store=store.description)
        )
        self._outcomes = Outcomes(store, catalog.hooks.ended, state)
        committer = self.committer = Committer(store)
        self.totals = Totals(committer)
        self.watchers = Watchers(store)
        self.lease = Lease(settings, catalog, store, committer, self._renewed)
        self.admission = Admission(store, committer, self.watchers, settings, catalog.same_work)
        self.operations = Operations(
            store, committer, self.admission, self.watchers, self._outcomes, catalog
        )
        self.schedules = Schedules(store, committer, self.operations, settings, catalog.for_run)
        self.scheduler = Scheduler(self.schedules, store, committer)
        self.steering = Steering(store, committer, catalog, self.watchers)
        versions = {
            kind: settings.version or source_digest(handler.signature.function)
            for kind, handler in handlers.items()
        }
        self._journals = Journals(
            store,
            committer,
            self.lease,
            catalog,
            self.watchers,
            self.scheduler.now,
            versions,
            {},
        )
        self.dispatcher = Dispatcher(
            handlers,
            settings,
            state,
            store.presence,
            committer,
            self.lease,
            self._journals,
            self.totals.count_attempt,
            self._outcomes,
            None if describe is None else partial(describe, self.settings_elsewhere),
        )
        self._pruner = Pruner(store)
        self._announcements = Announcements(catalog.hooks.done, committer, state)
        committer.parts += [
            part.add_to
            for part in (self.lease, self.dispatcher, self.admission, self.scheduler, self._pruner)
        ]
        committer.parts += RollupKeeper(self.lease, self.totals).add_to, self.totals.add_to
        committer.parts.append(self._announcements.add_to)
        self._stalls = StallWatch(handlers, self.dispatcher.idle.is_set)
        self._guards = ExitStack()
        self._loops: list[asyncio.Task[None]] = []
        self._draining: asyncio.Task[None] | None = None
        self._hurried = asyncio.Event()
        self.stopping = asyncio.Event()
        self.has_started = False
        self.has_failed = False

    @property
    def not_ready_because(self) -> str | None:
        fault = self.committer.fault
        return self.operations.closed_because or (str(fault) if fault else None)

    async def start(self, schedules: Sequence[Schedule]) -> None:
        await self.store.open()
        self.has_started = True  # This comes before the first claim, as its handler may submit.
        self._guards.enter_context(following_handlers(self.loop))
        if machine.current.is_real:
            self._guards.enter_context(withhold_from_forks(self.loop))
            self._stalls.start()
        self._supervise(self._commit(), self._follow_hints(), self._pruner.run())
        self._supervise(self.watchers.refresh(), self.watchers.sweep(), self._outcomes.run())
        self._supervise(self.store.raise_when_lost())
        self._supervise(self.lease.keep_beating(lambda: self.dispatcher.interrupt_all("lost")))
        try:
            await self.committer.flush()
            await self.scheduler.declare(schedules)
        except BaseException as error:
            await self._close()
            if isinstance(error, Unavailable):
                raise StoreError(f"cannot use {self.store.description}: {error}") from None
            raise
        if self.settings.schedules:
            self._supervise(self.scheduler.run())

    async def poll(self) -> int:
        """Renews the lease and starts whatever can start. Returns the store's time."""
        self.lease.renew_early()
        return await self.committer.flush()

    def begin_stop(self) -> None:
        """Stops accepting and claiming, and starts to drain. Asking again hurries the drain."""
        if self._draining:
            self._hurried.set()
            return
        self._stop_taking_work("the service is stopping")
        self._draining = self.loop.create_task(self._drain(), name="sluicegate-drain")

    async def drained(self) -> None:
        if self._draining is None:
            self.begin_stop()
        assert self._draining is not None
        try:
            await asyncio.shield(self._draining)
        except asyncio.CancelledError:
            self._hurried.set()  # Whoever waits is in a hurry, but cleanup still has to run.
            await self._draining
            raise

    async def stop(self) -> None:
        try:
            try:
                await self.drained()
                await asyncio.gather(self._outcomes.finish(), self._announcements.finish())
            finally:
                await self._leave()
        finally:
            await self._close()

    def expect_staged_task(self) -> None:
        """A caller's transaction tells no one when it commits, so this looks a few times."""
        for step in range(7):
            self.loop.call_later(0.01 * 2**step, self._look_for_staged_tasks)

    def _look_for_staged_tasks(self) -> None:
        self._expects_staged_task = True
        self._hinted.set()

    def _renewed(self, result: Renewed, _: int) -> None:
        self.scheduler.note_heartbeat(result)
        for crash in result.crashes:
            self._outcomes.recovered(crash)
        if result.should_prune:
            self._pruner.wake()
        self.watchers.anything_changed()

    async def _commit(self) -> None:
        try:
            await self.committer.run()
        finally:
            self.admission.close()

    async def _follow_hints(self) -> None:
        """When another node has written, this one commits only if it has something to do."""
        dispatcher = self.dispatcher
        while True:
            await self._hinted.wait()
            self._hinted.clear()
            self.watchers.anything_changed()
            if self._journals.following:  # What a handler waits for may have come.
                self.committer.wake()
            elif self.settings.concurrency or self._expects_staged_task:
                self._expects_staged_task = False
                with suppress(Unavailable):  # The next heartbeat finds the same.
                    has_work, due_at = await self.store.peek(*dispatcher.free_slots([]))
                    if has_work:
                        self.committer.wake()
                    # A commit since the peek may know of an earlier time, and then that one wins.
                    elif due_at is not None and due_at <= (dispatcher.due_at or due_at):
                        dispatcher.wake_at(due_at, self.scheduler.now())
            await asyncio.sleep(HINT_INTERVAL)

    def _supervise(self, *loops: Coroutine[None, None, None]) -> None:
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
            self.has_failed = True
            self._stop_taking_work(reason)
            self.dispatcher.interrupt_all("lost")

    def _stop_taking_work(self, reason: str) -> None:
        self.operations.closed_because = self.operations.closed_because or reason
        self.stopping.set()
        self.scheduler.stop()
        self.dispatcher.stop_claiming()
        self.watchers.release()

    async def _drain(self) -> None:
        dispatcher, settings = self.dispatcher, self.settings
        if running := len(dispatcher):
            # As a warning, it tells even a host with no logging set up why it has not exited.
            log.warning("stopping: up to %g s for tasks to finish (%d)", settings.grace, running)
        await self._wait_until_idle(0 if self.has_failed else settings.grace)
        dispatcher.interrupt_all("shutdown")
        await self._wait_until_idle(settings.kill_after + 1)

        outcomes = dispatcher.outcomes
        returned = outcomes["shutdown"] + outcomes["lost"] + outcomes[None]
        level = logging.WARNING if running else logging.INFO
        log.log(level, "stopped: %d drained, %d given back", outcomes.total() - returned, returned)

    async def _wait_until_idle(self, seconds: float) -> None:
        waits = [asyncio.create_task(each.wait()) for each in (self.dispatcher.idle, self._hurried)]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._hurried.clear()
            for wait in waits:
                wait.cancel()

    async def _leave(self) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(STORE_PATIENCE):
                await self.poll()  # A last heartbeat finds any claim whose answer was lost.
                await self.totals.flush()
                await self.committer.flush()
                # A handler that still runs keeps its claim: handing it on would run the task twice.
                self.lease.is_leaving = not self.dispatcher
                await self.committer.flush()
        if unsettled := self.dispatcher.claimed_ids():
            log.error("left for crash recovery, still running or not stored: %r", unsettled)

    async def _close(self) -> None:
        self._stalls.stop()
        self._guards.close()
        for task in self._loops:
            task.cancel()
        await asyncio.wait(self._loops)
        self.dispatcher.close()
        self._announcements.close()
        await self.store.close(handlers_remain=self.dispatcher.has_running_handlers)
