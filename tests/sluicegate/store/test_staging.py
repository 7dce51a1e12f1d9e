"""Submitting inside the caller's own transaction."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import asyncpg
import psycopg
import psycopg2.extras
import pytest
import sqlalchemy
from psycopg.rows import dict_row, scalar_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from sluicegate import (
    InvalidRequest,
    QueueFull,
    StoreError,
    TaskConflict,
    TaskNotFound,
    TaskRequest,
    Unavailable,
)
from tests.support import gated
from tests.support.gates import next_commit


class RollBack(Exception):
    pass


@asynccontextmanager
async def with_asyncpg(address):
    async with (
        asyncpg.create_pool(address, min_size=1) as pool,
        pool.acquire() as connection,
        connection.transaction(),
    ):
        yield connection


@asynccontextmanager
async def with_psycopg(address):
    async with await psycopg.AsyncConnection.connect(address, row_factory=dict_row) as connection:
        yield connection


@asynccontextmanager
async def with_sqlalchemy(address):
    url = sqlalchemy.make_url(address).set(drivername="postgresql+asyncpg")
    engine = create_async_engine(url, poolclass=sqlalchemy.NullPool)
    async with AsyncSession(engine) as session, session.begin():
        yield session


@asynccontextmanager
async def with_blocking_psycopg(address):
    with psycopg.connect(address) as connection:
        yield connection


@asynccontextmanager
async def with_blocking_sqlalchemy(address):
    url = sqlalchemy.make_url(address).set(drivername="postgresql+psycopg")
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    with Session(engine) as session, session.begin():
        yield session


@asynccontextmanager
async def with_raw_cursors(address):
    factories = {"cursor_factory": psycopg.AsyncRawCursor, "row_factory": scalar_row}
    async with await psycopg.AsyncConnection.connect(address, **factories) as connection:
        yield connection


@asynccontextmanager
async def with_blocking_raw_cursors(address):
    with psycopg.connect(address, cursor_factory=psycopg.RawCursor) as connection:
        yield connection


@asynccontextmanager
async def with_a_blocking_cursor(address):
    with psycopg.connect(address) as connection, connection.cursor() as cursor:
        yield cursor


@asynccontextmanager
async def with_blocking_psycopg2(address):
    connection = psycopg2.connect(address, cursor_factory=psycopg2.extras.RealDictCursor)
    with closing(connection), connection:
        yield connection


@asynccontextmanager
async def with_blocking_sqlalchemy_on_psycopg2(address):
    url = sqlalchemy.make_url(address).set(drivername="postgresql+psycopg2")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        yield connection


every_driver = pytest.mark.parametrize(
    "transaction",
    [
        with_asyncpg,
        with_psycopg,
        with_raw_cursors,
        with_sqlalchemy,
        with_blocking_psycopg,
        with_blocking_raw_cursors,
        with_a_blocking_cursor,
        with_blocking_psycopg2,
        with_blocking_sqlalchemy,
        with_blocking_sqlalchemy_on_psycopg2,
    ],
)


@every_driver
async def test_the_task_exists_if_and_only_if_the_transaction_commits(
    postgres_address, transaction
):
    async def submit(task_id, connection):
        arguments = {"id": task_id, "connection": connection}
        if "blocking" in transaction.__name__:
            return service.blocking.submit("echo", "a\0:b %s", **arguments)
        return await service.submit("echo", "a\0:b %s", **arguments)

    async with gated.create_service(postgres_address) as service:
        with suppress(RollBack):
            async with transaction(postgres_address) as connection:
                assert (await submit("undone", connection)).accepted
                raise RollBack
        async with transaction(postgres_address) as connection:
            assert (await submit("kept", connection)).task.state == "Queued"
            assert not (await submit("kept", connection)).accepted
            assert (await service.list()).tasks == []

        assert (await service.wait("kept")).result == "a\0:b %s"
        with pytest.raises(TaskNotFound):
            await service.get("undone")


@every_driver
async def test_each_task_of_a_batch_has_its_own_answer(postgres_address, transaction):
    requests = [
        TaskRequest("echo", "x", id="new"),
        TaskRequest("echo", "x", id="new"),
        TaskRequest("echo", "y", id="new"),
        TaskRequest("echo", "x", id="old"),
        TaskRequest("echo", 1),
        TaskRequest("echo", "x", key="k", unique=True),
        TaskRequest("echo", "x", id="first", group="g"),
        TaskRequest("echo", "x", group="g"),
        TaskRequest("echo", "x"),
    ]
    limits = {"capacity": 3, "group_capacity": 1, "concurrency": 0}
    async with gated.create_service(postgres_address, **limits) as service:
        await service.submit("echo", "x", id="old")
        for commits in (False, True):
            with suppress(RollBack):
                async with transaction(postgres_address) as connection:
                    if "blocking" in transaction.__name__:
                        answers = service.blocking.submit_many(requests, connection=connection)
                    else:
                        answers = await service.submit_many(requests, connection=connection)
                    if not commits:
                        raise RollBack
            assert [getattr(each, "accepted", type(each)) for each in answers] == [
                *(True, False, TaskConflict, False, InvalidRequest, InvalidRequest),
                *(True, QueueFull, QueueFull),
            ]
            assert [each.group for each in answers[-2:]] == ["g", None]
        await next_commit(service)
        assert [each.id for each in (await service.list()).tasks] == ["first", "new", "old"]


async def test_an_open_transaction_holds_up_only_its_own_id(postgres_address):
    async with gated.create_service(postgres_address) as service:
        async with with_asyncpg(postgres_address) as connection:
            await service.submit("echo", "theirs", id="open", key="k", connection=connection)
            clash, other = await asyncio.gather(
                service.submit("echo", "ours", id="open"),
                service.submit("echo", "ours", id="other", key="k"),
                return_exceptions=True,
            )
            assert type(clash) is Unavailable
            assert (await service.wait(other.task.id)).state == "Succeeded"
        with pytest.raises(TaskConflict):
            await service.submit("echo", "ours", id="open")
        assert (await service.wait("open")).result == "theirs"


async def test_staged_tasks_count_against_capacity_once_they_commit(postgres_address):
    async with gated.create_service(postgres_address, capacity=2, concurrency=0) as service:
        async with with_asyncpg(postgres_address) as connection:
            await service.submit("echo", "x", id="1", key="k", connection=connection)
            await service.submit("echo", "x", id="2", key="k", connection=connection)
        await next_commit(service)
        assert (await service._node.store.summary()).counts == [("echo", "Queued", 2)]
        assert (await service.get("2")).waiting.reason == "key"
        async with with_asyncpg(postgres_address) as connection:
            with pytest.raises(QueueFull):
                await service.submit("echo", "x", connection=connection)
            with pytest.raises(TaskConflict):
                await service.submit("echo", "y", id="1", connection=connection)
            assert await connection.fetchval("SELECT 'still usable'") == "still usable"


async def test_a_connection_that_cannot_keep_the_promise_is_refused(postgres_address):
    service = gated.create_service(postgres_address)
    async with asyncpg.create_pool(postgres_address, min_size=1) as pool:
        with pytest.raises(TypeError, match="not Pool"):
            await service.submit("echo", "x", connection=pool)
    async with with_blocking_psycopg(postgres_address) as connection:
        with pytest.raises(TypeError, match=r"blocking\.submit"):
            await service.submit("echo", "x", connection=connection)
        with pytest.raises(InvalidRequest, match="PostgreSQL store"):
            gated.create_service(":memory:").blocking.submit("echo", "x", connection=connection)


async def test_a_large_transaction_costs_the_others_a_bounded_wait(postgres_address):
    ids = [str(n) for n in range(600)]  # more waits than a commit has time for
    async with gated.create_service(postgres_address, concurrency=0) as service:
        async with with_asyncpg(postgres_address) as connection:
            for each in ids:
                await service.submit("echo", "x", id=each, key=each, connection=connection)
            answers = await service.submit_many([TaskRequest("echo", "x", id=each) for each in ids])
            assert {type(answer) for answer in answers} == {Unavailable}
        await next_commit(service)
        await next_commit(service)
        assert (await service._node.store.summary()).counts == [("echo", "Queued", 600)]


async def test_the_bound_holds_with_no_node_running(postgres_address):
    service = gated.create_service(postgres_address, capacity=5)
    await service.migrate()
    accepted = 0
    with psycopg.connect(postgres_address, autocommit=True) as connection:
        for _ in range(300):
            with suppress(QueueFull):
                accepted += service.blocking.submit("echo", "x", connection=connection).accepted
    assert accepted == 5


@every_driver
async def test_a_store_that_was_never_migrated_says_so(postgres_address, transaction):
    service = gated.create_service(postgres_address)
    submit = service.blocking.submit if "blocking" in transaction.__name__ else service.submit
    with pytest.raises(StoreError, match="run `sluicegate migrate`"):
        async with transaction(postgres_address) as connection:
            await submit("echo", "x", connection=connection)


async def test_serializable_transactions_that_submit_do_not_abort_each_other(postgres_address):
    service = gated.create_service(postgres_address)
    await service.migrate()
    with psycopg.connect(postgres_address) as one, psycopg.connect(postgres_address) as two:
        for connection in (one, two):
            connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
            service.blocking.submit("echo", "x", connection=connection)
    async with service:
        assert len((await service.list()).tasks) == 2


@pytest.mark.parametrize("bound", ["capacity", "group_capacity"])
async def test_serializable_transactions_keep_the_bound_with_no_node(postgres_address, bound):
    service = gated.create_service(postgres_address, **{bound: 10})
    await service.migrate()
    accepted = 0
    with psycopg.connect(postgres_address) as connection:
        connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
        for number in range(65):
            with suppress(QueueFull):
                service.blocking.submit("echo", "x", group="g", connection=connection)
                accepted += number >= 15
            connection.commit() if number >= 15 else connection.rollback()
    assert accepted == 10
