"""Fairness between processes.

A fast chain's successor stays in the process that ran it, so by itself no chain would ever move to a process that
joins. Now and then a successor is therefore also offered in the backend, with the process's load. The reviver of a
less loaded process takes a copy, and whoever claims first runs it.
"""

import math

from ...rules.units import MILLISECOND, SECOND
from .threads import INSTANT

#: Sharing costs about a third of a millisecond, so this much work between two of them keeps that under 1%.
_WORK_PER_SHARE = 40 * MILLISECOND
#: Of instant passes no more than this part is shared, however late, or sharing would be what kept the process behind.
_MOST_INSTANT = 1 / 10
#: Load is averaged over about this long: two of a fast chain's periods.
_LATELY = 2 * SECOND
#: An overdue successor would be claimed here before any reviver saw it. So it is held back for one round of theirs.
HOLD_BACK = SECOND


class Sharing:
    def __init__(self) -> None:
        self._owed = self._load = 0.0
        self._loaded_at = self._hold_back_at = 0

    def load(self, now: int) -> float:
        """About how many threads its passes have kept busy lately."""
        return self._load * math.exp(-abs(now - self._loaded_at) / _LATELY)

    def share(self, took: int, now: int, since_due: int, period: int | None) -> float | None:
        """The load to offer a successor at, or None to keep it. Its pass ended `since_due` after it could begin."""
        self._add(min(took, SECOND) / _LATELY, now)
        instant = took <= INSTANT
        if not instant:
            self._owed += min(took / _WORK_PER_SHARE, 1 / 2) * min(self._load, 1)
        behind = min(since_due / period, 1) if period else 0
        self._owed += min(behind**2, _MOST_INSTANT if instant else 1 / 2)
        if self._owed < 1:
            return None
        self._owed -= 1
        # An instant pass ends late only if its process has more to do than it gets through.
        return self._load * (1 + behind) if instant else self._load

    def take(self, offered_at: float, weight: float, now: int) -> bool:
        """Whether to take on a chain that keeps `weight` threads busy: only if that would even out the loads."""
        if taken := self.load(now) + 1.5 * weight < offered_at:
            self._add(weight, now)
        return taken

    def _add(self, load: float, now: int) -> None:
        if abs(now - self._loaded_at) > MILLISECOND:
            self._load, self._loaded_at = self.load(now), now
        self._load += load

    def hold_back(self, now: int) -> bool:
        """That makes a pass later still, so it is done seldom unless other processes are taking them."""
        if now < self._hold_back_at:
            return False
        self._hold_back_at = now + 10 * HOLD_BACK
        return True

    def taken_elsewhere(self) -> None:
        self._hold_back_at = 0
