"""Cron expressions: five fields, or six with seconds first."""

import re
from copy import copy
from datetime import UTC, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from .base import Schedule, ScheduleError
from .names import short_name, weekday_number
from .steps import check_steps
from .text import quote
from .wall_clock import WallClockSchedule, never_fires, split_zone

_SHORTHANDS = {
    "@minutely": "* * * * *",
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * SUN",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
# The fields in order, by cronsim's names for them, with the values that each takes.
_FIELDS = {
    "second": "0-59",
    "minute": "0-59",
    "hour": "0-23",
    "day-of-month": "1-31, L or LW",
    "month": "1-12 or JAN-DEC",
    "day-of-week": "0-7 or MON-SUN",
}


class Cron(WallClockSchedule):
    # Cron has no years, so any recent moment serves. An old one would test it against zone rules long gone.
    _fires_after = datetime(2025, 1, 1, tzinfo=UTC)

    def _next_match(self, wall: datetime) -> datetime | None:
        # A copy costs far less than parsing again, and leaves the shared one safe for other threads.
        matches = copy(_compile(self.expression))
        matches.dt = wall
        return next(matches, None)

    def _hour_and_minute(self) -> list[str]:
        return self.expression.split()[-5:-3]

    def _in_words(self) -> str:
        return _compile(self.expression).explain()


def cron(expr: str, timezone: str | ZoneInfo | None = None) -> Schedule:
    """A cron schedule. A zone in `expr` wins over `timezone`; with neither it takes the middleware's, or else UTC."""
    fields, zone = split_zone(expr, least_fields=5)
    return Cron.build(_normalize(fields), zone or timezone)


@lru_cache(maxsize=4096)
def _compile(expression: str) -> CronSim:
    # A naive start keeps cronsim's own handling of clock changes switched off.
    return CronSim(expression, datetime.min)


def _normalize(fields: list[str]) -> str:
    typed = " ".join(fields)
    if typed.startswith("@"):
        return _expand_shorthand(typed)
    if len(fields) not in (5, 6):
        raise ScheduleError(
            f"{quote(typed)} is not a cron expression. Write five fields (minute, hour, day of month, month, "
            'day of week), such as "0 10 * * MON-FRI", or six with seconds first.'
        )

    fields = [re.sub("[A-Za-z]+", lambda word: short_name(word[0]), field).upper() for field in fields]
    named = dict(zip(list(_FIELDS)[-len(fields) :], fields, strict=True))
    for name in ("day-of-month", "day-of-week"):
        if named[name] == "?":
            named[name] = "*"
    named["day-of-week"] = ",".join(map(_unwrap_weekdays, named["day-of-week"].split(",")))
    _check(typed, named)
    return " ".join(named.values())


def _expand_shorthand(typed: str) -> str:
    if typed.lower() == "@reboot":
        raise ScheduleError(
            f'{quote(typed)} never fires, as a fleet has no one boot. Write an interval such as "every 24h", '
            "whose first pass is due at once."
        )
    if typed.lower() not in _SHORTHANDS:
        raise ScheduleError(f"{quote(typed)} is not a cron shorthand. Write one of {', '.join(_SHORTHANDS)}.")
    return _SHORTHANDS[typed.lower()]


def _unwrap_weekdays(term: str) -> str:
    """Rewrite a range that runs up to or through Sunday, which cronsim takes to be backwards."""
    ends = re.fullmatch(r"([A-Z]{3}|[0-7])-([A-Z]{3}|[0-7])(/[0-9]+)?", term)
    if ends is None:
        return term
    first, last = _cron_weekday(ends[1]), _cron_weekday(ends[2])
    step = int(ends[3][1:]) if ends[3] else 1
    if first is None or last is None or first <= last or not 0 < step <= 7:
        return term
    if last == 0:
        return f"{first}-7{ends[3] or ''}"
    return ",".join(str(day % 7) for day in range(first, last + 8, step))


def _cron_weekday(word: str) -> int | None:
    if word.isdigit():
        return int(word)
    number = weekday_number(word)
    return None if number is None else (number + 1) % 7


def _check(typed: str, named: dict[str, str]) -> None:
    for name, field in named.items():
        # `*/100,1-7` is an idiom: the star only makes both day fields apply, as in "the first Monday".
        if not (name == "day-of-month" and field.startswith("*/") and "," in field):
            check_steps(typed, name, field)
    if (bad := _bad_field(named)) is None:
        return
    # cronsim reports 30 February as a bad day, just as it does 32.
    if bad == "day-of-month" and _bad_field(named | {"month": "*"}) is None:
        raise never_fires(typed)
    order = " With six fields, seconds come first." if "second" in named else ""
    raise ScheduleError(
        f"{quote(typed)} has {quote(named[bad])} as its {bad}. Write * or values from {_FIELDS[bad]}, "
        f"in lists (1,3), rising ranges (1-5) or steps (*/2).{order}"
    )


def _bad_field(named: dict[str, str]) -> str | None:
    try:
        _compile(" ".join(named.values()))
    except CronSimError as error:
        return str(error).removeprefix("Bad ")
    return None
