"""`debounce`, `unique` and `expires`. Sending an id again is harmless with each."""

import asyncio
from contextlib import aclosing
from datetime import timedelta

import pytest

from sluicegate import (
    InvalidRequest,
    QueueFull,
    Service,
    TaskConflict,
    TaskError,
    TaskNotFound,
    TaskRequest,
    Waiting,
)
from sluicegate.ownership.admission import COMPARED_PER_COMMIT
from sluicegate.store import constants
from sluicegate.store.commands import UNWOUND_AT_ONCE
from tests.support.gates import until


async def test_a_task_that_waits_for_its_key_names_the_task_that_holds_it(tenants):
    web = await tenants.web()
    tasks = [(await web.submit("note", id=id, key="k")).task for id in "xyz"]
    assert [task.waiting for task in tasks] == [Waiting("node"), *[Waiting("key", "x")] * 2]
    await web.cancel("x")
    assert (await web.get("z")).waiting == Waiting("key", "y")


async def test_a_debounced_task_supersedes_the_one_that_has_not_started(tenants):
    node = await tenants.node(capacity=1, group_capacity=1)
    options = {"key": "k", "debounce": 30, "group": "a"}
    await node.submit("note", "old", id="x", **options)
    tenants.clock.advance(20)
    new = await node.submit("note", "new", id="y", **options)
    assert (new.accepted, new.task) == (True, await node.get("y"))
    assert new.task.run_at - new.task.accepted_at == timedelta(seconds=30)

    again = await node.submit("note", "old", id="x", **options)
    assert (again.accepted, again.task.state) == (False, "Cancelled")
    assert again.task.error == TaskError("Superseded", "its place was taken by y")
    assert again.task.cleanup == "not_started"

    tenants.clock.advance(29)
    assert await node.poll(until_idle=True) == 1
    tenants.clock.advance(1)
    await node.poll(until_idle=True)
    assert tenants.started == ["new"]


async def test_a_debounced_task_supersedes_a_whole_backlog_of_its_key(tenants):
    web, backlog = await tenants.web(), constants.SUPERSEDED_BY_A_SUBMIT + UNWOUND_AT_ONCE + 1
    await web.submit_many([TaskRequest("note", key="k")] * backlog)
    options = [("o", 5), ("k", 5), ("k", None)]
    other, new, later = await web.submit_many(
        [TaskRequest("note", key=key, debounce=wait) for key, wait in options]
    )
    assert await web.count(error="Superseded") == backlog
    queued = (await web.list(state="Queued")).tasks
    assert {task.id for task in queued} == {other.task.id, new.task.id, later.task.id}


async def test_a_batch_of_many_debounces_keeps_its_order(tenants):
    web, keys = await tenants.web(), ["k", None, "k", "other"] * COMPARED_PER_COMMIT
    requests = [
        TaskRequest("note", id=f"n{n}", key=key, debounce=key and 5) for n, key in enumerate(keys)
    ]
    answers = await web.submit_many([*requests, requests[0]])
    assert [each.accepted for each in answers] == [True] * len(keys) + [False]
    queued = (await web.list(state="Queued")).tasks
    assert [task.id for task in queued if task.key] == [each.task.id for each in answers[-2:-4:-1]]
    assert len(queued) == COMPARED_PER_COMMIT + 2


async def test_a_debounce_ends_at_ten_times_its_length(tenants):
    web = await tenants.web()
    first = (await web.submit("note", key="k", debounce=10)).task
    for _ in range(11):
        tenants.clock.advance(9)
        last = (await web.submit("note", key="k", debounce=10)).task
    assert last.run_at - first.accepted_at == timedelta(seconds=100)


async def test_a_debounce_leaves_a_running_task_and_other_kinds_alone(tenants):
    node = await tenants.node()
    await node.submit("held", id="running", key="k")
    await tenants.gate.reached()
    await node.submit("note", id="other", key="k")
    await node.submit("held", id="next", key="k", debounce=1)
    states = [(await node.get(id)).state for id in ("running", "other", "next")]
    assert states == ["Running", "Queued", "Queued"]


async def test_a_debounced_task_that_is_refused_supersedes_nothing(tenants):
    web = await tenants.web(group_capacity=1)
    await web.submit("note", group="full")
    await web.submit("note", id="x", key="k", debounce=1, group="a")
    with pytest.raises(QueueFull):
        await web.submit("note", key="k", debounce=1, group="full")
    assert (await web.get("x")).state == "Queued"


@pytest.mark.parametrize(("option", "accepted"), [({"debounce": 5}, 40), ({"unique": True}, 1)])
async def test_of_many_at_once_on_several_nodes_one_is_left(tenants, option, accepted):
    webs = [await tenants.web() for _ in range(2)]
    submits = (webs[number % 2].submit("note", key="k", **option) for number in range(40))
    assert sum(each.accepted for each in await asyncio.gather(*submits)) == accepted
    assert len((await webs[0].list(state="Queued")).tasks) == 1


