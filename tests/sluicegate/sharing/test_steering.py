"""Pauses and limits that are set at run time, and queues."""

from datetime import timedelta

import pytest

from sluicegate import InvalidRequest, Limits, Service, Waiting
from tests.support.sharing import settle, submit_for

either = pytest.mark.parametrize(
    "subject", [{"kind": "held"}, {"group": "a"}], ids=["kind", "group"]
)


@either
async def test_a_pause_accepts_tasks_lets_running_ones_finish_and_outlasts_a_restart(
    tenants, subject
):
    web = await tenants.web()
    async with tenants.declare() as first:
        [running] = await submit_for(first, "a", "held")
        await tenants.gate.reached()
        assert await web.pause(**subject) == Limits(**subject, paused=True)
        [paused] = await submit_for(first, "a", "held")
        assert paused.waiting == Waiting("paused")
        tenants.gate.open()
        assert (await first.wait(running.id)).state == "Succeeded"

    second = await tenants.node()
    [other] = await submit_for(second, "b")
    await second.wait(other.id)
    assert await second.get(paused.id) == paused

    assert await web.resume(**subject) == Limits(**subject)
    assert (await web.wait(paused.id)).state == "Succeeded"  # The other node hears of it by itself.
    assert (await web.limits()).limits == []


@either
async def test_a_rate_holds_until_time_passes_and_a_shorter_period_applies_at_once(
    tenants, subject
):
    node = await tenants.node()
    tenants.gate.open()
    await node.set_limits(**subject, rate=(2, timedelta(hours=1)))
    await submit_for(node, "a" * 9, "held")
    assert (await node.poll(until_idle=True), len(tenants.started)) == (3600, 2)

    await node.set_limits(**subject, rate=(3, 10))
    assert (await node.poll(until_idle=True), len(tenants.started)) == (10, 3)
    tenants.clock.advance(10)
    assert (await node.poll(until_idle=True), len(tenants.started)) == (10, 6)

    await node.set_limits(**subject, rate=None)
    assert (await node.poll(until_idle=True), len(tenants.started)) == (None, 9)


async def test_what_is_left_out_stays_and_none_restores_the_codes(tenants):
    node = await tenants.node(group_limit=1)
    await node.set_limits(group="a", limit=3, rate=(100, 60))
    await node.pause(group="a")
    assert await node.set_limits(group="a", rate=None) == Limits(group="a", paused=True, limit=3)
    await node.resume(group="a")
    await submit_for(node, "aaaa", "held")
    await settle(node)
    assert len(tenants.started) == 3

    await node.set_limits(group="a", limit=None)
    [last] = await submit_for(node, "a", "held")
    assert (last.waiting, (await node.limits()).limits) == (Waiting("group"), [])


async def test_limits_are_listed_in_pages_kinds_first(tenants):
    web = await tenants.web()
    for subject in ({"group": "b:c"}, {"kind": "note"}, {"group": "a"}, {"group": "é"}):
        await web.pause(**subject)
    seen, cursor = [], None
    for _ in range(4):
        page = await web.limits(cursor=cursor, limit=1)
        seen, cursor = seen + [each.kind or each.group for each in page.limits], page.next_cursor
    assert (seen, cursor) == (["note", "a", "b:c", "é"], None)


async def test_a_kind_that_only_another_node_declares_can_be_paused(tenants, address):
    await tenants.node()
    stranger = Service(address, concurrency=0)
    async with stranger.connect():
        assert (await stranger.pause(kind=" held ")).kind == "held"
        with pytest.raises(InvalidRequest, match="kind: 'hled' is unknown"):
            await stranger.pause(kind="hled")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "give either a kind or a group"),
        ({"kind": "work", "group": "a"}, "give either a kind or a group"),
        ({"group": "a", "limit": 0}, "limit: must be a whole number, 1 or more"),
        ({"group": "a", "rate": 5}, r"rate: is \(starts, seconds\)"),
        ({"kind": "work", "capacity": 5}, "capacity: is for a group"),
    ],
)
async def test_bad_limits_are_refused_and_store_nothing(arguments, cause):
    service = Service(":memory:")
    service.task(name="work")(lambda: None)
    async with service:
        with pytest.raises(InvalidRequest, match=cause):
            await service.set_limits(**arguments)
        assert (await service.limits()).limits == []


async def test_every_node_submits_a_kind_and_only_those_of_its_queue_run_it(tenants):
    def declare(queues):
        service = tenants.declare(queues=queues)
        service.task(name="train", queue="gpu")(lambda: queues)
        return service

    async with declare(["default"]) as web:
        submission = await web.submit("train")
        await settle(web)
        assert (await web.get(submission.task.id)).waiting.reason == "node"
        async with declare("gpu"):
            assert await web.result(submission) == "gpu"

    with pytest.raises(ValueError, match="no handler has the queue 'GPU'; the queues are: default"):
        await tenants.enter_async_context(declare("GPU, default"))
