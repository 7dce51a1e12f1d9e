"""A retry gets past what made the attempt fail, and keeps all else."""

import asyncio
from contextlib import suppress
from contextvars import Context as Variables

import anyio
import pytest

from sluicegate import Context, Retry, Service, StepFailed
from tests.support.trees import run

DAY = 86_400


def failing(times):
    """A step that fails this many times for each name, and the list of its calls."""
    calls = []

    async def charge(name):
        calls.append(name)
        if calls.count(name) <= times:
            raise ConnectionError(name)
        return name

    return charge, calls


@pytest.mark.parametrize("how", ["receive", "wait", "move on"])
async def test_a_retry_waits_anew_after_a_timeout_that_raised_nothing(service, how):
    @service.task(retries=1)
    async def work(ctx: Context) -> str:
        seconds, word = 0.001 if ctx.attempt == 1 else DAY, None
        if ctx.attempt > 1:
            await ctx.step("send", service.signal, "x", "say", "hello")
        if how == "wait":
            done, _ = await asyncio.wait([asyncio.create_task(ctx.receive("say"))], timeout=seconds)
            word = done and done.pop().result()
        with suppress(TimeoutError), anyio.move_on_after(seconds if how == "move on" else None):
            if how != "wait":
                word = await ctx.receive("say", timeout=seconds if how == "receive" else None)
        if not word:
            raise Retry(0)
        return word

    async with service:
        await service.submit(work, id="x")
        assert await service.result("x") == "hello"


@pytest.mark.parametrize("limit", ["receive", "wait_for"])
@pytest.mark.parametrize("fails", ["in except", "after a reply", "early in a replay"])
async def test_a_timeout_stands_once_work_rests_on_it(parking, nap, limit, fails):
    refunds = []

    @parking.task(retries=1, backoff=0)
    async def work(ctx: Context) -> str:
        request = await ctx.request("pay")
        try:
            approval = ctx.receive("approval", timeout=0 if limit == "receive" else None)
            return await asyncio.wait_for(approval, None if limit == "receive" else 0.001)
        except TimeoutError:
            if fails == "after a reply":
                await request.reply("expired")
            elif fails == "in except" or not refunds:
                await ctx.step("refund", refunds.append, "all")
                if fails == "early in a replay":
                    await nap.take(ctx)
            if ctx.attempt == 1:
                await asyncio.create_task(approve(), context=Variables())
                raise ConnectionError  # noqa: B904
        return "refunded"

    async def approve():
        await parking.signal("x", "approval", "shipped")

    async with parking:
        await parking.submit(work, id="x")
        with suppress(TimeoutError):
            await parking.ask("x", "pay", None, timeout=0)
        if fails == "early in a replay":
            await nap.end()
        assert await parking.result("x") == "refunded"


async def approval_within(ctx, limit, seconds):
    if limit == "receive":
        return await ctx.receive("approval", timeout=seconds)
    if limit == "wait_for":
        return await asyncio.wait_for(ctx.receive("approval"), seconds)
    if limit == "as_completed":
        return await next(iter(asyncio.as_completed([ctx.receive("approval")], timeout=seconds)))
    if limit == "anyio":
        # anyio starts no timer for a deadline that has passed when its scope is entered.
        with anyio.fail_after(max(seconds, 0.5)):
            return await ctx.receive("approval")
    async with asyncio.timeout(seconds):
        return (await asyncio.gather(ctx.receive("approval")))[0]


