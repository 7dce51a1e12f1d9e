"""`Hooks`: when each method is called, and what a fault in it does."""

import asyncio
import os
import re
import threading
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import pytest

from sluicegate import Context, Hooks, InvalidRequest, Service, TaskRequest, call
from sluicegate.ownership import hook_calls
from sluicegate.testing import Harness
from tests.support import gated, hooked
from tests.support.gates import Gate
from tests.support.running import declare, everywhere
from tests.support.servers import ROOT, listening


class Record(Hooks):
    def __init__(self):
        self.requests, self.endings = [], []

    def submitting(self, request):
        self.requests.append(request)
        return {"thread": str(threading.get_ident())}

    def ended(self, task, attempt):
        self.endings.append((task, attempt))


class Faulty(Hooks):
    @contextmanager
    def running(self, ctx):
        fault = ctx.meta["fault"] if ctx.attempt == 1 else None
        if fault == "before":
            raise OSError("before")
        with suppress(KeyError):
            yield
        if fault == "after":
            raise OSError("after")


def works(fails: bool) -> str:
    if fails:
        raise KeyError("the handler's own")
    return "done"


async def _later():
    await asyncio.sleep(0)
    return hooked.is_inside_hook()


def returns_an_awaitable():
    return _later()


async def test_the_manuals_hooks_carry_a_tenant():
    page = {}
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/hooks.md").read_text())[1], page)
    async with Harness(page["service"]) as harness:
        page["tenant"].set("acme")
        assert (await harness.run(page["greet"])).result == "Hello, acme"
    assert page["outcomes"] == {("acme", "succeeded"): 1}


async def test_submitting_sees_each_way_to_submit_alike():
    service = gated.create_service(hooks=[record := Record()])
    async with service, listening(service.app) as http:
        first = await service.submit(call(gated.echo, "x"), meta={"own": "1", "thread": "none"})
        await service.submit_many([TaskRequest(gated.echo, "x", id="batch")])
        await http.post("/tasks", json={"id": "http", "text": " x "})
        await http.post("/batches", json={"tasks": [{"id": "http batch", "input": "x"}]})
        with pytest.raises(InvalidRequest):
            await service.submit(gated.echo, 1)
    assert first.task.meta == {"own": "1", "thread": str(threading.get_ident())}
    assert [(each.id, each.kind, each.input) for each in record.requests] == [
        (id, "echo", "x") for id in (first.task.id, "batch", "http", "http batch")
    ]


def test_a_blocking_submit_calls_submitting_in_its_own_thread(sqlite_address):
    with closing(gated.create_service(sqlite_address, hooks=[Record()]).blocking) as blocking:
        for each in blocking.submit("echo", "x"), *blocking.submit_many([TaskRequest("echo", "x")]):
            assert blocking.get(each.task.id).meta == {"thread": str(threading.get_ident())}


async def test_replays_repeat_neither_submitting_nor_ended():
    service = gated.create_service(hooks=[record := Record()])

    @service.task
    async def parent(ctx: Context) -> None:
        await ctx.add_undo("undo", gated.echo, "undo")
        await ctx.map("map", gated.echo, ["a", "b"])
        await ctx.delay("later", 60)

    async with Harness(service, replay=True) as harness:
        await harness.run(parent)
    assert [each.input for each in record.requests] == [None, "a", "b"]
    assert [task.kind for task, _ in record.endings] == ["echo", "echo", "parent"]


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (OSError("no"), OSError, "no"),
        ("text", TypeError, "Answers.submitting must return a mapping"),
        ({"number": 1}, InvalidRequest, "only strings"),
        ({"long": "x" * 5000}, InvalidRequest, "over the limit"),
    ],
)
async def test_a_fault_in_submitting_refuses_the_task(answer, error, words):
    class Answers(Hooks):
        def submitting(self, request):
            if isinstance(answer, Exception):
                raise answer
            return answer

    async with gated.create_service(hooks=[Answers()]) as service:
        with pytest.raises(error, match=words):
            await service.submit("echo", "x")
        assert (await service.list()).tasks == []


