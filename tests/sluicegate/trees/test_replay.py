"""Ordinary Python in a tree means what it says, however often the handler is replayed."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context as Variables
from functools import partial
from pathlib import Path

import anyio
import asyncpg
import pytest

from sluicegate import Context, DoNotRetry, Service, StepFailed, Suspended, Waiting, call
from sluicegate.ownership import journal
from sluicegate.testing import Harness
from tests.support.gates import Gate, until, until_held
from tests.support.trees import Nap, run, waiting

DAY = 86_400


async def kinds(service):
    return sorted(task.kind for task in (await service.list()).tasks)


async def mail(to: str) -> None:
    pass


@pytest.mark.parametrize("style", ["coroutine", "thread"])
async def test_a_name_that_comes_back_with_other_arguments_holds_the_task(parking, nap, style):
    rows, sent = ["a", "b", "c"], []

    async def coroutine(ctx: Context):
        for number, row in enumerate([row for row in rows if row not in sent]):
            await ctx.step(f"send-{number}", sent.append, row)
            await nap.take(ctx)

    def thread(ctx: Context):
        for number, row in enumerate([row for row in rows if row not in sent]):
            ctx.blocking.step(f"send-{number}", sent.append, row)
            nap.take_blocking(ctx)

    parking.task(name="work")(locals()[style])
    async with parking:
        await parking.submit("work", id="x")
        await nap.end()
        task = await until_held(parking, "x")
    assert (sent, task.attempt) == (["a"], 1)
    assert "send-0" in task.waiting.detail


async def test_a_signal_stays_with_the_branch_that_took_it(parking, nap):
    slow, asked, seen = Gate(), asyncio.Event(), []

    async def review(ctx, who, prepare):
        await ctx.step(f"prepare-{who}", prepare)
        asked.set()
        answer = await ctx.receive("answer")
        seen.append((who, answer))
        return answer

    @parking.task
    async def work(ctx: Context):
        answers = await asyncio.gather(review(ctx, "ann", slow.hold), review(ctx, "bob", int))
        await nap.take(ctx)
        return answers

    async with parking:
        await parking.submit(work, id="x")
        await asked.wait()
        slow.open()
        await parking.signal("x", "answer", "approve")
        await parking.signal("x", "answer", "reject")
        await nap.end()
        assert await parking.result("x") == ["reject", "approve"]
    assert set(seen) == {("bob", "approve"), ("ann", "reject")}


async def first_by_wait(results):
    tasks = [asyncio.create_task(each) for each in results]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    return [each.result() for each in done]


async def first_by_as_completed(results):
    return [await next(iter(asyncio.as_completed(results)))]


@pytest.mark.parametrize("first_of", [first_by_wait, first_by_as_completed])
async def test_a_race_of_children_has_the_same_winner_after_a_wake(parking, nap, first_of):
    slow, winners = Gate(), []

    @parking.task
    async def quote(shop: str) -> str:
        if shop == "slow":
            await slow.hold()
        return shop

    @parking.task
    async def work(ctx: Context):
        shops = [await ctx.spawn(shop, quote, shop) for shop in ("slow", "fast")]
        winners.append(await first_of([each.result() for each in shops]))
        slow.open()
        await shops[0].result()
        await nap.take(ctx)

    await nap.through(work)
    assert winners[1:] and all(each == ["fast"] for each in winners)


async def by_timeout(awaitable, seconds):
    async with asyncio.timeout(seconds):
        return await awaitable


@pytest.mark.parametrize("limit", [by_timeout, asyncio.wait_for])
async def test_a_timeout_around_a_receive_fires_and_leaves_the_signal_to_the_next(service, limit):
    @service.task
    async def work(ctx: Context):
        with pytest.raises(TimeoutError):
            await limit(ctx.receive("answer"), 0.05)
        await ctx.emit("too late")
        return await ctx.receive("answer")

    async with service:
        await service.submit(work, id="x")
        async for _ in service.output("x"):
            await service.signal("x", "answer", 7)
        assert await service.result("x") == 7


async def test_a_timeout_keeps_its_deadline_across_a_restart(address):
    seconds = [0.5]  # The second node would wait for a day, if it did not read the deadline.

    async def work(ctx: Context):
        try:
            return await by_timeout(ctx.receive("answer"), seconds[0])
        except TimeoutError:
            return "too late"

    first, second = Service(address, grace=0), Service(address)
    first.task(work)
    second.task(work)
    async with first:
        await first.submit(work, id="x")
        await waiting(first, "x", "signal")
    seconds[0] = DAY
    async with second:
        assert await second.result("x") == "too late"


async def test_the_fallback_for_a_step_that_timed_out_stands(parking, nap):
    calls = []

    @parking.task
    async def work(ctx: Context):
        async def primary():
            calls.append("primary")
            limit.reschedule(0)
            await asyncio.Event().wait()

        try:
            async with asyncio.timeout(DAY) as limit:
                await ctx.step("primary", primary)
        except TimeoutError:
            await ctx.step("fallback", calls.append, "fallback")
        await nap.take(ctx)

    await nap.through(work)
    assert calls == ["primary", "fallback"]


@pytest.mark.parametrize("style", ["coroutine", "thread"])
async def test_a_wait_is_no_cancel_and_runs_finally(parking, nap, style):
    seen = []

    async def coroutine(ctx: Context):
        try:
            await nap.take(ctx)
        except asyncio.CancelledError:
            seen.append("refunded")
            raise
        finally:
            seen.append(ctx.stop_reason)

    def thread(ctx: Context):
        try:
            nap.take_blocking(ctx)
        except asyncio.CancelledError:
            seen.append("refunded")
            raise
        finally:
            seen.append(ctx.stop_reason)

    await nap.through(parking.task(locals()[style]))
    assert seen == ["wait", None]


@pytest.mark.parametrize("style", ["coroutine", "thread"])
async def test_a_wake_repeats_no_submit(parking, nap, style):
    parking.task(mail)
    ids = []

    async def coroutine(ctx: Context):
        ids.append([(await parking.submit(mail, "ann")).task.id for _ in range(2)])
        await nap.take(ctx)

    def thread(ctx: Context):
        ids.append([parking.blocking.submit(mail, "ann").task.id for _ in range(2)])
        nap.take_blocking(ctx)

    parking.task(name="work")(locals()[style])
    async with parking:
        await parking.submit("work", id="x")
        await nap.end()
        await parking.result("x")
        assert await kinds(parking) == ["mail", "mail", "work"]
    assert ids == [ids[0]] * 2


async def test_a_wake_repeats_no_submit_in_the_handlers_own_transaction(postgres_address):
    service = Service(postgres_address)
    service.configure(linger=0)
    service.task(mail)
    nap, ids = Nap(service), []

    @service.task
    async def work(ctx: Context):
        connection = await asyncpg.connect(postgres_address)
        try:
            async with connection.transaction():
                ids.append((await service.submit(mail, "ann", connection=connection)).task.id)
        finally:
            await connection.close()
        await nap.take(ctx)
        await service.wait(ids[-1])
        return await kinds(service)

    assert await nap.through(work) == ["mail", "work"]
    assert ids == [ids[0]] * 2


@pytest.mark.parametrize("style", ["coroutine", "thread"])
@pytest.mark.parametrize("what", ["step", "submit"])
async def test_a_call_in_finally_is_made_once_when_the_block_really_ends(parking, nap, style, what):
    parking.task(mail)
    seen = []

    async def coroutine(ctx: Context):
        try:
            await nap.take(ctx, "inside")
        finally:
            if what == "step":
                await ctx.step("release", seen.append, "mail")
            else:
                await parking.submit(mail, "ann")
        await nap.take(ctx, "after")

    def thread(ctx: Context):
        try:
            nap.take_blocking(ctx, "inside")
        finally:
            if what == "step":
                ctx.blocking.step("release", seen.append, "mail")
            else:
                parking.blocking.submit(mail, "ann")
        nap.take_blocking(ctx, "after")

    parking.task(name="work")(locals()[style])
    async with parking:
        await parking.submit("work", id="x")
        assert await nap.begun() == "inside"
        await until(parking, "x", waiting=Waiting("signal", "inside"))
        assert seen + await kinds(parking) == ["work"]
        await parking.signal("x", "inside")
        await nap.end()
        await parking.result("x")
        assert seen + await kinds(parking) == ["mail", "work"]


async def test_a_step_whose_refusal_was_caught_does_not_run_again(parking, nap):
    calls = []

    def charge():
        calls.append("charge")
        if len(calls) == 1:
            raise DoNotRetry("declined")

    @parking.task
    async def work(ctx: Context):
        try:
            await ctx.step("charge", charge)
        except DoNotRetry as refusal:
            await ctx.step("invoice", calls.append, f"invoice: {refusal}")
        await nap.take(ctx)

    await nap.through(work)
    assert calls == ["charge", "invoice: declined"]


async def test_a_step_whose_result_cannot_be_stored_runs_once_and_fails_alike(parking, nap):
    calls, errors = [], []

    def notify():
        calls.append("notice")
        return threading.Lock()

    @parking.task
    async def work(ctx: Context):
        try:
            await ctx.step("notify", notify)
        except Exception as error:
            errors.append(repr(error))
        for _ in range(3):
            await nap.take(ctx)

    await nap.through(work, times=3)
    assert (calls, errors) == (["notice"], [errors[0]] * 4)


async def test_a_steps_failure_looks_the_same_on_every_run(parking, nap):
    seen = []

    @parking.task
    async def work(ctx: Context):
        try:
            await ctx.step("look", {}.__getitem__, "gone")
        except StepFailed as failure:
            causes = repr(failure.__cause__), repr(failure.__context__)
            seen.append((str(failure), failure.error, causes))
        await nap.take(ctx)

    await nap.through(work)
    assert seen == [seen[0]] * 2 and seen[0][1].type == "KeyError"


async def test_a_step_past_the_limit_is_refused_before_it_runs(parking, monkeypatch):
    monkeypatch.setattr(journal, "MAX_RECORDS", 3)
    calls = []

    @parking.task(retries=1, backoff=0)
    async def work(ctx: Context):
        for number in range(4):
            await ctx.step(f"step-{number}", calls.append, number)

    async with parking:
        task = await waiting(parking, (await parking.submit(work)).task.id, "code")
    assert calls == [0, 1, 2]
    assert "limit of 3" in task.waiting.detail


async def test_a_step_that_nobody_awaits_finishes_before_its_task(parking):
    gate, returned, started = Gate(), asyncio.Event(), []

    @parking.task
    async def work(ctx: Context):
        started.append(asyncio.create_task(ctx.step("audit", gate.hold)))
        returned.set()

    async with parking:
        await parking.submit(work, id="x")
        await returned.wait()
        await gate.reached()
        await parking.poll()
        assert not (await parking.get("x")).done
        gate.open()
        await parking.result("x")
        assert [(each.name, each.state) for each in await parking.steps("x")] == [
            ("audit", "succeeded")
        ]


async def test_a_step_gives_a_function_its_context_and_its_own_arguments(parking):
    @parking.task
    async def total(ctx: Context, price: int, discount: int = 0) -> int:
        assert ctx.id
        return price - discount

    @parking.task
    async def work(ctx: Context):
        return [
            await ctx.step("call", call(total, 100, 10)),
            await ctx.step("plain", total, ctx, 100, 10),
            await ctx.step("partial", partial(total, ctx, discount=10), 100),
        ]

    async with parking:
        assert (await run(parking, work)).result == [90] * 3


async def test_a_deploy_that_adds_a_step_before_an_emit_repeats_no_chunk(parking, nap):
    is_deployed = False

    @parking.task
    async def work(ctx: Context):
        if is_deployed:
            await ctx.step("new", int)
        await ctx.emit("before")
        await nap.take(ctx)
        await ctx.emit("after")

    async with parking:
        await parking.submit(work, id="x")
        await nap.begun()
        is_deployed = True
        await parking.signal("x", "wake")
        assert [chunk.value async for chunk in parking.output("x")] == ["before", "after"]


async def test_a_cancel_never_splits_the_shield_of_a_task_groups_child(sqlite_address):
    service, ledger = Service(sqlite_address), []
    cancels = []

    async def move(ctx, turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        with ctx.shield():
            ledger.append((ctx.id, "debit"))
            await asyncio.sleep(0)
            ledger.append((ctx.id, "credit"))

    @service.task
    async def work(ctx: Context):
        cancels.append(asyncio.create_task(service.cancel(ctx.id), context=Variables()))
        async with asyncio.TaskGroup() as group:
            while True:  # Some child is about to enter its shield at each turn of the loop.
                group.create_task(move(ctx, 1))
                for _ in range(3 + len(cancels) % 3):
                    await asyncio.sleep(0)

    async with service:
        for _ in range(12):
            task = await run(service, work)
            assert (task.state, task.cleanup) == ("Cancelled", "finished")
        await asyncio.gather(*cancels)
    assert ledger and [each for _, each in ledger] == ["debit", "credit"] * (len(ledger) // 2)


async def test_a_plain_def_stays_in_memory_while_its_own_threads_work(parking):
    runs, calls, may_go_on = [], [], threading.Event()

    @parking.task
    def work(ctx: Context):
        def busy():
            ctx.blocking.step("first", calls.append, "first")
            may_go_on.wait()
            ctx.blocking.step("second", calls.append, "second")
            ctx.blocking.emit("worked")

        runs.append(1)
        with ThreadPoolExecutor() as pool:
            answer, worked = pool.submit(ctx.blocking.receive, "answer"), pool.submit(busy)
            return [answer.result(), worked.result()]

    async with parking:
        try:
            await parking.submit(work, id="x")
            while len(await parking.steps("x")) < 2:
                await parking.poll()
            await parking.poll()
        finally:
            may_go_on.set()
        async for _ in parking.output("x"):
            await parking.signal("x", "answer", 7)
        assert await parking.result("x") == [7, None]
    assert (runs, calls) == ([1], ["first", "second"])


async def test_a_wait_that_would_roll_a_submits_transaction_back_is_refused(postgres_address):
    service = Service(postgres_address)
    service.task(mail)

    @service.task
    async def work(ctx: Context):
        connection = await asyncpg.connect(postgres_address)
        try:
            async with connection.transaction():
                await service.submit(mail, "ann", connection=connection)
                await ctx.receive("wake")
        finally:
            await connection.close()

    async with service:
        assert "would roll the transaction" in (await run(service, work)).error.message
        assert await kinds(service) == ["work"]


async def test_a_timeout_that_beat_another_branchs_event_beats_it_again(parking, nap):
    seen, is_late = [], asyncio.Event()

    @parking.task
    async def work(ctx: Context):
        approved = asyncio.Event()

        async def listen():
            await ctx.receive("approval")
            approved.set()

        listener = asyncio.create_task(listen())
        try:  # A replay that waited for its own timer would wait for a day.
            await by_timeout(approved.wait(), DAY if seen else 0.05)
            seen.append("in time")
        except TimeoutError:
            seen.append("late")
        is_late.set()
        await listener
        await nap.take(ctx)

    async with parking:
        await parking.submit(work, id="x")
        await is_late.wait()
        await parking.signal("x", "approval")
        await nap.end()
        await parking.result("x")
    assert seen[1:] and set(seen) == {"late"}


async def test_an_anyio_task_group_can_cancel_a_wait(parking, nap):
    @parking.task
    async def work(ctx: Context):
        async with anyio.create_task_group() as group:
            group.start_soon(ctx.receive, "never")
            await ctx.step("first", int)
            group.cancel_scope.cancel()
        return await nap.take(ctx)

    assert await nap.through(work) is None


async def test_anyios_deadlines_are_stored_like_asyncios():
    service = Service()

    @service.task
    async def work(ctx: Context):
        with anyio.move_on_after(DAY) as scope:
            await ctx.receive("first")
        with pytest.raises(TimeoutError), anyio.fail_after(DAY):
            await ctx.receive("second")
        await ctx.delay("rest", DAY)
        return scope.cancelled_caught

    async with Harness(service) as harness:
        assert (await harness.run(work)).result is True


async def test_a_generator_that_a_wait_leaves_open_ends_once_and_quietly(parking, nap, caplog):
    calls = []

    @parking.task
    async def work(ctx: Context):
        async def pages():
            try:
                yield 1
            finally:
                await ctx.step("close", calls.append, "close")

        async for _ in pages():
            await nap.take(ctx)

    await nap.through(work)
    gc.collect()
    assert calls == ["close"]
    assert "never retrieved" not in caplog.text


def note(log: str, line: str) -> None:
    with Path(log).open("a") as file:
        print(line, file=file)


def decline(log: str) -> None:
    note(log, "charge")
    raise DoNotRetry("declined")


def order(ctx: Context, log: str) -> None:
    with suppress(DoNotRetry):
        ctx.blocking.step("charge", decline, log)
    try:
        ctx.blocking.delay("rest", DAY)
    except asyncio.CancelledError:
        note(log, "refund")
        raise
    except Suspended:
        note(log, "left")
        raise
    finally:
        ctx.blocking.step("release", note, log, "release")


async def test_a_process_handler_is_replayed_by_the_same_rules(tmp_path):
    service, log = Service(), tmp_path / "log"
    service.task(process=True)(order)
    async with Harness(service) as harness:
        assert (await harness.run(order, str(log))).state == "Succeeded"
    assert log.read_text().split() == ["charge", "left", "release"]


async def test_a_branch_that_ends_while_an_outcome_is_committed_ends_first_on_a_replay(parking):
    nap, step_returned, seen = Nap(parking), asyncio.Event(), []

    async def work():
        asyncio.get_running_loop().call_soon(step_returned.set)

    @parking.task
    async def handler(ctx: Context):
        beside = asyncio.create_task(asyncio.sleep(0.02) if seen else step_returned.wait())
        await ctx.step("work", work)
        seen.append(beside.done())
        await nap.take(ctx)

    await nap.through(handler)
    assert seen == [True, True]


async def steps(ctx, names):
    """Only a deploy adds x, y and the waits."""
    for name in names:
        if name == "!":
            await ctx.receive("never")
        elif name == ".":
            await ctx.delay("an hour", DAY / 24)
        else:
            await ctx.step(name, asyncio.sleep, 0.01 * (name in "xy"))


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        *[("abc", each, "in time") for each in ("acb", "bac", "ac", "axyc", "abcx", "abc.")],
        *[("abc!", each, "late") for each in ("acb!", "bac!", "axc!")],
        ("abc", "abc!", "late"),
    ],
)
async def test_a_timeout_is_fair_when_a_set_or_a_deploy_changes_its_calls(before, after, outcome):
    service, names = Service(), before

    @service.task
    async def work(ctx: Context):
        try:
            async with asyncio.timeout(DAY):
                await steps(ctx, names)
            seen = "in time"
        except TimeoutError:
            seen = "late"
        await ctx.delay("rest", 2 * DAY)
        await ctx.receive("wake")
        return seen

    async with Harness(service) as harness:
        task = await harness.until_signal(await harness.start(work), "wake")
        names = after
        await harness.signal(task, "wake")
        assert (await harness.finish(task)).result == outcome


async def around_all(ctx, names):
    async with asyncio.timeout(DAY):
        for name in names:
            await ctx.receive(name)


async def around_a_gather(ctx, names):
    await asyncio.wait_for(asyncio.gather(*map(ctx.receive, names[:1])), DAY)


async def around_each(ctx, names):
    for name in names:
        await by_timeout(ctx.receive(name), DAY)


async def around_each_and_all(ctx, names):
    async with asyncio.timeout(1.25 * DAY):
        await around_each(ctx, names)


async def after_a_new_block(ctx, names):
    async with asyncio.timeout(DAY):
        await ctx.receive("new")
    async with asyncio.timeout(DAY):
        await ctx.receive("a")


@pytest.mark.parametrize(
    ("before", "after", "days"),
    [
        (around_all, around_all, 1),
        (around_a_gather, around_a_gather, 1),
        (around_each, around_each, 2),
        (around_each_and_all, around_each_and_all, 1.25),
        (around_all, after_a_new_block, 2),
    ],
)
async def test_a_timeout_keeps_its_own_deadline_when_another_call_comes_first(before, after, days):
    service, code = Service(), partial(before, names="ab")

    @service.task
    async def work(ctx: Context):
        with pytest.raises(TimeoutError):
            await code(ctx)

    async with Harness(service) as harness:
        task = await harness.start(work)
        await waiting(service, task.id, "signal")
        code = partial(after, names="ba")
        task = await harness.finish(task)
    assert task.state == "Succeeded"
    assert (task.ended_at - task.accepted_at).total_seconds() / DAY == pytest.approx(days, 0.01)


async def test_a_signal_that_came_in_time_wins_a_late_replay_whose_set_has_another_order():
    service, names = Service(), "abc"

    @service.task
    async def work(ctx: Context):
        async with asyncio.timeout(DAY):
            await steps(ctx, names)
            return await ctx.receive("answer")

    @service.task
    async def pass_time(ctx: Context):
        await ctx.delay("rest", 2 * DAY)

    async with Harness(service) as harness:
        task = await harness.start(work)
        await waiting(service, task.id, "signal")
        await service.pause(kind=task.kind)
        await harness.signal(task, "answer", 7)
        await harness.run(pass_time)
        names = "acb"
        await service.resume(kind=task.kind)
        assert (await harness.finish(task)).result == 7


@pytest.mark.parametrize(("own", "words"), [(0, "abc"), (1, "bac")])
async def test_a_signal_stays_with_the_branch_that_took_it_over_from_a_failed_attempt(own, words):
    service, seen = Service(), []

    @service.task(retries=1)
    async def work(ctx: Context):
        if ctx.attempt == 1:
            await asyncio.create_task(ctx.receive("word"))
            for _ in range(own):
                await ctx.receive("word")
            raise ValueError
        seen.append("".join([await ctx.receive("word") for _ in words]))
        await ctx.delay("rest", DAY)

    async with Harness(service) as harness:
        task = await harness.start(work)
        for word in "abc":
            await harness.signal(task, "word", word)
        await harness.finish(task)
    assert seen == [words, words]


async def test_a_request_that_was_given_up_is_not_sent_again_or_taken_for_the_next(parking, nap):
    heard, gate = [], Gate()

    @parking.task
    async def listener(ctx: Context) -> None:
        first = await ctx.request("say", str)
        await ctx.step("hear", gate.hold)
        heard[:] = first.value, await ctx.receive("say", str)

    @parking.task
    async def work(ctx: Context) -> None:
        await parking.submit(listener, id="ear")
        asking = asyncio.create_task(parking.ask("ear", "say", "well?"))
        await ctx.step("heard", gate.reached)
        asking.cancel()
        await nap.take(ctx)
        await ctx.step("open", opens, gate)
        assert await parking.ask("ear", "say", "bye") is None
        await ctx.step("end", parking.result, "ear")

    async def opens(gate):
        gate.open()

    await nap.through(work)
    assert heard == ["well?", "bye"]


async def test_a_submit_that_had_no_record_yet_does_not_take_another_branchs(parking, nap):
    @parking.task
    def mail(text: str) -> None: ...

    @parking.task
    async def work(ctx: Context) -> None:
        # On the first run, a stop or a crash would have come before the first submit's record.
        texts = ["first", "second"] if runs else ["second"]
        runs.append(texts)
        await asyncio.gather(*(parking.submit(mail, each) for each in texts))
        await nap.take(ctx)

    runs = []
    await nap.through(work)
    async with parking:
        assert sorted(each.input for each in (await parking.list(kind="mail")).tasks) == runs[1]


async def test_a_retry_runs_a_child_again_that_was_cancelled_for_a_timeout(parking):
    @parking.task
    async def fetch(attempt: int) -> int:
        if attempt == 1:
            await Gate().hold()
        return attempt

    @parking.task(retries=1, backoff=0)
    async def work(ctx: Context) -> int:
        child = await ctx.spawn("fetch", fetch, ctx.attempt)
        try:
            return await asyncio.wait_for(child.result(), 0.001 if ctx.attempt == 1 else DAY)
        except TimeoutError:
            await child.cancel()
            raise

    async with parking:
        assert (await run(parking, work)).result == 2


async def test_a_retry_leaves_the_child_that_lost_a_race_cancelled(parking):
    gate, ended = Gate(), []
    parking.task(name="slow")(gate.hold)

    @parking.task(retries=1, backoff=0)
    async def work(ctx: Context) -> None:
        child = await ctx.spawn("slow", "slow")
        racers = map(asyncio.create_task, [child.result(), ctx.step("quick", gate.reached)])
        _, [loser] = await asyncio.wait([*racers], return_when="FIRST_COMPLETED")
        loser.cancel()
        ended.append((await child.cancel()).ended_at)
        if ctx.attempt == 1:
            raise ConnectionError

    async with parking:
        assert (await run(parking, work)).state == "Succeeded"
    assert len(set(ended)) == 1
