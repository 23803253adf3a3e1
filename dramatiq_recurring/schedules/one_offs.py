"""Schedules with a single occurrence."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from .base import Schedule, ScheduleError, in_utc
from .text import quote, read_iso

# The years that a calendar expression can name, since a one-off is stored as one.
_EARLIEST = datetime(1970, 1, 2, tzinfo=UTC)
_LATEST = datetime(2199, 12, 31, 23, 59, 59, tzinfo=UTC)


@dataclass(frozen=True)
class At(Schedule):
    """One occurrence. `when` is kept in UTC, and rounded up to a whole second, so that the pass is never early."""

    when: datetime

    def __post_init__(self) -> None:
        object.__setattr__(self, "when", _read_moment(self.when))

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
    return At(_read_moment(when))


def _read_moment(value: object) -> datetime:
    moment = read_iso(value) if isinstance(value, str) else value
    if not isinstance(moment, datetime):
        raise ScheduleError(
            f'{quote(value)} is not a date and time. Write one like "2027-01-01T03:00:00+00:00", '
            "or give an aware datetime."
        )
    if moment.utcoffset() is None:
        instead = (
            f'Write its offset, as in "{moment.isoformat()}+00:00"'
            if isinstance(value, str)
            else 'Write datetime(..., tzinfo=ZoneInfo("Europe/Berlin")) or datetime.now(UTC) + timedelta(...)'
        )
        raise ScheduleError(f"{moment.isoformat()} has no time zone. {instead}.")
    if not _EARLIEST <= moment <= _LATEST:
        raise ScheduleError(f"{moment.isoformat()} is out of range. Write a time from 1970-01-02 to 2199-12-31.")
    moment = moment.astimezone(UTC)
    return moment + timedelta(microseconds=1_000_000 - moment.microsecond) if moment.microsecond else moment
