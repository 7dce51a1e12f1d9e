import asyncio
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path
from urllib.parse import urlsplit

import asyncpg
import msgspec
import psycopg
import pytest

from sluicegate import Service, StoreError, TaskNotFound, Unavailable
from sluicegate.store import create_store
from sluicegate.store.commands import NodeKind
from sluicegate.store.constants import FORMAT
from sluicegate.store.postgres import routines, upgrade
from sluicegate.store.postgres.driver import READERS
from sluicegate.store.postgres.routines import versioned
from tests.support import gated, postgres
from tests.support.gates import Gate
from tests.support.stores import StoreNode, new, succeeded

QUOTES = msgspec.json.encode('"' * 500_000).decode()  # 1 MB, and twice that in an answer


@pytest.fixture
async def connection(postgres_address):
    connection = await asyncpg.connect(postgres_address)
    yield connection
    await connection.close()


@pytest.fixture
async def node(postgres_address):
    store = create_store(postgres_address, "one", lambda: None)
    await store.open()
    yield StoreNode(store, [NodeKind("a"), NodeKind("limited", max_running=1)])
    await store.close()


async def start_and_stop(address):
    async with Service(address):
        pass


async def test_nodes_that_start_at_once_migrate_once_into_their_own_schema(
    postgres_address, connection
):
    await asyncio.gather(*(start_and_stop(postgres_address) for _ in range(5)))
    schemas = await connection.fetch(
        "SELECT DISTINCT schemaname FROM pg_tables WHERE schemaname !~ '^(pg_|information)'"
    )
    assert [row[0] for row in schemas] == ["sluicegate"]
    assert await connection.fetchval("SELECT array_agg(version) FROM sluicegate.migrations") == [
        FORMAT
    ]


async def test_payloads_are_compressed_with_lz4_if_the_server_has_it(node, connection):
    await node.add(new("x", input=QUOTES))
    methods = await connection.fetchval(
        "SELECT enumvals FROM pg_settings WHERE name = 'default_toast_compression'"
    )
    used = await connection.fetchval("SELECT pg_column_compression(input) FROM sluicegate.tasks")
    assert used == ("lz4" if "lz4" in methods else "pglz")


async def test_a_role_with_only_the_documented_grants_runs_tasks(postgres_address, connection):
    await start_and_stop(postgres_address)
    role = f"{urlsplit(postgres_address).path[1:]}_role"
    await connection.execute(
        f"""CREATE ROLE {role}; GRANT USAGE ON SCHEMA sluicegate TO {role};
        GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA sluicegate TO {role}"""
    )
    joiner = "&" if "?" in postgres_address else "?"
    try:
        async with gated.create_service(f"{postgres_address}{joiner}role={role}") as service:
            await service.submit("echo", "x", id="x", key="k")
            assert (await service.wait("x")).result == "x"
            assert (await service._node.store._writer.fetch("SELECT current_user"))[0][0] == role
    finally:
        await connection.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


async def test_rules_are_dropped_once_no_node_uses_them(postgres_address, connection, monkeypatch):
    async def install(version, *, leaves_a_node=False):
        for module in (routines, upgrade):
            monkeypatch.setattr(module, "VERSION", version * 8)
        store = create_store(postgres_address, version, None)
        await store.open()
        if leaves_a_node:
            await StoreNode(store).beat()
        await store.close()
        names = await connection.fetch(
            "SELECT proname FROM pg_proc UNION SELECT typname FROM pg_type"
        )
        return {name[-1] for (name,) in names if name.endswith("_" + name[-1] * 8)}

    await install("a", leaves_a_node=True)
    await install("b")
    assert await install("c") == {"a", "b", "c"}  # A process that only submits may still use b.
    assert await install("d") == {"a", "c", "d"}


async def test_a_newer_schema_is_refused(postgres_address, connection):
    await start_and_stop(postgres_address)
    await connection.execute("INSERT INTO sluicegate.migrations VALUES (999)")
    with pytest.raises(StoreError, match="upgrade Sluicegate"):
        await start_and_stop(postgres_address)


async def test_another_programs_schema_is_refused(postgres_address, connection):
    await connection.execute("CREATE SCHEMA sluicegate; CREATE TABLE sluicegate.theirs ()")
    with pytest.raises(StoreError, match="another program's"):
        await start_and_stop(postgres_address)


async def test_limits_hold_whatever_the_databases_default_isolation(postgres_address, connection):
    name = urlsplit(postgres_address).path[1:]
    await connection.execute(
        f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'"
    )
    stores = [create_store(postgres_address, f"n{n}", lambda: None) for n in range(4)]
    for store in stores:
        await store.open()
    admitted = 0
    for turn in range(1, 11):
        receipts = await asyncio.gather(
            *(StoreNode(each).add(new(f"{turn}{id(each)}"), capacity=turn) for each in stores)
        )
        admitted += sum(len(receipt.stored) for receipt in receipts)
    for store in stores:
        await store.close()
    assert admitted == 10


