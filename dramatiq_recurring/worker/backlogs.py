"""Which leases have messages in a holding queue, and about how many.

A waiting message stays the broker's, since the backend may be less durable. The backend only notes which holding
queues are in use, so that workers consume them, and a count for each lease, so that later messages follow in order.
"""

from __future__ import annotations

import re
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from hashlib import blake2b

from msgspec.structs import replace

from ..backends.store import Apply, Snapshot
from ..rules.leases import Need
from ..rules.records import BACKLOG_PREFIX, BLANK, Backlog, Record, escape
from ..rules.units import DAY, SECOND
from .context import Context

#: A holding queue that has brought nothing for this long is empty, whatever the counts say. Consumers take up to a
#: second to poll, and three to reconnect.
_QUIET = 6 * SECOND
#: It is consumed this much longer, since a Redis broker is slow to bring back what a killed worker had in hand.
_LINGER = DAY
#: Bounds the record. A lease beyond these loses only its order.
_MOST_COUNTS = 1000
HOLDING_SUFFIX = re.compile(r"\.W[0-9a-f]{8}$")


def holding_queue(queue: str, label: str) -> str:
    """One for each declared lease. The name is short, since Postgres allows 63 bytes for the broker's channel."""
    return f"{queue}.W{blake2b(label.encode(), digest_size=4).hexdigest()}"


class Backlogs:
    """`consume` has the worker consume a holding queue, if it doesn't yet. With None, no message is ever moved."""

    def __init__(self, context: Context, consume: Callable[[str], None] | None) -> None:
        self._context, self._consume = context, consume
        self.possible = consume is not None
        self._lock = threading.Lock()
        self._stored: dict[str, Backlog] = {}
        #: For each holding queue that this worker consumes: its own queue, and when it last had anything in hand.
        self.queues: dict[str, str] = {}
        self._active_at: dict[str, int] = {}
        #: Messages moved less messages run, since the last write; and those that are here now.
        self._changes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._in_hand: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def ahead_of(self, queue: str, needs: Iterable[Need]) -> Need | None:
        """The lease whose backlog a new message must follow, if there is one."""
        for need in needs if self.queues else ():
            name = holding_queue(queue, need.label)
            if name in self.queues:
                stored = self._stored[name].counts.get(need.key, 0) if name in self._stored else 0
                if stored + self._changes[name][need.key] > 0 or self._in_hand[name][need.key]:
                    return need
        return None

    def size(self, name: str) -> int:
        with self._lock:
            return self._changes[name].total() + (
                sum(self._stored[name].counts.values()) if name in self._stored else 0
            )

    def use(self, name: str, queue: str) -> None:
        if name not in self.queues and self._consume is not None:
            self._active_at[name] = self._context.clock.monotonic()
            self.queues[name] = queue
            self._consume(name)

    def count(self, name: str, key: str, *, waiting: int = 0, in_hand: int = 0) -> None:
        with self._lock:
            self._active_at[name] = self._context.clock.monotonic()
            self._changes[name][key] += waiting
            self._in_hand[name][key] += in_hand
            if not self._in_hand[name][key]:
                del self._in_hand[name][key]

    def step(self, found: Mapping[str, Snapshot]) -> int:
        """Take in the stored backlogs among `found`, and write what has changed. Gives how many there were."""
        context = self._context
        self._stored = {s.record.backlog.name: s.record.backlog for s in found.values() if s.record.backlog is not None}
        now = context.clock.now()
        for backlog in self._stored.values():
            if context.consumes(backlog.queue) and backlog.queue in context.plan.queues and not context.stopping:
                self.use(backlog.name, backlog.queue)
        for name, queue in tuple(self.queues.items()):
            with self._lock:
                changes = Counter(self._changes[name])
                active = bool(self._in_hand[name]) or context.clock.monotonic() - self._active_at[name] < _QUIET
            record = replace(BLANK, backlog=self._stored.get(name))
            rule = partial(_updated, Backlog(name, queue, now), changes, active)
            if rule(record, now) is not record:
                context.store.update([edit := Apply(BACKLOG_PREFIX + escape(name), rule)])
                if edit.seen and (written := edit.seen[0].record.backlog):
                    self._stored[name] = written
            with self._lock:
                self._changes[name].subtract(changes)
                self._changes[name] = Counter({key: n for key, n in self._changes[name].items() if n})
        return len(self._stored)


def _updated(new: Backlog, changes: Counter[str], active: bool, record: Record, now: int) -> Record:
    backlog = record.backlog
    if any(changes.values()) or (active and (backlog is None or backlog.active_at < now - _QUIET // 3)):
        # Adding counters drops whatever isn't above zero.
        counts = Counter(backlog.counts if backlog else {}) + changes
        return replace(record, backlog=replace(new, counts=dict(counts.most_common(_MOST_COUNTS))))
    if backlog is None or active or backlog.active_at > now - _QUIET:
        return record
    if backlog.active_at < now - _LINGER:
        return BLANK
    return replace(record, backlog=replace(backlog, counts={})) if backlog.counts else record
