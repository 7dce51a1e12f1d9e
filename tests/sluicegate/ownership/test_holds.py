"""A task that the code does not fit is held for code that does."""

import time

import pytest

from sluicegate import Context, Service, TaskState
from sluicegate.testing import Harness
from tests.support.gates import until, until_held


def old_mail(to: str, subject: str) -> str:
    return "old"


def new_mail(to: str, subject: str, cc: str = "") -> str:
    return f"copied to {cc}"


WITH_CC = {"to": "ann", "subject": "hi", "cc": "bob"}


def release(address, handler, process=False, **settings):
    service = Service(address, **settings)
    service.task(name="mail", process=process, rerun=False)(handler)
    return service


@pytest.mark.parametrize("process", [False, True])
async def test_an_old_node_holds_a_task_with_a_new_field_for_a_new_node(address, process, caplog):
    new = release(address, new_mail)
    async with release(address, old_mail, process) as old:
        async with new.connect():
            await new.submit("mail", WITH_CC, id="t")
        held = await until_held(old, "t")
        assert (held.state, held.attempt, held.error) == (TaskState.QUEUED, 0, None)
        assert "cc" in held.waiting.detail
        while not (found := (await old.list(waiting="code")).tasks):  # It is being tried again.
            await until_held(old, "t")
        assert [task.id for task in found] == ["t"]
        async with new:
            assert await new.result("t") == "copied to bob"
            assert [each.outcome for each in await new.attempts("t")] == ["succeeded"]
    assert [each.levelname for each in caplog.records if "is held" in each.message] == ["ERROR"]


async def test_a_held_task_is_tried_ever_less_often_and_at_once_by_a_new_node(sqlite_address):
    now = time.time()
    new, old = (release(sqlite_address, each) for each in (new_mail, old_mail))
    for each in (new, old):
        each.configure(clock=lambda: now)
    async with old:
        async with new.connect():
            await new.submit("mail", WITH_CC, id="t")
        waits = []
        for _ in range(12):
            await old.poll(until_idle=True)
            waits.append(await old.poll(until_idle=True))
            now += waits[-1]
        assert waits == [1, 1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
        await old.poll(until_idle=True)
    async with new:  # The clock stands still.
        assert await new.result("t") == "copied to bob"


async def test_a_held_task_can_be_cancelled_and_never_started(address):
    async with release(address, old_mail) as old:
        async with release(address, new_mail).connect() as new:
            await new.submit("mail", WITH_CC, id="t")
        await until_held(old, "t")
        task = await old.cancel("t")
        assert (task.state, task.cleanup, task.waiting) == ("Cancelled", "not_started", None)


async def test_a_rollback_holds_a_waiting_tree_and_runs_none_of_its_undos(address):
    async def new_order(ctx: Context, item: str, gift: bool = False) -> bool:
        await ctx.add_undo("refund", "mail", {"item": "refund"})
        await ctx.receive("go")
        return gift

    async def old_order(ctx: Context, item: str) -> None: ...

    async with release(address, new_order) as new:
        await new.submit("mail", {"item": "book", "gift": True}, id="t")
        await until(new, "t", state=TaskState.RUNNING)
        await new.poll(until_idle=True)
    async with release(address, old_order) as old:
        await old.signal("t", "go")
        held = await until_held(old, "t")
        assert (held.state, held.attempt, held.undo) == (TaskState.RUNNING, 1, None)
    async with new:
        assert await new.result("t") is True
        assert len(await new.attempts("t")) == 1


async def test_the_harness_raises_at_once_for_a_held_child(monkeypatch):
    service = release(":memory:", new_mail)

    @service.task
    async def parent(ctx: Context) -> None:
        child = await ctx.spawn("child", "mail", WITH_CC, delay=1)
        handlers = service._catalog.handlers
        monkeypatch.setitem(handlers, "mail", release("", old_mail)._catalog.handlers["mail"])
        await child.result()

    async with Harness(service) as harness:
        with pytest.raises(RuntimeError, match=r"is held.*cc"):
            await harness.run(parent)
