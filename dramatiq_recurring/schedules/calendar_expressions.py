"""systemd calendar expressions: `weekdays year-month-day hour:minute:second`, each part optional."""

import re
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from oncalendar import BaseIterator, OnCalendarError

from .base import Schedule, ScheduleError
from .names import WEEKDAY_NUMBERS, WEEKDAYS, short_name
from .steps import check_steps, unwrap
from .text import quote, ranges, tidy
from .wall_clock import WallClockSchedule, search_with, split_zone
from .words import calendar_in_words

_TIME_SHORTHANDS = {"minutely": "*:*", "hourly": "*:00"}
# These may be followed by a time.
_DATE_SHORTHANDS = {
    "daily": "*-*-*",
    "weekly": "Mon",
    "monthly": "*-*-01",
    "quarterly": "*-01,04,07,10-01",
    "semiannually": "*-01,07-01",
    "yearly": "*-01-01",
    "annually": "*-01-01",
}
# The values that each field takes, by oncalendar's name for it.
_FIELDS = {
    "year": "1970..2199",
    "month": "1..12",
    "day-of-month": "1..31 (~1..28 from the month's end)",
    "hour": "0..23",
    "minute": "0..59",
    "second": "0..59",
}


class Calendar(WallClockSchedule):
    def crontab(self) -> str | None:
        found = _compile(self.expression)
        # Cron can't count from a month's end, and takes either kind of day where a calendar needs both.
        if min(found.days) < 0 or (len(found.days) < 31 and len(found.weekdays) < 7):
            return None
        weekdays = {(day + 1) % 7 for day in found.weekdays}
        fields = (found.minutes, 60), (found.hours, 24), (found.days, 31), (found.months, 12), (weekdays, 7)
        return " ".join("*" if len(values) == most else ",".join(ranges(values, "-")) for values, most in fields)

    def _search(self, moment: datetime, zone: ZoneInfo) -> datetime | None:
        return search_with(_compile(self.expression), _time_fields(self.expression)[:2], moment, zone)

    def _in_words(self) -> str:
        return calendar_in_words(_compile(self.expression))


def calendar(expr: str, timezone: str | ZoneInfo | None = None) -> Schedule:
    """A systemd calendar schedule. Its zone is chosen as for `cron`."""
    if isinstance(expr, str):
        _refuse_prose(expr)
    fields, zone = split_zone(expr, least_fields=1)
    expression = _normalize(fields)
    _check(" ".join(fields), expression)
    return Calendar.build(expression, zone or timezone)


@lru_cache(maxsize=1024)
def _compile(expression: str) -> BaseIterator:
    # oncalendar reads `5..5/2` as `5/2`, which runs on past 5.
    expression = re.sub(r"(?<![0-9])0*([0-9]+)\.\.0*\1/0*[1-9][0-9]*", r"\1", expression)
    # oncalendar lacks cron's `*/5`. The star stays in our own text, where the clock-change rule looks for it.
    parts = [part.replace("*/", "0/") if ":" in part else part for part in expression.split()]
    # A naive start keeps oncalendar's own handling of clock changes switched off.
    return BaseIterator(" ".join(parts), datetime.min)


def _refuse_prose(text: str) -> None:
    """Refuse words that aren't this notation's, before the last of them is taken for a misspelt zone."""
    word = re.match(r"[a-z]+(?= )", tidy(text).lower())
    if word and word[0] not in (*_TIME_SHORTHANDS, *_DATE_SHORTHANDS, *WEEKDAY_NUMBERS):
        raise _not_a_schedule(text)
    if re.search(r"[0-9]\s*[ap]m\b", text, re.IGNORECASE):
        raise ScheduleError(f'{quote(text)} uses the 12-hour clock. Write a time like "09:30" or "22:00".')


def _not_a_schedule(text: str) -> ScheduleError:
    return ScheduleError(
        f'{quote(text)} is not a schedule. Write one like "Mon..Fri 10:00", "*-*-01 03:00", "0 10 * * *", '
        '"every day at 3am" or "every 5m".'
    )


def _normalize(fields: list[str]) -> str:
    text = " ".join(fields).lower()
    if text in _TIME_SHORTHANDS:
        return _TIME_SHORTHANDS[text]
    first, _, rest = re.sub(r"(?<=[0-9])t(?=[0-9])| at ", " ", text).partition(" ")
    if first in _DATE_SHORTHANDS:
        first = _DATE_SHORTHANDS[first]
    elif first[:1].isalpha():
        first = ",".join(map(_normalize_weekdays, first.removesuffix(",").split(",")))
    return " ".join(map(_unwrap_ranges, f"{first} {rest}".split()))


def _unwrap_ranges(part: str) -> str:
    if ":" in part:
        separator, names = ":", ["hour", "minute", "second"]
    else:
        separator, names = "-", ["year", "month", "day-of-month"][-part.count("-") - 1 :]
    if ".." not in part or "~" in part or separator not in part or part.count(separator) > 2:
        return part
    return separator.join(
        field if name == "year" else ",".join(unwrap(name, term, "..") or term for term in field.split(","))
        for name, field in zip(names, part.split(separator), strict=False)
    )


def _normalize_weekdays(term: str) -> str:
    ends = [short_name(end) for end in re.split(r"\.\.|-", term)]
    first, last = WEEKDAY_NUMBERS.get(ends[0].lower()), WEEKDAY_NUMBERS.get(ends[-1].lower())
    if len(ends) != 2 or first is None or last is None or first <= last:
        return "..".join(ends)
    # systemd's week starts on Monday, so it takes `Sun..Thu` to be backwards.
    return ",".join(WEEKDAYS[day % 7][:3] for day in range(first, last + 8))


def _time_fields(expression: str) -> list[str]:
    last = expression.rpartition(" ")[2]
    return last.split(":") if ":" in last else []


def _check(typed: str, expression: str) -> None:
    try:
        _compile(expression)
    except OnCalendarError as error:
        name = str(error).removeprefix("Bad ")
        if name in _FIELDS:
            raise ScheduleError(
                f"{quote(typed)} has a bad {name}. Write * or values from {_FIELDS[name]}, "
                "in lists (1,3), ranges (1..5) or steps (1/2)."
            ) from None
        raise _not_a_schedule(typed) from None

    for name, field in zip(("hour", "minute", "second"), _time_fields(expression), strict=False):
        check_steps(typed, name, field)
    for part in expression.split():
        if len(date := re.split("[-~]", part)) > 1:
            check_steps(typed, "month", date[-2])
            check_steps(typed, "day-of-month", date[-1])
