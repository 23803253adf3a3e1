"""Fairness between processes.

A fast chain's successor stays in the process that ran it, so by itself no chain would ever move to a process that
joins. Now and then a successor is therefore also left in the backend, for any reviver. Whoever claims first runs it.
"""

from __future__ import annotations

import math

from ...rules.units import MILLISECOND, SECOND

#: Sharing costs about a third of a millisecond, so this much work between two of them keeps that under 1%.
_WORK_PER_SHARE = 40 * MILLISECOND
#: A process's load is the share of about this long that its passes took.
_LATELY = 2 * SECOND
#: An overdue successor would be claimed here before any reviver saw it. So it is held back for one round of theirs.
HOLD_BACK = SECOND


class Sharing:
    def __init__(self) -> None:
        self._owed = self._load = 0.0
        self._loaded_at = self._hold_back_at = 0

    def load(self, now: int) -> float:
        return min(self._load * math.exp(-abs(now - self._loaded_at) / _LATELY), 1)

    def share(self, took: int, now: int, since_due: int, period: int | None) -> bool:
        """Whether to share the successor of a pass that ended `since_due` after it could have begun.

        Both terms are steep, so that chains leave a crowded process faster than they come back to it.
        """
        if took > MILLISECOND:
            self._load, self._loaded_at = self.load(now) + min(took, SECOND) / _LATELY, now
            self._owed += min(took / _WORK_PER_SHARE, 1 / 2) * min(self._load, 1) ** 2
        if period:
            self._owed += min((since_due / period) ** 2, 1 / 2)
        shared = self._owed >= 1
        self._owed -= shared
        return shared

    def deference(self, now: int) -> int:
        """How long a reviver leaves what is due to less loaded processes: up to half of a round."""
        return int(self.load(now) * HOLD_BACK / 2)

    def hold_back(self, now: int) -> bool:
        """That makes a pass later still, so it is done seldom unless other processes are taking them."""
        if now < self._hold_back_at:
            return False
        self._hold_back_at = now + 10 * HOLD_BACK
        return True

    def taken_elsewhere(self) -> None:
        self._hold_back_at = 0
