"""A wait is refused if leaving memory would roll back the writes of a recorded step."""

import asyncio
import sqlite3
from collections import defaultdict
from contextlib import AsyncExitStack, closing
from contextvars import ContextVar
from functools import cache, partial
from types import SimpleNamespace

import aiosqlite
import asyncpg
import peewee
import psycopg
import psycopg2
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, scoped_session

from sluicegate import Context, Service, step
from tests.support.gates import Gate
from tests.support.refunds import INSERT, TABLE, count_refunds
from tests.support.trees import run

READ = "SELECT 1"
shared = SimpleNamespace()
current = ContextVar("connection")


def engine_for(address, driver, create=sqlalchemy.create_engine):
    url = sqlalchemy.make_url(address).set(drivername=f"postgresql+{driver}")
    return create(url, poolclass=sqlalchemy.NullPool)


async def settled(value):
    return await value if hasattr(value, "__await__") else value


async def execute(connection, statement) -> None:
    if type(connection).__module__.startswith("sqlalchemy"):
        await settled(connection.execute(sqlalchemy.text(statement)))
    else:
        await settled(connection.cursor().execute(statement))


def was_refused(task):
    assert task.state == "Succeeded" or "would roll back the step 'work'" in task.error.message
    return task.state == "Failed"


async def test_a_transaction_that_began_by_itself_may_only_have_read(service, database):
    engine = engine_for(database, "psycopg")
    async_engine = engine_for(database, "asyncpg", create_async_engine)
    ways = [
        lambda: psycopg.connect(database),
        lambda: psycopg.AsyncConnection.connect(database),
        lambda: psycopg2.connect(database),
        lambda: Session(engine),
        lambda: scoped_session(lambda: Session(engine)),
        lambda: AsyncSession(async_engine),
        engine.connect,
        async_engine.connect,
    ]

    @service.task
    async def work(ctx: Context, way: int, statement: str, commits: bool) -> None:
        connection = await settled(ways[way]())
        try:
            await ctx.step("work", execute, connection, statement)
            if commits:
                await settled(connection.commit())
                await execute(connection, READ)
            await asyncio.gather(ctx.delay("rest", 0), ctx.delay("beside", 0))
        finally:
            await settled(connection.close())

    async with service:
        for way in range(len(ways)):
            cases = [(INSERT, False), (INSERT, True), (READ, False)]
            inputs = [{"way": way, "statement": a, "commits": b} for a, b in cases]
            refused = [was_refused(await run(service, work, each)) for each in inputs]
            assert refused == [True, False, False], way
    assert count_refunds(database) == len(ways)


class Refunds:
    __slots__ = ("_connection",)

    def __init__(self, connection):
        self._connection = connection

    @property
    def connection(self):
        return self._connection

    async def add(self) -> None:
        await self.connection.execute(INSERT)


async def add_by_global() -> None:
    await shared.refunds.add()


async def add_by_helper() -> None:
    await add_by_global()


async def add_by_variable() -> None:
    await current.get().execute(INSERT)


async def add_by_item(way, connections) -> None:
    await connections[way].execute(INSERT)


async def add_to_each(all_refunds) -> None:
    for each in all_refunds:
        await each.add()


@pytest.mark.parametrize("way", ["list", "dict", "objects", "cache"])
async def test_the_connection_may_be_in_a_collection(service, database, way):
    @service.task
    async def work(ctx: Context) -> None:
        held = [await asyncpg.connect(database)]
        try:
            await held[0].execute("BEGIN")
            objects, cached = [Refunds(held[0])], cache(partial(held.__getitem__, 0))
            ways = {
                "list": partial(add_by_item, 0, held),
                "dict": partial(
                    add_by_item, 77, defaultdict(int, dict.fromkeys(range(77), 0) | {77: held[0]})
                ),
                "objects": partial(add_to_each, objects),
                "cache": lambda: cached().execute(INSERT),
            }
            await ctx.step("work", ways[way])
            await ctx.delay("rest", 0)
        finally:
            await held[0].close()

    async with service:
        assert was_refused(await run(service, work))


async def test_the_connection_need_not_be_a_local_variable(service, database):
    service.state = {}

    @service.task
    async def work(ctx: Context, way: int) -> None:
        async def add_by_state() -> None:
            await ctx.state["database"].execute(INSERT)

        async with AsyncExitStack() as stack:
            shared.refunds = Refunds(await asyncpg.connect(database))
            stack.push_async_callback(shared.refunds.connection.close)
            await stack.enter_async_context(shared.refunds.connection.transaction())
            current.set(shared.refunds.connection)
            ctx.state["database"] = shared.refunds.connection
            ways = [add_by_helper, add_by_variable, add_by_state, shared.refunds.add]
            await asyncio.create_task(ctx.step("work", ways[way]))
            await ctx.delay("rest", 0)

    async with service:
        assert [was_refused(await run(service, work, way)) for way in range(4)] == [True] * 4


