"""Who may hold a lease.

A pass takes all its leases in one atomic write, under one token, or takes none. The token is the larger of the last
one plus 1 and the backend's clock, so it rises even if the backend loses its data. Every later write by that pass
checks that the token is still the record's, which refuses a holder that froze and was replaced.

Whoever finds a lease taken leaves its name and the time in the record, and keeps that entry alive by asking again.
A free lease goes to the oldest entry. Age is the same on every lease that a waiter needs, so two can't wait on each
other.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from . import chains, grid
from .records import Hold, Record, Waiter
from .units import MILLISECOND, MINUTE, SECOND

#: A waiter counts once it is this old. Until then a busy process keeps the lease, rather than idling for a poll.
STREAK = 50 * MILLISECOND
MOST_WAITERS = 64
#: No holder renews less often, so that a cancellation or a lost record is noticed soon whatever the lease's length.
LONGEST_RENEWAL_GAP = 2 * SECOND


@lru_cache(maxsize=4096)
def default_ttl(schedule: str | None) -> int:
    if schedule is None:
        return 30 * SECOND
    return min(max(grid.period(schedule) or 2 * MINUTE, 10 * SECOND), 2 * MINUTE)


def renewal_gap(ttl: int) -> int:
    return min(ttl // 5, LONGEST_RENEWAL_GAP)


def trusted_until(hold: Hold) -> int:
    """Short of the expiry, so that an interrupted body has time to stop before another starts."""
    return hold.expires - hold.ttl // 5


def next_token(records: Sequence[Record], now: int) -> int:
    return max(now, *[record.token + 1 for record in records])


def holds(record: Record, token: int) -> bool:
    return record.token == token and record.hold is not None


def waiting_since(records: Sequence[Record], name: str, now: int) -> int:
    return min((w.since for r in records for w in r.waiters if w.name == name and w.until > now), default=now)


def ahead(record: Record, name: str, since: int, now: int) -> int:
    """How many waiters go before this one."""
    return sum(
        w.name != name and w.until > now and w.since + STREAK <= now and (w.since, w.name) < (since, name)
        for w in record.waiters
    )


def mid_run(record: Record, now: int) -> bool:
    """Whether a sequence is between two steps. One that nobody has moved for a minute blocks nothing."""
    chain = record.chain
    if chain is None or (run := chains.upcoming(chain)) is None:
        return False
    return chains.part_way(chain, run) and run.due > now - MINUTE


def join(record: Record, waiter: Waiter, now: int) -> Record:
    """Enter or refresh a waiter. Gives the same object while its entry has half its life left, to save a write."""
    if any(w.name == waiter.name and w.until - now > (waiter.until - now) // 2 for w in record.waiters):
        return record
    others = _without(record, waiter.name, now)
    return replace(record, waiters=(*others, waiter)) if len(others) < MOST_WAITERS else record


def is_waiting(record: Record, name: str) -> bool:
    return any(waiter.name == name for waiter in record.waiters)


def leave(record: Record, name: str, now: int) -> Record:
    return replace(record, waiters=_without(record, name, now)) if is_waiting(record, name) else record


def take(record: Record, token: int, hold: Hold, name: str, now: int) -> Record:
    return replace(record, token=token, hold=hold, waiters=record.waiters and _without(record, name, now))


def _without(record: Record, name: str, now: int) -> tuple[Waiter, ...]:
    return tuple(waiter for waiter in record.waiters if waiter.name != name and waiter.until > now)
