"""Telling which kind of schedule some text or value is."""

import re
from datetime import datetime, timedelta
from functools import lru_cache
from zoneinfo import ZoneInfo

from .base import Schedule, ScheduleError
from .calendar_expressions import calendar
from .cron_dialects import nearest_weekday
from .cron_expressions import cron, stored_cron
from .durations import format_duration, parse_duration
from .english import as_calendar_text
from .icalendar import IS_RULE, rrule
from .intervals import after, every
from .names import respell
from .one_offs import At, at
from .text import quote, split_fields, tidy
from .wall_clock import WallClockSchedule
from .zones import parse_zone

_INTERVAL = re.compile(r"@?(every|after)(?: (.*?))?(?: from (.*))?", re.IGNORECASE)
_AWS_RATE = re.compile(r"rate ?\((.*)\)", re.IGNORECASE)
# Quotes come along from environment files and from other schedulers' docs.
_QUOTED = re.compile("[\"'`\u201c\u2018](.*)[\"'`\u201d\u2019]")
_TWO_TIMES = re.compile(r"(?<![^ ])(\d?\d):(\d\d), ?([01]?\d|2[0-3]):\d\d(?![^ ])")
_STORED_ONE_OFF = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d UTC")
_ONE_OFF = re.compile(rf"at (\d{{4}}-\d\d-\d\d.*)|({_STORED_ONE_OFF.pattern})", re.IGNORECASE)


def parse_schedule(text: str, timezone: str | ZoneInfo = "UTC") -> Schedule:
    """Read `every ...`, `after ...`, `at ...`, a cron or calendar expression, an RFC 5545 rule or plain English.

    `timezone` applies to an expression that names no zone of its own.
    """
    if not isinstance(text, str):
        raise ScheduleError(f'{quote(text)} is not text. Write a schedule such as "every 60s" or "0 10 * * *".')
    text, zone = tidy(text), parse_zone(timezone).key
    try:
        return _parse(text, zone, typed=True)
    except ScheduleError as error:
        raise ScheduleError(f"{error}{_suggestion(text)}") from None


def _suggestion(text: str) -> str:
    """A "Did you mean", if mending misspelt names and times like 0930 makes the text a schedule. Otherwise empty."""
    mended = re.sub(r"(?<![^ .,-])[A-Za-z]{3,}(?![^ .,-])", lambda word: respell(word[0]), text)
    mended = re.sub(r"(?<=[A-Za-z] )([01][0-9]|2[0-3])([0-5][0-9])(?![^ ])", r"\1:\2", mended)
    try:
        return f' Did you mean "{mended}"?' if mended != text and _parse(mended, "UTC", typed=True) else ""
    except ScheduleError:
        return ""


def parse_stored_schedule(text: str) -> Schedule:
    """The schedule whose `str()` this is, even if the same text would be refused as ambiguous when typed."""
    if _STORED_ONE_OFF.fullmatch(text):
        # Each of 100,000 one-offs has a text of its own, so they would only push other schedules out of the cache.
        return At(datetime.fromisoformat(text[:19] + "Z"))
    return stored_cron(text) if text[:1] in "*0123456789" and _is_cron(text) else _parse(tidy(text), "UTC", typed=False)


# An import of many tenants gives the same few texts again and again.
@lru_cache(maxsize=4096)
def _parse(text: str, zone: str, *, typed: bool) -> Schedule:
    if quoted := _QUOTED.fullmatch(text):
        text = quoted[1].strip()
    if IS_RULE.search(text):
        return rrule(text, zone)
    if repeat := re.fullmatch(r"R[0-9]*/(?:([^/ ]+)/)?(P[^/ ]+)", text.upper()):
        start = f" from {repeat[1]}" if repeat[1] else ""
        raise ScheduleError(
            f"{quote(text)} is an ISO 8601 repeating interval. Write {quote(f'every {repeat[2]}{start}')}, "
            "with ends_at if it should stop."
        )
    try:
        schedule = _parse_notation(text, zone)
    except ScheduleError:
        # English comes second, so that text which is both, like "Mon at 9:30", is stored in one way only.
        if (expression := as_calendar_text(text)) is None:
            raise
        return calendar(expression, zone)
    if typed and (two := _TWO_TIMES.search(text)):
        hour, minute, other = two.groups()
        raise ScheduleError(
            f"{quote(text)} looks like two times of day, but systemd reads it as the minutes {minute} and {other} of "
            f'one hour. Write "{hour},{other}:{minute}" for two hours, or give the text to calendar() for the minutes.'
        )
    return schedule


