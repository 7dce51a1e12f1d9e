"""The node's right to its tasks, which a heartbeat renews.

Other nodes may take the tasks after `node_timeout` with no sign of life. The node gives them up
after half of that, so that their cleanup has the other half.

A heartbeat needs the event loop and the GIL, and a handler can hold either. So the store also has a
sign of life that needs neither: see `Store.vouch_for_node`. That sign counts until
`hang_timeout` after the last heartbeat.
"""

import asyncio
import logging
import math
from collections.abc import Callable, Mapping
from functools import partial

from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.handler import Handler
from sluicegate.models import machine
from sluicegate.models.settings import Settings
from sluicegate.models.time import to_micros
from sluicegate.ownership.committer import Commit, Committer
from sluicegate.store.commands import Leave, NodeKind, Renew, Renewed
from sluicegate.store.interface import Store

log = logging.getLogger("sluicegate")

BEATS_PER_TIMEOUT = 12
BEATS_AFTER_A_STALL = 3


class Lease:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        versions: Mapping[str, str],
        store: Store,
        committer: Committer,
        on_renewed: Callable[[Renewed, int], None],
    ) -> None:
        self._timeout = settings.node_timeout
        self._hang_timeout = max(settings.hang_timeout, settings.node_timeout)
        self._store = store
        self._committer = committer
        self._on_renewed = on_renewed
        handlers = catalog.in_queues(settings.queues) if settings.concurrency else []
        self._renew = Renew(
            machine.current.process_name(),
            settings.concurrency,
            to_micros(settings.node_timeout),
            [_node_kind(handler, versions[handler.kind]) for handler in handlers],
            settings.group_limit if settings.concurrency else None,
            to_micros(self._hang_timeout),
            list(catalog.handlers),
            to_micros(settings.retention),
            bool(catalog.hooks.done),
        )
        self._beat = 0
        self._renewed_at_beat = -1
        self._renewed_at = -math.inf
        self.is_leaving = False

    @property
    def is_due(self) -> bool:
        """Whether the next commit renews the lease."""
        return self._renewed_at_beat < self._beat or self._committer.fault is not None

    @property
    def has_lapsed(self) -> bool:
        """Whether this node's tasks may be another node's by now."""
        now = machine.current.monotonic()
        if now <= self._renewed_at + self._timeout / 2:
            return False
        is_hung = now > self._renewed_at + self._hang_timeout - self._timeout / 2
        return is_hung or now > self._store.vouched_at() + self._timeout / 2

    def renew_early(self) -> None:
        self._beat += 1

    def add_to(self, commit: Commit) -> None:
        if self.is_due:
            self._add_renewal(commit, self._beat)
        if self.is_leaving:
            commit.add(Leave())

    def add_if_overdue(self, commit: Commit) -> None:
        """Renews between the pieces of a rejected commit, if the lease is over a beat behind.

        The latest beat stays due, since other parts do their own upkeep in its commit.
        """
        if self._renewed_at_beat < self._beat - 1 and not self.is_leaving:
            self._add_renewal(commit, self._beat - 1)

    async def keep_beating(self, on_lost: Callable[[], None]) -> None:
        while True:
            await asyncio.sleep(self._timeout / BEATS_PER_TIMEOUT)
            self._beat += 1
            self._committer.wake()
            # After a stall the tasks may still be ours, so the store is asked before work is lost.
            has_asked = self._beat - self._renewed_at_beat >= BEATS_AFTER_A_STALL
            if has_asked and self.has_lapsed:
                on_lost()

    def _add_renewal(self, commit: Commit, beat: int) -> None:
        on_renewed = partial(self._renewed, beat, machine.current.monotonic())
        commit.add(self._renew, on_renewed, is_essential=True)

    def _renewed(self, beat: int, sent_at: float, result: Renewed, now: int) -> None:
        self._renewed_at_beat = beat
        self._renewed_at = sent_at
        if self._renew.kinds and self._hang_timeout > self._timeout:
            self._store.vouch_for_node(self._timeout)
        if result.crashes:
            log.warning("tasks recovered from a node that died: %d", len(result.crashes))
        if result.is_recovering:
            self.renew_early()
            self._committer.wake()
        self._on_renewed(result, now)


def _node_kind(handler: Handler, version: str) -> NodeKind:
    starts, period = (handler.rate[0], to_micros(handler.rate[1])) if handler.rate else (None, None)
    return NodeKind(
        handler.kind, handler.process, handler.rerun, handler.limit, starts, period, version
    )
