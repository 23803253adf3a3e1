"""The clock-change rule, by example and against a walk through every minute."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dramatiq_recurring.schedules import calendar, cron, parse_schedule

at = datetime.fromisoformat
MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    ("text", "moment", "expected"),
    [
        # From the second copy, a time whose first copy has passed waits for the next day.
        ("02:30 Europe/Berlin", "2027-10-31T02:10+01:00", "2027-11-01T02:30+01:00"),
        # From late in the first copy, the next match is earlier on the clock.
        ("10 * * * * Europe/Berlin", "2027-10-31T02:50+02:00", "2027-10-31T02:10+01:00"),
        ("* * * * * * Europe/Berlin", "2027-10-31T02:59:59.5+02:00", "2027-10-31T02:00+01:00"),
        ("* * * * * * Europe/Berlin", "2027-03-28T01:59:59+01:00", "2027-03-28T03:00+02:00"),
        # A star in the seconds alone doesn't make a schedule follow the clock.
        ("* 30 2 * * * Europe/Berlin", "2027-03-28T00:00+01:00", "2027-03-28T03:00+02:00"),
        ("02:30:* Europe/Berlin", "2027-10-31T02:30:59+02:00", "2027-11-01T02:30+01:00"),
        # The gap's end is one occurrence, even if it is also a match.
        ("0 2,3 * * * Europe/Berlin", "2027-03-28T03:00+02:00", "2027-03-29T02:00+02:00"),
        ("2027-03-28 02:30:20 Europe/Berlin", "2027-01-01T00:00Z", "2027-03-28T03:00+02:00"),
        ("2027-10-31 02:* Europe/Berlin", "2027-10-31T02:59+02:00", "2027-10-31T02:00+01:00"),
        # Samoa skipped 30 December 2011.
        ("12:00 Pacific/Apia", "2011-12-29T12:00-10:00", "2011-12-31T00:00+14:00"),
    ],
)
def test_the_next_occurrence_round_a_change(text, moment, expected):
    assert parse_schedule(text).next_after(at(moment)).isoformat() == at(expected).isoformat()


def test_a_result_in_a_repeated_hour_compares_and_subtracts_as_an_instant():
    schedule = cron("30 * * * *", "Europe/Berlin")
    first = schedule.next_after(datetime(2027, 10, 31, 2, tzinfo=ZoneInfo("Europe/Berlin")))
    second = schedule.next_after(first)
    assert (first, second) == (at("2027-10-31T00:30Z"), at("2027-10-31T01:30Z"))
    assert second - first == timedelta(hours=1)


def test_a_weekday_schedule_keeps_its_local_time_for_a_year():
    schedule, moment = parse_schedule("Mon..Fri 10:00 Australia/Melbourne"), at("2027-01-01T00:00+11:00")
    days = [datetime(2027, 1, 1, 10, tzinfo=ZoneInfo("Australia/Melbourne")) + timedelta(days=n) for n in range(365)]
    weekdays = [day for day in days if day.weekday() < 5]
    assert [moment := schedule.next_after(moment) for _ in weekdays] == weekdays


CHANGES = [
    ("Europe/Berlin", "2027-03-28T01:00Z"),
    ("Europe/Berlin", "2027-10-31T01:00Z"),
    ("Europe/Dublin", "2027-10-31T01:00Z"),  # The database counts its winter time as the exception.
    ("Australia/Lord_Howe", "2026-04-04T15:00Z"),  # Half an hour.
    ("Australia/Lord_Howe", "2026-10-03T15:30Z"),
    ("Pacific/Chatham", "2026-04-04T14:00Z"),  # At a quarter to the hour.
    ("Pacific/Chatham", "2026-09-26T14:00Z"),
    ("America/Santiago", "2022-04-03T03:00Z"),  # At midnight.
    ("America/Santiago", "2022-09-11T04:00Z"),
    ("Antarctica/Troll", "2026-03-29T01:00Z"),  # Two hours.
    ("Antarctica/Troll", "2026-10-25T01:00Z"),
    ("Pacific/Apia", "2011-12-30T10:00Z"),  # A whole day.
]


def walk(start, end, zone, hours, minutes, follows_clock):
    """The occurrences that someone watching the clock would count."""

    def matches(reading):
        return reading.hour in hours and reading.minute in minutes

    moment, latest = start, start.astimezone(zone).replace(tzinfo=None)
    while (moment := moment + MINUTE) <= end:
        reading = moment.astimezone(zone).replace(tzinfo=None)
        newly_passed = [latest + (n + 1) * MINUTE for n in range((reading - latest) // MINUTE)]
        latest = max(latest, reading)
        if matches(reading) if follows_clock else any(map(matches, newly_passed)):
            yield moment


def fields(size, likely):
    """A field's text, with the values that it matches."""
    starred = st.sampled_from([1, 2, 7]).map(lambda step: ("*" if step == 1 else f"*/{step}", range(0, size, step)))
    listed = st.sets(st.sampled_from(likely) | st.integers(0, size - 1), min_size=1, max_size=4)
    return listed.map(lambda values: (",".join(map(str, values)), values)) | starred


@pytest.mark.parametrize(("name", "change"), CHANGES)
@settings(derandomize=True, deadline=None, max_examples=20)
@given(hour=fields(24, [2, 1, 3, 0, 23]), minute=fields(60, [0, 30, 45, 59]), nudge=st.floats(0, 59.9))
def test_next_after_agrees_with_watching_the_clock(name, change, hour, minute, nudge):
    zone, change = ZoneInfo(name), at(change)
    assert change.astimezone(zone).utcoffset() != (change - MINUTE).astimezone(zone).utcoffset()
    follows_clock = "*" in hour[0] + minute[0]
    expected = list(walk(change - 180 * MINUTE, change + 1700 * MINUTE, zone, hour[1], minute[1], follows_clock))

    for schedule in cron(f"{minute[0]} {hour[0]} * * *", name), calendar(f"{hour[0]}:{minute[0]}", name):
        for offset in -180, -121, -61, -60, -31, -15, -1, 0, 1, 29, 30, 59, 60, 119, 120:
            moment = change + offset * MINUTE + timedelta(seconds=nudge)
            result = schedule.next_after(moment.astimezone(zone))
            assert result == next(occurrence for occurrence in expected if occurrence > moment)
            assert result.utcoffset() == result.astimezone(UTC).astimezone(zone).utcoffset()
