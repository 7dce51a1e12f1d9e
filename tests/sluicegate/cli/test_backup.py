"""`sluicegate backup`, and restoring what it wrote."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sluicegate import Context, Service, StoreError
from sluicegate.store.sqlite import backup
from sluicegate.store.sqlite.backup import back_up
from tests.support import gated
from tests.support.servers import Process

MODULE = "tests.sluicegate.cli.test_backup"

service = Service(":memory:")


@service.task
async def double(n: int) -> int:
    return 2 * n


@service.task
async def order(ctx: Context) -> list[int]:
    doubled = await ctx.map("parts", double, [1, 2])
    return [*doubled, await ctx.receive("go", int)]


def command(*arguments, **options):
    with Process("-m", "sluicegate", "backup", *arguments, **options) as process:
        return process.wait(), process.output


@pytest.mark.parametrize("put_back", [shutil.copyfile, os.replace])
async def test_a_restored_backup_resumes_its_trees_whatever_log_was_left(tmp_path, put_back):
    store, copy = str(tmp_path / "tasks.db"), tmp_path / "copy.db"
    with Process("-m", "sluicegate", "work", MODULE, "--store", store) as node:
        service.configure(store=store)
        async with service.connect():
            await service.submit(order, id="tree")
            async for task in service.watch("tree"):
                if task.waiting and task.waiting.reason == "signal":
                    break
            assert command(copy, SLUICEGATE_STORE=store)[0] == 0
            await service.signal("tree", "go", 0)
            await service.result(await service.submit(double, 5, id="later"))
        node.kill()
    assert os.path.getsize(f"{store}-wal")
    put_back(copy, store)
    async with service:
        await service.signal("tree", "go", 7)
        assert await service.result("tree") == [2, 4, 7]
        assert [task.id for task in (await service.list(roots=True)).tasks] == ["tree"]
    with closing(sqlite3.connect(store)) as plain:
        assert plain.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_a_backup_under_load_holds_every_task_accepted_before_it(tmp_path):
    store, copy, accepted = str(tmp_path / "tasks.db"), tmp_path / "copy.db", []
    async with gated.create_service(store) as busy:
        accepted.append(await busy.submit("echo", "x", id="0"))
        copying = asyncio.create_task(asyncio.to_thread(command, "--store", store, copy))
        while not copying.done():
            accepted.append(await busy.submit("echo", "x", id=str(len(accepted))))
    assert copying.result()[0] == 0
    with closing(sqlite3.connect(copy)) as plain:
        ids = sorted(int(id) for (id,) in plain.execute("SELECT id FROM tasks"))
    assert ids and ids == list(range(len(ids)))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tasks.db", "the store itself"),
        ("link", "the store itself"),
        ("tasks.db-wal", "the store itself"),
        ("tasks.db-locks/x", "the store itself"),
        ("monday.db", "exists"),
        (".", "exists"),
        ("no/copy.db", "does not exist"),
    ],
)
async def test_a_backup_overwrites_nothing(tmp_path, name, cause):
    store = await Service(tmp_path / "tasks.db").migrate()
    (tmp_path / "link").symlink_to(store)
    (tmp_path / "monday.db").write_text("kept")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(StoreError, match=cause):
        back_up(store, tmp_path / name)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


async def test_a_backup_has_its_name_only_once_it_is_synced(tmp_path, monkeypatch):
    def fail(path):
        assert Path(path).stat().st_size and not (tmp_path / "copy.db").exists()
        raise OSError("the disk broke")

    store = await Service(tmp_path / "tasks.db").migrate()
    monkeypatch.setattr(backup, "_sync", fail)
    with pytest.raises(StoreError, match="the disk broke"):
        back_up(store, tmp_path / "copy.db")
    assert {path.name for path in tmp_path.iterdir()} == {"tasks.db", "tasks.db-locks"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "sluicegate.db: there is no such file"), (["--store=postgres://127.0.0.1/x"], "pg_dump")],
)
def test_a_store_that_cannot_be_copied_gets_one_clear_line(tmp_path, arguments, cause):
    code, output = command(*arguments, "copy.db", cwd=tmp_path)
    assert (code, output.count("\n"), list(tmp_path.iterdir())) == (1, 1, [])
    assert cause in output


def test_the_advice_for_postgresql_names_the_services_own_schema(tmp_path):
    (tmp_path / "app.py").write_text(
        "from sluicegate import Service\n"
        "service = Service('postgres://127.0.0.1/x', schema='staging')\n"
    )
    assert "pg_dump --schema staging" in command("app:service", "copy.db", cwd=tmp_path)[1]
