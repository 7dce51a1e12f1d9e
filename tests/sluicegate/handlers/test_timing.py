from datetime import datetime
from itertools import islice

import pytest

from sluicegate import Service
from sluicegate.models.time import to_datetime, to_timestamp
from sluicegate.schedules.timing import COUNTED_TICKS, Timing, read_timing


def ticks(cron, start, count):
    service = Service()
    service.schedule(cron, timezone="Europe/Berlin")(service.task(name="job")(lambda: None))
    after = service._schedules["job"].timing.ticks_after(
        to_timestamp(datetime.fromisoformat(start))
    )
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
        ({"every": 86_400, "timezone": "Asia/Tokyo"}, "timezone: every= counts from 1970 in UTC"),
        ({"every": 3600, "timezone": "Australia/Lord_Howe"}, "timezone: every="),
        ({"every": 0}, "every: must be"),
        ({"every": 5, "input": "text"}, "takes none"),
        ({"every": 5, "catch_up": 10**8}, "retention"),
    ],
)
def test_a_bad_schedule_fails_when_it_is_declared(options, cause):
    service = Service()
    with pytest.raises(ValueError, match=cause):
        service.schedule(**options)(service.task(name="job")(lambda: None))


@pytest.mark.parametrize("options", [{"every": 7}, {"cron": "*/7 * * * * *"}, {"cron": "@daily"}])
def test_a_span_agrees_with_the_ticks_one_by_one(options):
    timing = Timing.read(options.get("cron"), "Europe/Berlin", options.get("every"))
    start = to_timestamp(datetime.fromisoformat("2030-03-30T00:00:01Z"))
    every_tick = list(islice(timing.ticks_after(start), 6))
    for until in [start - 1, start, *every_tick[:5], *(tick - 1 for tick in every_tick)]:
        due = [tick for tick in every_tick if tick <= until]
        *_, before_last, last = [None, None, *due]
        assert timing.span(start, until) == (len(due), before_last, last, every_tick[len(due)])


def test_a_long_outage_is_not_walked_tick_by_tick():
    year, second = 365 * 86_400_000_000, 1_000_000
    ends = (year - second, year, year + second)
    assert Timing.checked("* * * * * *", "UTC", None).span(0, year) == (COUNTED_TICKS + 1, *ends)
    assert Timing.checked(None, "UTC", 1).span(0, year) == (365 * 86_400, *ends)
    january = 31 * 86_400_000_000
    ends = (january - 2 * second, january - second, year)
    assert Timing.checked("* * * * jan *", "UTC", None).span(0, year // 2)[1:] == ends


def test_an_interval_takes_a_zone_in_which_its_ticks_are_the_same():
    assert next(Timing.checked(None, "Europe/Berlin", 300).ticks_after(0)) == 300_000_000


@pytest.mark.parametrize(
    ("stored", "first"),
    [
        ('{"cron":"0 0 9 ? * 1","timezone":"UTC","every":null}', "05 09:00"),
        ('{"cron":"*/90 * * * *","timezone":"UTC","every":null}', "01 01:00"),
        ('{"cron":"0 9 * * ? *","timezone":"UTC","every":null}', "01 09:00"),
        ('{"cron":null,"timezone":"Asia/Tokyo","every":86400.0}', "02 00:00"),
    ],
)
def test_what_an_earlier_release_stored_still_ticks(stored, first):
    assert f"{to_datetime(next(read_timing(stored).ticks_after(0))):%d %H:%M}" == first
