"""Schedules on running nodes, by a clock that the tests move."""

import asyncio
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import asyncpg
import pytest
from msgspec.structs import replace

from kchannel import UNLIMITED, Channel
from sluicegate import (
    Context,
    InvalidRequest,
    QueueFull,
    ScheduleNotFound,
    ScheduleRefused,
    Service,
    TaskConflict,
    Unavailable,
    call,
)
from sluicegate.errors import OutcomeUnknown
from sluicegate.models.time import to_timestamp
from sluicegate.schedules import scheduler
from sluicegate.schedules.scheduler import Scheduler
from sluicegate.store.commands import Define, Tick
from tests.support.clock import Clock
from tests.support.gates import Gate, next_commit


def at(minute, second=0):
    return datetime(2030, 1, 1, 0, minute, second, tzinfo=UTC)


class Minutes:
    """Services whose `job` is declared for every minute, on a clock that starts at 00:00:30."""

    def __init__(self, address, clock):
        self.address, self.clock = address, clock
        self.gate = Gate()
        self.round_ended = asyncio.Event()

    def service(self, cron="* * * * *", timezone="UTC", catch_up=20, **settings):
        service = Service(self.address, **{"node_timeout": 10**6, "grace": 0} | settings)
        service.configure(clock=self.clock.seconds)
        job = service.task(name="job")(self.gate.hold)
        service.task(echo)
        if cron:
            service.schedule(cron, timezone=timezone, catch_up=catch_up)(job)
        return service

    async def move(self, seconds, *services):
        self.clock.advance(seconds)
        for service in services:
            await next_commit(service)

    async def until(self, service, name="job", **expected):
        """The schedule, once it has these values. It is read again after each round."""
        while True:
            ended = self.round_ended
            [found] = [each for each in await service.schedules() if each.name == name]
            if all(getattr(found, field) == value for field, value in expected.items()):
                return found
            await ended.wait()

    async def settled(self, service):
        """Waits until no schedule is due."""
        while True:
            ended = self.round_ended
            if not (await service._node.store.due_schedules(1, with_held=False)).due:
                return
            await ended.wait()

    async def ticked(self, service, minute, name="job"):
        """Waits until the tick is settled, which makes the next minute's the next."""
        found = await self.until(service, name, next_at=at(minute + 1), held_by=None)
        assert found.last_run.at == at(minute)
        return found


async def echo(word: str, times: int = 1):
    return word * times


@pytest.fixture
async def minutes(address, monkeypatch):
    minutes = Minutes(address, await Clock(address, "2030-01-01T00:00:30Z").install())
    tick = Scheduler._tick

    async def observed(scheduler):
        try:
            return await tick(scheduler)
        finally:
            ended, minutes.round_ended = minutes.round_ended, asyncio.Event()
            ended.set()

    monkeypatch.setattr(Scheduler, "_tick", observed)
    monkeypatch.setattr(scheduler, "RETRY_INTERVAL", 0.01)
    return minutes


async def stored_minutes(service):
    return [int(task.id[-6:-4]) for task in reversed((await service.list()).tasks)]


async def test_three_schedulers_and_a_restart_make_one_task_for_a_minute(minutes):
    minutes.gate.open()
    async with minutes.service() as one, minutes.service() as two:
        async with minutes.service() as three:
            await minutes.move(30, one, two, three)
            await minutes.ticked(two, 1)
            await one.wait("job@2030-01-01T00:01:00Z")
        await minutes.move(5)
        async with three:
            await minutes.move(55, three)
            found = await minutes.ticked(three, 2)
            await one.wait(found.last_run.task)
        assert (await stored_minutes(one), minutes.gate.arrivals, found.skipped) == ([1, 2], 2, 0)
        assert (await two.schedules())[0].last_run.state == "Succeeded"


async def test_of_the_ticks_missed_while_down_only_a_recent_one_is_made_up(minutes):
    async with minutes.service():
        pass
    await minutes.move(5 * 60 - 11)
    async with minutes.service() as service:
        found = await minutes.ticked(service, 5)
        assert await stored_minutes(service) == [5]
    assert (found.skipped, found.last_skip.at, found.last_skip.reason) == (4, at(4), "late")


async def test_a_schedule_newly_declared_with_a_catch_up_makes_up_a_recent_tick(minutes):
    await minutes.move(49)
    async with minutes.service() as service:
        assert (await minutes.ticked(service, 1)).skipped == 0


