"""Writes in the background, in batches, and keeps trying through an outage."""

from __future__ import annotations

from collections import deque

from msgspec.structs import replace

from ..backends.store import BATCH, Apply, Edit
from ..rules import chains
from ..rules.records import Record, chain_key
from .context import Context
from .loop import Loop
from .turns import Wakeup

#: Seconds. A call to the backend costs as much as several passes, so a busy worker makes fewer, larger ones.
_GATHER = 0.02


class Writer:
    def __init__(self, context: Context) -> None:
        self._store = context.store
        self._gathering = False
        self._batch: list[Edit] = []
        self._queue: deque[Edit] = deque()
        self.loop = Loop("writer", self.step, context.outage)

    @property
    def idle(self) -> bool:
        return not self._queue and not self._batch

    def submit(self, edit: Edit, *, urgent: bool = False) -> None:
        """Unless it is `urgent`, an edit that comes just after a write waits a moment for others to join it."""
        self._queue.append(edit)
        if urgent or not self._gathering:
            self.loop.wake()

    def hand_back(self, wakeup: Wakeup, at: int = 0) -> None:
        """Give up a successor, for any reviver to send again at once or at the time given."""

        def rule(record: Record, now: int) -> Record:
            run = chains.upcoming(record.chain) if record.chain else None
            if record.chain is None or run is None or run.due != wakeup.due or chains.running(record):
                return record
            return replace(record, chain=replace(record.chain, attend_at=max(at, now), copies=0))

        self.submit(Apply(chain_key(wakeup.chain), rule))

    def step(self) -> float:
        batch = self._batch
        # Cleared before looking, so that an edit submitted meanwhile is either seen here or wakes the loop.
        self._gathering = False
        if self.idle:
            return 60
        self._gathering = True
        for _ in range(min(len(self._queue), BATCH - len(batch))):
            batch.append(self._queue[0])
            self._queue.popleft()
        try:
            self._store.carry_out(batch)
        finally:
            self._batch = [edit for edit in batch if not edit.done]
        return 0 if len(self._queue) >= BATCH else _GATHER
