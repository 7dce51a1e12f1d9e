from datetime import datetime
from itertools import islice

import pytest

from kchannel import UNLIMITED, Channel
from sluicegate import Context, Service
from sluicegate.common.time import to_datetime, to_timestamp
from sluicegate.ownership.scheduler import Scheduler
from tests.support.clock import Clock
from tests.support.gates import Gate, next_commit


def ticks(cron, start, count):
    service = Service()
    service.schedule(cron, timezone="Europe/Berlin")(service.task(name="job")(lambda: None))
    after = service._schedules["job"].ticks_after(to_timestamp(datetime.fromisoformat(start)))
    return [f"{to_datetime(tick):%d %H:%M}" for tick in islice(after, count)]


def test_an_hourly_schedule_runs_every_real_hour_across_both_clock_changes():
    assert ticks("0 * * * *", "2030-03-30T23:30Z", 3) == ["31 00:00", "31 01:00", "31 02:00"]
    assert ticks("0 * * * *", "2030-10-26T23:30Z", 3) == ["27 00:00", "27 01:00", "27 02:00"]
    assert ticks("0 * * * *", "2030-10-27T00:30Z", 2) == ["27 01:00", "27 02:00"]
    assert ticks("0 * * * *", "2030-10-27T01:30Z", 2) == ["27 02:00", "27 03:00"]


def test_a_skipped_time_runs_when_the_clock_jumps_and_a_repeated_one_runs_once():
    assert ticks("30 2 * * *", "2030-03-30T00:00Z", 3) == ["30 01:30", "31 01:00", "01 00:30"]
    assert ticks("30 2 * * *", "2030-10-26T00:00Z", 3) == ["26 00:30", "27 00:30", "28 01:30"]


@pytest.mark.parametrize("start", ["00:31", "01:00", "01:10", "01:29"])
def test_a_start_inside_the_repeated_hour_does_not_repeat_the_tick(start):
    assert ticks("30 2 * * *", f"2030-10-27T{start}Z", 1) == ["28 01:30"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "* * *"}, "wrong number of fields"),
        ({"cron": "0 0 30 2 *"}, "bad cron"),
        ({"cron": "* * * * *", "timezone": "Mars/Olympus"}, "no time zone"),
        ({}, "either cron or every"),
        ({"every": 0}, "every must be"),
        ({"every": 5, "input": "text"}, "takes none"),
        ({"every": 5, "catch_up": 10**8}, "retention"),
    ],
)
def test_a_bad_schedule_fails_when_it_is_declared(options, cause):
    service = Service()
    with pytest.raises(ValueError, match=cause):
        service.schedule(**options)(service.task(name="job")(lambda: None))


class Minutes:
    """Services with a schedule for every minute, on a clock that starts at 00:00:30."""

    def __init__(self, address, clock, attempts):
        self._address, self._clock, self._attempts = address, clock, attempts
        self.gate = Gate()

    def service(self, **settings):
        service = Service(self._address, node_timeout=10**6, grace=0, **settings)
        service.configure(clock=self._clock.seconds)
        service.schedule("* * * * *", catch_up=20)(service.task(name="job")(self.gate.hold))
        return service

    async def move(self, seconds, *services):
        self._clock.advance(seconds)
        for service in services:
            await next_commit(service)

    async def tried(self, minute, times=1):
        """Waits until that many schedulers have tried the tick. Returns their last answers."""
        answers = {}
        while len(answers) < times:
            scheduler, tick, settled = await self._attempts.receive()
            if to_datetime(tick).minute == minute:
                answers[scheduler] = settled
        return list(answers.values())


@pytest.fixture
async def minutes(address, monkeypatch):
    attempts, submit = Channel(UNLIMITED), Scheduler._submit

    async def observed(scheduler, schedule, tick):
        settled = await submit(scheduler, schedule, tick)
        attempts.try_send((scheduler, tick, settled))
        return settled

    monkeypatch.setattr(Scheduler, "_submit", observed)
    return Minutes(address, await Clock(address, "2030-01-01T00:00:30Z").install(), attempts)


async def stored_minutes(service):
    return [int(task.id[-6:-4]) for task in reversed((await service.list()).tasks)]


async def test_three_schedulers_and_a_restart_make_one_task_for_a_minute(minutes):
    minutes.gate.open()
    async with minutes.service() as one, minutes.service() as two:
        async with minutes.service() as three:
            await minutes.move(30, one, two, three)
            await minutes.tried(1, times=3)
            await one.wait("job@2030-01-01T00:01:00Z")
        await minutes.move(5)
        async with three:
            assert await minutes.tried(1) == [True]
        assert (await stored_minutes(one), minutes.gate.arrivals) == ([1], 1)


async def test_of_the_ticks_missed_while_down_only_a_recent_one_is_made_up(minutes):
    await minutes.move(5 * 60 - 11)
    async with minutes.service() as service:
        await minutes.tried(5)
        assert await stored_minutes(service) == [5]


async def test_a_tick_waits_for_the_run_before_and_is_skipped_if_that_takes_too_long(
    minutes, caplog
):
    async with minutes.service() as service:
        await minutes.move(30, service)
        await minutes.gate.reached()
        for minute in (2, 3):
            await minutes.move(60, service)
            assert await minutes.tried(minute) == [False]
        minutes.gate.open()
        while await minutes.tried(3) != [True]:
            pass
        assert await stored_minutes(service) == [1, 3]
    assert "skipped 'job@2030-01-01T00:02:00Z'" in caplog.text


async def test_a_tick_waits_for_room_in_a_full_queue(minutes):
    async with minutes.service(capacity=1, concurrency=0) as service:
        await service.submit("job", id="filler:09:00Z")
        await minutes.move(30, service)
        assert await minutes.tried(1) == [False]
        await service.cancel("filler:09:00Z")
        while await minutes.tried(1) != [True]:
            pass
        assert await stored_minutes(service) == [9, 1]


async def test_an_interval_runs_by_the_real_clock_with_its_input():
    service, runs = Service(":memory:"), Channel(UNLIMITED)

    @service.schedule(every=0.02, input="tick")
    @service.task
    async def job(word: str, ctx: Context):
        await runs.send((word, datetime.fromisoformat(ctx.id.removeprefix("job@"))))

    async with service:
        (word, first), (_, second) = await runs.receive(), await runs.receive()
    assert (word, first < second, to_timestamp(second) % 20_000) == ("tick", True, 0)


@pytest.mark.parametrize("key", ["schedule:job", " schedule:job", "\u00a0schedule:job"])
async def test_no_callers_key_holds_up_a_schedule(minutes, key):
    async with minutes.service() as service:
        await service.submit("job", key=key, delay=9999)
        await minutes.move(30, service)
        assert await minutes.tried(1) == [True]
        assert (await service.get("job@2030-01-01T00:01:00Z")).key == "schedule:job"
