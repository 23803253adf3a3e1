"""Remembers the messages that this process has just stored, to put them back if the backend goes back in time.

A server loses only its latest writes. So soon after storing any message, a process writes the time to a receipt, of
which each run of the server has one. After a rollback, only the messages stored later than their receipt's time are put
back. The earlier ones survived, and may have run since.
"""

from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from ...backends.store import Apply
from ...rules.line_records import Waiting
from ...rules.records import escape
from ...rules.units import MILLISECOND, SECOND
from ..context import Context

#: Messages are kept far longer than an append-only file or a healthy replica lags, in little of a worker's memory.
_KEPT_FOR, _MOST_BYTES = 30 * SECOND, 2 * 2**20
_PERIOD = 200 * MILLISECOND


class Stored(NamedTuple):
    key: str
    label: str
    waiting: Waiting
    at: int
    receipt: str


class Receipts:
    def __init__(self, context: Context) -> None:
        self._context, self._store = context, context.store
        self.kept: deque[Stored] = deque()
        self._bytes = self._written_at = self._emptied_at = 0

    def note(self, key: str, label: str, waiting: Waiting) -> None:
        # On the broker's own server the acknowledgement goes back in time too, and the message is delivered again.
        if not self._store.backend.shares_server(self._context.broker):
            self.kept.append(Stored(key, label, waiting, self._store.clock.latest(), self._key()))
            self._bytes += len(waiting.data)
            while self._bytes > _MOST_BYTES and len(self.kept) > 1:
                self._bytes -= len(self.kept.popleft().waiting.data)

    def undone(self) -> list[Stored]:
        """Take out the messages that a rollback since the last call may have undone."""
        if (emptied_at := self._store.emptied_at) == self._emptied_at:
            return []
        found = self._store.read({each.receipt for each in self.kept})
        # A server that doesn't name its run has one record, whose revision stands still just after a rollback.
        until = {key: found[key].record.revision if key == "receipt:" else found[key].record.token for key in found}
        undone = [each for each in self.kept if each.at > until.get(each.receipt, 0)]
        self.kept = deque(each for each in self.kept if each.at <= until.get(each.receipt, 0))
        self._bytes, self._emptied_at = sum(len(each.waiting.data) for each in self.kept), emptied_at
        return undone

    def step(self) -> int:
        """Write the receipt, or forget old messages. Gives how long until it should be called again."""
        now, key = self._store.clock.now(), self._key()
        if self.kept and self.kept[-1].at > self._written_at and abs(now - self._written_at) >= _PERIOD:
            self._store.update([Apply(key, lambda old, now: replace(old, token=now) if key == self._key() else old)])
            self._written_at = now
        elif self.kept and self.kept[0].at < now - _KEPT_FOR - SECOND:
            # Nothing is forgotten until the backend has answered, since an outage may yet end in a rollback.
            self._store.read(())
            while self.kept and self.kept[0].at < now - _KEPT_FOR and self._store.emptied_at == self._emptied_at:
                self._bytes -= len(self.kept.popleft().waiting.data)
        return _PERIOD

    def _key(self) -> str:
        return "receipt:" + escape(self._store.continuity.server.run)
