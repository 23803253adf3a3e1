"""What people type is read as they meant it, or refused with what to write instead."""

from datetime import datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dramatiq_recurring.schedules import Every, ScheduleError, after, every, parse_schedule

MONDAY = datetime.fromisoformat("2027-01-04T00:00Z")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("every 1h 30m", 5400),
        ("Every 90 Seconds", 90),
        ("every 5min", 300),
        ("every 500ms", 0.5),
        ("every 1.5h", 5400),
        ("@every 5s", 5),
        ("every hour", 3600),
    ],
)
def test_an_interval_is_read_as_meant(text, seconds):
    assert parse_schedule(text) == Every(timedelta(seconds=seconds))


@pytest.mark.parametrize(
    "untidy",
    [
        str.upper,
        str.lower,
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "  "),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: f"\ufeff {text}\r\n",
    ],
)
@pytest.mark.parametrize(
    "text",
    [
        "every 1h 30m from 2027-01-01T03:00:00Z",
        "after 5s",
        "CRON_TZ=America/New_York 0 10 L Jan Mon-Fri",
        "@daily Europe/Berlin",
        "Mon, Wed 10:00 Australia/Melbourne",
        "Daily 10:00",
    ],
)
def test_spacing_and_case_do_not_matter(text, untidy):
    assert parse_schedule(untidy(text)) == parse_schedule(text)


EVERY_DAY = "Mon Tue Wed Thu Fri Sat Sun"


@pytest.mark.parametrize(
    ("text", "days", "time"),
    [
        ("0 10 * * monday", "Mon", "10:00+0000"),
        ("0 10 * * MON-SUN", EVERY_DAY, "10:00+0000"),
        ("0 10 * * SAT-SUN", "Sat Sun", "10:00+0000"),
        ("0 10 * * 6-0", "Sat Sun", "10:00+0000"),
        ("0 10 * * FRI-MON", "Mon Fri Sat Sun", "10:00+0000"),
        ("0 10 * * FRI-TUE/2", "Tue Fri Sun", "10:00+0000"),
        ("0 10 * january tues, thurs", "Tue Thu", "10:00+0000"),
        ("0 10 ? * WED", "Wed", "10:00+0000"),
        ("0 10 5 * ?", "Tue", "10:00+0000"),
        ("0 10 * * 7", "Sun", "10:00+0000"),
        ("0 10 */100,1-7 * TUE", "Tue", "10:00+0000"),
        ("@DAILY", EVERY_DAY, "00:00+0000"),
        ("TZ=UTC 0 10 * * *", EVERY_DAY, "10:00+0000"),
        ("0 10 * * * Europe/Berlin", EVERY_DAY, "10:00+0100"),
        ("0 0 10 * * SUN Europe/Berlin", "Sun", "10:00+0100"),
        ("Mon-Fri 10:00", "Mon Tue Wed Thu Fri", "10:00+0000"),
        ("Sun..Thu 10:00", "Mon Tue Wed Thu Sun", "10:00+0000"),
        ("Mon, Wed 10:00", "Mon Wed", "10:00+0000"),
        ("Friday, 10:00", "Fri", "10:00+0000"),
        ("daily 10:00", EVERY_DAY, "10:00+0000"),
        ("weekly at 10:00", "Mon", "10:00+0000"),
        ("Tue Asia/Tokyo", "Tue", "00:00+0900"),
        ("2027-01-06T10:00", "Wed", "10:00+0000"),
        ("Mon 10..10/2:00", "Mon", "10:00+0000"),
    ],
)
def test_an_expression_is_read_as_meant(text, days, time):
    schedule, moment, week = parse_schedule(text), MONDAY - timedelta(seconds=1), []
    while (moment := schedule.next_after(moment)) and moment < MONDAY + timedelta(days=7):
        week.append(f"{moment:%a %H:%M%z}")
    assert week == [f"{day} {time}" for day in days.split()]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("5", 'Write "every 5s"'),
        ("every 5000", 'Write "every 5000s"'),
        ("every 1:30", 'Write "every 1h 30m" or "every 1m 30s"'),
        ("every 1 month", '"monthly"'),
        ("every 0s", 'Write a positive duration, such as "every 5s"'),
        ("every -5s", 'Write a positive duration, such as "every 5s"'),
        ("every", 'Write "every 5m"'),
        ("every 5m at 10:00", 'write "daily 10:00"'),
        ("after 5s from 2027-01-01T00:00Z", 'Write "every 5s from 2027-01-01T00:00Z"'),
        ("*/90 * * * *", '"every 90m"'),
        ("0-59/90 * * * *", '"every 90m"'),
        ("*/90 * * * * *", '"every 90s"'),
        ("0 */36 * * *", '"every 36h"'),
        ("0 0 */45 * *", '"every 45d"'),
        ("0 0 * * */14", '"every 14d"'),
        ("0 0 1 */18 *", "a list of months"),
        ("*:0/90", '"every 90m"'),
        ("0/36:00", '"every 36h"'),
        ("*-*-1/45", '"every 45d"'),
        ("*-1/18-1", "a list of months"),
        ("0 0 30 2 *", "never fires"),
        ("*-02-30", "never fires"),
        ("@reboot", "never fires"),
        ("2027-02-29", "never fires"),
        ("Tue 2027-01-04", "never fires"),
        ("* 2 8-14 3 */7 America/New_York", "never fires"),
        ("10:00 AEST", '"Australia/Sydney", "Australia/Melbourne"'),
        ("10:00 Australia", '"Australia/Melbourne", "Australia/Perth" or "Australia/Sydney"'),
        ("10:00 Australia/Melborne", 'like "Australia/Melbourne"'),
        ("10:00 Melbourne", 'like "Australia/Melbourne"'),
        ("10:00 +10:00", '"+10:00" is not a time zone'),
        ("TZ=UTC 0 10 * * * Asia/Tokyo", "two time zones"),
        ("*-*-01 10:00 pm", "12-hour clock"),
        ("25:00", "has a bad hour. Write * or values from 0..23"),
        ("0 0 32 * *", 'has "32" as its day-of-month'),
        ("0 10 * * mondy", 'has "MONDY" as its day-of-week'),
        ("0 10 * * * 2027", "seconds come first"),
        ("0 10 * *", "Write five fields"),
        ("@fortnightly", "@weekly"),
        ("", '"" is not a schedule'),
        pytest.param("0," * 495 + "0 * * * *", "too long", id="too long once its zone is added"),
    ],
)
def test_a_mistake_is_refused_with_what_to_write(text, message):
    with pytest.raises(ScheduleError) as error:
        parse_schedule(text)
    assert message in str(error.value)


