"""`ctx.transaction`: a function's writes and its step's record commit together."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext, suppress
from functools import partial

import asyncpg
import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from sluicegate import Context, Service, StepFailed, step
from sluicegate.store.constants import LONG_CLAIM
from sluicegate.testing import Harness
from tests.support import postgres, refunds
from tests.support.gates import Gate
from tests.support.refunds import INSERT, TABLE, count_refunds
from tests.support.trees import outcomes, run


@asynccontextmanager
async def connected(address):
    connection = await asyncpg.connect(address)
    try:
        yield connection
    finally:
        connection.terminate()


@asynccontextmanager
async def in_transaction(address, **options):
    async with connected(address) as connection, connection.transaction(**options):
        yield connection


async def refund(connection, amount: int = 5) -> int:
    await connection.execute(INSERT)
    return amount


async def outcome_of(service, begin, function=refund):
    """Runs a task of one transaction. Gives its result, or else the type and text of its error."""

    @service.task
    async def work(ctx: Context):
        return await ctx.transaction("refund", begin, function)

    async with service:
        task = await run(service, work)
    return task.result if task.state == "Succeeded" else f"{task.error.type}: {task.error.message}"


def engine_for(address, driver, create=sqlalchemy.create_engine):
    url = sqlalchemy.make_url(address).set(drivername=f"postgresql+{driver}")
    return create(url, poolclass=sqlalchemy.NullPool)


async def test_each_library_commits_its_writes_once_with_the_record(service, database):
    engine = engine_for(database, "psycopg")
    async_engine = engine_for(database, "asyncpg", create_async_engine)
    statement, calls = sqlalchemy.text(INSERT), []

    def write(execute, value=None, *, amount) -> tuple[int, str]:
        calls.append(execute(value))
        return amount, "EUR"

    async def write_async(execute, value=None, *, amount) -> tuple[int, str]:
        calls.append(await execute(value))
        return amount, "EUR"

    def by_alchemy(connection):
        return connection.execute(statement)

    def by_psycopg(connection):
        return connection.execute(INSERT)

    async with (
        connected(database) as plain,
        await psycopg.AsyncConnection.connect(database, autocommit=True) as async_psycopg,
    ):
        ways = [
            (sessionmaker(engine).begin, write, by_alchemy),
            (Session(engine).begin, write, lambda begun: by_alchemy(begun.session)),
            (engine_for(database, "psycopg2").begin, write, by_alchemy),
            (async_sessionmaker(async_engine).begin, write_async, by_alchemy),
            (async_engine.begin, write_async, by_alchemy),
            (partial(psycopg.connect, database), write, by_psycopg),
            (async_psycopg.transaction, write_async, lambda begun: by_psycopg(begun.connection)),
            (plain.transaction, write_async, lambda _: plain.execute(INSERT)),
        ]

        @service.task
        async def work(ctx: Context) -> None:
            for number, (begin, function, execute) in enumerate(ways):
                given = partial(function, execute)
                assert await ctx.transaction(str(number), begin, given, amount=5) == (5, "EUR")
            await ctx.delay("replay", 0.05)

        async with service:
            task = await run(service, work)
            assert (task.state, task.error) == ("Succeeded", None)
            assert [each.type for each in await service.steps(task.id)] == ["step"] * 8 + ["delay"]
    assert len(calls) == count_refunds(database) == 8


@pytest.mark.parametrize("process", [False, True])
async def test_a_plain_def_makes_one_in_its_thread_or_process(service, database, process):
    service.task(refunds.refund_blocking, name="refund", process=process)
    async with service:
        assert (await run(service, "refund", database)).result == 5
    assert count_refunds(database) == 1


async def raises(connection):
    await refund(connection)
    raise KeyError("no such order")


async def commits(connection):
    await refund(connection)
    await connection.execute("COMMIT")


async def hides_its_commit(connection):
    with suppress(asyncpg.PostgresError):
        await commits(connection)


async def rolls_back(connection):
    await refund(connection)
    await connection.execute("ROLLBACK")


async def returns_a_lock(connection):
    await refund(connection)
    return asyncio.Lock()


async def breaks_a_deferred_constraint(connection):
    await connection.execute("ALTER TABLE refunds ADD UNIQUE (amount) INITIALLY DEFERRED")
    return await refund(connection) + await refund(connection)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (raises, "KeyError: 'no such order'"),
        (commits, "the function must not commit"),
        (hides_its_commit, "the function ended the transaction itself"),
        (rolls_back, "the function ended the transaction itself"),
        (returns_a_lock, "cannot be stored"),
        (breaks_a_deferred_constraint, "UniqueViolationError"),
        (lambda connection: None, "a plain def one for `with`"),
    ],
)
async def test_a_function_that_goes_wrong_stores_nothing(service, database, function, said):
    assert said in await outcome_of(service, partial(in_transaction, database), function)
    assert count_refunds(database) == 0


async def test_savepoints_and_immediate_constraints_are_no_commit(service, database):
    async def function(connection):
        with suppress(KeyError):
            async with connection.transaction():
                await raises(connection)
        await connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
        return await refund(connection)

    assert await outcome_of(service, partial(in_transaction, database), function) == 5
    assert count_refunds(database) == 1


@asynccontextmanager
async def in_savepoint(address):
    async with in_transaction(address) as connection, connection.transaction():
        yield connection


@asynccontextmanager
async def never_committed(address):
    async with connected(address) as connection:
        await connection.execute("BEGIN")
        yield connection


@asynccontextmanager
async def with_no_connection(address):
    yield "text"


@pytest.mark.parametrize(
    ("begin", "said"),
    [
        (connected, "begin must open a transaction"),
        (in_savepoint, "only a savepoint"),
        (never_committed, "did not commit"),
        (with_no_connection, "not str"),
    ],
)
async def test_a_begin_that_commits_no_transaction_is_refused(service, database, begin, said):
    outcome = await outcome_of(service, partial(begin, database))
    assert outcome.startswith("InvalidCall") and said in outcome
    assert count_refunds(database) == 0


@pytest.mark.parametrize("has_a_store", [False, True])
async def test_another_database_is_refused(service, postgres_address, has_a_store):
    if has_a_store:
        await Service(postgres_address).migrate()
    outcome = await outcome_of(service, partial(in_transaction, postgres_address))
    assert "needs the store's own PostgreSQL database" in outcome


async def test_a_sqlite_store_refuses_it_and_a_harness_runs_it(sqlite_address, tmp_path):
    service = Service(sqlite_address)

    @contextmanager
    def begin():
        with closing(sqlite3.connect(tmp_path / "app.db")) as connection, connection:
            yield connection

    def add(connection) -> int:
        connection.execute(TABLE)
        return connection.execute(INSERT).rowcount

    assert "needs the store's own PostgreSQL database" in await outcome_of(service, begin, add)
    async with Harness(service, replay=True) as harness:
        assert (await harness.run("work")).result == 1


@pytest.mark.parametrize("retries", [0, 1])
async def test_a_commit_whose_answer_is_lost_stands(service, database, retries):
    calls = []

    @asynccontextmanager
    async def begin():
        async with in_transaction(database) as connection:
            yield connection
        raise ConnectionResetError

    @step(retries=retries, backoff=0)
    async def function(connection) -> int:
        calls.append(1)
        return await refund(connection)

    assert await outcome_of(service, begin, function) == 5
    assert len(calls) == count_refunds(database) == 1


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
async def test_a_commit_that_comes_after_its_failure_is_refused(service, database, isolation):
    async with connected(database) as connection:
        transaction = connection.transaction(isolation=isolation)

        @asynccontextmanager
        async def begin():
            await transaction.start()
            yield connection
            raise TimeoutError  # The COMMIT is still on its way.

        @service.task
        async def work(ctx: Context) -> None:
            with pytest.raises(StepFailed):
                await ctx.transaction("refund", begin, refund)
            with pytest.raises(asyncpg.PostgresError):
                await transaction.commit()

        async with service:
            assert (await run(service, work)).state == "Succeeded"
    assert count_refunds(database) == 0


async def test_a_step_function_has_its_tries(service, database):
    failures = [raises, raises]

    @step(retries=2, backoff=0)
    async def function(connection) -> int:
        return await (failures.pop() if failures else refund)(connection)

    assert await outcome_of(service, partial(in_transaction, database), function) == 5
    assert count_refunds(database) == 1
    async with service:
        [task] = (await service.list()).tasks
        assert [each.tries for each in await service.steps(task.id)] == [3]


async def test_a_retry_of_the_task_makes_a_failed_one_again(service, database):
    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> int:
        function = raises if ctx.attempt == 1 else refund
        return await ctx.transaction("refund", partial(in_transaction, database), function)

    async with service:
        task = await run(service, work)
        assert (task.result, await outcomes(service, task.id)) == (5, ["failed", "succeeded"])
    assert count_refunds(database) == 1


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read", "serializable"])
async def test_several_run_at_once_at_any_isolation(service, database, isolation):
    begin, begun, all_begun = partial(in_transaction, database, isolation=isolation), set(), Gate()

    async def function(connection, number: int) -> int:
        begun.add(number)
        all_begun.open() if len(begun) == 4 else await all_begun.hold()
        return await refund(connection, number)

    @service.task
    async def work(ctx: Context) -> list[int]:
        return await asyncio.gather(
            *(ctx.transaction(str(n), begin, function, n) for n in range(4))
        )

    async with service:
        assert (await run(service, work)).result == [0, 1, 2, 3]
    assert count_refunds(database) == 4


async def test_an_epoch_does_not_make_a_long_one_start_again(service, database):
    begin, calls = partial(in_transaction, database, isolation="repeatable_read"), []

    async def function(connection) -> int:
        calls.append(connection)
        postgres.execute(
            database, """UPDATE sluicegate.store SET marks = marks || '{"time": 9e18}'"""
        )
        await service.poll()  # The clock seems to have gone back, which begins an epoch.
        return await refund(connection)

    @service.task
    async def work(ctx: Context) -> int:
        postgres.execute(
            database, f"UPDATE sluicegate.live SET claimed_at = claimed_at - {2 * LONG_CLAIM}"
        )
        return await ctx.transaction("refund", begin, function)

    async with service:
        assert (await run(service, work)).result == 5
    assert len(calls) == 1


async def test_an_open_one_holds_up_no_commit_and_a_cancel_rolls_it_back(service, database):
    gate = Gate()

    @asynccontextmanager
    async def begin():
        async with in_transaction(database) as connection:
            yield connection
            await gate.hold()  # All but the COMMIT has been sent.

    @service.task
    async def work(ctx: Context) -> int:
        return await ctx.transaction("refund", begin, refund)

    async with service:
        await service.submit(work, id="x")
        await gate.reached()
        await service.signal("x", "anything")
        await service.cancel("x")
        assert (await service.wait("x")).state == "Cancelled"
        assert await service.steps("x") == []
    assert count_refunds(database) == 0


@asynccontextmanager
async def alchemy_session(address, begins=True):
    session = async_sessionmaker(engine_for(address, "asyncpg", create_async_engine))()
    async with session, session.begin() if begins else nullcontext():
        await session.execute(sqlalchemy.text("SELECT 1"))
        yield session


@asynccontextmanager
async def psycopg_transaction(address):
    connection = await psycopg.AsyncConnection.connect(address)
    async with connection, connection.transaction():
        yield connection


async def test_a_wait_that_would_roll_a_transaction_back_is_refused(service, database):
    blocks = {
        partial(in_transaction, database): "Failed",
        partial(psycopg_transaction, database): "Failed",
        partial(alchemy_session, database): "Failed",
        engine_for(database, "asyncpg", create_async_engine).begin: "Failed",
        partial(alchemy_session, database, begins=False): "Succeeded",
        partial(connected, database): "Succeeded",
    }

    @service.task
    async def work(ctx: Context, number: int) -> None:
        async with list(blocks)[number]() as connection:
            await ctx.delay("rest", 0)
        assert connection is not None

    async with service:
        for number, state in enumerate(blocks.values()):
            task = await run(service, work, number)
            assert task.state == state
            assert state == "Succeeded" or "ctx.transaction" in task.error.message