@everywhere
async def test_running_is_in_the_handlers_own_task_thread_or_process(place):
    service = Service(hooks=[hooked.Marks()])
    declare(service, hooked.is_inside_hook, place)
    service.task(name="awaited", process=place == "process")(returns_an_awaitable)
    async with Harness(service) as harness:
        assert (await harness.run("work")).result is True
        assert (await harness.run("awaited")).result is True


@everywhere
async def test_a_fault_in_running_fails_the_attempt_and_it_can_suppress_nothing(place):
    service = Service(hooks=[Faulty()])
    declare(service, works, place, retries=1)
    async with Harness(service) as harness:
        for fault in "before", "after":
            task = await harness.run("work", False, meta={"fault": fault})
            first, second = await service.attempts(task.id)
            assert (first.error.message, second.outcome) == (fault, "succeeded")
        assert (await harness.run("work", True, meta={"fault": ""})).error.type == "KeyError"


async def test_hooks_that_cannot_reach_a_process_fail_its_task_with_advice():
    service = Service(hooks=[hooked.LockedMarks()])
    service.task(process=True, retries=3)(os.getpid)
    async with Harness(service) as harness:
        task = await harness.run(os.getpid)
    assert task.attempt == 1 and "a global of the module" in task.error.message


async def test_ended_is_shown_each_attempt_as_it_was_stored(address):
    service, gate = Service(address, hooks=[record := Record()]), Gate()
    service.task(retries=1, backoff=0)(works)
    service.task(name="slow", timeout=0.01)(Gate().hold)
    service.task(name="held")(gate.hold)
    async with service:
        await service.submit(works, False, id="a")
        await service.submit(works, True, id="b")
        await service.submit("slow", id="c")
        await service.submit("held", id="d")
        await gate.reached()
        await service.cancel("d")
        for id in "abc":
            await service.wait(id)
        stored = [(id, attempt) for id in "abcd" for attempt in await service.attempts(id)]
    endings = sorted(record.endings, key=lambda ending: ending[0].id)
    assert [(task.id, attempt) for task, attempt in endings] == stored
    assert (
        " ".join(each.outcome for _, each in stored) == "succeeded failed failed timeout cancelled"
    )
    assert endings[0][0].result == "done"


async def test_a_slow_or_faulty_ended_harms_no_task_and_its_backlog_is_bounded(caplog, monkeypatch):
    monkeypatch.setattr(hook_calls, "MAX_BACKLOG", 3)
    go = threading.Event()

    class Stuck(Hooks):
        def ended(self, task, attempt):
            go.wait(60)
            raise SystemExit

    async with gated.create_service(hooks=[Stuck(), record := Record()]) as service:
        for id in "abcde":
            assert await service.result(await service.submit("echo", id, id=id)) == id
        await service.poll()
        go.set()
    assert [task.id for task, _ in record.endings] == ["a", "b", "c"]
    assert [
        (each.sluicegate_id, each.getMessage()) for each in caplog.records if each.exc_info
    ] == [(id, f"Stuck.ended failed for {id!r}") for id in "abc"]
    assert "missed up to 2 calls" in caplog.text


async def test_ended_can_submit_even_while_the_node_stops(sqlite_address):
    stopping = threading.Event()

    class FollowsUp(Hooks):
        def ended(self, task, attempt):
            stopping.wait(60)
            service.blocking.submit("echo", "x", id="next")

    async with gated.create_service(sqlite_address, hooks=[FollowsUp()]) as service:
        await service.result(await service.submit("echo", "x"))
        service.stop()
        stopping.set()
    async with service.connect():
        assert (await service.get("next")).state == "Queued"


def test_hooks_that_would_never_run_are_refused():
    async def awaits(self, *_): ...

    def yields(self, ctx):
        yield

    async def yields_later(self, ctx):
        yield

    for members, words in [
        ({"ended": awaits}, "Mine.ended must be a plain def"),
        ({"running": yields}, "Mine.running needs @contextmanager"),
        ({"running": asynccontextmanager(yields_later)}, "Mine.running must be a plain def"),
    ]:
        with pytest.raises(TypeError, match=words):
            Service(hooks=[type("Mine", (Hooks,), members)()])
    with pytest.raises(TypeError, match="instances of a subclass of Hooks"):
        Service(hooks=[Record])
