"""Who may hold a lease, and for how long.

A pass takes all its leases in one atomic write, under one token, or takes none. The token is the larger of the last
one plus 1 and the backend's clock, so it rises even if the backend loses its data. Every later write by that pass
checks that the token is still the record's, which refuses a holder that froze and was replaced. A limit of N is N such
leases, its slots, of which a pass takes any one.

Silence is not death: a holder may be inside a C call, or the backend may be restarting. So a default lease expires
only after `LONGEST`, unless its holder is proved absent. Even then it lasts for its `ttl`, which grows with the pass.
A holder that can't renew stops after four fifths of that. A `lease_ttl` that the user gave simply expires.

Whoever finds a lease taken leaves its name and the time in the record, and keeps that entry alive by asking again.
A free lease goes to the oldest entry. Lines of messages count as one waiter, and go by their rank among themselves.
All take their leases in one order, and none keeps a place past the first that is in its way, so two can't wait on
each other.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from msgspec.structs import replace

from . import chains, grid
from .records import BLANK, LEASE_PREFIX, Hold, Record, Waiter
from .units import MILLISECOND, MINUTE, SECOND

SHORTEST, LONGEST = 10 * SECOND, 2 * MINUTE
#: A waiter counts once it is this old, for each slot. Until then a busy process keeps the lease: each change of
#: hands leaves it idle until the waiter next asks.
STREAK = 20 * MILLISECOND
#: Bounds a record's size. Each process has one waiter for a lease, so few fleets come near it.
MOST_WAITERS = 64
#: No holder renews less often, so that a cancellation or a lost record is noticed soon whatever the lease's length.
LONGEST_RENEWAL_GAP = 2 * SECOND
#: One claim looks at no more slots of a limit than this.
MOST_SLOTS = 32
#: The record under this key has a token at least as high as that of every lease that has been deleted.
FLOOR_KEY = "floor"
_DISPOSABLE = (LEASE_PREFIX + "key:", LEASE_PREFIX + "limit:")


class Need(NamedTuple):
    """One of the `limit` slots of a lease. `label` is the lease as declared, with no argument's value in it."""

    key: str
    limit: int = 1
    label: str = ""

    def slots(self, page: int) -> list[str]:
        """The keys to try. The first slot is the lease's own key, so a changed limit counts the same holders."""
        numbers = range(self.limit) if self.limit <= MOST_SLOTS else range(page * MOST_SLOTS, (page + 1) * MOST_SLOTS)
        return [f"{self.key}/{number % self.limit}" if number % self.limit else self.key for number in numbers]


class Term(NamedTuple):
    """How long a lease lasts at first, and whether that is the user's `lease_ttl`, which nothing lengthens."""

    length: int
    fixed: bool


@lru_cache(maxsize=4096)
def term(lease_ttl: int | None, schedule: str | None) -> Term:
    if lease_ttl is not None:
        return Term(lease_ttl, True)
    if schedule is None:
        return Term(30 * SECOND, False)
    return Term(min(max(grid.period(schedule) or LONGEST, SHORTEST), LONGEST), False)


def extend(hold: Hold, term: Term, now: int, presence: str) -> Hold:
    """The hold as claimed or renewed now, by a process that is present on this run of the server, if on any."""
    if term.fixed:
        return replace(hold, ttl=term.length, expires=now + term.length)
    ttl = min(max((now - hold.started) * 5 // 4, term.length), LONGEST)
    return replace(hold, ttl=ttl, expires=now + LONGEST, silent_at=now + ttl, presence=presence)


def renewal_gap(hold: Hold) -> int:
    return min(hold.ttl // 5, LONGEST_RENEWAL_GAP)


def renewed_at(hold: Hold) -> int:
    return hold.lapses - hold.ttl


def trusted_until(hold: Hold) -> int:
    """When a holder that can't renew must stop. That leaves its body time to end before the lease can be taken."""
    return hold.lapses - hold.ttl // 5


def forfeit(hold: Hold, now: int, absent: Callable[[Hold], bool]) -> bool:
    """Whether the lease may be taken from its holder. `absent` is asked only if the answer turns on it."""
    return now >= hold.expires or (now >= hold.lapses and absent(hold))


def next_token(records: Sequence[Record], now: int, floor: int) -> int:
    return max(now, floor + 1, *[record.token + 1 for record in records])


def holds(record: Record, token: int) -> bool:
    return record.token == token and record.hold is not None


def disposal_at(key: str, record: Record) -> int | None:
    """When a lease for one value, or a slot, may be deleted unless it is used again. None for any other record."""
    if not key.startswith(_DISPOSABLE):
        return None
    return max(record.hold.expires if record.hold else record.token, 0, *[w.until for w in record.waiters]) + SHORTEST


def dispose(key: str, floor: int, record: Record, now: int) -> Record:
    """`BLANK` for a lease that has stood idle, if no token that it has given out is above the stored `floor`."""
    at = disposal_at(key, record)
    return BLANK if at is not None and max(record.token, at - SHORTEST) <= floor else record


def waiting_since(records: Sequence[Record], name: str, now: int, *, message: bool = False) -> int:
    ours = (w for r in records for w in r.waiters if w.name == name or (message and w.rank))
    return min((w.since for w in ours if w.until > now), default=now)


def ahead(record: Record, asker: Waiter, now: int, slots: int) -> int:
    """How many waiters go before this one."""
    return sum(w.name != asker.name and w.until > now and _goes_first(w, asker, now, slots) for w in record.waiters)


def _goes_first(one: Waiter, other: Waiter, now: int, slots: int) -> bool:
    if one.rank and other.rank:
        return one.rank < other.rank
    older = (one.since, bool(one.rank), one.name) < (other.since, bool(other.rank), other.name)
    return older and one.since + STREAK * slots <= now


def after_a_message(record: Record, now: int) -> Record:
    """Once a message has had the lease, the lines that wait for it go behind any chains that do."""
    if not any(waiter.rank for waiter in record.waiters):
        return record
    return replace(record, waiters=tuple(replace(w, since=now) if w.rank else w for w in record.waiters))


def mid_run(record: Record, now: int) -> bool:
    """Whether a sequence is between two steps. One that nobody has moved for a minute blocks nothing."""
    chain = record.chain
    if chain is None or (run := chains.upcoming(chain)) is None:
        return False
    return chains.part_way(chain, run) and run.due > now - MINUTE


def join(record: Record, waiter: Waiter, now: int) -> Record:
    """Enter or refresh a waiter. Gives the same object while its entry has half its life left, to save a write."""
    half = now + (waiter.until - now) // 2
    if waiter.until <= now or any(
        (w.name, w.rank) == (waiter.name, waiter.rank) and w.until > half for w in record.waiters
    ):
        return record
    others = _without(record, waiter.name, now)
    return replace(record, waiters=(*others, waiter)) if len(others) < MOST_WAITERS else record


def fingerprint(name: str) -> int:
    """Tells waiters apart in a few bytes, so that a chain which waits in two processes is counted once."""
    return crc32(name.encode())


def is_waiting(record: Record, name: str) -> bool:
    return any(waiter.name == name for waiter in record.waiters)


def leave(record: Record, name: str, now: int) -> Record:
    return replace(record, waiters=_without(record, name, now)) if is_waiting(record, name) else record


def take(record: Record, token: int, hold: Hold, name: str, now: int) -> Record:
    return replace(record, token=token, hold=hold, waiters=record.waiters and _without(record, name, now))


def _without(record: Record, name: str, now: int) -> tuple[Waiter, ...]:
    return tuple(waiter for waiter in record.waiters if waiter.name != name and waiter.until > now)
