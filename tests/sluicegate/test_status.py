"""What the service says needs attention, and that every surface says the same."""

import asyncio
import itertools
import json

import pytest
from click.testing import CliRunner

from sluicegate import Access, Context, Service, TaskRequest, step
from sluicegate.cli import main
from sluicegate.client import AsyncClient
from tests.support.clock import Clock
from tests.support.gates import Gate
from tests.support.servers import listening

DAY = 86_400
NUMBERS = itertools.count()


@step(retries=1, backoff=3600)
async def call_bank():
    raise TimeoutError


def make(address, clock=None, **settings):
    service = Service(address, node_timeout=DAY / 2, **settings)
    if clock:
        service.configure(clock=clock.seconds)

    async def work(fails: bool = False):
        if fails:
            raise ConnectionError("refused")

    for kind in ("invoice", "mail", "refund"):
        service.task(name=kind)(work)
    service.task(name="sync", retries=1, backoff=3600)(work)

    @service.task
    async def pay(ctx: Context):
        await ctx.step("bank", call_bank)

    @service.task
    async def book(ctx: Context):
        await ctx.add_undo("refund", "refund", True)
        await ctx.receive("never")

    @service.task
    async def fickle(ctx: Context):
        await ctx.step("read", abs, next(NUMBERS))
        await ctx.receive("go")

    return service


async def run(service, kind, count, *input, **options):
    await service.submit_many([TaskRequest(kind, *input, **options) for _ in range(count)])
    await service.poll(until_idle=True)


async def found(service):
    await service.poll()  # Its heartbeat rolls up the successes.
    concerns = (await service.status()).concerns
    return [(each.severity, each.type, each.name, each.tasks) for each in concerns]


async def test_the_worst_comes_first_and_a_rare_failure_is_only_a_warning(address):
    async with make(address) as service:
        assert (await service.status()).level == "ok"
        await run(service, "invoice", 40, True)
        await run(service, "refund", 1, True)
        await run(service, "mail", 30)
        await run(service, "mail", 2, True)
        assert await found(service) == [
            ("critical", "failing", "invoice", 40),
            ("critical", "failing", "refund", 1),
            ("warning", "failing", "mail", 2),
        ]
        worst = (await service.status()).concerns[0]
        ended = [task.ended_at for task in (await service.list(kind="invoice")).tasks]
        assert (worst.title, worst.since) == ("40 tasks of invoice failed", min(ended))
        assert worst.detail == "ConnectionError. 40 failed in the last 10 minutes."
        await service.delete_many(state="Failed")
        assert await found(service) == []


async def test_tasks_and_steps_that_are_retried_stand_out_though_none_has_failed(address):
    async with make(address) as service:
        await run(service, "sync", 12, True)
        await run(service, "pay", 1)
        assert await found(service) == [
            ("critical", "retrying", "sync", 12),
            ("warning", "retrying", "pay", 1),
        ]
        concerns = (await service.status()).concerns
        assert [each.detail.split()[-1] for each in concerns] == [
            "ConnectionError.",
            "TimeoutError.",
        ]
        assert all(each.since for each in concerns)
        await service.cancel_many(kind="pay")
        await service.poll(until_idle=True)
        assert len(await found(service)) == 1


@pytest.mark.parametrize("waits_for", ["signal", "child"])
async def test_a_retry_that_waits_counts_until_it_has_lasted_ten_minutes(address, waits_for):
    clock = await Clock(address).install()
    service = make(address, clock)

    @service.task(retries=1, backoff=0)
    async def order(ctx: Context):
        if ctx.attempt == 1:
            raise ConnectionError
        if waits_for == "signal":
            await ctx.receive("paid")
        await (await ctx.spawn("mail", "mail", delay=DAY)).result()

    async with service:
        await run(service, "order", 10)
    async with service:  # The restart has left none of them in memory.
        await service.poll(until_idle=True)
        assert await found(service) == [("critical", "retrying", "order", 10)]
        clock.advance(601)
        assert await found(service) == []


async def test_a_step_that_its_handler_gave_up_is_no_longer_being_retried(address):
    service = make(address)

    @service.task
    async def order(ctx: Context):
        paying = asyncio.create_task(ctx.step("bank", call_bank))
        await ctx.receive("stop")
        paying.cancel()
        await ctx.receive("go")

    async with service:
        await run(service, "order", 1, id="x")
        assert await found(service) == [("warning", "retrying", "order", 1)]
        await service.signal("x", "stop")
        await service.poll(until_idle=True)
        assert await found(service) == []


@pytest.mark.parametrize("kind", ["stubborn", "undoing"])
async def test_a_task_that_is_cancelling_for_five_minutes_is_stuck(address, kind):
    clock, gate = await Clock(address).install(), Gate()
    service = make(address, clock)

    @service.task
    async def stubborn(ctx: Context):
        with ctx.shield():
            await gate.hold()

    @service.task
    async def undoing(ctx: Context):
        await ctx.add_undo("undo", stubborn, None)
        await ctx.receive("never")

    async with service:
        await service.submit(kind, id="x")
        await (gate.reached() if kind == "stubborn" else service.poll(until_idle=True))
        clock.advance(301)
        await service.cancel_many(ids=["x"])
        await gate.reached()
        assert (await service.status()).concerns == []
        clock.advance(301)
        [concern] = (await service.status()).concerns
        assert (concern.type, concern.title) == ("stuck", f"1 task of {kind} is still Cancelling")
        gate.open()
        await service.wait("x")
        assert await found(service) == []


