import asyncio
import os
import resource
import signal
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from sluicegate import OutcomeUnknown, Service, StoreError, TaskNotFound, TaskRequest, Unavailable
from sluicegate.models.filters import Filter
from sluicegate.store.commands import NodeKind
from sluicegate.store.sqlite import file as sqlite_file
from sluicegate.store.sqlite.driver import SqliteStore
from tests.support import gated
from tests.support.gates import Gate, Switchboard, next_commit
from tests.support.servers import serve
from tests.support.stores import StoreNode, new, succeeded


def folder_contents(address):
    return {path: path.read_bytes() for path in Path(address).parent.rglob("*") if path.is_file()}


async def refusal(address):
    before = folder_contents(address)
    with pytest.raises(StoreError) as refused:
        async with Service(address):
            pass
    assert folder_contents(address) == before
    return str(refused.value)


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
async def test_another_programs_database_is_refused_untouched(sqlite_address, journal):
    with closing(sqlite3.connect(sqlite_address)) as theirs:
        theirs.executescript(f"PRAGMA journal_mode = {journal}; CREATE TABLE tasks (mine)")
    assert "another program's" in await refusal(sqlite_address)


async def test_a_file_that_is_no_database_is_refused_untouched(sqlite_address):
    Path(sqlite_address).write_text("dear diary\n" * 100)
    assert "not a database" in await refusal(sqlite_address)


async def test_a_newer_file_is_refused_untouched(sqlite_address):
    async with Service(sqlite_address):
        pass
    with closing(sqlite3.connect(sqlite_address)) as connection:
        connection.executescript("PRAGMA user_version = 999")
    assert "upgrade Sluicegate" in await refusal(sqlite_address)


async def test_commits_are_synced_to_a_write_ahead_log(sqlite_address):
    async with Service(sqlite_address) as service:
        store = service._node.store
        sql = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
        assert await store._writer.run(lambda: store._writing.execute(sql).fetchone()) == ("wal", 2)


async def test_an_opening_that_is_cancelled_leaves_no_thread_and_no_living_node(sqlite_address):
    store, loop = SqliteStore(sqlite_address, "one", None), asyncio.get_running_loop()
    connect, may_connect = store._connect_reader, threading.Event()
    threads_before = set(threading.enumerate())

    def connect_late():
        loop.call_soon_threadsafe(opening.cancel)
        may_connect.wait()
        return connect()

    store._connect_reader = connect_late
    opening = asyncio.create_task(store.open())
    await asyncio.wait([opening])
    threads = set(threading.enumerate()) - threads_before
    may_connect.set()
    for thread in threads:
        thread.join(5)
    assert not any(thread.is_alive() for thread in threads)
    assert not store.presence.exists()
    assert not Path(f"{sqlite_address}-wal").exists()  # The last connection has been closed.


def test_no_statement_has_the_json_arrows_that_the_oldest_supported_sqlite_lacks():
    folder = Path(sqlite_file.__file__).parent
    scripts = [*folder.rglob("*.sql"), *folder.parent.glob("queries/*.sql")]
    assert [script.name for script in scripts if "->" in script.read_text()] == []


async def test_memory_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with gated.create_service(":memory:") as service:
        await service.submit("echo", "hi", id="x")
        assert (await service.wait("x")).result == "hi"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "backlog",
    [{}, {"delay": 999}, {"key": "busy"}, {"kind": "limited"}, {"kind": "nobody"}],
    ids=str,
)
async def test_a_commit_does_no_more_work_behind_a_backlog(backlog):
    store = SqliteStore(":memory:", "one", lambda: None)
    await store.open()
    node = StoreNode(store, [NodeKind("a"), NodeKind("limited", max_running=1)])
    steps = []
    await store._writer.run(
        lambda: store._writing.set_progress_handler(lambda: steps.append(1), 10)
    )

    async def cost_of_a_task(name):
        steps.clear()
        [claim] = await node.claim(1, submissions=[new(name, priority=-(len(backlog) > 0))])
        await node.commit(outcomes=[succeeded(claim)], cancels=["x"], retries=["y"], prunes=True)
        await store.page(Filter(), 2**62, 1, "all")
        await store.attempts(name)
        return len(steps)

    await node.claim(submissions=[new("holder", "limited", key="busy")])
    await node.add(*(new(f"few{n}", **backlog) for n in range(5)))
    usual = await cost_of_a_task("before")
    await node.add(*(new(f"many{n}", **backlog) for n in range(5000)))
    assert await cost_of_a_task("after") < usual * 1.2
    await store.close()


