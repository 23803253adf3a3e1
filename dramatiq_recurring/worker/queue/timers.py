"""Passes that wait for a time."""

from __future__ import annotations

from heapq import heappop, heappush

from ..passes import LocalPass


class Timers:
    """A pass is on one timer at most. Setting another, or cancelling it, leaves a dead entry that is skipped."""

    def __init__(self) -> None:
        self.heap: list[tuple[int, int, LocalPass]] = []

    def set(self, local: LocalPass, at: int) -> None:
        if local.timer != at:
            local.timer = at
            heappush(self.heap, (at, local.number, local))

    def cancel(self, local: LocalPass) -> None:
        local.timer = None

    def due(self, now: int, gather: int = 0) -> list[LocalPass]:
        """Those whose time has come. If there are any, those within `gather` that are set ahead of time come along."""
        heap, due, later = self.heap, [], []
        if heap and heap[0][0] <= now:
            while heap and heap[0][0] <= now + gather:
                at, _, local = entry = heappop(heap)
                if local.timer != at:
                    continue
                if at <= now or at < local.due:
                    local.timer = None
                    due.append(local)
                else:
                    later.append(entry)
            for entry in later:
                heappush(heap, entry)
        return due
