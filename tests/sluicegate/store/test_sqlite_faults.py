"""What can happen to a SQLite file and its disk while nodes use it."""

import asyncio
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from sluicegate import Service, StoreError, Unavailable
from sluicegate.store.sqlite.file import SqliteFile
from tests.support import gated
from tests.support.servers import ROOT, environment, listening


@pytest.mark.parametrize("part", ["", "-wal", "-locks", "*"])
async def test_once_a_part_of_the_store_is_deleted_nothing_more_is_accepted(sqlite_address, part):
    async with gated.create_service(sqlite_address) as service, listening(service.app) as http:
        await service.submit("echo", "x", id="before", delay=999)
        for path in Path(sqlite_address).parent.glob(f"tasks.db{part}"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        answers = [await http.post("/tasks", json={"id": "after", "text": "x"}) for _ in range(2)]
        answers += [await http.get("/readyz"), await http.get("/tasks/before")]
    assert [answer.status_code for answer in answers] == [503] * 4
    assert all("was deleted or replaced" in answer.json()["detail"] for answer in answers)
    if part in ("-wal", "-locks"):
        async with Service(sqlite_address) as restarted:
            assert (await restarted.get("before")).state == "Queued"


async def test_a_backup_that_is_moved_over_the_store_stays_whole(sqlite_address):
    backup = f"{sqlite_address}.backup"
    async with gated.create_service(backup, concurrency=0) as service:
        await service.submit("echo", "x", id="backed up")
    async with gated.create_service(sqlite_address, concurrency=0) as service:
        for _ in range(50):
            await service.submit("echo", "x" * 5000)
        os.replace(backup, sqlite_address)
        with pytest.raises(Unavailable, match="was deleted or replaced"):
            await service.submit("echo", "x")
    with closing(sqlite3.connect(sqlite_address)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    async with Service(sqlite_address) as service:
        assert [task.id for task in (await service.list()).tasks] == ["backed up"]


@pytest.mark.parametrize("change", ["replaced", "deleted"])
async def test_a_new_node_waits_for_those_of_the_file_that_was_there(
    sqlite_address, change, caplog
):
    backup = f"{sqlite_address}.backup"
    await Service(backup).migrate()
    async with gated.create_service(sqlite_address, concurrency=0, node_timeout=43_200) as old:
        await old.submit("echo", "x")
        os.replace(backup, sqlite_address) if change == "replaced" else os.unlink(sqlite_address)
        new = gated.create_service(sqlite_address, concurrency=0)
        starting = asyncio.create_task(new.migrate())
        while "stop those first" not in caplog.text:
            assert not starting.done()
            await asyncio.sleep(0)
    await starting
    async with new:
        await new.submit("echo", "x", id="kept")
    async with new:
        assert [task.id for task in (await new.list()).tasks] == ["kept"]


async def test_a_file_that_cannot_have_a_write_ahead_log_is_refused(sqlite_address, monkeypatch):
    def without_shared_memory(file):
        return sqlite3.connect(f"file:{file.name}?vfs=unix-dotfile", uri=True, isolation_level=None)

    monkeypatch.setattr(SqliteFile, "connect", without_shared_memory)
    with pytest.raises(StoreError, match="write-ahead log"):
        await Service(sqlite_address).migrate()


async def fill_expire_and_heal(folder, how):
    """This runs in a process of its own, on a disk of its own."""
    now = [2e9]
    service = gated.create_service(f"{folder}/tasks.db", retention=1000, node_timeout=10**6)
    service.configure(clock=lambda: now[0])
    if how == "by a limit on file size":
        resource.setrlimit(resource.RLIMIT_FSIZE, (6 * 2**20, resource.RLIM_INFINITY))

    async def submit():
        return await service.submit("echo", os.urandom(20_000).hex())

    async with service:
        for _ in range(30):
            await submit()
        if how == "by another program":
            with suppress(OSError), open(f"{folder}/filler", "wb", buffering=0) as filler:
                while filler.write(bytes(4096)):
                    pass
        with pytest.raises(Unavailable):
            for _ in range(2000):
                await submit()
        while (await service.list()).tasks:
            now[0] += 1001
            with suppress(Unavailable):
                await service.poll()
        while True:
            with suppress(Unavailable):
                submission = await submit()
                break
        assert (await service.wait(submission.task.id)).state == "Succeeded"


@pytest.mark.parametrize("how", ["by tasks", "by another program", "by a limit on file size"])
def test_a_full_disk_heals_when_its_tasks_expire(tmp_path, how):
    alone = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    script = 'mount -t tmpfs -o size=24m tmpfs "$1" && exec "$0" "$3" "$1" "$2"'
    command = [*alone, "sh", "-c", script, sys.executable, tmp_path, how, __file__]
    ran = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, timeout=100)
    assert ran.returncode == 0, ran.stderr.decode()


if __name__ == "__main__":
    asyncio.run(fill_expire_and_heal(*sys.argv[1:]))
