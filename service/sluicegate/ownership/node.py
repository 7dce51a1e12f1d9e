"""A running service: how its parts are wired together, and how it starts and stops."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sluicegate.durable.branches import following_handlers
from sluicegate.errors import StoreError, Unavailable
from sluicegate.execution.processes.origin import Describe
from sluicegate.execution.stalls import StallWatch
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.versions import source_digest
from sluicegate.models import machine
from sluicegate.models.settings import Settings
from sluicegate.models.time import to_seconds
from sluicegate.ownership.committer import Commit
from sluicegate.ownership.dispatch import Dispatcher
from sluicegate.ownership.endings import log_crash
from sluicegate.ownership.frontend import Frontend
from sluicegate.ownership.hook_calls import DoneHooks, EndedHooks
from sluicegate.ownership.journal import Journals
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.quotas import QuotaKeeper
from sluicegate.ownership.upkeep import Pruner, RollupKeeper
from sluicegate.runtime.server_sockets import withhold_from_forks
from sluicegate.schedules.schedule import Schedule
from sluicegate.schedules.scheduler import Scheduler
from sluicegate.store.address import is_postgres
from sluicegate.store.commands import Renewed, Withdraw

log = logging.getLogger("sluicegate")

HINT_INTERVAL = 0.01
STORE_PATIENCE = 2.0  # How long a shutdown waits for the store.


class Node(Frontend):
    """A frontend that also holds a lease, runs tasks and ticks schedules."""

    def __init__(
        self, settings: Settings, catalog: Catalog, state: Any, describe: Describe
    ) -> None:
        self._hinted = asyncio.Event()
        super().__init__(settings, catalog, self._hinted.set, may_create=settings.concurrency > 0)
        store, committer, handlers = self.store, self.committer, catalog.handlers
        self._expects_staged_task = False
        # Another process may be in another folder, so a file is given by its whole path.
        self.settings_elsewhere = (
            settings if is_postgres(settings.store) else replace(settings, store=store.description)
        )
        self._ended_hooks = EndedHooks(store, catalog.hooks.ended, state)
        self.scheduler = Scheduler(store, self._schedules)
        self._schedules.on_change = self.scheduler.wake
        versions = {
            kind: settings.version or source_digest(handler.signature.function)
            for kind, handler in handlers.items()
        }
        self.lease = Lease(settings, catalog, versions, store, committer, self._renewed)
        self._journals = Journals(
            store,
            committer,
            self.lease,
            catalog,
            self.watchers,
            self.scheduler.now,
            versions,
            settings.is_under_test,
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
            self._ended_hooks,
            partial(describe, self.settings_elsewhere),
        )
        self._pruner = Pruner(store, committer.clock)
        self._done_hooks = DoneHooks(catalog.hooks.done, committer, state)
        # The dispatcher follows admission, as a new task may overtake those claimed ahead.
        committer.parts += self.lease, self.admission, self.backfills, self.dispatcher
        committer.parts += self, self._pruner
        committer.between_pieces = self.lease.add_if_overdue
        self._quotas = QuotaKeeper(catalog.quotas, self.lease, committer)
        if catalog.quotas:
            committer.parts.append(self._quotas)
        committer.parts += RollupKeeper(self.lease, self.totals), self.totals, self._done_hooks
        self._stalls = StallWatch(handlers, self.dispatcher.idle.is_set)
        self._guards = ExitStack()
        self._draining: asyncio.Task[None] | None = None
        self._hurried = asyncio.Event()

    async def start(self, schedules: Sequence[Schedule]) -> None:
        await self.store.open()
        self._start_answering()  # Before the first claim, as its handler may submit.
        self._guards.enter_context(following_handlers(self.loop))
        if machine.current.is_real:
            self._guards.enter_context(withhold_from_forks(self.loop))
            self._stalls.start()
        self._supervise(self._follow_hints(), self._pruner.run(), self._ended_hooks.run())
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

    def add_to(self, commit: Commit) -> None:
        self._advance(commit)
        commit.succeeded.append(self.scheduler.note_time)
        if self.stopping.is_set() and self.scheduler.declared:
            commit.add(Withdraw())  # A long drain must not hold up the next version's schedules.

    async def poll(self, until_idle: bool) -> float | None:
        now = await self._heartbeat()
        while until_idle and not (self.dispatcher.is_at_rest and self._done_hooks.is_caught_up):
            await self.dispatcher.until_at_rest()
            await self._done_hooks.until_idle()
            now = await self._heartbeat()
        times = [
            each for each in (self.dispatcher.next_due_at, self._quotas.due_at) if each is not None
        ]
        return to_seconds(max(min(times) - now, 0)) if times else None

    def begin_stop(self) -> None:
        """Stops accepting and claiming, and starts to drain. Asking again hurries the drain."""
        if self._draining:
            self._hurried.set()
            return
        super().begin_stop()
        self._draining = self.loop.create_task(self._drain(), name="sluicegate-drain")

    async def drained(self) -> None:
        if self._draining is None:
            self.begin_stop()
        assert self._draining is not None
        try:
            await asyncio.shield(self._draining)
        except asyncio.CancelledError:
            self._hurried.set()  # A cancel shortens the drain, but cleanup still has to run.
            await self._draining
            raise

    async def stop(self) -> None:
        try:
            try:
                await self.drained()
                await asyncio.gather(self._ended_hooks.finish(), self._done_hooks.finish())
            finally:
                await self._leave()
        finally:
            await self._close()

    def expect_staged_task(self) -> None:
        """Looks a few times for a task in a caller's transaction, whose commit sends no news."""
        for step in range(7):
            self.loop.call_later(0.01 * 2**step, self._look_for_staged_tasks)

    async def _heartbeat(self) -> int:
        """Renews the lease and starts whatever can start. Returns the store's time."""
        self.lease.renew_early()
        return await self.committer.flush()

    def _look_for_staged_tasks(self) -> None:
        self._expects_staged_task = True
        self._hinted.set()

    def _renewed(self, result: Renewed, _: int) -> None:
        self.scheduler.note_heartbeat(result)
        for crash in result.crashes:
            log_crash(crash)
            self._ended_hooks.recovered(crash)
        if result.should_prune:
            self._pruner.wake()
        self.watchers.anything_changed()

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

    def _fail(self, reason: str) -> None:
        super()._fail(reason)
        self.dispatcher.interrupt_all("lost")

    def _stop_taking_work(self, reason: str) -> None:
        super()._stop_taking_work(reason)
        self.scheduler.stop()
        self.dispatcher.stop_claiming()
        if self.scheduler.declared:
            self.committer.wake()

    async def _drain(self) -> None:
        dispatcher, settings = self.dispatcher, self.settings
        if running := len(dispatcher):
            # A warning shows even with no logging set up, and explains the slow exit.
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
                await self._heartbeat()  # A last heartbeat finds any claim whose answer was lost.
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
        await self._end_loops()
        self.dispatcher.close()
        self._quotas.close()
        self._done_hooks.close()
        await self.store.close(handlers_remain=self.dispatcher.has_running_handlers)
