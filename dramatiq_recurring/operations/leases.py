"""What holds each shared lease, and about how many wait for it."""

from __future__ import annotations

from collections import Counter, defaultdict
from urllib.parse import unquote

from ..backends.processes import processes
from ..backends.store import BATCH, Store
from ..backends.writes import BACKLOGS
from ..rules import health
from ..rules.fleet import LIVE_FOR
from ..rules.records import LEASE_PREFIX, Record
from ..rules.units import to_datetime
from ..status import Holder, LeaseStatus


def in_use(store: Store) -> dict[str, LeaseStatus]:
    """The leases that are held or waited for, by name. A chain's own lease shows in the chain's status."""
    waiting: Counter[str] = Counter()
    for snapshot in store.read((), [BACKLOGS], 10 * BATCH).values():
        waiting.update(snapshot.record.backlog.counts if snapshot.record.backlog else ())
    now = store.clock.now()
    for process in processes(store).values():
        waiting.update(process.waiting if process.seen > now - LIVE_FOR else ())
    slots: defaultdict[str, list[Record]] = defaultdict(list, {key: [] for key in waiting})
    for key, snapshot in store.scan(LEASE_PREFIX):
        if snapshot.record.hold or snapshot.record.waiters:
            slots[key.partition("/")[0]].append(snapshot.record)
    found = (_describe(key, records, waiting[key], now) for key, records in slots.items())
    return {lease.name: lease for lease in found if lease is not None}


def _describe(key: str, slots: list[Record], waiting: int, now: int) -> LeaseStatus | None:
    held = [(slot.hold, slot.token) for slot in slots if slot.hold is not None and slot.hold.expires > now]
    # The first in each process's line is a waiter in the record.
    waiting += len({waiter.name for slot in slots for waiter in slot.waiters if waiter.until > now})
    if not key.startswith(LEASE_PREFIX) or not (held or waiting):
        return None
    name = unquote(key.removeprefix(LEASE_PREFIX))
    holders = [
        Holder(hold.step, hold.worker, to_datetime(hold.started), token, health.silent(hold, now))
        for hold, token in sorted(held, key=lambda pair: pair[1])
    ]
    limit = max([hold.limit for hold, _ in held if name.startswith("limit:")], default=1)
    return LeaseStatus(name, limit, tuple(holders), waiting)


def held_by(lease: LeaseStatus | None) -> str | None:
    """Who is in the way, in words. None if a slot is free."""
    if lease is None or len(lease.holders) < lease.limit:
        return None
    first, others = lease.holders[0], len(lease.holders) - 1
    return f"{first.actor} on {first.worker}" + (f" and {others} more" if others else "")
