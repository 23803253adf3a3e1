"""What cron, calendar expressions and rules share: an expression, matched against the wall clock of a zone."""

import re
from abc import abstractmethod
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, ClassVar, Self
from zoneinfo import ZoneInfo

from .base import Schedule, ScheduleError, in_utc
from .clock_changes import next_occurrence
from .names import WEEKDAY_NUMBERS
from .text import check_length, quote, split_fields
from .zones import load_zone, parse_zone

_ZONE_PREFIX = re.compile(r"(?:CRON_)?TZ=(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class WallClockSchedule(Schedule):
    expression: str
    zone: str
    # False if no zone was given, so that a default may replace UTC. It isn't compared, since `str()` can't keep it.
    has_own_zone: bool = field(default=True, compare=False, repr=False)

    # A schedule with no occurrence after this is refused. It is this early so that a date which has passed is accepted.
    _fires_after: ClassVar[datetime] = datetime(1969, 12, 30, tzinfo=UTC)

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
        return self._search(in_utc(moment).replace(microsecond=0), load_zone(self.zone))

    def explain(self) -> str:
        words = self._in_words()
        return f"{words[0].upper()}{words[1:]} ({self.zone})"

    def __str__(self) -> str:
        return f"{self.expression} {self.zone}"

    def crontab(self) -> str | None:
        """Five cron fields that fire in the same minutes, whatever the year. None if there are none."""
        return None

    @abstractmethod
    def _search(self, moment: datetime, zone: ZoneInfo) -> datetime | None:
        """The first occurrence after `moment`, which is in UTC and in whole seconds."""

    @abstractmethod
    def _in_words(self) -> str: ...


def search_with(iterator: Any, hour_and_minute: Iterable[str], moment: datetime, zone: ZoneInfo) -> datetime | None:
    """The first occurrence after `moment`, as an iterator of cronsim's or oncalendar's finds it."""

    def next_match(wall: datetime) -> datetime | None:
        # A copy costs far less than parsing again, and leaves the shared one safe for other threads.
        matches = copy(iterator)
        matches.dt = wall
        return next(matches, None)

    follows_clock = any(field.startswith("*") for field in hour_and_minute)
    return next_occurrence(moment, zone, next_match, follows_clock=follows_clock)


def split_zone(text: object, *, least_fields: int) -> tuple[list[str], str | None]:
    """An expression's fields, and the zone named before or after them, if any."""
    if not isinstance(text, str):
        raise ScheduleError(f'{quote(text)} is not an expression. Write text, such as "0 10 * * *" or "Mon 10:00".')
    fields = split_fields(text)
    zones = []
    if fields and (prefix := _ZONE_PREFIX.fullmatch(fields[0])):
        zones.append(prefix[1])
        del fields[0]
    if fields and fields[0].startswith("@"):
        least_fields = 1
    if len(fields) > least_fields and _looks_like_zone(fields[-1]):
        zones.append(fields.pop())
    return fields, zone_of(text, zones)


def zone_of(text: str, names: Iterable[str | None]) -> str | None:
    """The one zone that `text` names, perhaps in several places."""
    zones = {parse_zone(name).key for name in names if name is not None}
    if len(zones) > 1:
        raise ScheduleError(f"{quote(text)} names two time zones. Write only one.")
    return zones.pop() if zones else None


def _looks_like_zone(word: str) -> bool:
    start = re.match(r"[a-z]+|[+-]", word, re.IGNORECASE)
    if start is None or word.endswith(")") or re.fullmatch(r"L|H([(/].*)?", word, re.IGNORECASE):
        return False  # These are the last fields of Quartz, AWS and Jenkins, which have errors of their own.
    return start[0].lower().removesuffix("l") not in WEEKDAY_NUMBERS


def never_fires(expression: str) -> ScheduleError:
    return ScheduleError(f"{quote(expression)} never fires. Write a date and a time that exist.")