@pytest.mark.parametrize("limit", ["receive", "wait_for", "timeout", "anyio", "as_completed"])
@pytest.mark.parametrize(
    ("fails_with", "result"),
    [
        ("the same error", "approved"),
        ("an error from it", "approved"),
        ("Retry", "approved"),
        ("Retry for another error", "timed out"),
        ("another TimeoutError", "timed out"),
        ("another timeout", "timed out"),
    ],
)
async def test_after_more_work_a_retry_waits_anew_only_if_it_is_for_that_timeout(
    limit, fails_with, result
):
    service = Service(":memory:")

    async def fail(timeout):
        await asyncio.create_task(service.signal("x", "approval", "approved"), context=Variables())
        match fails_with:
            case "the same error":
                raise timeout
            case "an error from it":
                raise ConnectionError from timeout
            case "Retry":
                raise Retry(0) from None
            case "another TimeoutError":
                raise TimeoutError("of a socket")
            case "another timeout":
                await asyncio.wait_for(asyncio.Event().wait(), 0.001)
        try:
            raise BlockingIOError
        except BlockingIOError:
            raise Retry(0) from None

    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> str:
        try:
            return await approval_within(ctx, limit, 0.001 if ctx.attempt == 1 else DAY)
        except TimeoutError as timeout:
            await ctx.step("tell", str)
            if ctx.attempt == 1:
                await fail(timeout)
        return "timed out"

    async with service:
        await service.submit(work, id="x")
        assert await service.result("x") == result


async def test_retry_runs_the_step_again_whose_failure_it_answers_after_more_work(service):
    @service.task(retries=1)
    async def work(ctx: Context) -> float:
        try:
            return await ctx.step("charge", lambda: 1 / (ctx.attempt - 1))
        except StepFailed:
            await ctx.step("log", str)
            raise Retry(0) from None

    async with service:
        await service.submit(work, id="x")
        assert await service.result("x") == 1


@pytest.mark.parametrize("then", ["a step", "nothing", "a restart"])
@pytest.mark.parametrize("how", ["directly", "in a branch", "in a thread"])
async def test_a_signal_that_an_except_block_took_goes_to_no_other_receive(parking, how, then):
    (charge, _), taken = failing(1), []

    async def top_up(ctx):
        if how == "in a branch":
            return (await asyncio.gather(ctx.receive("top-up")))[0]
        return await ctx.receive("top-up")

    async def bill(ctx: Context, months: list[str]) -> None:
        for month in months:
            try:
                await ctx.step(f"charge {month}", charge, month)
            except StepFailed:
                taken.append((month, amount := await top_up(ctx)))
                if then != "nothing":
                    await ctx.step(f"credit {month}", abs, amount)
                raise
            if then == "a restart":
                await ctx.restart(months[1:])

    def in_a_thread(ctx: Context, months: list[str]) -> None:
        asyncio.run(bill(ctx, months))

    handler = in_a_thread if how == "in a thread" else bill
    parking.task(name="bill", retries=2, backoff=0)(handler)
    async with parking:
        await parking.submit("bill", ["May", "June"], id="x")
        for amount in (50, 70):
            await parking.signal("x", "top-up", amount)
        await parking.result("x")
    assert {*taken} == {("May", 50), ("June", 70)}


@pytest.mark.parametrize("error", ["step", "timeout"])
@pytest.mark.parametrize(("has_step", "expected"), [(False, [1, 2]), (True, [1, 1])])
async def test_a_second_failure_waits_for_a_new_signal_unless_work_rests_on_the_first(
    service, error, has_step, expected
):
    (charge, _), taken = failing(2), []

    @service.task(retries=2, backoff=0)
    async def work(ctx: Context) -> None:
        try:
            if error == "step":
                await ctx.step("charge", charge, "card")
            elif ctx.attempt < 3:
                await asyncio.wait_for(ctx.receive("never"), 0.001)
        except (StepFailed, TimeoutError):
            taken.append(await ctx.receive("mended"))
            if has_step:
                await ctx.step("note", abs, taken[-1])
            raise Retry(0) from None

    async with service:
        await service.pause(kind="work")
        await service.submit(work, id="x")
        for number in (1, 2):
            await service.signal("x", "mended", number)
        await service.resume(kind="work")
        await service.result("x")
    assert taken == expected