async def test_deleting_by_a_filter_keeps_the_tree_of_a_failed_undo(address):
    async with make(address) as service:
        await run(service, "book", 1, id="trip")
        await run(service, "mail", 1, delay=DAY, id="note")
        await service.cancel_many(ids=["trip", "note"])
        await service.wait("trip")
        assert await service.delete_many(state="Cancelled", dry_run=True) == 1
        assert await service.delete_many(state="Cancelled") == 1
        assert ("critical", "failed_undo", "refund", 1) in await found(service)
        assert await service.delete_many(ids=["trip"]) == 1
        assert await found(service) == []


async def test_a_held_task_and_a_failed_undo_are_critical(address):
    clock = await Clock(address).install()  # It stands still, so the held task is not tried again.
    async with make(address, clock) as service:
        await run(service, "book", 1, id="trip")
        await service.cancel("trip")
        await run(service, "fickle", 1, id="held")
    async with make(address, clock) as service:
        await service.signal("held", "go")
        await service.poll(until_idle=True)
        concerns = {each.type: each for each in (await service.status()).concerns}
        held, undo = concerns["held"], concerns["failed_undo"]
        assert (held.severity, held.title) == ("critical", "1 task of fickle is held")
        assert (await service.get("held")).waiting.detail in held.detail
        assert (undo.severity, undo.name, undo.tasks) == ("critical", "refund", 1)


async def test_a_group_is_full_at_its_own_capacity_or_else_at_the_codes(address):
    async with make(address, group_capacity=2) as service:
        await service.set_limits(group="large", capacity=3)
        await service.set_limits(group="small", capacity=1)
        for group, count in [("large", 2), ("small", 1), ("usual", 2), ("roomy", 1)]:
            await run(service, "mail", count, group=group, delay=3600)
        await service.pause(group="large")
        assert await found(service) == [
            ("critical", "full", "usual", 2),
            ("critical", "full", "small", 1),
            ("warning", "paused", "large", 2),
        ]


async def test_a_quota_is_a_concern_while_steps_wait_for_it_or_it_is_paused(address):
    service = make(address)
    service.quota("model", rate=(10, 3600))

    @step(uses={"model": 10})
    async def think(): ...

    @service.task
    async def ask(ctx: Context):
        await ctx.step("think", think)

    async with service:
        await run(service, "ask", 1)
        assert await found(service) == []
        await run(service, "ask", 2)
        assert await found(service) == [("warning", "full", "model", 2)]
        await service.pause(quota="model")
        assert await found(service) == [("warning", "paused", "model", 2)]


async def test_a_schedule_whose_last_run_failed_is_failing_until_one_succeeds(address):
    async with make(address) as service:
        for fails in (True, False):
            await service.set_schedule("nightly", "mail", fails, cron="0 0 29 2 *")
            await service.wait((await service.run_schedule("nightly")).task.id)
            assert (("critical", "failing", "nightly", 0) in await found(service)) == fails
        await service.delete_many(state="Succeeded")
        assert [name for _, _, name, _ in await found(service)] == ["mail"]


async def test_with_no_node_a_due_schedule_is_overdue_and_old_failures_are_history(address):
    clock = await Clock(address).install()
    async with make(address, clock) as worker:
        await worker.set_schedule("hourly", "mail", every=3600)
        await run(worker, "invoice", 1, True)
        await run(worker, "mail", 3, delay=60)
    web = make(address, clock)

    async def seen():
        return [(each.type, each.name) for each in (await web.status()).concerns]

    async with web.connect():
        waiting = [("unserved", "mail"), ("failing", "invoice")]
        assert await seen() == [*waiting, ("unserved", None), ("unserved", "hourly")]
        clock.advance(DAY + 1)
        assert await seen() == [("unserved", "mail"), ("overdue", "hourly"), ("unserved", None)]


@pytest.mark.parametrize("is_broken", [False, True])
async def test_the_client_the_command_and_the_metrics_give_the_one_answer(is_broken):
    async with make(":memory:") as service, listening(service.app) as http:
        await run(service, "invoice", 2, is_broken)
        status, url = await service.status(), str(http.base_url)
        async with AsyncClient(url) as client:
            assert (await client.status()).concerns == status.concerns

        command = ["status", "--url", url]
        printed = await asyncio.to_thread(CliRunner().invoke, main, command)
        first = "critical  2 tasks of invoice failed, since" if is_broken else "Everything is in"
        assert (printed.exit_code, printed.output[: len(first)]) == (is_broken, first)
        printed = await asyncio.to_thread(CliRunner().invoke, main, [*command, "--json"])
        assert json.loads(printed.output)["level"] == status.level

        metrics = (await http.get("/metrics")).text
        assert f"sluicegate_status {2.0 * is_broken}" in metrics
        labels = 'kind="invoice",severity="critical",subject="kind",type="failing"'
        assert (f"sluicegate_concerns{{{labels}}} 1.0" in metrics) == is_broken


async def test_a_scoped_caller_is_not_told_the_status():
    async with make(":memory:") as service, listening(service.app) as http:
        await run(service, "invoice", 1, True, group="other")
        for access in (Access(group="acme"), Access(kinds={"mail"}), Access(can={"read"})):
            answer = await http.get("/status", params={"access_token": await service.grant(access)})
            assert answer.status_code == 403
