"""Writes in the background, in batches, and keeps trying through an outage."""

from __future__ import annotations

from collections import deque

from ..backends.store import BATCH, Edit, Store
from .loops import IDLE, Alarm, logger
from .queue.threads import SLICE


class Writer:
    def __init__(self, store: Store, alarm: Alarm) -> None:
        self._store, self._alarm = store, alarm
        self._gathering = False
        self._batch: list[Edit] = []
        self._queue: deque[Edit] = deque()

    @property
    def idle(self) -> bool:
        return not self._queue and not self._batch

    def submit(self, edit: Edit, *, urgent: bool = False) -> None:
        """A call costs as much as several passes. So unless it is `urgent`, an edit just after one waits for others."""
        self._queue.append(edit)
        if urgent or not self._gathering:
            self._alarm.set()

    def step(self) -> int:
        batch = self._batch
        # Cleared before looking, so that an edit submitted meanwhile is either seen here or sets the alarm.
        self._gathering = False
        if self.idle:
            return IDLE
        self._gathering = True
        for _ in range(min(len(self._queue), BATCH - len(batch))):
            batch.append(self._queue[0])
            self._queue.popleft()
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
        return 0 if len(self._queue) >= BATCH else SLICE