def _parse_notation(text: str, zone: str) -> Schedule:
    if rate := _AWS_RATE.fullmatch(text):
        return every(rate[1])
    if interval := _INTERVAL.fullmatch(text):
        keyword, duration, start = interval.groups()
        if duration is None:
            raise ScheduleError(f'{quote(text)} has no duration. Write "{keyword.lower()} 5m" or the like.')
        if keyword.lower() == "every":
            return every(duration, start)
        if start is not None:
            raise ScheduleError(f'{quote(text)} can\'t have a start. Write "every {duration} from {start}".')
        return after(duration)
    if one_off := _ONE_OFF.fullmatch(text):
        return at(one_off[1] or one_off[2])
    if _is_cron(text):
        return cron(text, zone)
    _refuse_bare_duration(text)
    return calendar(text, zone)


def as_schedule(value: object, timezone: str | ZoneInfo) -> Schedule:
    """What an option's value stands for: text, a `timedelta` (a fixed rate), a `datetime` or a `Schedule`.

    `timezone` applies to a cron or calendar schedule that was given none.
    """
    if isinstance(value, WallClockSchedule):
        return value.with_default_zone(parse_zone(timezone).key)
    if isinstance(value, Schedule):
        return value
    if isinstance(value, str):
        return parse_schedule(value, timezone)
    if isinstance(value, datetime):
        return at(value)
    if isinstance(value, timedelta | int | float) and not isinstance(value, bool):
        return every(parse_duration(value, lead="every "))  # For a number, this raises with the unit to add.
    raise ScheduleError(
        f'{quote(value)} is not a schedule. Write text such as "every 60s" or "0 10 * * *", or give a timedelta '
        "or an aware datetime."
    )


def _is_cron(text: str) -> bool:
    fields = [field for field in split_fields(text) if "=" not in field]
    if fields and re.match(r"@|cron\b", fields[0], re.IGNORECASE):
        return True
    if fields and re.match("[a-z]{2}", fields[0], re.IGNORECASE):
        return False
    # Without a time, a calendar expression has at most weekdays, a date and a zone.
    return len(fields) >= 4 and not any(":" in field for field in fields[:4])


def _refuse_bare_duration(text: str) -> None:
    if clock := re.fullmatch(r"([01][0-9]|2[0-3]|[0-9](?=\.))\.?([0-5][0-9])", text):
        interval = f', or "every {text}s" for an interval' if text.isdigit() and text[0] != "0" else ""
        raise ScheduleError(f'{quote(text)} has no colon. Write "{clock[1]:0>2}:{clock[2]}" for that time{interval}.')
    if re.fullmatch(r"([1-9]|1[0-9]|2[0-7])W", text):
        raise ScheduleError(
            f'{quote(text)} may be weeks, or Quartz\'s nearest weekday. Write "every {text.lower()}" for weeks, or the '
            f'rule "{nearest_weekday(int(text[:-1]), "0 0 0 * * *")}".'
        )
    if re.fullmatch(r"-?[0-9.]+", text):
        parse_duration(text, lead="every ")  # This raises, with the unit to add.
    try:
        duration = format_duration(parse_duration(text))
    except ScheduleError:
        return
    raise ScheduleError(
        f'{quote(text)} is only a duration. Write "every {duration}" for a fixed rate, '
        f'or "after {duration}" for a pause between passes.'
    )