@pytest.mark.parametrize(("catch_up", "made_up"), [(None, 0), (60, 1)])
async def test_a_new_schedule_skips_nothing_from_before_it_existed(
    minutes, caplog, catch_up, made_up
):
    service = minutes.service(None)
    service.schedule(every=5, catch_up=catch_up)("job")
    async with service:
        await minutes.settled(service)
        found = await minutes.until(service, next_at=at(0, 35))
        assert (found.skipped, found.last_skip, found.catch_up) == (0, None, catch_up)
        assert await service.count() == made_up
    assert "skipped" not in caplog.text


@pytest.mark.parametrize(("catch_up", "second"), [(None, 35), (60, 30)])
async def test_a_schedule_that_no_node_has_looked_at_names_the_tick_that_will_run(
    minutes, monkeypatch, catch_up, second
):
    async def look_at_nothing(_):
        return scheduler.LONGEST_SLEEP

    monkeypatch.setattr(Scheduler, "_tick", look_at_nothing)
    service = minutes.service(None)
    service.schedule(every=5, catch_up=catch_up)("job")
    async with service:
        await minutes.until(service, next_at=at(0, second), last_run=None)


@pytest.mark.parametrize("change", ["nothing", "input", "times", "stored"])
async def test_a_restart_across_a_monthly_tick_runs_it_once(minutes, change):
    def deploy(word="a", cron="1 0 1 * *"):
        service = minutes.service(None)
        if change != "stored":
            service.schedule(cron, input={"word": word})(echo)
        return service

    async with deploy() as service:
        if change == "stored":
            await service.set_schedule("echo", echo, {"word": "a"}, cron="1 0 1 * *")
        await minutes.settled(service)
    await minutes.move(3 * 86_400)
    changes = {"input": {"word": "b"}, "times": {"cron": "1 0 1,15 * *"}}.get(change, {})
    async with deploy(**changes) as service:
        await minutes.settled(service)
        assert await service.result("echo@2030-01-01T00:01:00Z") == changes.get("word", "a")
        assert await service.delete_many(kind="echo") == 1
    async with deploy(**changes) as service:
        await minutes.settled(service)
        assert (await service.count(), (await minutes.until(service, "echo")).skipped) == (0, 0)


async def test_by_default_a_tick_waits_for_room_until_the_next_is_due(minutes):
    async with minutes.service("1 * * * *", catch_up=None, capacity=1, concurrency=0) as service:
        await service.submit("job", id="filler")
        await minutes.move(3000, service)
        await minutes.until(service, held_by="capacity", next_at=at(1))
        await service.cancel("filler")
        found = await minutes.until(service, held_by=None)
        assert (found.last_run.at, found.skipped) == (at(1), 0)


async def test_by_default_a_resume_makes_up_no_tick(minutes):
    async with minutes.service(catch_up=None) as service:
        await service.pause_schedule("job")
        await minutes.move(45, service)
        await service.resume_schedule("job")
        await minutes.settled(service)
        assert (await minutes.until(service, next_at=at(2))).last_run is None


@pytest.mark.parametrize("is_declared", [False, True])
async def test_a_schedule_goes_on_after_the_clock_was_a_day_ahead(minutes, is_declared):
    minutes.gate.open()
    async with minutes.service("* * * * *" if is_declared else None, catch_up=None) as service:
        if not is_declared:
            await service.set_schedule("job", "job", every=60)
        await minutes.move(86_400, service)
        found = await minutes.until(service, next_at=at(1) + timedelta(days=1))
        await service.wait(found.last_run.task)
        assert await service.delete_many(kind="job") == 1
        await minutes.move(-86_400, service)
        found = await minutes.until(service, next_at=at(1))
        assert (found.skipped, found.last_skip) == (0, None)
        await minutes.move(30, service)
        await service.wait((await minutes.ticked(service, 1)).last_run.task)

        await minutes.move(86_400 - 30, service)  # The tick that ran early is now the latest.
        await minutes.until(service, next_at=at(1) + timedelta(days=1))
        assert (await stored_minutes(service), minutes.gate.arrivals) == ([1], 2)


