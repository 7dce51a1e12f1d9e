"""Every process of one app reaches the same store, and no other app's, or is told so."""

import os

import pytest

from sluicegate import Service, StoreError, Unavailable
from sluicegate.testing import Harness
from tests.support import gated
from tests.support.servers import Process, serve

APP = """
from sluicegate import Service
service = Service()

@service.task
def mail(to: str) -> str:
    return to

@service.task(process=True)
def forward(to: str) -> None:
    service.blocking.submit(mail, to, id="forwarded")

if __name__ == "__main__":
    print(service.blocking.result(service.blocking.submit(mail, "ann")))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def sluicegate(*arguments, **variables):
    with Process("-m", "sluicegate", *arguments, **variables) as process:
        return process.wait(), process.output


async def test_the_variable_is_the_default_everywhere(address, folder, monkeypatch):
    monkeypatch.setenv("SLUICEGATE_STORE", address)
    web = gated.create_service(None)
    web.blocking.submit("echo", "blocking", id="a")
    web.blocking.close()
    async with web.connect():
        await web.submit("echo", "connect", id="b")
    assert await web.migrate() == await Service(address).migrate()
    async with gated.create_service(None) as worker:
        assert [await worker.result(each) for each in "ab"] == ["blocking", "connect"]
    assert not (folder / "sluicegate.db").exists()


async def test_code_that_names_another_store_than_the_variable_is_told(monkeypatch, caplog):
    monkeypatch.setenv("SLUICEGATE_STORE", "postgresql://ann:secret@127.0.0.1/db")
    Service(":memory:"), Service(os.environ["SLUICEGATE_STORE"]), Service()
    assert caplog.text == ""
    assert (await Service("own.db").migrate()).endswith("own.db")
    assert "different stores" in caplog.text and "secret" not in caplog.text


async def test_a_harness_never_touches_the_variables_store(folder, monkeypatch):
    monkeypatch.setenv("SLUICEGATE_STORE", str(folder / "production.db"))
    (folder / "harnessed.py").write_text(APP)
    monkeypatch.syspath_prepend(folder)
    service = __import__("harnessed").service
    async with Harness(service) as harness:
        assert (await harness.run("mail", "ann")).result == "ann"
        assert (await harness.run("forward", "ann")).state == "Failed"
    assert list(folder.glob("*.db*")) == []


async def test_a_process_that_only_submits_does_not_create_the_default_store(folder):
    service, tried = gated.create_service(None, concurrency=0), f"{folder}/sluicegate.db"
    async with Harness(service):  # Afterwards, the store must be the default again.
        pass
    with pytest.raises(Unavailable, match=tried):
        service.blocking.submit("echo", "x")
    for opening in (service.connect(), service):
        with pytest.raises(StoreError, match=tried):
            async with opening:
                pass
    assert list(folder.iterdir()) == []
    assert service.blocking.migrate() == tried
    assert service.blocking.submit("echo", "x").accepted
    service.blocking.close()


@pytest.mark.parametrize("store", [None, "a b%41?\udcff.db", "sqlite:///own.db"])
async def test_a_change_of_folder_does_not_move_the_store(folder, store):
    service = gated.create_service(store)
    (elsewhere := folder / "elsewhere").mkdir()
    os.chdir(elsewhere)
    async with service:
        await service.submit("echo", "x", id="here")
    assert service.blocking.get("here").kind == "echo"
    service.blocking.close()
    assert list(elsewhere.iterdir()) == []
    assert (folder / (store or "sluicegate.db").removeprefix("sqlite:///")).exists()


def test_a_second_app_in_the_folder_is_refused_the_default_store(folder):
    for name in ("shop", "blog"):
        (folder / f"{name}.py").write_text(APP)
    with Process("-m", "sluicegate", "work", "shop") as worker:
        worker.expect("is running")
        with Process("shop.py") as script, Process("blog.py") as stranger:
            assert (script.wait(), script.output) == (0, "ann\n")
            assert stranger.wait() == 1 and "handlers are in shop" in stranger.output
    code, output = sluicegate("work", "blog")
    assert code == 1 and "handlers are in shop" in output
    (folder / "sluicegate.db").unlink()
    assert sluicegate("migrate", "blog")[0] == 0


def test_serve_with_no_workers_does_not_create_the_default_store(folder):
    (folder / "shop.py").write_text(APP)
    code, output = sluicegate("serve", "shop", "--port=0", "--concurrency=0")
    assert code == 1 and f"there is no store at {folder}/sluicegate.db" in output


def test_the_demo_takes_only_a_store_that_its_command_line_names(folder):
    with serve(SLUICEGATE_STORE="production.db") as demo:
        demo.expect("ignores SLUICEGATE_STORE")
    with serve("--store", "chosen.db", SLUICEGATE_STORE="production.db"):
        pass
    assert {each.name for each in folder.glob("*.db")} == {"sluicegate-demo.db", "chosen.db"}
