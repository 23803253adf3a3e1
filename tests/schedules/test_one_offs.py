"""A one-off has one occurrence, and its text says the same instant to a worker that knows no one-offs."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from dramatiq_recurring.declaring.options import parse_options
from dramatiq_recurring.schedules import (
    At,
    ScheduleError,
    as_schedule,
    at,
    calendar,
    parse_schedule,
    parse_stored_schedule,
)

NOON = datetime(2027, 3, 22, 12, tzinfo=UTC)
SECOND = timedelta(seconds=1)


@pytest.mark.parametrize(
    "value",
    [
        NOON,
        NOON.astimezone(ZoneInfo("Australia/Melbourne")),
        NOON - timedelta(microseconds=999_999),
        at("2027-03-22T13:00+01:00"),
        "at 2027-03-22 12:00 UTC",
        "AT  2027-03-22t12:00:00z",
    ],
)
def test_a_one_off_has_one_occurrence_and_is_never_early(value):
    schedule = as_schedule(value, "Asia/Tokyo")
    assert schedule == At(NOON)
    assert schedule.next_after(NOON - SECOND) == NOON
    assert schedule.next_after(NOON) is None
    assert schedule.explain() == "Once, at 2027-03-22 12:00:00 UTC"


def test_the_second_copy_of_a_repeated_time_is_an_hour_later():
    first = datetime(2027, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    assert at(first.replace(fold=1)).when - at(first).when == timedelta(hours=1)


def test_its_text_parses_back_and_is_also_a_calendar_expression_for_that_instant():
    text = str(at(NOON))
    assert parse_schedule(text, "Asia/Tokyo") == parse_stored_schedule(text) == at(NOON)
    dated = calendar(text)
    assert (dated.next_after(NOON - timedelta(days=999)), dated.next_after(NOON)) == (NOON, None)
    assert parse_stored_schedule(str(dated)) == dated != at(NOON)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime(2027, 3, 22, 12), "has no time zone. Write datetime(..., tzinfo="),
        ("2027-03-22 12:00", 'as in "2027-03-22T12:00:00+00:00"'),
        (date(2027, 3, 22), "is not a date and time"),
        (1805716800, "is not a date and time"),
        ("tomorrow", "is not a date and time"),
        (datetime.max.replace(tzinfo=UTC), "out of range"),
        (datetime.min.replace(tzinfo=ZoneInfo("Asia/Tokyo")), "out of range"),
    ],
)
def test_what_is_not_one_instant_is_refused(value, message):
    with pytest.raises(ScheduleError) as error:
        at(value)
    assert message in str(error.value)


@pytest.mark.parametrize("text", ["2027-03-22 12:00 UTC", " 2027\u201103\u201122t12:00z"])
def test_a_start_is_read_as_a_one_offs_time_is(text):
    assert at(text).when == parse_schedule(f"every 24h from {text}").start == NOON
    assert parse_options("", {"starts_at": text}) == parse_options("", {"starts_at": NOON})
