"""How soon a fan-out with a `rate` may start its next item."""

import re
from collections import deque

from ..schedules import ScheduleError, parse_duration
from ..schedules.text import quote, tidy

#: Seconds of lateness that are made up for. Timers overshoot by about this, which would halve a rate of 1000/s.
SLACK = 0.002

_RATE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(?:/ ?|per )(.+)", re.IGNORECASE)


class Pacer:
    """Starts are evenly spaced, a pause earns no burst, and no span of one period has more than `count` of them.

    Times are monotonic seconds. The caller lets only one item at a time between `delay` and `start`.
    """

    def __init__(self, rate: object) -> None:
        count, period = _read(rate)
        self._gap = period / count
        whole = max(int(count), 1)
        self._period = whole * self._gap
        self._starts: deque[float] = deque(maxlen=whole)
        self._due = float("-inf")

    def delay(self, now: float) -> float:
        """Seconds until the next item may start. Zero or less means now."""
        full = len(self._starts) == self._starts.maxlen
        return (max(self._due, self._starts[0] + self._period) if full else self._due) - now

    def start(self, now: float) -> None:
        self._due = (max(self._due, now - SLACK) if self._starts else now) + self._gap
        self._starts.append(now)


def _read(rate: object) -> tuple[float, float]:
    advice = 'Write a number above zero and a period, such as "10/s", "600/minute" or "100/15m".'
    if not isinstance(rate, str):
        raise TypeError(f"rate={quote(rate)} has no period. {advice}")
    try:
        if (parts := _RATE.fullmatch(tidy(rate))) and float(parts[1]):
            period = f"1{parts[2]}" if parts[2][0].isalpha() else parts[2]
            return float(parts[1]), parse_duration(period).total_seconds()
    except ScheduleError:
        pass
    raise ValueError(f"rate={quote(rate)} is not a rate. {advice}")
