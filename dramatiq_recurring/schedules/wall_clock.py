"""What cron and calendar schedules share: an expression, matched against the wall clock of a zone."""

import re
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from typing import ClassVar, Self

from .base import Schedule, ScheduleError, in_utc
from .clock_changes import next_occurrence
from .names import weekday_number
from .text import check_length, quote, split_fields
from .zones import load_zone, parse_zone

_ZONE_PREFIX = re.compile(r"(?:CRON_)?TZ=(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class WallClockSchedule(Schedule):
    expression: str
    zone: str
    # False while the zone is UTC only for want of another. Not compared, since the text form can't say it.
    has_own_zone: bool = field(default=True, compare=False, repr=False)

    # A schedule with no occurrence after this never fires.
    _fires_after: ClassVar[datetime]

    @classmethod
    def build(cls, expression: str, zone: object) -> Self:
        """A checked schedule from a normalized expression. `zone` is `None` if none was given."""
        schedule = cls(expression, "UTC" if zone is None else parse_zone(zone).key, has_own_zone=zone is not None)
        return schedule._checked()

    def with_default_zone(self, zone: str) -> Self:
        return self if self.has_own_zone else replace(self, zone=zone, has_own_zone=True)._checked()

    def _checked(self) -> Self:
        check_length(str(self))  # Normalizing can lengthen the text, and it must still parse back.
        if self.next_after(self._fires_after) is None:
            raise never_fires(self.expression)
        return self

    def next_after(self, moment: datetime) -> datetime | None:
        return _next_after(self, in_utc(moment).replace(microsecond=0))

    def explain(self) -> str:
        return f"{self._in_words()} ({self.zone})"

    def __str__(self) -> str:
        return f"{self.expression} {self.zone}"

    @abstractmethod
    def _next_match(self, wall: datetime) -> datetime | None:
        """The first naive datetime after `wall` that the expression matches."""

    @abstractmethod
    def _hour_and_minute(self) -> list[str]:
        """Those two fields of the expression."""

    @abstractmethod
    def _in_words(self) -> str: ...


# Chains that fall due together mostly share a schedule, and so ask the same question.
@lru_cache(maxsize=4096)
def _next_after(schedule: WallClockSchedule, moment: datetime) -> datetime | None:
    follows_clock = any(part.startswith("*") for part in schedule._hour_and_minute())
    return next_occurrence(moment, load_zone(schedule.zone), schedule._next_match, follows_clock=follows_clock)


def split_zone(text: object, *, least_fields: int) -> tuple[list[str], str | None]:
    """An expression's fields, and the zone named before or after them, if any."""
    if not isinstance(text, str):
        raise ScheduleError(f'{quote(text)} is not an expression. Write text, such as "0 10 * * *" or "Mon 10:00".')
    fields = split_fields(text)
    zones = set()
    if fields and (prefix := _ZONE_PREFIX.fullmatch(fields[0])):
        zones.add(parse_zone(prefix[1]).key)
        del fields[0]
    if fields and fields[0].startswith("@"):
        least_fields = 1
    if len(fields) > least_fields and _looks_like_zone(fields[-1]):
        zones.add(parse_zone(fields.pop()).key)
    if len(zones) > 1:
        raise ScheduleError(f"{quote(text)} names two time zones. Write only one.")
    return fields, zones.pop() if zones else None


def _looks_like_zone(word: str) -> bool:
    start = re.match(r"[a-z]+|[+-]", word, re.IGNORECASE)
    if start is None or word.endswith(")") or re.fullmatch(r"L|H([(/].*)?", word, re.IGNORECASE):
        return False  # Other dialects' last fields, which have errors of their own.
    return weekday_number(start[0]) is None and weekday_number(start[0].upper().removesuffix("L")) is None


def never_fires(expression: str) -> ScheduleError:
    return ScheduleError(f"{quote(expression)} never fires. Write a date and a time that exist.")