def assert_parses_back(schedule):
    again = parse_schedule(str(schedule), timezone="Pacific/Chatham")
    assert again == schedule
    assert hash(again) == hash(schedule)
    assert again.explain() == schedule.explain()


@settings(derandomize=True, deadline=None)
@given(
    st.timedeltas(timedelta(milliseconds=100), timedelta(days=3660)),
    st.none() | st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=st.timezones()),
)
def test_an_interval_parses_back(duration, start):
    assert_parses_back(every(duration, start))
    assert_parses_back(after(duration))


def words(*choices):
    return st.tuples(*(st.sampled_from(choice.split("|")) for choice in choices)).map(" ".join)


ZONES = "|utc|Europe/Berlin|america/argentina/buenos_aires|Etc/GMT+3|CET"
TIMES, DAYS, MONTHS = ("*|0|5/15|0,30", "*|*/2|9-17|3|22-6"), "*|?|L|lw|1,15", "*|feb|Apr-October|nov-2"
EXPRESSIONS = (
    words(*TIMES, DAYS, MONTHS, "*|?|7|sat-sun|fri-tue", ZONES)
    | words("*|*/20|5", *TIMES, DAYS, MONTHS, "*|?", ZONES)
    | words("*|*/20|5", *TIMES, "*|?", MONTHS, "sat-sun|fri-tue|FriL|mon#2", ZONES)
    | words("every day|weekdays|Mondays and Fridays|last day of the month", "at 3am|at 9:30|at noon and 6 p.m.", ZONES)
    | words("|mon|Sat-Tue|Mon, Thursday", "*-*-*|*~1..7|2020..2040-2/3-1/5|6-1..9", "|*:*|*/2:0/7|9,17:30:15", ZONES)
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(EXPRESSIONS, st.sampled_from(["UTC", "Asia/Tokyo"]))
def test_an_expression_parses_back(text, zone):
    assert_parses_back(parse_schedule(text, zone))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(EXPRESSIONS, st.integers(0, 30), st.integers(0, 3), st.text("0179*/,-.:~#?@=LWé² ", max_size=3))
def test_a_typo_gives_a_working_schedule_or_a_schedule_error(text, position, removed, added):
    try:
        schedule = parse_schedule(text[:position] + added + text[position + removed :])
    except ScheduleError as error:
        assert "Write" in str(error)
    else:
        assert_parses_back(schedule)
