"""Schedules as values: building them, comparing them and asking what is next."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from dramatiq_recurring.schedules import (
    After,
    ScheduleError,
    after,
    as_schedule,
    calendar,
    cron,
    every,
    parse_schedule,
    parse_zone,
)

at = datetime.fromisoformat
BERLIN = ZoneInfo("Europe/Berlin")
NEW_YEAR = at("2027-01-01T00:00Z")
ONE_OF_EACH = ["every 5s", "every 5s from 2027-01-01T00:00Z", "after 5s", "0 10 * * *", "Mon 10:00"]


@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ("2020-01-01T00:00Z", "2027-01-01T03:00Z"),
        ("2027-01-01T02:59:59.999999Z", "2027-01-01T03:00Z"),
        ("2027-01-01T03:00Z", "2027-01-02T03:00Z"),
        ("2027-07-04T17:12+02:00", "2027-07-05T03:00Z"),
    ],
)
def test_an_interval_with_a_start_stays_on_its_grid(moment, expected):
    schedule = every("24h", start=datetime(2027, 1, 1, 4, tzinfo=BERLIN))
    assert schedule.next_after(at(moment)) == at(expected)


@pytest.mark.parametrize("build", [every, after])
def test_an_interval_is_elapsed_time_across_a_clock_change(build):
    assert build("24h").next_after(datetime(2027, 3, 27, 12, tzinfo=BERLIN)) == at("2027-03-28T13:00+02:00")


@pytest.mark.parametrize("start", [datetime(2027, 1, 1), "2027-01-01T03:00", "soon", 5, "0001-01-01T00:00+10:00"])
def test_a_start_must_be_an_instant(start):
    with pytest.raises(ScheduleError, match="is not a date and time with an offset"):
        every("1h", start=start)


@pytest.mark.parametrize("build", [every, after])
def test_the_shortest_interval_is_100_ms(build):
    assert build(timedelta(milliseconds=100)).next_after(NEW_YEAR) == at("2027-01-01T00:00:00.1Z")
    with pytest.raises(ScheduleError, match='"99ms" is too short'):
        build(timedelta(milliseconds=99))


@pytest.mark.parametrize("text", ONE_OF_EACH)
def test_a_naive_moment_is_refused(text):
    with pytest.raises(ScheduleError, match="has no time zone"):
        parse_schedule(text).next_after(datetime(2027, 1, 1))


def test_schedules_are_equal_by_value():
    texts = [*ONE_OF_EACH, "0 10 * * * Asia/Tokyo"]
    assert len({parse_schedule(text) for text in texts * 2}) == len(texts)


@pytest.mark.parametrize(("schedule", "field"), [(every("5s"), "period"), (cron("@daily"), "zone")])
def test_a_schedule_cannot_be_changed(schedule, field):
    with pytest.raises(AttributeError):
        setattr(schedule, field, None)


def test_a_dated_schedule_runs_out_without_an_error():
    schedule = parse_schedule("1999-12-31 23:59")
    assert schedule.next_after(at("1999-12-31T23:58:59.5Z")) == at("1999-12-31T23:59Z")
    assert schedule.next_after(at("1999-12-31T23:59Z")) is None


@pytest.mark.parametrize(("build", "text"), [(cron, "0 10 * * *"), (calendar, "10:00")])
def test_the_nearest_zone_wins(build, text):
    def hour_in_utc(schedule):
        return schedule.next_after(NEW_YEAR).astimezone(UTC).hour

    assert hour_in_utc(build(text)) == 10
    assert hour_in_utc(as_schedule(text, "Europe/Berlin")) == 9
    assert hour_in_utc(as_schedule(build(text), "Europe/Berlin")) == 9
    assert hour_in_utc(as_schedule(build(text, "UTC"), "Europe/Berlin")) == 10
    assert hour_in_utc(as_schedule(build(f"{text} Asia/Tokyo", "UTC"), "Europe/Berlin")) == 1


def test_a_timedelta_is_a_fixed_rate_and_a_schedule_is_itself():
    assert as_schedule(timedelta(minutes=5), "UTC") == every("5m")
    assert as_schedule(after("5m"), "Asia/Tokyo") == After(timedelta(minutes=5))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (60, '60 has no unit. Write "every 60s".'),
        (True, "True is not a schedule"),
        (None, "None is not a schedule"),
        (timedelta(0), '"0s" is not above zero'),
    ],
)
def test_other_values_are_not_schedules(value, message):
    with pytest.raises(ScheduleError, match=message):
        as_schedule(value, "UTC")


@pytest.mark.parametrize("build", [parse_schedule, cron, calendar, every, after, parse_zone])
def test_a_value_of_the_wrong_type_is_a_schedule_error(build):
    with pytest.raises(ScheduleError, match="None is not"):
        build(None)


@pytest.mark.parametrize("name", ["Europe/Berlin", " europe/BERLIN\n", BERLIN])
def test_a_zone_is_found_in_any_case(name):
    assert parse_zone(name).key == "Europe/Berlin"


@pytest.mark.parametrize("name", ["localtime", "posix/Europe/Berlin", "../UTC", "zone.tab", "", "GMT+10"])
def test_only_a_name_that_means_the_same_on_every_host_is_a_zone(name):
    with pytest.raises(ScheduleError, match=r"is not a time zone\. Write a name like"):
        parse_zone(name)


def test_the_hosts_zone_does_not_matter():
    program = (
        "from datetime import datetime; from dramatiq_recurring.schedules import parse_schedule\n"
        "for text in '0 10 * * *', '10:00 Europe/Berlin', 'every 1h':\n"
        "    print(parse_schedule(text).next_after(datetime.fromisoformat('2027-01-01T00:00Z')))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", program], env={"TZ": "XXX-13:45"}, cwd=Path(__file__).parents[2], text=True
    )
    assert output.splitlines() == [
        "2027-01-01 10:00:00+00:00",
        "2027-01-01 10:00:00+01:00",
        "2027-01-01 01:00:00+00:00",
    ]
