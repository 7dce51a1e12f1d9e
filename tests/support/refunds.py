"""A task of one transaction, on a node that signals itself at a chosen moment."""

import itertools
from contextlib import contextmanager
from functools import partial
from signal import raise_signal
from unittest.mock import patch

import psycopg

from sluicegate import Context, Service
from sluicegate.store.postgres.driver import PostgresStore

TABLE = "CREATE TABLE refunds (amount integer)"
INSERT = "INSERT INTO refunds VALUES (5)"
NO_HEARTBEAT = 43_200


def count_refunds(address):
    with psycopg.connect(address) as connection:
        return connection.execute("SELECT count(*) FROM refunds").fetchone()[0]


def add_refund(connection) -> int:
    connection.execute("LOCK TABLE refunds IN EXCLUSIVE MODE")  # An open try holds up the next.
    connection.execute(INSERT)
    return 5


def refund_blocking(ctx: Context, address: str) -> int:
    return ctx.blocking.transaction("refund", partial(psycopg.connect, address), add_refund)


def create_service(address, reach=lambda moment: None):
    service = Service(address, concurrency=1, node_timeout=NO_HEARTBEAT, grace=0)

    @contextmanager
    def begin():
        with psycopg.connect(address) as connection:
            reach("before the function")
            yield connection
            reach("before its commit")
        reach("after its commit")

    @service.task
    async def refund(ctx: Context) -> int:
        return await ctx.transaction("refund", begin, add_refund)

    return service


async def refund_until(address, task_id, signal, moment, ledger):
    """`moment` is a name, or a number among all moments. The ledger gets its name."""
    numbers, honest_commit = itertools.count(1), PostgresStore.commit

    def reach(name):
        if moment in (name, next(numbers)):
            with open(ledger, "a") as lines:
                print(name, file=lines)
            raise_signal(signal)  # After `os.kill`, this thread could run on for a moment.

    async def commit(store, sent):
        reach("before a commit")
        receipt = await honest_commit(store, sent)
        reach("after a commit")
        return receipt

    async with create_service(address, reach) as service:
        with patch.object(PostgresStore, "commit", commit):
            await service.submit("refund", id=task_id)
            await service.wait(task_id)
