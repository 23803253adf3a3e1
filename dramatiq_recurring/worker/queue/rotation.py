"""Fairness between actors."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush

from .passes import QueuedPass


class Rotation:
    """Passes in the order in which to serve them: by priority, then round the actors, then by due time."""

    def __init__(self) -> None:
        self._levels: dict[int, OrderedDict[str, list[tuple[int, int, QueuedPass]]]] = {}
        self.size = 0

    def add(self, local: QueuedPass) -> None:
        if local.priority not in self._levels:
            self._levels = dict(sorted([*self._levels.items(), (local.priority, OrderedDict())]))
        level = self._levels[local.priority]
        if local.actor not in level:
            level[local.actor] = []
        heappush(level[local.actor], (local.due, local.number, local))
        self.size += 1

    def first(self, allowed: Callable[[QueuedPass, int], bool], now: int) -> QueuedPass | None:
        """The next pass of the first actor whose next pass is `allowed`."""
        for level in self._levels.values():
            for heap in level.values():
                if allowed(heap[0][2], now):
                    return heap[0][2]
        return None

    def heads(self) -> Iterator[QueuedPass]:
        return (heap[0][2] for level in self._levels.values() for heap in level.values())

    def remove(self, local: QueuedPass) -> None:
        """Take a pass out, and send its actor to the back."""
        level = self._levels[local.priority]
        heap = level[local.actor]
        if heap[0][2] is local:
            heappop(heap)
        else:
            heap.remove((local.due, local.number, local))
            heapify(heap)
        if heap:
            level.move_to_end(local.actor)
        else:
            del level[local.actor]
        self.size -= 1
