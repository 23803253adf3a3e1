"""Passes that wait for a time."""

from heapq import heappop, heappush

from .passes import QueuedPass


class Timers:
    """A pass is on one timer at most. Setting another, or cancelling it, leaves a dead entry that is skipped."""

    def __init__(self) -> None:
        #: A heap of the times that are set.
        self.times: list[int] = []
        self._passes: dict[int, list[QueuedPass]] = {}
        #: Counts dead entries too.
        self.size = 0

    def set(self, local: QueuedPass, at: int) -> None:
        if local.timer == at:
            return
        local.timer = at
        self.size += 1
        if at in self._passes:
            self._passes[at].append(local)
        else:
            self._passes[at] = [local]
            heappush(self.times, at)

    def cancel(self, local: QueuedPass) -> None:
        local.timer = None

    def due(self, now: int) -> list[QueuedPass]:
        times, due = self.times, []
        while times and times[0] <= now:
            passes = self._passes.pop(at := heappop(times))
            self.size -= len(passes)
            for local in passes:
                if local.timer == at:
                    local.timer = None
                    due.append(local)
        return due
