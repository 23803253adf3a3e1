"""Fairness between processes.

A fast chain's successor stays in the process that ran it, so by itself no chain would ever move to a process that
joins. Now and then a successor is therefore also left in the backend, for any reviver. Whoever claims first runs it.
"""

from __future__ import annotations

from ...rules.units import MILLISECOND, SECOND

#: Sharing costs about a third of a millisecond, so this much work between two of them keeps that under 1%.
_WORK_PER_SHARE = 50 * MILLISECOND
#: An overdue successor would be claimed here before any reviver saw it. So it is held back for one round of theirs.
HOLD_BACK = SECOND


class Sharing:
    def __init__(self) -> None:
        self._owed = 0.0
        self._hold_back_at = 0

    def share(self, took: int, since_due: int, period: int | None) -> bool:
        """Whether to share the successor of a pass that ended `since_due` after it could have begun."""
        if took > MILLISECOND:
            self._owed += min(took / _WORK_PER_SHARE, 1 / 8)
        if period:
            # Steep, so that chains leave a crowded process faster than they come back to it.
            self._owed += min((since_due / period) ** 2, 1 / 2)
        shared = self._owed >= 1
        self._owed -= shared
        return shared

    def hold_back(self, now: int) -> bool:
        """That makes a pass later still, so it is done seldom unless other processes are taking them."""
        if now < self._hold_back_at:
            return False
        self._hold_back_at = now + 10 * HOLD_BACK
        return True

    def taken_elsewhere(self) -> None:
        self._hold_back_at = 0