async def test_no_tick_runs_again_after_the_clock_steps_back(minutes):
    minutes.gate.open()
    async with minutes.service(catch_up=None) as service:
        for minute in (1, 2, 3):
            await minutes.move(60, service)
            await service.wait((await minutes.ticked(service, minute)).last_run.task)
        await service.delete_many(kind="job")
        for seconds in (-180, 60, 60, 60):
            await minutes.move(seconds, service)
            await minutes.settled(service)
            assert (await service.schedules())[0].next_at == at(4)
        await minutes.move(60, service)
        assert (await minutes.ticked(service, 4)).skipped == 0
        assert await stored_minutes(service) == [4]


async def test_a_tick_waits_for_the_run_before_and_is_skipped_if_that_takes_too_long(
    minutes, caplog
):
    async with minutes.service() as service:
        await minutes.move(30, service)
        await minutes.gate.reached()
        for minute in (2, 3):
            await minutes.move(60, service)
            found = await minutes.until(service, held_by="last_run", next_at=at(minute))
        assert (found.skipped, found.last_skip.reason) == (1, "last_run")
        assert (found.last_run.at, found.last_run.state) == (at(1), "Running")
        minutes.gate.open()
        await minutes.ticked(service, 3)
        assert await stored_minutes(service) == [1, 3]
    assert "skipped 'job@2030-01-01T00:02:00Z'" in caplog.text


async def test_a_tick_waits_for_room_in_a_full_queue_and_is_counted_if_none_comes(minutes):
    async with minutes.service(capacity=1, concurrency=0) as service:
        await service.submit("job", id="filler:09:00Z")
        await minutes.move(30, service)
        await minutes.until(service, held_by="capacity", next_at=at(1))
        with pytest.raises(QueueFull):
            await service.run_schedule("job")
        await minutes.move(20, service)
        found = await minutes.until(service, held_by=None, next_at=at(2))
        assert (found.skipped, found.last_skip.at, found.last_skip.reason) == (1, at(1), "capacity")
        await minutes.move(40, service)
        await minutes.until(service, held_by="capacity")
        await service.cancel("filler:09:00Z")
        await minutes.ticked(service, 2)
        assert await stored_minutes(service) == [9, 2]


async def test_a_full_group_holds_up_only_its_own_schedules(minutes, monkeypatch):
    monkeypatch.setattr(scheduler, "SCHEDULES_PER_ROUND", 1)
    async with minutes.service(None, group_capacity=1, concurrency=0) as service:
        for name, group in ("a1", 7), ("a2", 7), ("a3", 7), ("b", "other"):
            await service.set_schedule(name, "job", every=60, group=group)
        await minutes.settled(service)
        await minutes.move(30, service)
        await minutes.ticked(service, 1, "b")
        first, *others = await service.schedules(group=7)
        assert (await service.get(first.last_run.task)).group == "7"
        assert [each.held_by for each in others] == ["capacity"] * 2
        with pytest.raises(QueueFull, match="the group '7'"):
            await service.run_schedule("a2")
        await service.pause_schedule("a3")
        await service.cancel(first.last_run.task)
        await minutes.ticked(service, 1, "a2")


@pytest.mark.parametrize("is_stored", [False, True])
async def test_a_commit_whose_answer_is_lost_makes_its_tick_once(minutes, monkeypatch, is_stored):
    async with minutes.service(concurrency=0) as service:
        store, lost = service._node.store, []
        commit = store.commit

        async def losing(commands):
            if lost or not any(isinstance(each, Tick) and each.admit.tasks for each in commands):
                return await commit(commands)
            lost.append(is_stored and await commit(commands))
            raise OutcomeUnknown("the answer was lost")

        monkeypatch.setattr(store, "commit", losing)
        await minutes.move(30, service)
        found = await minutes.ticked(service, 1)
        assert (len(lost), found.skipped, await stored_minutes(service)) == (1, 0, [1])


@pytest.mark.parametrize("key", ["schedule:job", " schedule:job", "\u00a0schedule:job"])
async def test_no_callers_key_holds_up_a_schedule(minutes, key):
    async with minutes.service() as service:
        await service.submit("job", key=key, delay=9999)
        await minutes.move(30, service)
        await minutes.ticked(service, 1)
        assert (await service.get("job@2030-01-01T00:01:00Z")).key == "schedule:job"


async def test_an_interval_runs_by_the_real_clock_with_its_input():
    service, runs = Service(":memory:"), Channel(UNLIMITED)

    @service.schedule(every=0.02, input="tick")
    @service.task
    async def job(word: str, ctx: Context):
        await runs.send((word, datetime.fromisoformat(ctx.id.removeprefix("job@"))))

    async with service:
        (word, first), (_, second) = await runs.receive(), await runs.receive()
    assert (word, first < second, to_timestamp(second) % 20_000) == ("tick", True, 0)


