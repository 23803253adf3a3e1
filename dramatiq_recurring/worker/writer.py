"""Writes in the background, in batches, and keeps trying through an outage."""

from collections import deque
from collections.abc import Iterable

from ..backends.store import BATCH, Edit, Store
from ..rules.units import MILLISECOND
from .loops import IDLE, Alarm, logger

#: Edits of big records in one batch. The rest wait, so that chains with little state keep their time.
_MOST_BIG = 16
#: After a write, edits gather for this long.
GATHER = 20 * MILLISECOND


class Writer:
    def __init__(self, store: Store, alarm: Alarm) -> None:
        self._store, self._alarm = store, alarm
        self._gathering = False
        self._batch: list[Edit] = []
        self._queue: deque[Edit] = deque()
        self._big: deque[Edit] = deque()
        #: Edits to carry out again, and when, on the monotonic clock.
        self._deferred: list[Edit] = []
        self._deferred_until = 0

    @property
    def idle(self) -> bool:
        return not self._queue and not self._big and not self._batch and not self._deferred

    def due_in(self) -> int:
        """How long until there is something to write."""
        if self._queue or self._big or self._batch:
            return 0
        return max(self._deferred_until - self._store.clock.monotonic(), 0) if self._deferred else IDLE

    def crowded(self, keys: Iterable[str]) -> bool:
        """Whether a pass on one of these records would add to a pile of big edits, each of which holds its state."""
        return len(self._big) > 4 * _MOST_BIG and not self._store.big.isdisjoint(keys)

    def submit(self, edit: Edit, *, within: int = GATHER) -> None:
        """A call costs as much as several passes. So an edit just after one waits for others, for up to `within`."""
        # Only an edit of one record may be overtaken: those that share a lease stay in order.
        big = len(edit.keys) == 1 and edit.keys[0] in self._store.big
        (self._big if big else self._queue).append(edit)
        if within < GATHER or not self._gathering:
            self._alarm.set(within if self._gathering else 0)

    def defer(self, edit: Edit, wait: int) -> None:
        """For an edit's `after_write`: carry it out again after `wait`, or sooner along with others."""
        until = self._store.clock.monotonic() + wait
        self._deferred_until = min(until, self._deferred_until) if self._deferred else until
        self._deferred.append(edit)

    def step(self) -> int:
        batch = self._batch
        if self._deferred and self._deferred_until <= self._store.clock.monotonic():
            self._queue.extend(self._deferred)
            self._deferred.clear()
        # Cleared before looking, so that an edit submitted meanwhile is either seen here or sets the alarm.
        self._gathering = False
        if not (self._queue or self._big or batch):
            return self.due_in()
        self._gathering = True
        for queue, most in ((self._big, _MOST_BIG), (self._queue, BATCH)):
            for _ in range(min(len(queue), most - len(batch))):
                batch.append(queue[0])
                queue.popleft()
        try:
            self._store.update(batch)
        finally:
            for edit in batch:
                if edit.done:
                    try:
                        edit.after_write()
                    except Exception:
                        logger.exception("Unexpected failure after a write. The others go on.")
            self._batch = [edit for edit in batch if not edit.done]
        return 0 if self._big or len(self._queue) >= BATCH else GATHER
