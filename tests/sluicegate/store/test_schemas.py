"""Each schema of a database is a store of its own."""

import asyncio

import asyncpg
import psycopg
import pytest

from sluicegate import Service, StoreError, TaskNotFound
from tests.support.servers import Process

service = Service(":memory:")


@service.task(process=True)
def submit_from_a_process() -> None:
    service.blocking.submit("from_process", id="from_process")


@service.task
async def from_process() -> None:
    pass


def app(address, schema, **settings):
    made = Service(address, schema=schema, **settings)

    @made.task
    async def where() -> str:
        return made.settings.schema

    return made


def schemas_in(address):
    with psycopg.connect(address) as connection:
        found = connection.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'tasks'")
        return {name for (name,) in found}


@pytest.mark.parametrize("schema", ["Our-App_é", "select", "rules", "tasks", "9" * 63])
async def test_a_schema_holds_a_whole_store(postgres_address, schema):
    # Heartbeats are an hour apart, so only a notification can carry the news.
    web = app(postgres_address, schema, concurrency=0, node_timeout=43_200)
    async with web, app(postgres_address, schema, node_timeout=43_200):
        await web.submit("where", id="x", key="k", group="g")
        assert (await web.wait("x")).result == schema
        assert [task.id for task in (await web.list()).tasks] == ["x"]
    assert schemas_in(postgres_address) == {schema}


async def test_two_apps_share_no_task_and_no_lock(postgres_address):
    connection = await asyncpg.connect(postgres_address)
    async with app(postgres_address, None) as live, app(postgres_address, "staging") as staging:
        for each in (live, staging):
            assert (await each.submit("where", id="same")).accepted
        assert [(await each.wait("same")).result for each in (live, staging)] == [
            "sluicegate",
            "staging",
        ]
        await staging.submit("where", id="staged", connection=connection)
        with psycopg.connect(postgres_address) as blocking:
            staging.blocking.submit("where", id="staged too", connection=blocking)
        async with connection.transaction():
            await connection.execute(
                "SELECT pg_advisory_xact_lock('sluicegate.tasks'::regclass::oid::integer, 0)"
            )
            await staging.submit("where")
        for id in ("staged", "staged too"):
            assert (await staging.wait(id)).result == "staging"
            with pytest.raises(TaskNotFound):
                await live.get(id)
    await connection.close()


async def test_a_worker_process_follows_the_command_lines_schema(postgres_address):
    work = ("-m", "sluicegate", "work", f"{__name__}:service", "--store", postgres_address)
    with Process(*work, "--schema", "billing") as node:
        await asyncio.to_thread(node.expect, "is running")
        web = Service(postgres_address, schema="billing")
        web.task(submit_from_a_process)
        async with web.connect():
            parent = await web.wait((await web.submit("submit_from_a_process")).task.id)
            assert parent.state == (await web.wait("from_process")).state == "Succeeded"
    assert schemas_in(postgres_address) == {"billing"}


async def test_the_variable_is_the_default(postgres_address, monkeypatch):
    monkeypatch.setenv("SLUICEGATE_SCHEMA", "billing\n")
    await Service(postgres_address).migrate()
    assert schemas_in(postgres_address) == {"billing"}


@pytest.mark.parametrize(
    "schema", ["", 'a"b', "a'b", "a$$b", "a.b", "a%s", "a\0", "é" * 32, "pg_x", "public", 7]
)
def test_a_name_that_cannot_be_the_stores_alone_is_refused(schema):
    with pytest.raises(ValueError, match="schema must be"):
        Service(":memory:", schema=schema)


async def test_a_sqlite_file_has_no_schema_and_memory_needs_none(sqlite_address):
    with pytest.raises(StoreError, match="its own file"):
        await Service(sqlite_address, schema="billing").migrate()
    assert await Service(":memory:", schema="billing").migrate()
