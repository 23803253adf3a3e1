"""Cron expressions: five fields, or six with seconds first."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from . import cron_dialects
from .base import Schedule, ScheduleError
from .calendar_expressions import calendar
from .cron_fields import as_calendar, check, compile_cron, normalize, weekdays_of
from .text import quote, split_fields
from .wall_clock import WallClockSchedule, search_with, split_zone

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


class Cron(WallClockSchedule):
    # Cron has no years, so any recent moment serves. An old one would test it against zone rules long gone.
    _fires_after = datetime(2025, 1, 1, tzinfo=UTC)

    def crontab(self) -> str:
        return " ".join(self.expression.split()[-5:])

    def _search(self, moment: datetime, zone: ZoneInfo) -> datetime | None:
        return search_with(compile_cron(self.expression), self.expression.split()[-5:-3], moment, zone)

    def _in_words(self) -> str:
        return compile_cron(self.expression).explain()


def cron(expr: str, timezone: str | ZoneInfo | None = None) -> Schedule:
    """A cron schedule. A zone in `expr` wins over `timezone`; with neither it takes the middleware's, or else UTC."""
    if isinstance(expr, str) and any(word.startswith(("/", "./")) for word in split_fields(expr)[5:]):
        raise ScheduleError(f"{quote(expr)} is a whole crontab line. Write only its five fields, with no command.")
    fields, zone = split_zone(expr, least_fields=5)
    typed = " ".join(fields)
    if typed.startswith("@"):
        return Cron.build(_expand_shorthand(typed), zone or timezone)
    try:
        fields, years = cron_dialects.read(typed)
    except ScheduleError as error:
        raise ScheduleError(f"{error} Keep {zone} at the end." if zone else str(error)) from None
    fields = normalize(fields)
    check(typed, fields)
    if years != "*":
        if dated := as_calendar(["0", *fields][-6:], years):
            return calendar(dated, zone or timezone)
        raise ScheduleError(f'{quote(typed)} names years, which cron can\'t. Write "{" ".join(fields)}" and ends_at.')
    if cron_dialects.may_have_seconds_last(fields):
        # `normalize` wrote a range such as FRI-MON in numbers, and the schedule's own text would then be refused.
        fields[-1] = ",".join(weekdays_of(fields))
    return Cron.build(" ".join(fields), zone or timezone)


def stored_cron(text: str) -> Schedule:
    """The schedule that has this `str()`, which is always in this package's own dialect."""
    fields, zone = split_zone(text, least_fields=5)
    if len(fields) != 6:
        return cron(text)
    fields = normalize(fields)
    check(text, fields)
    return Cron.build(" ".join(fields), zone)


def _expand_shorthand(typed: str) -> str:
    if typed.lower() == "@reboot":
        raise ScheduleError(
            f'{quote(typed)} never fires, as a fleet has no one boot. Write an interval such as "every 24h", '
            "whose first pass is due at once."
        )
    if typed.lower() not in _SHORTHANDS:
        raise ScheduleError(f"{quote(typed)} is not a cron shorthand. Write one of {', '.join(_SHORTHANDS)}.")
    return _SHORTHANDS[typed.lower()]