def plain(ctx: Context, address: str) -> None:
    def add() -> None:
        shared.connection.execute(INSERT)

    with psycopg.connect(address) as shared.connection:
        ctx.blocking.step("work", add)
        ctx.blocking.delay("rest", 0)


@pytest.mark.parametrize("process", [False, True])
async def test_a_plain_def_is_refused_in_its_thread_or_process(service, database, process):
    service.task(process=process)(plain)
    async with service:
        assert was_refused(await run(service, plain, database))


async def test_a_backoff_is_refused_too(service, database):
    @step(retries=1, backoff=0.01)
    def flaky() -> None:
        raise OSError

    @service.task
    async def work(ctx: Context) -> None:
        with closing(psycopg.connect(database)) as connection:
            await ctx.step("work", execute, connection, INSERT)
            await ctx.step("flaky", flaky)

    async with service:
        assert was_refused(await run(service, work))


async def test_another_branchs_transaction_refuses_no_wait(service, database):
    @service.task
    async def work(ctx: Context) -> None:
        gate = Gate()

        async def write():
            with psycopg.connect(database) as connection:
                await ctx.step("work", execute, connection, INSERT)
                await gate.hold()

        async def wait():
            await gate.reached()
            await ctx.delay("rest", 0)
            gate.open()

        await asyncio.gather(write(), wait())

    async with service:
        assert not was_refused(await run(service, work))
    assert count_refunds(database) == 1


class Base(DeclarativeBase):
    pass


class Refund(Base):
    __tablename__ = "refunds"
    amount: Mapped[int] = mapped_column(primary_key=True)


@pytest.mark.parametrize("way", ["sqlite3", "statement", "object", "read"])
async def test_sqlite_and_objects_that_are_not_yet_flushed(way):
    service, engine = Service(":memory:"), sqlalchemy.create_engine("sqlite://")
    Base.metadata.create_all(engine)

    @service.task
    async def work(ctx: Context) -> None:
        with Session(engine) as session, closing(sqlite3.connect(":memory:")) as connection:
            connection.execute(TABLE)

            async def write() -> None:
                if way == "object":
                    session.add(Refund(amount=5))
                else:
                    statement = READ if way == "read" else INSERT
                    await execute(connection if way == "sqlite3" else session, statement)

            await ctx.step("work", write)
            await ctx.delay("rest", 0)

    async with service:
        assert was_refused(await run(service, work)) == (way != "read")
    engine.dispose()


class Registry(type):
    __hash__ = None

    def __getattr__(cls, name):
        raise KeyError(name)


class Strange(metaclass=Registry):
    pass


@pytest.mark.parametrize("way", ["another tenant's", "a read after a write", "a strange object"])
async def test_a_step_that_committed_is_not_refused(way):
    service = Service(":memory:")
    with closing(sqlite3.connect(":memory:")) as ann, closing(sqlite3.connect(":memory:")) as bob:
        shared.tenants = {"ann": ann, "bob": bob}
        for each in (ann, bob):
            each.execute(TABLE)
        bob.execute(INSERT)

        async def write(tenant, _) -> None:
            with shared.tenants[tenant] as connection:
                connection.execute(INSERT)
            if way == "a read after a write":
                connection.executescript("BEGIN; SELECT * FROM refunds")

        @service.task
        async def work(ctx: Context) -> None:
            other = Strange() if way == "a strange object" else None
            await ctx.step("work", lambda: write("ann", other))
            await ctx.delay("rest", 0)

        async with service:
            assert not was_refused(await run(service, work))


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("library", ["aiosqlite", "peewee"])
async def test_the_connection_may_be_inside_a_library(library, commits):
    service, orm = Service(":memory:"), peewee.SqliteDatabase(":memory:")

    class Order(peewee.Model):
        class Meta:
            database = orm

    @service.task
    async def work(ctx: Context) -> None:
        async with aiosqlite.connect(":memory:") as connection:

            async def write() -> None:
                if library == "peewee":
                    Order.create_table()
                    Order.create()
                else:
                    await connection.execute(TABLE)
                    await connection.execute(INSERT)

            orm.begin()
            await ctx.step("work", write)
            if commits:
                orm.commit()
                await connection.commit()
            await ctx.delay("rest", 0)

    async with service:
        assert was_refused(await run(service, work)) != commits
    orm.close()
