"""A sleep keeps its place in a race. Each replay here has other durations, as if by chance."""

import asyncio
from contextlib import suppress

import pytest

from sluicegate import Context
from sluicegate.durable import sleeps

DAY = 86_400


@pytest.mark.parametrize("winner", ["sleep", "two sleeps", "sleep under a timeout", "step"])
async def test_a_sleep_that_lost_a_race_loses_it_again_though_it_is_now_first(parking, nap, winner):
    seen = []

    async def win(ctx):
        seconds = 0.05 if seen else 0.001
        if winner == "step":
            return await ctx.step("win", str)
        async with asyncio.timeout(DAY if "timeout" in winner else None):
            for _ in range(1 + (winner == "two sleeps")):
                await asyncio.sleep(seconds)

    @parking.task
    async def work(ctx: Context) -> None:
        await ctx.step("first", str)
        loser = asyncio.create_task(asyncio.sleep(1e-9 if seen else DAY))
        await asyncio.wait([loser, asyncio.create_task(win(ctx))], return_when="FIRST_COMPLETED")
        seen.append(loser.done())
        loser.cancel()
        await nap.take(ctx)

    await nap.through(work)
    assert seen == [False, False]


async def test_a_sleep_that_was_in_time_is_so_again_though_a_replay_holds_it(parking, nap):
    seen = []

    @parking.task
    async def work(ctx: Context) -> None:
        ended, first = [], asyncio.Event()

        async def slow():
            await asyncio.sleep(0.1 if seen else 0.001)
            ended.append("slow")
            first.set()

        async def hurried():
            if not seen:
                await first.wait()
            async with asyncio.timeout(0.02 if seen else DAY):
                await asyncio.sleep(0.001)
                await asyncio.sleep(0.001)
            ended.append("hurried")

        await ctx.step("first", str)
        await asyncio.gather(slow(), hurried())
        seen.append(ended)
        await nap.take(ctx)

    await nap.through(work)
    assert seen == [["slow", "hurried"]] * 2


async def test_a_loop_that_polls_stores_nothing_and_no_replay_waits_for_it(parking, nap):
    ticks = []

    @parking.task
    async def work(ctx: Context) -> int:
        enough, is_replay = asyncio.Event(), bool(ticks)

        async def tick():
            while True:
                await asyncio.sleep(DAY if is_replay else 0.001)
                ticks.append(1)
                if len(ticks) == 50:
                    enough.set()

        ticking = asyncio.create_task(tick())
        await ctx.step("slow", enough.wait)
        ticking.cancel()
        await nap.take(ctx)
        return len(ctx._run._replay.journal.records)

    assert await nap.through(work) < 10


async def test_what_a_branch_saw_when_its_sleep_ended_it_sees_again(parking, nap):
    seen = []

    @parking.task
    async def work(ctx: Context) -> None:
        checked = asyncio.Event()
        slow = asyncio.create_task(ctx.step("slow", checked.wait))
        await asyncio.sleep(0)
        await asyncio.sleep(0.02)
        seen.append(slow.done())
        checked.set()
        await slow
        await nap.take(ctx)

    await nap.through(work)
    assert seen == [False, False]


async def test_a_replay_runs_its_branches_sleeps_side_by_side(parking, nap):
    ranks = []

    @parking.task
    async def work(ctx: Context) -> None:
        halfway, ended = asyncio.Barrier(3), []

        async def count(name):
            for turn in range(6):
                await asyncio.sleep(0.001 * (1 + (name if ranks else 2 - name)))
                if turn == 4:
                    await halfway.wait()
            ended.append(name)

        await ctx.step("first", str)
        await asyncio.gather(*map(count, range(3)))
        ranks.append(ended)
        await nap.take(ctx)

    await nap.through(work)
    assert ranks[0] == ranks[1]


async def test_what_came_between_two_sleeps_comes_before_the_same_outcome_again(parking, nap):
    seen = []

    @parking.task
    async def work(ctx: Context) -> None:
        reminded = asyncio.Event()

        async def remind():
            await asyncio.sleep(0.02)
            reminded.set()
            await asyncio.sleep(DAY)

        reminder = asyncio.create_task(remind())
        await ctx.step("slow", reminded.wait)
        seen.append(reminded.is_set())
        reminder.cancel()
        await nap.take(ctx)

    await nap.through(work)
    assert seen == [True, True]


async def test_no_replay_waits_for_a_sleep_that_has_become_far_longer(parking, nap):
    runs = []

    @parking.task
    async def work(ctx: Context) -> None:
        runs.append(refreshed := asyncio.Event())

        async def refresh():
            await asyncio.sleep(DAY if runs[1:] else 0.001)
            refreshed.set()
            await asyncio.Event().wait()

        refresher = asyncio.create_task(refresh())
        await ctx.step("slow", refreshed.wait)
        refresher.cancel()
        await nap.take(ctx)

    await nap.through(work)
    assert [each.is_set() for each in runs] == [True, False]


async def test_sleeps_that_are_too_many_to_log_are_not_held(parking, nap, monkeypatch):
    monkeypatch.setattr(sleeps, "MOST_UNLOGGED", 3)
    seen = []

    @parking.task
    async def work(ctx: Context) -> None:
        await ctx.step("first", str)
        turns = [asyncio.Event() for _ in range(9)]

        async def take(turn):
            await turns[turn].wait()
            await asyncio.sleep(0.001)
            seen.append(turn)
            turns[turn + 1].set()

        turns[0].set()
        await asyncio.gather(*map(take, range(8)))
        await nap.take(ctx)

    await nap.through(work)
    assert seen == [*range(8)] * 2


@pytest.mark.parametrize("is_in_time", [True, False])
async def test_a_lone_sleep_and_its_timeout_have_the_same_winner_again(parking, nap, is_in_time):
    seen = []

    @parking.task
    async def work(ctx: Context) -> None:
        await ctx.step("first", str)
        times = (0.001, 0.05) if seen else (DAY, 0.001)
        limit, length = times if is_in_time else times[::-1]
        with suppress(TimeoutError):
            async with asyncio.timeout(limit) as timeout:
                await asyncio.sleep(length)
        seen.append(not timeout.expired())
        await nap.take(ctx)

    await nap.through(work)
    assert seen == [is_in_time] * 2