@pytest.mark.parametrize(
    "backlog", [{}, {"delay": 999}, {"key": "busy"}, {"kind": "limited"}], ids=str
)
@pytest.mark.parametrize("analysed", ["empty", "full"])
async def test_a_commit_uses_its_indexes_however_stale_its_plans(
    node, connection, backlog, analysed
):
    async def rows_read_by_a_commit(name):
        [claim] = await node.claim(1, submissions=[new(f"{name}-ended", priority=1)])
        batch = node.commands(
            outcomes=[succeeded(claim)], submissions=[new(name)], slots=1,
            cancels=["x"], retries=["y"], prunes=True, renew=True,
        )  # fmt: skip
        statistics = """
            SELECT sum(pg_stat_get_xact_tuples_returned(oid)),
                pg_stat_get_xact_numscans('sluicegate.live_ready'::regclass)
            FROM pg_class WHERE relnamespace = 'sluicegate'::regnamespace
                AND relname ~ '^(tasks|live|endings)'"""
        async with connection.transaction():
            before = await connection.fetchrow(statistics)
            encoded = msgspec.json.encode(batch).decode()
            await connection.execute(versioned("SELECT rules.apply('one', $1)"), encoded)
            after = await connection.fetchrow(statistics)
        assert after[1] > before[1], "the claim did not use live_ready"
        return after[0] - before[0]

    await connection.execute("ANALYZE")
    await node.claim(submissions=[new("holder", "limited", key="busy")])
    await rows_read_by_a_commit("first")
    await node.add(*(new(f"many{n}", **backlog) for n in range(3000)))
    if analysed == "full":
        await connection.execute("ANALYZE")
    assert await rows_read_by_a_commit("second") < 100


async def test_a_task_that_someone_has_locked_holds_up_no_claim(node, connection):
    await node.add(new("locked"), new("free"))
    async with connection.transaction():
        await connection.execute("SELECT FROM sluicegate.tasks WHERE id = 'locked' FOR UPDATE")
        assert await node.claim_ids() == ["locked", "free"]


@pytest.mark.parametrize("table", ["tasks", "live", "lanes"])
async def test_a_submission_waits_for_a_lock_on_a_table(node, connection, table):
    async with connection.transaction():
        await connection.execute(f"LOCK sluicegate.{table}")
        adding = asyncio.create_task(node.add(new("x")))
        waited = f"""SELECT FROM pg_locks WHERE relation = 'sluicegate.{table}'::regclass
            AND waitstart < clock_timestamp() - interval '50 ms'"""
        while not (adding.done() or await connection.fetch(waited)):
            pass
    assert (await adding).stored == {"x": 0}


async def test_a_client_that_never_reads_its_answer_holds_no_lock(node, postgres_address):
    await node.beat()
    await node.add(*(new(str(n), input=QUOTES) for n in range(4)))
    frozen = await asyncpg.connect(postgres_address)
    frozen._transport.get_extra_info("socket").setsockopt(
        socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17
    )
    claim = msgspec.json.encode(node.commands(slots=40)).decode()
    call = await frozen.prepare(versioned(f"CALL rules.commit('one', '{claim}', NULL, NULL, NULL)"))
    frozen._transport.pause_reading()
    calling = asyncio.create_task(call.fetch())
    while (await node.get("0")).state != "Running":
        pass
    assert (await node.add(new("next"))).stored
    assert not calling.done()
    frozen._transport.resume_reading()
    await calling
    await frozen.close()


@pytest.mark.skipif(not postgres.find_binaries(), reason="PostgreSQL is not installed")
async def test_the_service_refuses_while_postgres_is_down_and_then_resumes():
    with postgres.ThrowawayPostgres(fsync="off") as server:
        service, gate = Service(server.address, node_timeout=120), Gate()
        service.task(name="held")(gate.hold)
        async with service:
            await service.submit("held", id="running")
            await gate.reached()
            await asyncio.to_thread(server.stop)
            gate.open()
            with pytest.raises(Unavailable):
                await service.submit("held", id="refused")
            with pytest.raises(Unavailable):
                await service.get("running")

            await asyncio.to_thread(server.start)
            task = await service.wait("running")
            assert (task.state, task.attempt) == ("Succeeded", 1)
            with pytest.raises(TaskNotFound):
                await service.get("refused")


