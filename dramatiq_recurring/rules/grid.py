"""Where a schedule's occurrences fall."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Self

from ..schedules import After, At, Every, Schedule, parse_stored_schedule
from ..schedules.wall_clock import WallClockSchedule
from .frozen import Frozen
from .units import NEVER, SECOND, from_datetime, from_timedelta, to_datetime

#: Cron and calendar occurrences can only be counted one by one, so one gap counts as at most this many.
COUNT_LIMIT = 1000


class Cadence(NamedTuple):
    """A parsed schedule, with its times in microseconds."""

    schedule: Schedule
    #: Zero for cron and calendar schedules.
    interval: int = 0
    fixed_delay: bool = False
    start: int | None = None
    #: The time of a one-off.
    once: int | None = None


@lru_cache(maxsize=4096)
def cadence(text: str) -> Cadence:
    schedule = parse_stored_schedule(text)
    if isinstance(schedule, Every):
        start = from_datetime(schedule.start) if schedule.start else None
        return Cadence(schedule, from_timedelta(schedule.period), start=start)
    if isinstance(schedule, After):
        return Cadence(schedule, from_timedelta(schedule.delay), fixed_delay=True)
    return Cadence(schedule, once=from_datetime(schedule.when) if isinstance(schedule, At) else None)


@lru_cache(maxsize=4096)
def _on_wall_clock(text: str, second: int) -> int | None:
    moment = cadence(text).schedule.next_after(to_datetime(second * SECOND))
    return from_datetime(moment) if moment else None


def zone(text: str) -> str | None:
    """The zone of a cron or calendar schedule."""
    schedule = cadence(text).schedule
    return schedule.zone if isinstance(schedule, WallClockSchedule) else None


def period(text: str) -> int | None:
    """The interval, or a typical gap between occurrences. None if there is only one."""
    if interval := cadence(text).interval:
        return interval
    first = _on_wall_clock(text, 0)
    second = None if first is None else _on_wall_clock(text, first // SECOND)
    return None if first is None or second is None else second - first


class Grid(Frozen, frozen=True):
    """The occurrences of a cursor, from `start` and before `end`. The `anchor` of a wall-clock schedule is 0."""

    schedule: str
    anchor: int
    start: int = 0
    end: int = NEVER

    def after(self, instant: int) -> int | None:
        """The first occurrence that is later than `instant`."""
        if instant < self.start:
            instant = self.start - 1
        steady = cadence(self.schedule) if self.schedule else None
        if steady is None or steady.fixed_delay or steady.once is not None:
            found = self.anchor if self.anchor > instant else None
        elif interval := steady.interval:
            instant = max(instant, steady.start - 1) if steady.start else instant
            found = instant + interval - (instant - self.anchor) % interval
        else:
            found = _on_wall_clock(self.schedule, instant // SECOND)
        return found if found is not None and found < self.end else None

    def has(self, instant: int) -> bool:
        return self.after(instant - 1) == instant

    def between(self, first: int, last: int) -> Iterator[int]:
        """The occurrences from `first` up to and including `last`."""
        found = self.after(first - 1)
        while found is not None and found <= last:
            yield found
            found = self.after(found)

    def size(self, first: int, last: int) -> int:
        """How many occurrences there are from `first`, which is one, up to and including `last`."""
        if self.schedule and (steady := cadence(self.schedule)).interval and not steady.fixed_delay:
            return max((min(last, self.end - 1) - first) // steady.interval + 1, 0)
        return len(list(islice(self.between(first, last), COUNT_LIMIT)))

    def latest(self, first: int, last: int, count: int) -> list[int]:
        """The last `count` occurrences from `first` up to and including `last`, or all if there are fewer."""
        # A schedule can only be asked what comes next, so this looks further and further back.
        last, window = min(last, self.end - 1), SECOND
        while len(found := list(self.between(max(last - window, first), last))) < count and last - window > first:
            window *= 2
        return found[-count:]

    def shared(self, other: Self, first: int, last: int) -> int | None:
        """The earliest occurrence from `first` up to and including `last` that both grids have."""
        for _ in range(COUNT_LIMIT):
            ours = self.after(first - 1)
            theirs = None if ours is None else other.after(ours - 1)
            if theirs is None or theirs > last:
                break
            if theirs == ours:
                return theirs
            first = theirs
        return None