async def test_a_submit_waits_for_a_foreign_write_lock_while_reads_go_on(sqlite_address):
    async with gated.create_service(sqlite_address) as service:
        await service.submit("echo", "before", id="before", delay=999)
        with closing(sqlite3.connect(sqlite_address)) as intruder:
            intruder.execute("BEGIN IMMEDIATE")
            submitting = asyncio.create_task(service.submit("echo", "during", id="during"))
            assert (await service.get("before")).state == "Queued"
            assert not submitting.done()
        assert (await submitting).accepted


async def test_a_lock_that_lasts_refuses_submits_and_loses_no_result(sqlite_address, monkeypatch):
    monkeypatch.setattr(sqlite_file, "LOCK_TIMEOUT", 0.05)
    service, gate = Service(sqlite_address), Gate()
    service.task(name="held")(gate.hold)
    async with service:
        await service.submit("held", id="running")
        await gate.reached()
        with closing(sqlite3.connect(sqlite_address)) as intruder:
            intruder.execute("BEGIN IMMEDIATE")
            gate.open()
            with pytest.raises(Unavailable, match="locked"):
                await service.submit("held", id="refused")
            assert "locked" in service._node.not_ready_because
        assert (await service.wait("running")).attempt == 1
        assert service._node.not_ready_because is None
        with pytest.raises(TaskNotFound):
            await service.get("refused")


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_a_full_disk_gives_503_and_heals_without_a_restart(sqlite_address):
    unlimited = resource.RLIM_INFINITY
    with Switchboard() as board, serve("tests.support.gated", "--store", sqlite_address) as server:
        server.http.post("/tasks", json={"id": "running", "kind": "coroutine", "input": board.port})
        line = board.answer()
        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (0, unlimited))
        line.finish()
        refused = server.http.post("/tasks", json={"id": "refused", "text": "x"})
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert server.http.get("/readyz").status_code == 503

        resource.prlimit(server.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        task = server.http.get("/tasks/running?wait=60").json()
        assert (task["result"], task["attempt"]) == ("done", 1)
        assert server.http.get("/tasks/refused").status_code == 404
        assert server.http.post("/tasks", json={"id": "refused", "text": "x"}).status_code == 202


async def test_a_result_that_fits_is_saved_while_a_larger_one_does_not(sqlite_address):
    service, gate = Service(sqlite_address), Gate()

    @service.task
    async def sized(size: int):
        await gate.hold()
        return "x" * size

    async with service:
        store = service._node.store

        async def limit_pages(pages):
            sql = f"PRAGMA max_page_count = {pages}"
            await store._writer.run(lambda: store._writing.execute(sql).fetchall())

        await service.submit_many([TaskRequest(sized, n, id=str(n)) for n in (500_000, 1)])
        await limit_pages(1)  # which means the size that it has now
        gate.open()
        assert (await service.wait("1")).result == "x"
        assert not (await service.get("500000")).done
        await limit_pages(10**6)
        assert (await service.wait("500000")).attempt == 1


async def test_with_retention_the_file_stops_growing(sqlite_address):
    async def size_after_rounds(rounds):
        async with gated.create_service(sqlite_address, retention=0) as service:
            for _ in range(rounds):
                await service.submit_many([TaskRequest("echo", "x" * 500)] * 600)
                while (await service.list()).tasks:
                    service._node.lease.renew_early()
                    await next_commit(service)
        return os.path.getsize(sqlite_address)

    settled = await size_after_rounds(2)
    assert await size_after_rounds(8) < settled * 1.3


def test_a_node_is_not_dead_until_its_worker_processes_are(sqlite_address):
    with Switchboard() as board, serve("tests.support.gated", "--store", sqlite_address) as server:
        server.http.post("/tasks", json={"id": "x", "kind": "process", "input": board.port})
        line, [node] = board.answer(), server.http.get("/overview").json()["nodes"]
        observer = sqlite_file.SqliteFile(sqlite_address, "observer")
        os.killpg(line.pid, signal.SIGSTOP)  # with the guardian that would kill it
        server.process.kill()
        server.process.wait()
        try:
            assert observer.is_alive(node["id"])
        finally:
            os.killpg(line.pid, signal.SIGKILL)
        while observer.is_alive(node["id"]):
            pass


@pytest.mark.parametrize(
    ("name", "in_doubt"),
    [("FULL", False), ("IOERR_WRITE", False), ("IOERR_FSYNC", True), ("IOERR_SHMSIZE", True)],
)
async def test_only_an_error_before_the_last_write_is_a_refusal(name, in_doubt):
    def fail(**_):
        error = sqlite3.OperationalError(name)
        error.sqlite_errorname = f"SQLITE_{name}"
        raise error

    async with gated.create_service() as service:
        service._node.store._file.writing = fail
        with pytest.raises(Unavailable) as failure:
            await service.submit("echo", "x")
    assert isinstance(failure.value, OutcomeUnknown) == in_doubt
