"""An upgrade gives the records of format 2 what today's rules need."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from sluicegate import Service
from sluicegate.store import is_postgres


@pytest.fixture
def format():
    return 2


async def test_a_receive_knows_its_signal_so_that_it_can_give_it_back(old_store):
    await Service(old_store).migrate()
    connect, schema = (
        (psycopg.connect, "sluicegate") if is_postgres(old_store) else (sqlite3.connect, "main")
    )
    with closing(connect(old_store)) as connection:
        linked = connection.execute(
            f"SELECT records.value FROM {schema}.records JOIN {schema}.signals USING (seq, name)"
            " WHERE signal = signals.number"
        )
        assert linked.fetchall() == [('"before"',)]