async def test_a_schedule_set_with_no_node_is_ticked_by_another_process(minutes):
    async with minutes.service(None) as node, minutes.service(None).connect() as caller:
        name = "echo:ann@例え.jp"
        made = await caller.set_schedule(
            name, call(echo, "ab", times=2), every=timedelta(minutes=1)
        )
        assert (made.next_at, made.declared, made.last_run) == (at(1), False, None)
        assert made.input == {"word": "ab", "times": 2}
        await minutes.move(30)
        await node.poll()  # This is a heartbeat.
        await minutes.ticked(caller, 1, name)
        assert await node.result(f"{name}@2030-01-01T00:01:00Z") == "abab"


async def test_setting_it_again_keeps_a_due_tick_and_the_pause_but_new_times_start_now(minutes):
    async with minutes.service(None).connect() as service:
        await service.set_schedule("e", echo, {"word": "a"}, cron="* * * * *")
        await minutes.move(45)
        same_times = await service.set_schedule("e", echo, {"word": "b"}, cron="* * * * *")
        assert (same_times.next_at, same_times.input["word"]) == (at(1), "b")
        assert (await service.set_schedule("e", "job", every=30)).next_at == at(1, 30)
        await service.pause_schedule("e")
        assert (await service.set_schedule("e", "job", every=60)).paused
        assert [await service.remove_schedule("e") for _ in "12"] == [True, False]
        for operation in (service.pause_schedule, service.resume_schedule, service.run_schedule):
            with pytest.raises(ScheduleNotFound):
                await operation("e")


async def test_a_pause_holds_on_every_node_and_outlasts_a_restart(minutes):
    minutes.gate.open()
    async with minutes.service() as one, minutes.service(None) as other:
        await other.set_schedule("witness", "job", every=60)
        assert (await other.pause_schedule("job")).next_at is None
        await minutes.move(30, one, other)
        await minutes.ticked(one, 1, "witness")
    await minutes.move(65)
    async with minutes.service() as one:
        assert (await minutes.until(one)).paused
        assert (await one.resume_schedule("job")).next_at == at(3)
        await minutes.move(55, one)
        assert (await minutes.ticked(one, 3)).skipped == 0
        ids = [task.id for task in (await one.list()).tasks if task.id.startswith("job")]
        assert ids == ["job@2030-01-01T00:03:00Z"]


async def test_runs_by_hand_never_pile_up_and_move_no_tick(minutes):
    async with minutes.service() as one, minutes.service(None) as two:
        runs = await asyncio.gather(*(each.run_schedule("job") for each in [one, two] * 5))
        [first] = [run.task.id for run in runs if run.accepted]
        assert {run.task.id for run in runs} == {first}
        found = await minutes.until(two, next_at=at(1))
        assert (found.last_run.at, found.last_run.task) == (at(0, 30), first)
        minutes.gate.open()
        await one.wait(first)
        await one.pause_schedule("job")
        assert not (await two.run_schedule("job", id=first)).accepted
        assert (await two.run_schedule("job", id="again")).accepted
        await one.submit("job", id="other")
        with pytest.raises(TaskConflict):
            await one.run_schedule("job", id="other")


async def test_a_run_by_hand_says_that_an_open_transaction_holds_its_id(postgres_address):
    service = Service(postgres_address)
    service.schedule("@yearly", input={"word": "a"})(service.task(echo))
    async with (
        service,
        asyncpg.create_pool(postgres_address, min_size=1) as pool,
        pool.acquire() as connection,
        connection.transaction(),
    ):
        await service.submit(echo, {"word": "b"}, id="mine", connection=connection)
        with pytest.raises(Unavailable, match="open transaction"):
            await service.run_schedule("echo", id="mine")


async def test_in_a_rolling_deploy_the_old_version_holds_until_its_last_node_stops(minutes, caplog):
    async with minutes.service(grace=60) as old, minutes.service("*/3 * * * *") as new:
        assert "declares these schedules differently" in caplog.text
        await minutes.move(30, new)
        await minutes.until(new, cron="* * * * *", next_at=at(1), last_run=None)
        await new.pause_schedule("job")
        await new.resume_schedule("job")
        await minutes.move(60, old, new)
        await minutes.ticked(new, 2)
        await old.submit("job")  # The gate keeps whichever node takes it draining.
        old.stop()
        await next_commit(old)
        while (await new.schedules())[0].cron != "*/3 * * * *":
            await new.poll()
        found = await minutes.until(new, next_at=at(3), held_by=None)
        assert found.last_run.at == at(2)
        minutes.gate.open()


