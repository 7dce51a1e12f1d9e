"""A SQLite store beside other users, other programs, and handlers that get in its way."""

import asyncio
import fcntl
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from sluicegate import Service, StoreError, Unavailable
from sluicegate.ownership import connection
from sluicegate.runtime import forks
from sluicegate.store.commands import Admit, Record
from sluicegate.store.interface import CommitRejected
from sluicegate.store.sqlite import driver, locks
from sluicegate.store.sqlite import file as sqlite_file
from sluicegate.store.sqlite.backup import back_up
from tests.support import gated
from tests.support.servers import ROOT, Process, environment
from tests.support.stores import new

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's locks")

SUBMIT = """
import sys
from tests.support.gated import create_service
create_service(sys.argv[1]).blocking.submit("echo", "x", id=sys.argv[2])
"""
PLAIN = """
import sqlite3, sys
connection = sqlite3.connect(sys.argv[1], isolation_level=None)
connection.execute(sys.argv[2]).fetchall()
connection.close()
"""


def run(*arguments):
    with Process(*arguments) as process:
        assert process.wait() == 0, process.output


async def ids(address):
    with closing(sqlite3.connect(address)) as plain:
        assert plain.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    async with Service(address).connect() as service:
        return {task.id for task in (await service.list()).tasks}


@contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)


def modes(folder):
    found = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob("*")}
    return sorted(mode for _, mode in found)


@pytest.mark.parametrize(
    ("mask", "expected"), [(0o022, [0o600, 0o700]), (0o002, [0o660, 0o770]), (0, [0o660, 0o770])]
)
async def test_others_have_no_access_to_a_new_store_its_side_files_or_a_backup(
    tmp_path, monkeypatch, mask, expected
):
    monkeypatch.chdir(tmp_path)
    with umask(mask):
        async with gated.create_service(None) as service:
            await service.submit("echo", "secret")
            back_up("sluicegate.db", tmp_path / "copy.db")
            assert len(list(tmp_path.iterdir())) == 6
            assert modes(tmp_path) == expected


async def test_an_existing_store_keeps_its_mode_and_its_side_files_follow(tmp_path):
    await Service(tmp_path / "tasks.db").migrate()
    (tmp_path / "tasks.db").chmod(0o664)
    with umask(0o077):
        async with Service(tmp_path / "tasks.db"):
            assert modes(tmp_path) == [0o664, 0o775]


