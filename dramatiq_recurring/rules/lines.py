"""How messages wait for a lease: in a line for each lease and actor, in order of priority and then of sending.

Each message has a record, which is indexed under its line's key. A claim takes that record along with the leases, so
it is renewed, lost and freed as they are. A message is added or deleted only in one write with its line's record, and
never with the lease. So a line exists exactly while it has messages, and storing them can't starve a renewal.

Lines that share a lease are ordered among its waiters, by their first messages. A line that no worker can run is never
a waiter, and holds up nothing. A message with several leases waits in the line of the first that is in its way, and
moves to an earlier one's line if it reaches the front and finds that taken.
"""

from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import unquote

from msgspec.structs import replace

from . import leases
from .line_records import LINE_PREFIX, Line, Waiting
from .records import BLANK, Hold, Record, escape
from .units import SECOND

#: A message is dead-lettered after this many losses, since it may be what kills its workers.
MOST_LOSSES = 3
#: What a worker logs and `check` shows, with the reason.
REFUSED = "Messages that wait for a lease stay with the broker, in no order, because %s."
#: Later than any place. A message that is taken is indexed at this plus the time when its hold lapses.
BEYOND = 9 * 10**17
#: The places of one priority, which leave room for any time of sending until the year 2065.
_BAND = 3 * 10**15
#: Other workers leave a line alone for this long after one has asked for its lease.
_ATTENDED = 2 * SECOND
#: Lines hold no more bytes than this, nor more than a quarter of what the backend may use.
_MOST_BYTES = 256 * 2**20
#: Every worker reads every line's record, so no more are begun while there are this many.
MOST_LINES = 4000


def line_key(lease: str, actor: str) -> str:
    return f"{LINE_PREFIX}{lease}/{_escaped(actor)}"


_escaped = lru_cache(maxsize=4096)(escape)


def lease_and_actor(key: str) -> tuple[str, str]:
    lease, _, actor = key.removeprefix(LINE_PREFIX).rpartition("/")
    return lease, unquote(actor, errors="surrogatepass")


def partition(actor: str) -> str:
    """Lines are indexed by the actor that a worker needs in order to run them."""
    return "lines:" + _escaped(actor)


def taken(key: str) -> str:
    """The partition of a line's messages that have been claimed."""
    return key + "/taken"


def index(waiting: Waiting, hold: Hold | None) -> tuple[str, int]:
    return (waiting.line, waiting.place) if hold is None else (taken(waiting.line), BEYOND + hold.lapses)


def place(sent: int, broker_priority: int) -> int:
    """A higher `broker_priority` comes first, as on RabbitMQ."""
    return (255 - min(max(broker_priority, 0), 255)) * _BAND + min(max(sent, 0), _BAND - 1)


def cap(capacity: int) -> int:
    """The most bytes that lines may hold. A Redis that is full would refuse the very claims that drain them."""
    return min(capacity // 4, _MOST_BYTES) if capacity else _MOST_BYTES


def add(record: Record, empty: Line, joiners: Sequence[Waiting], now: int) -> Record:
    if not joiners:
        return record
    first = min(each.place for each in joiners)
    line = record.line or replace(empty, first=first, attend_at=now)
    weight = line.weight + sum(len(each.data) for each in joiners)
    size, joined = line.size + len(joiners), line.joined + len(joiners)
    return replace(record, line=replace(line, size=size, weight=weight, joined=joined, first=min(line.first, first)))


def remove(record: Record, leavers: Sequence[Waiting], now: int) -> Record:
    """The line without these messages, and open to any worker."""
    if (line := record.line) is None or line.size <= len(leavers):
        return BLANK
    weight = line.weight - sum(len(each.data) for each in leavers)
    return replace(record, line=replace(line, size=line.size - len(leavers), weight=weight, attend_at=now))


def is_before(record: Record, place: int) -> bool:
    """Whether a message with this place must follow the line."""
    return record.line is not None and record.line.first < place


def attend(record: Record, worker: str, first: int, until: int) -> Record:
    assert record.line is not None
    return replace(record, line=replace(record.line, first=first, attend_at=until, attendant=worker))


def keep_asking(record: Record, worker: str, first: int, now: int) -> Record | None:
    """The line once this worker has been refused its lease. None if another is asking, since one is enough."""
    line = record.line
    assert line is not None
    if line.attendant != worker and line.attend_at > now:
        return None
    noted = line.attendant == worker and line.first == first and line.attend_at > now + _ATTENDED // 2
    return record if noted else attend(record, worker, first, now + _ATTENDED)


def same_message(one: Record, other: Record) -> bool:
    """Whether both records hold one delivery. Equal keys don't show that, since coalescing messages reuse keys."""
    return one.waiting is not None and other.waiting is not None and one.waiting.id == other.waiting.id


def after_loss(record: Record) -> Record:
    assert record.waiting is not None
    return replace(record, waiting=replace(record.waiting, losses=record.waiting.losses + 1))


def excuses_a_skip(hold: Hold | None, message_id: str, now: int) -> bool:
    """Whether a message may be skipped for this holder. One that has missed its renewals may never finish."""
    if hold is None or hold.message == message_id:
        return False
    return now < leases.renewed_at(hold) + 3 * leases.renewal_gap(hold)