async def test_the_id_of_a_unique_submit_leads_to_the_task_that_it_was_answered_with(tenants):
    node = await tenants.node(capacity=1)
    await node.submit("held", id="x", key="k")
    await tenants.gate.reached()
    await node.submit("note", delay=60)  # The queue is full, which must not matter.
    answer = await node.submit("held", id="y", key="k", unique=True)
    assert (answer.accepted, answer.task.id) == (False, "x")
    assert await node.signal("y", "hello") is True
    async with aclosing(node.watch("y")) as changes:
        assert (await anext(changes)).id == "x"

    tenants.gate.open()
    assert (await node.wait("y")).id == (await node.cancel("y")).id == "x"
    assert [len(await node.attempts("y")), await node.steps("y")] == [1, []]
    assert [chunk async for chunk in node.output("y")] == []
    resent = await node.submit("held", id="y", key="k", unique=True)
    assert (resent.accepted, resent.task.id, resent.task.state) == (False, "x", "Succeeded")
    with pytest.raises(TaskConflict):
        await node.submit("note", id="y")


async def test_a_unique_submit_passes_over_a_task_that_is_cancelling(tenants):
    service = tenants.declare()

    @service.task
    async def slow_to_stop():
        try:
            await asyncio.Event().wait()
        finally:
            await tenants.gate.hold()

    async with service:
        await service.submit(slow_to_stop, id="x", key="k", unique=True)
        await until(service, "x", state="Running")
        await service.cancel("x", wait=0)
        answer = await service.submit(slow_to_stop, key="k", unique=True)
        tenants.gate.open()
    assert (answer.accepted, answer.task.waiting) == (True, Waiting("key", "x"))


async def test_such_an_id_is_forgotten_after_the_retention(tenants):
    web = await tenants.web(retention=60)
    await web.submit_many([TaskRequest("note", id=id, key="k", unique=True) for id in "xy"])
    assert (await web.get("y")).id == "x"
    tenants.clock.advance(60)
    with pytest.raises(TaskNotFound):
        while await web.get("y"):
            await web.poll()


async def test_a_task_that_has_not_started_in_time_expires_and_a_retry_clears_that(tenants, caplog):
    node = await tenants.node()
    await node.pause(kind="note")
    await node.submit("note", "late", id="x", delay=100, expires=10, key="k")
    await node.submit("held", key="k")
    tenants.clock.advance(109)
    assert await node.poll() == 1
    tenants.clock.advance(1)
    await node.resume(kind="note")
    task = await node.get("x")
    assert (task.state, task.error.type, task.cleanup) == ("Failed", "Expired", "not_started")
    assert "'x' failed before it started" in caplog.text
    await tenants.gate.reached()  # It has passed its key on.
    assert not (await node.submit("note", "late", id="x", expires=10)).accepted

    await node.retry("x")
    tenants.clock.advance(1000)
    tenants.gate.open()
    assert (await node.wait("x")).state == "Succeeded"


async def test_a_task_that_has_started_never_expires(tenants):
    service = tenants.declare()
    service.task(name="flaky", retries=1, backoff=60)(lambda: 1 / 0)
    async with service:
        await service.submit("flaky", id="x", expires=1)
        tenants.clock.advance(await service.poll(until_idle=True) + 1)
        await service.poll()
        task = await service.wait("x")
    assert (task.attempt, task.error.type) == (2, "ZeroDivisionError")


async def test_none_starts_when_more_expire_than_one_commit_ends(tenants):
    web = await tenants.web()
    for _ in range(constants.ADVANCED_AT_ONCE // 500 + 1):
        await web.submit_many([TaskRequest("note", expires=1)] * 500)
    await web.submit("note", "in time", id="last")
    tenants.clock.advance(1)
    await (await tenants.node()).wait("last")
    assert tenants.started == ["in time"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"debounce": 1}, "debounce: needs a key"),
        ({"unique": True}, "unique: needs a key"),
        ({"unique": "no", "key": "k"}, "unique: must be true or false"),
        ({"debounce": 1, "unique": True, "key": "k"}, "either debounce or unique"),
        ({"debounce": 1, "delay": 0, "key": "k"}, "either debounce or delay"),
        ({"debounce": 0, "key": "k"}, "debounce: must be a number of seconds"),
        ({"expires": -1}, "expires: must be a number of seconds"),
    ],
)
async def test_options_that_cannot_work_are_refused(options, cause):
    service = Service(":memory:")
    service.task(name="work")(lambda: None)
    with pytest.raises(InvalidRequest, match=cause):
        await service.submit("work", **options)
