"""What every kind of schedule has in common."""

from abc import ABC, abstractmethod
from datetime import UTC, datetime


class ScheduleError(ValueError):
    """A schedule, duration or time zone can't be used. The message gives the value and what to write instead."""


class Schedule(ABC):
    """When a chain is due. Schedules are immutable, hashable and equal by value."""

    @abstractmethod
    def next_after(self, moment: datetime) -> datetime | None:
        """The first occurrence strictly later than an aware `moment`, or `None` once a dated schedule has run out.

        The result has a fixed offset: that of the schedule's zone at the time, or UTC for an interval. With a
        `ZoneInfo` it would subtract by the wall clock, and in a repeated hour equal no datetime of another zone.
        """

    @abstractmethod
    def explain(self) -> str:
        """The schedule in words."""

    @abstractmethod
    def __str__(self) -> str:
        """Text that parses back to an equal schedule, whatever the parser's default zone."""


def in_utc(moment: datetime) -> datetime:
    # `astimezone` alone would read a naive datetime in the host's zone.
    if moment.utcoffset() is None:
        raise ScheduleError(f"{moment.isoformat()} has no time zone. Give an aware datetime, with tzinfo=UTC say.")
    return moment.astimezone(UTC)
