"""Each documented limit works at its full size, in commits that are all small."""

import pytest

from sluicegate.store import is_postgres
from sluicegate.store.address import sqlite_path
from sluicegate.store.sqlite.driver import SqliteStore
from tests.support.limits import Limits

# SQLite counts the rows of temporary tables too, so a task in a commit is about ten rows.
MOST_ROWS = 30_000


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_each_limit_works_at_its_full_size_in_bounded_commits(address):
    rows = [0]

    class CountingStore(SqliteStore):
        def _commit(self, *arguments):
            before = self._writing.total_changes
            outcome = super()._commit(*arguments)
            rows.append(self._writing.total_changes - before)
            return outcome

    limits = Limits(address)
    if not is_postgres(address):  # `store/test_tree_costs.py` counts PostgreSQL's rows.
        limits.service.configure(
            store_factory=lambda address, *rest: CountingStore(sqlite_path(address), *rest[:2])
        )
    async with limits.service:
        async for operation in limits.exercise():
            assert max(rows) <= MOST_ROWS, operation
