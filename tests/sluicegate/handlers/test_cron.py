"""Schedules as people write them."""

from datetime import UTC, datetime, timedelta, timezone
from itertools import islice
from zoneinfo import ZoneInfo

import pytest

from sluicegate import Service
from sluicegate.models.time import to_datetime, to_timestamp
from sluicegate.schedules.cron import read_zone


def ticks(cron, zone="Europe/Berlin", start="2030-03-01T00:00Z", count=40):
    service = Service()
    service.schedule(cron, timezone=zone)(service.task(name="job")(lambda: None))
    after = service._schedules["job"].timing.ticks_after(
        to_timestamp(datetime.fromisoformat(start))
    )
    return [f"{to_datetime(tick):%y-%m-%d %H:%M:%S}" for tick in islice(after, count)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("@daily", "0 0 * * *"),
        (" @Midnight\n", "0 0 * * *"),
        ("@hourly", "0 * * * *"),
        ("@weekly", "0 0 * * 0"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        ("@annually", "0 0 1 1 *"),
        ("00\t09  * * mon-fri  # on workdays", "0 9 * * 1,2,3,4,5"),
        ("'0 9 * January,sept Tuesday, thurs'", "0 9 * 1,9 2,4"),
        ("0 9 * * SAT-SUN", "0 9 * * 0,6"),
        ("0 9 * * Mon-Sun", "0 9 * * *"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 22-4/2 * nov-feb *", "0 22,0,2,4 * 11,12,1,2 *"),
        ("0 0 9 ? * FRI#2", "0 9 * * 5#2"),
        ("0 9 * * friL", "0 9 * * 5L"),
        ("CRON_TZ=Europe/Berlin @daily", "0 0 * * *"),
        ("0 9 * * ? *", "0 9 * * *"),
        ("cron(0/15 9 1 * ? *)", "0,15,30,45 9 1 * *"),
        ("cron(0 9 ? * 2-6 *)", "0 9 * * mon-fri"),
        ("0 9 ? * 1,7 *", "0 9 * * sat,sun"),
        ("cron(0 9 ? * 2/2 *)", "0 9 * * mon,wed,fri"),
        ("0 0 9 ? * 1/3,MON-WED/2 *", "0 9 * * sun,mon,wed,sat"),
        ("0 9 ? * 6L *", "0 9 * * 5L"),
        ("0 9 ? * 3#2 *", "0 9 * * tue#2"),
        ("0 0 9 ? * 2 *", "0 9 * * mon"),
        ("0 0 9 * * ?", "0 9 * * *"),
        ("0 0 9 * * 1-5", "0 9 * * mon-fri"),
        ("0 9 ? * 1", "0 9 * * mon"),
    ],
)
def test_a_spelling_means_what_it_says(written, meant):
    assert ticks(written) == ticks(meant)


@pytest.mark.parametrize(
    ("cron", "zone", "hour"),
    [
        ("0 9 * * *", ZoneInfo("Asia/Tokyo"), "00"),
        ("0 9 * * *", " asia/tokyo", "00"),
        ("TZ=Asia/Tokyo 0 9 * * *", "UTC", "00"),
        ("0 9 * * *", UTC, "09"),
        ("0 9 * * *", timezone(timedelta(hours=2)), "07"),
    ],
)
def test_a_zone_is_a_name_or_a_tzinfo(cron, zone, hour):
    assert ticks(cron, zone, "2030-02-28T23:00Z", 1) == [f"30-03-01 {hour}:00:00"]


def test_a_field_for_seconds_does_not_change_the_rules_for_clock_changes():
    for start in ("2030-03-29T00:00Z", "2030-10-25T00:00Z", "2030-10-27T01:10Z"):
        assert ticks("0 30 2 * * *", start=start) == ticks("30 2 * * *", start=start)
    assert ticks("15,45 0,30 2 * * *", start="2030-03-31T00:00Z", count=2) == [
        "30-03-31 01:00:00",
        "30-04-01 00:00:15",
    ]


@pytest.mark.parametrize(
    ("cron", "zone", "cause"),
    [
        ("@reboot", "UTC", "the names are @yearly"),
        ("@every 5m", "UTC", "use every="),
        ("rate(5 minutes)", "UTC", "use every="),
        ("*/90 * * * *", "UTC", "use every="),
        ("0 9 L/2 * *", "UTC", "never repeats"),
        ("0 9 * * ? 2031", "UTC", "the year"),
        ("0 0 9 * * ? 2031", "UTC", "the year"),
        ("cron(0 9 * * 2)", "UTC", "has six"),
        ("0 9 ? * 0 *", "UTC", "1 for Sunday"),
        ("0 0 9 ? * 2-6", "UTC", "Sunday in Quartz"),
        ("0 0 9 ? * 6#3", "UTC", "Sunday in Quartz"),
        ("0 0 9 1-7 * MON", "UTC", "Spring only on both"),
        ("? 9 * * *", "UTC", "only the day or the weekday"),
        ("H 9 * * *", "UTC", "bad minute"),
        ("0 9 * * * /usr/bin/backup now", "UTC", "wrong number of fields"),
        ("", "UTC", "wrong number of fields"),
        ("0 9 * * Funday", "UTC", "bad day-of-week"),
        ("0 25-2 * * *", "UTC", "bad hour"),
        ("TZ=Asia/Tokyo @daily", "Europe/Berlin", "two time zones"),
        ("@daily", None, "no time zone"),
        ("@daily", "Europe", "no time zone"),
        (timedelta(hours=1), "UTC", "every="),
        (lambda: None, "UTC", "cron expression"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(cron, zone, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        ticks(cron, zone)


@pytest.mark.parametrize(
    "name", ["Europe" + "/Berlin" * 500, "a." * 500 + "a/b", "__init__/a"], ids=lambda n: n[:10]
)
def test_a_name_that_no_zone_could_have_is_refused(name):
    with pytest.raises(ValueError, match="no time zone"):
        read_zone(name)
