"""Rules of the database's own, since the store's rules take whatever passes a node's checks."""

import sqlite3
from contextlib import closing

from tests.support import postgres
from verification.campaign.work import POISON

COLUMNS = {"tasks": "input", "endings": "result", "records": "value", "chunks": "value"}


def reject_in_sqlite(path):
    with closing(sqlite3.connect(path, timeout=60)) as database:
        for table, column in COLUMNS.items():
            database.execute(
                f"""CREATE TRIGGER no_poison_in_{table} BEFORE INSERT ON {table}
                WHEN instr(new.{column}, '{POISON}') BEGIN SELECT RAISE(ABORT, 'no'); END"""
            )


def reject_in_postgres(address):
    for table, column in COLUMNS.items():
        postgres.execute(
            address, f"ALTER TABLE sluicegate.{table} ADD CHECK ({column} !~ '{POISON}') NOT VALID"
        )
