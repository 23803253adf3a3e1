"""Outcomes that wait to be written along with their chain's next claim.

That halves a fast chain's writes, but a kill then repeats a second's passes rather than the last few. So it is done
only by a process that is falling behind with instant passes, and would otherwise come to miss occurrences.
"""

from __future__ import annotations

import threading
from itertools import takewhile

from ..rules import grid, leases
from ..rules.records import Outcome
from ..rules.units import SECOND
from .loops import IDLE, Alarm
from .passes import LocalPass
from .queue.threads import INSTANT
from .sender import NEAR


def next_due(local: LocalPass) -> int | None:
    """When the chain is next due, if this pass's outcome may wait for that."""
    chain, run, ending = local.chain, local.run, local.ending
    if ending is None or ending.outcome is not Outcome.SUCCEEDED or ending.ended - ending.started > INSTANT:
        return None
    until = ending.ended + NEAR
    if chain is None or run is None or run is not chain.run or ending.next_in is not None:
        return None
    # A kill would have it recorded as lost, and an ended pass is not renewed.
    if not local.policy.make_up or until + NEAR > leases.trusted_until(local.hold):
        return None
    if local.started - local.ready_at > SECOND:
        # So far behind, its successor is unlikely to be claimed in time.
        return None
    due = grid.following(chain, run, ending.ended)
    return due if due is not None and due < until else None


class Postponed:
    """`alarm` is that of the step which calls `overdue`."""

    def __init__(self, alarm: Alarm) -> None:
        self._alarm, self._lock = alarm, threading.Lock()
        #: By key, oldest first.
        self._passes: dict[str, LocalPass] = {}

    def add(self, local: LocalPass) -> None:
        with self._lock:
            if not self._passes:
                self._alarm.set(NEAR)
            self._passes[local.name] = local

    def take(self, key: str) -> LocalPass | None:
        if key not in self._passes:
            return None
        with self._lock:
            return self._passes.pop(key, None)

    def overdue(self, now: int) -> tuple[int, list[LocalPass]]:
        """Take out those whose claim hasn't come in time, and give how long until the next may be."""
        with self._lock:
            late = list(takewhile(lambda local: _deadline(local) <= now, self._passes.values()))
            for local in late:
                del self._passes[local.name]
            return next((_deadline(local) - now for local in self._passes.values()), IDLE), late


def _deadline(local: LocalPass) -> int:
    assert local.ending is not None
    return local.ending.ended + NEAR
