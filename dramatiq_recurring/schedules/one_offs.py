"""Schedules with a single occurrence."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from .base import Schedule, ScheduleError, in_utc
from .text import read_instant

# The years that a calendar expression can name, since a one-off is stored as one.
_EARLIEST = datetime(1970, 1, 2, tzinfo=UTC)
_LATEST = datetime(2199, 12, 31, 23, 59, 59, tzinfo=UTC)


@dataclass(frozen=True)
class At(Schedule):
    """One occurrence. `when` is in UTC and in whole seconds."""

    when: datetime

    def next_after(self, moment: datetime) -> datetime | None:
        return self.when if in_utc(moment) < self.when else None

    def explain(self) -> str:
        return f"Once, at {self.when:%Y-%m-%d %H:%M:%S} UTC"

    def __str__(self) -> str:
        # A worker that knows no one-offs reads this as a calendar expression for the same instant. The "T" tells the
        # two apart: a calendar schedule's own text has a space there.
        return f"{self.when.isoformat()[:19]} UTC"


def at(when: datetime | str) -> At:
    """One pass, at an aware datetime or at ISO text with an offset. Unlike a calendar date, it runs if overdue."""
    moment = read_instant(when)
    if not _EARLIEST <= moment <= _LATEST:
        raise ScheduleError(f"{moment.isoformat()} is out of range. Write a time from 1970-01-02 to 2199-12-31.")
    moment = moment.astimezone(UTC)
    # Rounded up, so that the pass is never early.
    return At(moment + timedelta(microseconds=-moment.microsecond % 1_000_000))
