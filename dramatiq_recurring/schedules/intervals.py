"""Schedules in elapsed time, which no zone or clock change affects."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from .base import Schedule, ScheduleError, in_utc
from .durations import UNIT_WORDS, duration_in_words, format_duration, parse_duration
from .text import quote, read_instant, tidy

MIN_INTERVAL = timedelta(milliseconds=100)


@dataclass(frozen=True)
class Every(Schedule):
    """A fixed rate. With a `start` (kept in UTC), occurrences are `start` and each whole period after it."""

    period: timedelta
    start: datetime | None = None

    def next_after(self, moment: datetime) -> datetime:
        moment = in_utc(moment)
        if self.start is None:
            return moment + self.period
        periods = max(0, (moment - self.start) // self.period + 1)
        return self.start + periods * self.period

    def explain(self) -> str:
        words = duration_in_words(self.period)
        if words.removeprefix("1 ") in UNIT_WORDS:
            words = words.removeprefix("1 ")
        start = f", starting at {self.start.replace(tzinfo=None)} UTC" if self.start else ""
        return f"Every {words}{start}"

    def __str__(self) -> str:
        start = f" from {self.start.isoformat()}" if self.start else ""
        return f"every {format_duration(self.period)}{start}"


@dataclass(frozen=True)
class After(Schedule):
    """A fixed delay from the end of one pass to the start of the next."""

    delay: timedelta

    def next_after(self, moment: datetime) -> datetime:
        return in_utc(moment) + self.delay

    def explain(self) -> str:
        return f"{duration_in_words(self.delay)} after each pass ends"

    def __str__(self) -> str:
        return f"after {format_duration(self.delay)}"


def every(duration: timedelta | str, start: datetime | str | None = None) -> Every:
    """A fixed rate. `start` is an aware datetime or ISO text with an offset; without it the first pass is at once."""
    return Every(_read_interval(duration, "every"), None if start is None else _read_start(start))


def after(duration: timedelta | str) -> After:
    """A fixed delay from the end of one pass to the start of the next."""
    return After(_read_interval(duration, "after"))


def _read_interval(value: object, keyword: str) -> timedelta:
    if isinstance(value, str) and tidy(value).lower() in UNIT_WORDS:
        value = f"1 {value}"
    interval = parse_duration(value, lead=f"{keyword} ")
    if interval < MIN_INTERVAL:
        shown, least = format_duration(interval), format_duration(MIN_INTERVAL)
        raise ScheduleError(f'"{shown}" is too short. Write at least "{keyword} {least}".')
    return interval


def _read_start(value: object) -> datetime:
    try:
        return in_utc(read_instant(value))
    except (ValueError, OverflowError):
        raise ScheduleError(
            f"The start {quote(value)} is not a date and time with an offset. "
            'Write one like "2027-01-01T03:00:00+00:00", or give an aware datetime.'
        ) from None