AS_USER = """
import asyncio, os, sys
from tests.support.gated import create_service

async def main(address, user):
    async with create_service(address + user):  # All is imported before the rights are given up.
        pass
    os.setgroups([54321]), os.setgid(int(user)), os.setuid(int(user)), os.umask(0o002)
    async with create_service(address) as service:
        await service.submit("echo", "x", id=user)
        print("sees", len((await service.list()).tasks))
        await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""


def test_two_users_of_one_group_share_a_store():
    if os.geteuid():
        pytest.skip("needs root, to be two users")
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 0, 54321)
        os.chmod(folder, 0o2770)
        with Process("-c", AS_USER, f"{folder}/tasks.db", 54322) as first:
            first.expect("sees 1")
            with Process("-c", AS_USER, f"{folder}/tasks.db", 54323) as second:
                second.expect("sees 2")


@linux_only
async def test_a_handler_that_archives_the_store_harms_nothing(sqlite_address, tmp_path_factory):
    service = gated.create_service(sqlite_address)

    @service.task
    def archive() -> None:
        shutil.make_archive(
            tmp_path_factory.mktemp("out") / "a", "tar", Path(sqlite_address).parent
        )

    async with service:
        await service.result(await service.submit(archive, id="archive"))
        run("-c", PLAIN, sqlite_address, "SELECT count(*) FROM tasks")
        await service.submit("echo", "x", id="after a plain connection")
        run("-c", SUBMIT, sqlite_address, "by a script")
        await service.submit("echo", "x", id="last")
        assert await service.result("by a script") == "x"
    assert await ids(sqlite_address) == {
        "archive",
        "after a plain connection",
        "by a script",
        "last",
    }


async def test_closing_the_store_leaves_the_locks_of_the_apps_own_connection(sqlite_address):
    await Service(sqlite_address).migrate()
    with closing(sqlite3.connect(sqlite_address)) as own:
        own.execute("SELECT count(*) FROM tasks").fetchall()
        await Service(sqlite_address).migrate()
        run("-c", PLAIN, sqlite_address, "SELECT count(*) FROM tasks")
        assert os.path.exists(f"{sqlite_address}-wal")
    await Service(sqlite_address).migrate()
    assert not os.path.exists(f"{sqlite_address}-wal")
    file = os.stat(sqlite_address)
    assert (file.st_dev, file.st_ino) not in map(forks.identity, forks.open_descriptors())


@linux_only
async def test_a_log_that_another_has_replaced_is_never_checkpointed(sqlite_address):
    await Service(sqlite_address).migrate()
    async with gated.create_service(sqlite_address, concurrency=0, node_timeout=10**6) as service:
        await service.submit("echo", "x" * 50_000, id="only in the old log")
        os.unlink(f"{sqlite_address}-wal")
        os.unlink(f"{sqlite_address}-shm")
        run("-c", PLAIN, sqlite_address, "CREATE TABLE theirs AS SELECT 7 AS n")
        before = Path(sqlite_address).read_bytes()
        with pytest.raises(Unavailable, match="needs a restart"):
            await service.submit("echo", "x")
    assert Path(sqlite_address).read_bytes() == before
    assert await ids(sqlite_address) == set()
    with closing(sqlite3.connect(sqlite_address)) as plain:
        assert plain.execute("SELECT n FROM theirs").fetchall() == [(7,)]


@pytest.mark.parametrize("part", ["-wal", "-shm"])
async def test_nobody_begins_a_new_log_beside_a_deleted_one(sqlite_address, part, monkeypatch):
    monkeypatch.setattr(connection, "OPEN_PATIENCE", 0)
    async with gated.create_service(sqlite_address, concurrency=0, node_timeout=10**6) as service:
        await service.submit("echo", "x", id="accepted")
        os.unlink(sqlite_address + part)
        with pytest.raises(StoreError, match="deleted or replaced"):
            async with Service(sqlite_address).connect():
                pass
    assert await ids(sqlite_address) == {"accepted"}


async def test_an_idle_submitter_lets_go_of_a_deleted_log(sqlite_address, monkeypatch):
    monkeypatch.setattr(driver, "LOSS_INTERVAL", 0.01)
    web = gated.create_service(sqlite_address)
    web.blocking.submit("echo", "x", id="before")
    os.unlink(f"{sqlite_address}-wal")
    async with gated.create_service(sqlite_address) as worker:
        web.blocking.submit("echo", "x", id="after")
        assert [await worker.result(each) for each in ("before", "after")] == ["x", "x"]
    web.blocking.close()


@pytest.mark.parametrize(
    ("command", "part"), [(["work"], "-wal"), (["serve", "--port=0"], "-shm"), (["work"], "")]
)
def test_a_node_that_needs_a_restart_exits_with_status_1(sqlite_address, command, part):
    arguments = *command, "tests.support.gated", "--store", sqlite_address
    with Process("-m", "sluicegate", *arguments, NODE_TIMEOUT="1.2") as node:
        node.expect("Sluicegate is")
        os.unlink(sqlite_address + part)
        assert node.wait() == 1
    assert f"Error: {sqlite_address}{part} was deleted or replaced" in node.output


async def test_a_process_that_is_stuck_with_the_turn_holds_nobody_up(sqlite_address, monkeypatch):
    monkeypatch.setattr(sqlite_file, "TURN_PATIENCE", 0.01)
    await Service(sqlite_address).migrate()
    size = os.path.getsize(sqlite_address)
    with open(f"{sqlite_address}-locks/write") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        async with gated.create_service(sqlite_address) as service:
            for _ in range(6):
                assert await service.result(await service.submit("echo", "x" * 500_000))
            assert os.path.getsize(sqlite_address) == size  # Only the turn's holder may checkpoint.
            fcntl.flock(turn, fcntl.LOCK_UN)
            await service.submit("echo", "x")
            assert os.path.getsize(sqlite_address) > size


@pytest.mark.parametrize("command", [lambda: admit("late"), lambda: Record([])])
async def test_a_commit_that_stood_still_is_not_dated_before_one_that_went_past_it(
    sqlite_address, monkeypatch, command
):
    monkeypatch.setattr(sqlite_file, "TURN_PATIENCE", 0.01)
    monkeypatch.setattr(locks, "PULSE_INTERVAL", 3600)
    has_read_the_clock, may_go_on = threading.Event(), threading.Event()
    late, other = (driver.SqliteStore(sqlite_address, name, None) for name in ("late", "other"))
    await late.open()
    await other.open()

    def execute(statement, *values):
        if statement.startswith("INSERT"):
            has_read_the_clock.set()
            may_go_on.wait()
        return connection.execute(statement, *values)

    connection, late._writing = late._writing, SimpleNamespace(execute=execute)
    commit = asyncio.create_task(late.commit([command()]))
    await asyncio.to_thread(has_read_the_clock.wait)
    passing = await other.commit([admit("other")])
    may_go_on.set()
    assert (await commit).now // 1000 >= passing.now // 1000
    await late.close()
    await other.close()


IMPATIENT_SUBMIT = """
from sluicegate.store.sqlite import file
file.LOCK_TIMEOUT = 3 * file.TURN_PATIENCE
"""


@linux_only
@pytest.mark.parametrize("another_is_stuck", [False, True])
async def test_nobody_writes_over_a_slow_commit_whose_process_reads_the_stores_files(
    sqlite_address, another_is_stuck
):
    has_begun, may_end = threading.Event(), threading.Event()

    def slow_disk():
        has_begun.set()
        may_end.wait()

    store = driver.SqliteStore(sqlite_address, "slow", None)
    await store.open()
    trigger = "CREATE TEMP TRIGGER slow AFTER INSERT ON tasks BEGIN SELECT slow_disk(); END"
    await store._writer.run(lambda: store._writing.create_function("slow_disk", 0, slow_disk))
    await store._writer.run(lambda: store._writing.execute(trigger))
    with open(f"{sqlite_address}-locks/write") as turn:
        if another_is_stuck:
            fcntl.flock(turn, fcntl.LOCK_EX)
        commit = asyncio.create_task(store.commit([admit("slow")]))
        await asyncio.to_thread(has_begun.wait)
        Path(f"{sqlite_address}-shm").read_bytes()  # SQLite's write lock goes with the close.
        with Process("-c", IMPATIENT_SUBMIT + SUBMIT, sqlite_address, "other") as other:
            other.wait()
        may_end.set()
        await commit
    await store.close()
    assert "another process holds it" in other.output
    assert await ids(sqlite_address) == {"slow"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("json('{')", "malformed JSON"),
        ("abs(-9223372036854775807 - 1)", "integer overflow"),
        ("zeroblob(2000000000)", "too big"),
        ("RAISE(ABORT, 'a constraint')", "a constraint"),
        ("(SELECT 1 FROM missing)", None),
    ],
)
async def test_a_commit_is_rejected_whole_for_its_data_and_for_nothing_else(value, cause):
    store = driver.SqliteStore(":memory:", "one", None)
    await store.open()
    trigger = f"""CREATE TEMP TRIGGER picky AFTER INSERT ON tasks WHEN new.id = 'bad'
        BEGIN SELECT {value}; END"""
    await store._writer.run(lambda: store._writing.execute(trigger))
    with pytest.raises(Unavailable, match=cause) as failure:
        await store.commit([admit("good", "bad")])
    assert isinstance(failure.value, CommitRejected) == (cause is not None)
    assert await store.get(["good", "bad"]) == {}
    if cause:
        with pytest.raises(CommitRejected, match="surrogates"):
            await store.commit([admit("good", "\ud800")])
        await store.commit([admit("good")])
        assert [*await store.get(["good"])] == ["good"]
    await store.close()


def admit(*ids):
    return Admit([new(each) for each in ids], 100)


async def start_on_a_full_disk(folder):
    """This runs in a process of its own, on a disk of its own."""

    def fill():
        with suppress(OSError), open(f"{folder}/filler", "ab", buffering=0) as filler:
            while filler.write(bytes(4096)):
                pass

    address = f"{folder}/tasks.db"
    with Process("-m", "sluicegate", "work", "tests.support.gated", "--store", address) as crashed:
        crashed.expect("is running")
        run("-c", SUBMIT, address, "old")
        fill()
    fill()
    async with gated.create_service(address, retention=0, node_timeout=1.2) as service:
        while (await service.list()).tasks:
            await service.poll()
    fill()
    for store in (address, f"{folder}/new.db"):
        with pytest.raises(StoreError, match=r"disk is full|No space left"):
            async with gated.create_service(store):
                pass
    with pytest.raises(StoreError, match=r"disk is full|No space left"):
        back_up(address, Path(folder, "copy.db"))
    assert not [*Path(folder).glob("copy*"), *Path(folder).glob("*.partial")]


def test_a_node_on_a_full_disk_starts_and_prunes_or_names_the_cause(tmp_path):
    alone = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    script = 'mount -t tmpfs -o size=24m tmpfs "$1" && exec "$0" "$2" "$1"'
    command = [*alone, "sh", "-c", script, sys.executable, tmp_path, __file__]
    ran = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, timeout=100)
    assert ran.returncode == 0, ran.stderr.decode()


if __name__ == "__main__":
    asyncio.run(start_on_a_full_disk(*sys.argv[1:]))


def test_the_time_that_a_process_stands_still_is_no_wait_for_its_turn(tmp_path, monkeypatch):
    (path := tmp_path / "write").touch()
    with path.open() as theirs, path.open() as ours:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        times = [0, 0.001, 16, 16.001]

        def sleep(_):
            if not times:
                fcntl.flock(theirs, fcntl.LOCK_UN)

        clock = SimpleNamespace(monotonic=lambda: times.pop(0), sleep=sleep)
        monkeypatch.setattr(locks, "time", clock)
        monkeypatch.setattr(locks, "_has_mark", lambda *_: True)  # The holder is alive.
        assert locks.Turn(ours.fileno())._wait(0.5, 5) is locks.Holder.WE
