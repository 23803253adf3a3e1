"""When one RRULE or EXRULE of RFC 5545 falls, on the wall clock.

dateutil can only walk a rule from its start, and searches until the year 9999 for one that never fires. So it is asked
only which days of one year match, which makes every question cheap, in any order.

A day is its ordinal, and a reading of the clock is seconds from day 0. A day's times are an integer that has one bit
for each second, so that rules are cut and subtracted a day at a time.
"""

from bisect import bisect_left, bisect_right
from calendar import isleap
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from functools import lru_cache, partial
from itertools import islice
from typing import Any

DAY = 86_400
#: Seconds in the period of each frequency, or in its longest.
PERIODS = {
    **{"SECONDLY": 1, "MINUTELY": 60, "HOURLY": 3600, "DAILY": DAY},
    **{"WEEKLY": 7 * DAY, "MONTHLY": 31 * DAY, "YEARLY": 366 * DAY},
}
#: A search looks at no more of a rule's days than this.
MOST_DAYS = 4000
_LAST_DAY = date(2199, 12, 31).toordinal()
_CLOCK = {"BYSECOND": (1, 60), "BYMINUTE": (60, 60), "BYHOUR": (3600, 24)}
_DATES = ("BYMONTHDAY", "BYYEARDAY", "BYWEEKNO", "BYDAY")


