"""Keeps the store's rollups and totals up to date, by joining commits and never asking for one."""

from sluicegate.errors import Unavailable
from sluicegate.ownership.committer import Commit
from sluicegate.ownership.lease import Lease
from sluicegate.ownership.totals import Totals
from sluicegate.store.commands import RollUp

ENDINGS_PER_ROLLUP = 5000
HEARTBEATS_AFTER_A_FAULT = 12


class RollupKeeper:
    def __init__(self, lease: Lease, totals: Totals) -> None:
        self._lease = lease
        self._totals = totals
        self._is_behind = False
        # A start, and a heartbeat that follows a fault, must not fail for the sake of a chart.
        self._heartbeats_to_skip = 1

    def add_to(self, commit: Commit) -> None:
        if not commit.takes_requests:
            return
        if self._heartbeats_to_skip:
            self._heartbeats_to_skip -= self._lease.is_due
        elif self._is_behind or self._lease.is_due:
            commit.add(RollUp(ENDINGS_PER_ROLLUP), self._rolled_up)
            commit.failed.append(self._hold_off)
            self._totals.is_due |= self._lease.is_due

    def _rolled_up(self, is_behind: bool, _: int) -> None:
        self._is_behind = is_behind

    def _hold_off(self, _: Unavailable) -> None:
        self._heartbeats_to_skip = HEARTBEATS_AFTER_A_FAULT