async def test_a_schedule_that_a_deploy_removes_stays_until_it_is_removed(minutes):
    async with minutes.service(None) as new:
        async with minutes.service():
            for refused in (new.remove_schedule("job"), new.set_schedule("job", "job", every=5)):
                with pytest.raises(ScheduleRefused, match="declares"):
                    await refused
        await new.set_schedule("witness", "job", every=60)
        await minutes.move(30, new)
        await minutes.ticked(new, 1, "witness")
        found = await minutes.until(new)
        assert (found.held_by, found.next_at, found.last_run) == ("undeclared", None, None)
        assert await new.remove_schedule("job")


async def test_a_node_whose_lease_lapsed_declares_its_schedules_again(minutes):
    async with minutes.service(node_timeout=1000) as frozen, minutes.service(None) as other:
        await minutes.until(frozen, next_at=at(1))
        await minutes.move(1001)
        await other.poll()
        assert (await minutes.until(other)).held_by == "undeclared"
        await frozen.poll()
        await minutes.ticked(other, 17)


class Odd(tzinfo):
    def utcoffset(self, moment):
        return timedelta(minutes=-1)

    def dst(self, moment):
        return timedelta()


async def test_any_zone_can_be_declared_but_only_one_with_a_name_can_be_set(minutes):
    async with minutes.service("1 * * * *", Odd()) as one, minutes.service(None) as other:
        await minutes.until(other, next_at=at(2))
        with pytest.raises(InvalidRequest, match="cannot be stored"):
            await one.set_schedule("e", "job", cron="@daily", timezone=Odd())
        zone = timezone(timedelta(hours=5, minutes=30), "CET")
        made = await one.set_schedule("e", "job", cron="@hourly", timezone=zone)
        assert (made.timezone, made.next_at) == ("UTC+05:30", at(30))


async def test_a_schedule_that_a_node_cannot_read_holds_up_no_other(minutes, monkeypatch, caplog):
    monkeypatch.setattr(scheduler, "SCHEDULES_PER_ROUND", 1)
    async with minutes.service() as service:
        new = service._schedules["job"].to_set()
        timing = new.timing.replace("UTC", "Mars/Olympus")
        await service._node.store.commit([Define([replace(new, name="a", timing=timing)])])
        await minutes.move(30, service)
        await minutes.ticked(service, 1)
    assert "cannot read the schedule 'a'" in caplog.text


async def test_many_that_are_due_at_once_are_all_submitted_and_listed(minutes, monkeypatch):
    monkeypatch.setattr(scheduler, "SCHEDULES_PER_ROUND", 40)
    names = [f"s{number:03}" for number in range(210)]
    async with minutes.service(None, concurrency=0, capacity=len(names)) as service:
        await asyncio.gather(
            *(service.set_schedule(name, "job", every=60, group=name[-1]) for name in names)
        )
        await minutes.move(30, service)
        await minutes.settled(service)
        found = await service.schedules()
        assert [(each.name, each.last_run.at) for each in found] == [(n, at(1)) for n in names]
        some = await service.schedules(group="7", after="s007", limit=2)
        assert [each.name for each in some] == ["s017", "s027"]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"name": "a/b", "every": 1}, "name"),
        ({"name": "x" * 151, "every": 1}, "name"),
        ({}, "cron"),
        ({"cron": 60}, "cron"),
        ({"cron": "61 * * * *"}, "cron"),
        ({"cron": "@daily", "timezone": "../etc"}, "timezone"),
        ({"every": "1h"}, "every"),
        ({"every": 1, "catch_up": 0}, "catch_up"),
        ({"every": 1, "group": " "}, "group"),
        ({"every": 1, "input": {"word": "é" * 9000}}, "input"),
    ],
)
async def test_a_bad_schedule_is_refused_with_its_field(options, field):
    service = Service(":memory:")
    service.task(echo)
    async with service:
        setting = service.set_schedule(
            **{"name": "e", "kind": echo, "input": {"word": ""}} | options
        )
        with pytest.raises(InvalidRequest) as caught:
            await setting
        assert (caught.value.field, await service.schedules()) == (field, [])
