"""One start of a service: its parts, its heartbeat, and how it stops."""

import asyncio
import contextvars
import logging
import os
import socket
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any

from sluicegate._handlers import Handler
from sluicegate._ids import new_id
from sluicegate._settings import Settings
from sluicegate._time import to_micros
from sluicegate.errors import StoreError, Unavailable
from sluicegate.ownership.committer import Committer
from sluicegate.ownership.desk import Desk
from sluicegate.ownership.processes import ProcessPool
from sluicegate.ownership.registry import AttemptObserver, TaskRegistry
from sluicegate.ownership.scheduler import Schedule, Scheduler
from sluicegate.ownership.stalls import StallWatch
from sluicegate.ownership.watchers import Watchers
from sluicegate.store.interface import PRUNE_BATCH, Batch, Heartbeat, Offer, Receipt, Store

log = logging.getLogger("sluicegate")

BEATS_PER_TIMEOUT = 12
BEATS_AFTER_A_STALL = 3
HINT_INTERVAL = 0.01
STORE_PATIENCE = 2.0  # at shutdown

StoreFactory = Callable[[str, str, Callable[[], None]], Store]


class Node:
    def __init__(
        self,
        settings: Settings,
        handlers: Mapping[str, Handler],
        state: Any,
        on_attempt: AttemptObserver,
        create_store: StoreFactory,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.settings = settings
        self._hinted = asyncio.Event()
        self.store = create_store(settings.store, new_id(), self._hinted.set)
        self.committer = Committer(self.store, settings.capacity, self._prepare, self._committed)
        self._processes = ProcessPool(settings.kill_after, self.store.presence)
        self.registry = TaskRegistry(
            handlers, settings, self.committer, self._processes, state, on_attempt
        )
        self.watchers = Watchers(self.store)
        self.desk = Desk(self.store, self.committer, self.watchers, settings.capacity)
        self.scheduler = Scheduler(self.desk, self.store)
        self._stalls = StallWatch(handlers, self.registry.idle.is_set)
        self._heartbeat = Heartbeat(
            f"{socket.gethostname()}:{os.getpid()}",
            settings.concurrency,
            to_micros(settings.node_timeout),
            [_offer(handler) for handler in handlers.values() if settings.concurrency],
        )
        self._beat = 0
        self._renewed_at_beat = -1
        self._sent_at = (0, 0.0)  # the beat and the time of the heartbeat in flight
        self._has_backlog_to_prune = False
        self._is_leaving = False
        self._parts: list[asyncio.Task[None]] = []
        self._draining: asyncio.Task[None] | None = None
        self._hurried = asyncio.Event()
        self.stopping = asyncio.Event()
        self.has_started = False
        self.has_failed = False

    @property
    def not_ready_because(self) -> str | None:
        fault = self.committer.fault
        return self.desk.closed_because or (str(fault) if fault else None)

    async def start(self, schedules: Sequence[Schedule]) -> None:
        await self.store.open()
        self.has_started = True  # before the first claim, as its handler may submit
        self._stalls.start()
        self._supervise(self.committer.run(), self.watchers.refresh(), self.watchers.sweep())
        self._supervise(self._keep_beating(), self._follow_hints(), *self.registry.workers())
        try:
            receipt = await self.committer.write()
        except BaseException as error:
            await self._close()
            if isinstance(error, Unavailable):
                raise StoreError(f"cannot use {self.store.description}: {error}") from None
            raise
        self._supervise(*self.scheduler.start(schedules, receipt.now))

    def begin_stop(self) -> None:
        """Stop accepting and claiming, and start to drain. Asking again hurries the drain."""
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
            self._hurried.set()  # whoever waits is in a hurry, but cleanup still has to run
            await self._draining
            raise

    async def stop(self) -> None:
        try:
            try:
                await self.drained()
            finally:
                await self._leave()
        finally:
            await self._close()

    def renew_early(self) -> None:
        """Puts a heartbeat in the next batch."""
        self._beat += 1

    def expect_staged_task(self) -> None:
        """A caller's transaction tells no one when it commits, so look a few times."""
        for step in range(7):
            self.loop.call_later(0.01 * 2**step, self._hinted.set)

    def _prepare(self, batch: Batch) -> None:
        self.registry.prepare(batch)
        batch.leaving = self._is_leaving
        if self._renewed_at_beat < self._beat or self.committer.fault:
            batch.heartbeat = self._heartbeat
            self._sent_at = (self._beat, self.loop.time())
        if (batch.heartbeat or self._has_backlog_to_prune) and not self.committer.fault:
            batch.retention = to_micros(self.settings.retention)

    def _committed(self, batch: Batch, receipt: Receipt) -> None:
        if batch.heartbeat:
            self._renewed_at_beat, sent_at = self._sent_at
            # The other half is for cleanup, before other nodes may take the tasks.
            self.registry.lease_ends = sent_at + self.settings.node_timeout / 2
            self.watchers.anything_changed()
            if batch.retention is None:  # a probe, which claimed nothing
                self.committer.wake()
        if receipt.recovered:
            log.warning("tasks recovered from a node that died: %d", receipt.recovered)
        self._has_backlog_to_prune = receipt.pruned == PRUNE_BATCH
        if self._has_backlog_to_prune:
            self.committer.wake()
        changed = self.registry.committed(batch, receipt)
        self.watchers.changed([*changed, *batch.cancels, *batch.retries])
        self.scheduler.set_time(receipt.now)

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(self.settings.node_timeout / BEATS_PER_TIMEOUT)
            self._beat += 1
            self.committer.wake()
            # After a stall the tasks may still be ours, so the store is asked before work is lost.
            has_asked = self._beat - self._renewed_at_beat >= BEATS_AFTER_A_STALL
            if has_asked and self.loop.time() > self.registry.lease_ends:
                self.registry.interrupt_all("lost")

    async def _follow_hints(self) -> None:
        while True:
            await self._hinted.wait()
            self._hinted.clear()
            self.committer.wake()
            self.watchers.anything_changed()
            await asyncio.sleep(HINT_INTERVAL)

    def _supervise(self, *parts: Coroutine[None, None, None]) -> None:
        for part in parts:
            # A fresh context, so that nothing is inherited from whoever started the service.
            task = self.loop.create_task(part, name="sluicegate", context=contextvars.Context())
            task.add_done_callback(self._on_part_ended)
            self._parts.append(task)

    def _on_part_ended(self, part: asyncio.Task[None]) -> None:
        if not part.cancelled() and (error := part.exception()):
            log.critical("a part of the service failed; it needs a restart", exc_info=error)
            self.has_failed = True
            self._stop_taking_work("a part of the service failed; it needs a restart")
            self.registry.interrupt_all("lost")

    def _stop_taking_work(self, reason: str) -> None:
        self.desk.closed_because = self.desk.closed_because or reason
        self.stopping.set()
        self.scheduler.stop()
        self.registry.stop_claiming()
        self.watchers.release()

    async def _drain(self) -> None:
        registry, settings = self.registry, self.settings
        before = registry.endings.copy()
        if running := len(registry):
            # A warning, so that a host with no logging set up still says why it has not exited.
            log.warning("stopping: up to %g s for tasks to finish (%d)", settings.grace, running)
        await self._wait_until_idle(0 if self.has_failed else settings.grace)
        registry.interrupt_all("shutdown")
        await self._wait_until_idle(settings.kill_after + 1)

        endings = registry.endings - before
        returned = endings["shutdown"] + endings["lost"] + endings[None]
        level = logging.WARNING if running else logging.INFO
        log.log(level, "stopped: %d drained, %d given back", endings.total() - returned, returned)

    async def _wait_until_idle(self, seconds: float) -> None:
        waits = [asyncio.create_task(each.wait()) for each in (self.registry.idle, self._hurried)]
        try:
            await asyncio.wait(waits, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._hurried.clear()
            for wait in waits:
                wait.cancel()

    async def _leave(self) -> None:
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(STORE_PATIENCE):
                self.renew_early()  # a last heartbeat finds any claim whose answer was lost
                await self.committer.write()
                await self.committer.write()
                # A handler that still runs keeps its claim: handing it on would run the task twice.
                self._is_leaving = not self.registry
                await self.committer.write()
        if unsettled := self.registry.claimed_ids():
            log.error("left for crash recovery, still running or not stored: %r", unsettled)

    async def _close(self) -> None:
        self._stalls.stop()
        for part in self._parts:
            part.cancel()
        await asyncio.wait(self._parts)
        self._processes.close()
        await self.store.close()


def _offer(handler: Handler) -> Offer:
    starts, period = (handler.rate[0], to_micros(handler.rate[1])) if handler.rate else (None, None)
    return Offer(handler.kind, handler.process, handler.rerun, handler.limit, starts, period)