@pytest.fixture
def pooled_address(postgres_address):
    pgbouncer = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not pgbouncer:
        pytest.skip("PgBouncer is not installed")
    server = urlsplit(postgres_address)
    password = f"password={server.password}" if server.password else ""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        Path(folder, "ini").write_text(
            f"[databases]\ndb = host={server.hostname} port={server.port or 5432}"
            f" dbname={server.path[1:]} user={server.username} {password}\n"
            f"[pgbouncer]\nunix_socket_dir = {folder}\nlisten_port = 6432\nauth_type = any\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
            "log_connections = 0\nlog_disconnections = 0\n"
        )
        user = "nobody" if os.geteuid() == 0 else None
        command = [pgbouncer, f"{folder}/ini"]
        with subprocess.Popen(command, user=user, stderr=subprocess.PIPE, text=True) as pooler:
            assert any("process up" in line for line in pooler.stderr)
            yield f"postgresql://any@/db?host={folder}&port=6432"
            pooler.kill()


async def test_no_setting_is_left_on_a_session_that_a_pooler_may_share(node):
    await node.claim(submissions=[new("x")])
    await node.get("x"), await node.store.summary(), await node.store.peek(1, 1)
    for connections in (node.store._writer, node.store._readers):
        assert (
            await connections.fetch("SELECT name FROM pg_settings WHERE source = 'session'") == []
        )


async def test_reads_that_queue_for_a_connection_use_none_of_their_time(node, monkeypatch):
    timed, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: timed.append(1) or timeout(seconds))
    reads = [asyncio.create_task(node.store._readers.fetch("SELECT 1")) for _ in range(200)]
    await asyncio.sleep(0)
    assert len(timed) == READERS
    assert len(await asyncio.gather(*reads)) == 200


async def test_two_thousand_retries_at_once_all_succeed(postgres_address):
    async with gated.create_service(postgres_address, concurrency=0) as service:
        ids = [str(n) for n in range(2000)]
        await asyncio.gather(*(service.submit("echo", "x", id=each) for each in ids))
        await asyncio.gather(*map(service.cancel, ids))
        retried = await asyncio.gather(*map(service.retry, ids))
    assert {task.state for task in retried} == {"Queued"}


async def test_a_prune_that_fails_stops_no_start_and_no_heartbeat(
    postgres_address, connection, caplog
):
    async with gated.create_service(postgres_address) as service:
        await service.wait((await service.submit("echo", "x", id="old")).task.id)
    await connection.execute(
        """CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE query_canceled; END $$;
        CREATE TRIGGER refuse BEFORE DELETE ON sluicegate.tasks EXECUTE FUNCTION refuse()"""
    )
    async with gated.create_service(postgres_address, retention=0) as service:
        while "could not be pruned" not in caplog.text:
            await service.poll()
        assert (await service.wait((await service.submit("echo", "x")).task.id)).result == "x"
        await connection.execute("DROP FUNCTION refuse CASCADE")
        while (await service.list()).tasks:
            await service.poll()
    assert "could not commit" in caplog.text and "ERROR" not in caplog.text


async def test_nodes_work_through_a_transaction_pooler(pooled_address):
    # Heartbeats are an hour apart, so only polling can carry the news.
    web = gated.create_service(pooled_address, concurrency=0, node_timeout=43_200)
    async with web, gated.create_service(pooled_address, node_timeout=43_200):
        await asyncio.gather(*(web.submit("echo", str(n), id=str(n)) for n in range(20)))
        tasks = await asyncio.gather(*(web.wait(str(n)) for n in range(20)))
    assert [task.result for task in tasks] == [str(n) for n in range(20)]

    left = "SELECT pg_listening_channels() UNION SELECT name FROM pg_prepared_statements"
    async with await psycopg.AsyncConnection.connect(pooled_address, autocommit=True) as other:
        for _ in range(3):  # The pooler hands out its sessions in turn.
            assert await (await other.execute(left)).fetchall() == []


@pytest.mark.parametrize(
    "pattern",
    [
        "postgresql://me:hunter2@127.0.0.1:{port}/db",
        "postgresql+asyncpg://me:hunter2@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://me:x/hunter2@127.0.0.1:{port}/db",
        "postgresql://me:x#hunter2@127.0.0.1:{port}/db",
        "postgresql://me:x?hunter2@127.0.0.1:{port}/db",
        "postgresql://me:x@hunter2@127.0.0.1:{port}/db",
        "postgresql://me:[hunter2]@127.0.0.1:{port}/db",
        "postgresql://me:hunter2",
        "postgresql:/me:hunter2@127.0.0.1:{port}/db",
        "mysql://me:hunter2@127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} password=hunter2",
    ],
)
async def test_a_bad_address_gets_one_line_with_no_password(pattern):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(StoreError) as refused:
            await start_and_stop(pattern.format(port=not_listening.getsockname()[1]))
    assert "\n" not in str(refused.value)
    assert "hunter2" not in "".join(traceback.format_exception(refused.value))


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    for name in ("driver", "address", "connection"):
        monkeypatch.delitem(sys.modules, f"sluicegate.store.postgres.{name}", raising=False)
    with pytest.raises(StoreError, match=r"\[postgres\] extra"):
        create_store("postgresql://127.0.0.1/db", "one", lambda: None)
