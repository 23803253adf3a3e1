"""What holds each shared lease, and about how many wait for it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from ..backends.processes import processes
from ..backends.store import BATCH, Snapshot, Store
from ..backends.writes import BACKLOGS
from ..rules import health
from ..rules.fleet import LIVE_FOR
from ..rules.leases import MOST_SLOTS, Need
from ..rules.records import LEASE_PREFIX, Record, lease_key
from ..rules.units import to_datetime
from ..status import Holder, LeaseStatus


def in_use(store: Store, records: Iterable[tuple[str, Snapshot]] | None = None) -> dict[str, LeaseStatus]:
    """The leases that are held or waited for, by name. A chain's own lease shows in the chain's status.

    Given `records`, it looks for holders only in those.
    """
    waiting: Counter[str] = Counter()
    for snapshot in store.read((), [BACKLOGS], 10 * BATCH).values():
        waiting.update(snapshot.record.backlog.counts if snapshot.record.backlog else ())
    now = store.clock.now()
    for process in processes(store).values():
        waiting.update(process.waiting if process.seen > now - LIVE_FOR else ())
    slots: defaultdict[str, dict[str, Record]] = defaultdict(dict, {key: {} for key in waiting})
    for key, snapshot in store.scan(LEASE_PREFIX) if records is None else records:
        if snapshot.record.hold or snapshot.record.waiters:
            slots[key.partition("/")[0]][key] = snapshot.record
    found = (_describe(key, list(used.values()), waiting[key], now) for key, used in slots.items())
    return {lease.name: lease for lease in found if lease is not None}


def named(store: Store, names: Iterable[str]) -> dict[str, LeaseStatus | None]:
    """These leases, with no scan. None for one that isn't in use."""
    keys = {name: lease_key(name) for name in names}
    found: dict[str, Snapshot] = {}
    for name, key in keys.items():
        # Only a holder says how many slots there are. With none in the first few, the lease is free.
        slots = store.read(Need(key, MOST_SLOTS if name.startswith("limit:") else 1).slots(0))
        limit = max([hold.limit for slot in slots.values() if (hold := slot.record.hold)], default=0)
        found |= slots | store.read(f"{key}/{number}" for number in range(MOST_SLOTS, limit))
    used = in_use(store, found.items()) if keys else {}
    return {name: used.get(name) for name in keys}


def by_name(leases: Mapping[str, LeaseStatus]) -> list[LeaseStatus]:
    return [leases[name] for name in sorted(leases)]


def holders(leases: Mapping[str, LeaseStatus | None]) -> dict[str, str]:
    """Who is in the way of each lease that has no free slot."""
    return {name: held for name, lease in leases.items() if (held := held_by(lease))}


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