class Recurrence:
    """One rule. `parts` have the RFC's names. In BYDAY, 2MO is `(0, 2)`, and a plain TU is `(1, 0)`."""

    def __init__(self, parts: Mapping[str, Any], start: datetime, until: datetime | None) -> None:
        self.period = PERIODS[parts["FREQ"]]
        self.interval: int = parts.get("INTERVAL", 1)
        self.parts = parts = {**taken_from_start(parts, start), **parts}
        self.start, self.until = reading(start), reading(until) if until else (_LAST_DAY + 1) * DAY - 1
        self._first_period = self._period_of(start.toordinal())
        months = parts.get("BYMONTH", tuple(range(1, 13)) if parts["FREQ"] == "MONTHLY" else None)
        self._filters = (parts.get("WKST", 0), months, *map(parts.get, _DATES))
        positions = [number - (number > 0) for number in parts.get("BYSETPOS", ())]

        #: A matching day's times. Each field repeats the bits so far at each of its values, from seconds up to hours.
        self._times = 1
        for name, (size, count) in _CLOCK.items():
            self._times = sum(self._times << value * size for value in parts.get(name, range(count)))
            if positions and self.period == size * count:
                total = self._times.bit_count()
                self._times = sum(
                    {1 << _nth(self._times, each % total) for each in positions if -total <= each < total}
                )
        if self.period == 1 and positions and not {0, -1} & set(positions):
            self._times = 0
        #: For BYSETPOS in a period of several days, the times by the day's place in it. Negative is from the end.
        self._picked: dict[int, int] = {}
        for position in positions if self.period > DAY else ():
            place, nth = divmod(position, self._times.bit_count())
            self._picked[place] = self._picked.get(place, 0) | 1 << _nth(self._times, nth)
        # For a period of under a day, the seconds that INTERVAL lets through, on a day that starts with such a period.
        self._comb, width = (1 << min(self.period, DAY)) - 1, self.period * self.interval
        while width < DAY:
            self._comb, width = self._comb | self._comb << width, width * 2

    @property
    def follows_clock(self) -> bool:
        """Whether cron would write its hour or its minute with a star."""
        return self.period * self.interval < DAY and not self.parts.keys() >= {"BYHOUR", "BYMINUTE"}

    def end_after(self, count: int) -> int | None:
        """The `until` that stands for a COUNT, or None if finding it would take too long."""
        days = self.days_from(0)
        for day in islice(days, MOST_DAYS):
            if count <= (times := self.times_on(day)).bit_count():
                return day * DAY + _nth(times, count - 1)
            count -= times.bit_count()
        return self.until if next(days, None) is None else None

    def days_from(self, first: int) -> Iterator[int]:
        """The days on which it may fall, in order."""
        first, last = max(first, self.start // DAY), min(self.until // DAY, _LAST_DAY)
        for year in range(date.fromordinal(first).year, date.fromordinal(last).year + 1):
            days = _days_of(year, self._filters)
            yield from filter(self._in_step, days[bisect_left(days, first) : bisect_right(days, last)])

    def times_on(self, day: int) -> int:
        year, midnight = date.fromordinal(day).year, day * DAY
        days = _days_of(year, self._filters)
        if bisect_left(days, day) == bisect_right(days, day) or not self._in_step(day) or self.until < midnight:
            return 0
        times = self._times
        if self.period < DAY:
            times &= self._comb << self._wait(day)
        elif self._picked:
            days = _days_of(year - 1, self._filters) + days + _days_of(year + 1, self._filters)
            period, place = self._period_of(day), bisect_left(days, day)
            ends = (find(days, period, key=self._period_of) for find in (bisect_left, bisect_right))
            times = self._picked.get(place - next(ends), 0) | self._picked.get(place - next(ends), 0)
        if self.until < midnight + DAY:
            times &= (2 << self.until - midnight) - 1
        return from_second(times, self.start - midnight)

    def _in_step(self, day: int) -> bool:
        """Whether INTERVAL lets any of the day through."""
        if self.period < DAY:
            return self._wait(day) < DAY
        return (self._period_of(day) - self._first_period) % self.interval == 0

    def _wait(self, day: int) -> int:
        """Seconds from midnight to the first hour, minute or second that INTERVAL lets through."""
        return (self.start - self.start % self.period - day * DAY) % (self.period * self.interval)

    def _period_of(self, day: int) -> int:
        if self.period <= 7 * DAY:
            return int((day - 1 - self.parts.get("WKST", 0)) * DAY // self.period)  # Day 1 was a Monday.
        when = date.fromordinal(day)
        return when.year if self.parts["FREQ"] == "YEARLY" else when.year * 12 + when.month


def taken_from_start(parts: Mapping[str, Any], start: datetime) -> dict[str, tuple[Any, ...]]:
    """The parts that the RFC fills in from DTSTART, where the rule leaves them out."""
    clock = {"BYSECOND": start.second, "BYMINUTE": start.minute, "BYHOUR": start.hour}
    taken: dict[str, Any] = {name: clock[name] for name in _CLOCK if _CLOCK[name][0] < PERIODS[parts["FREQ"]]}
    if parts["FREQ"] == "WEEKLY" and not parts.keys() & _DATES:
        taken["BYDAY"] = (start.weekday(), 0)
    elif parts["FREQ"] in ("MONTHLY", "YEARLY") and not parts.keys() & _DATES:
        taken |= {"BYMONTHDAY": start.day} | ({"BYMONTH": start.month} if parts["FREQ"] == "YEARLY" else {})
    return {name: (value,) for name, value in taken.items() if name not in parts}


def reading(wall: datetime) -> int:
    return wall.toordinal() * DAY + wall.hour * 3600 + wall.minute * 60 + wall.second


def from_second(times: int, second: int) -> int:
    """The times that are not before that second of the day."""
    return times >> second << second if second > 0 else times


def _nth(times: int, nth: int) -> int:
    """The second of the day that is `nth` among the times, from 0."""
    return bisect_right(range(DAY), nth, key=lambda second: (times & (2 << second) - 1).bit_count())


@lru_cache(maxsize=1024)
def _days_of(year: int, filters: tuple[Any, ...]) -> list[int]:
    """The matching days of a year. They are copied from a year with the same calendar, as there are few of those."""
    new_year = date(year, 1, 1).toordinal()
    like = next(other for other in range(2001, 2029) if _calendar_of(other) == _calendar_of(year))
    return [new_year + day for day in _days_into(like, filters)]


@lru_cache(maxsize=1024)
def _calendar_of(year: int) -> tuple[int, bool, bool]:
    """Years that are alike in this have the same dates, weekdays and week numbers."""
    return date(year, 1, 1).weekday(), isleap(year), isleap(year - 1)


@lru_cache(maxsize=1024)
def _days_into(year: int, filters: tuple[Any, ...]) -> list[int]:
    from dateutil.rrule import YEARLY, rrule, weekday  # Slow to import, and most apps have no rule.

    week_start, months, dates, year_days, weeks, days = filters
    new_year = datetime(year, 1, 1)
    # An interval that passes the year 9999 stops dateutil after one year, whether or not it has found anything.
    matches = partial(rrule, YEARLY, new_year, 10_000, week_start, bymonth=months, bymonthday=dates, byweekno=weeks)
    # In "MO,1TU" dateutil would need a day to be both, so days with and without a number are asked for apart.
    named = [weekday(day, nth or None) for day, nth in days or [(day, 0) for day in range(7)]]
    kinds = filter(None, ([day for day in named if day.n], [day for day in named if not day.n]))
    return sorted({(each - new_year).days for kind in kinds for each in matches(byweekday=kind, byyearday=year_days)})