@pytest.mark.parametrize("failures", [1, 2])
@pytest.mark.parametrize("sibling", ["receive", "wait_for", "delay", "step"])
async def test_a_branch_that_a_failure_cancelled_goes_on_in_the_retry(parking, sibling, failures):
    (charge, _), has_paid = failing(failures), asyncio.Event()

    async def pay(ctx):
        try:
            await ctx.step("charge", charge, "card")
        except StepFailed:
            await ctx.step("remind", str)
            raise
        await ctx.step("approve", parking.signal, "x", "approval", True)
        has_paid.set()

    async def approve(ctx):
        if sibling == "step":
            return await ctx.step("pack", has_paid.wait)
        if sibling == "delay":
            return await ctx.delay("cool off", 0 if ctx.attempt > failures else DAY) is None
        return await approval_within(ctx, sibling, DAY)

    @parking.task(retries=failures, backoff=0)
    async def work(ctx: Context) -> bool:
        try:
            async with asyncio.TaskGroup() as group:
                approval = group.create_task(approve(ctx))
                group.create_task(pay(ctx))
        finally:
            await ctx.step("audit", str)
        return approval.result()

    async with parking:
        await parking.submit(work, id="x")
        assert await parking.result("x") is True


@pytest.mark.parametrize("how", ["gather", "group", "children", "in turn", "never asked"])
async def test_one_retry_is_enough_for_all_that_failed_together(service, how):
    (charge, calls), names = failing(1), [*"abcde"]
    service.task(name="charge")(charge)

    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> None:
        if how == "gather":
            await asyncio.gather(*(ctx.step(each, charge, each) for each in names))
        elif how == "group":
            async with asyncio.TaskGroup() as group:
                for each in names:
                    group.create_task(ctx.step(each, charge, each))
        else:
            children = [await ctx.spawn(each, "charge", each) for each in names]
            await ctx.step("all have ended", until_ended, [each.id for each in children])
            if how == "children":
                await asyncio.gather(*(each.result() for each in children))
            for each in children if how == "in turn" else ():
                await each.result()

    async def until_ended(ids):
        await asyncio.gather(*map(service.wait, ids))

    async with service:
        assert (await run(service, work)).state == "Succeeded"
    assert sorted(calls) == sorted(names * 2)


async def test_a_receive_in_finally_keeps_its_signal_when_the_retry_succeeds(service):
    charge, _ = failing(1)

    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> int:
        await ctx.step("send", service.signal, ctx.id, "seen", 7)
        try:
            await ctx.step("charge", charge, "card")
        finally:
            number = await ctx.receive("seen", timeout=0)
        return number

    async with service:
        assert (await run(service, work)).result == 7


async def test_a_timeout_that_the_handler_holds_is_not_the_cause_of_its_own_error(service):
    @service.task(retries=1, backoff=0)
    async def work(ctx: Context) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(0.001) as limit:
                await ctx.receive("approval")
        await ctx.step("approve too late", service.signal, ctx.id, "approval", True)
        if ctx.attempt == 1:
            raise TimeoutError("of a socket")
        return limit.expired()

    async with service:
        assert (await run(service, work)).result is True


@pytest.mark.parametrize("failures", [1, 2])
async def test_a_race_that_ended_beside_a_failure_keeps_its_winner(parking, nap, failures):
    (charge, _), winners = failing(failures), []

    async def race(ctx):
        go = asyncio.create_task(ctx.receive("go"))
        await asyncio.wait(
            [go, asyncio.create_task(ctx.receive("stop"))], return_when="FIRST_COMPLETED"
        )
        winners.append("stop" if go.cancel() else "go")
        await ctx.step("too late", parking.signal, "x", "go")

    async def pay(ctx):
        try:
            await ctx.step("charge", charge, "card")
        except StepFailed:
            await ctx.step("stop", parking.signal, "x", "stop")
            await nap.take(ctx)
            raise

    @parking.task(retries=failures, backoff=0)
    async def work(ctx: Context) -> None:
        await asyncio.gather(race(ctx), pay(ctx))

    async with parking:
        await parking.submit(work, id="x")
        for _ in range(failures):
            await nap.end()
        await parking.result("x")
    assert {*winners} == {"stop"}
