"""Whether a pass may start: is its occurrence due, and is a slot of each of its leases free for it."""

from collections.abc import Container, Sequence
from enum import Enum, auto
from typing import NamedTuple

from . import catching_up, chains, cursors, leases
from .chain_records import Attempt, Cause, Chain
from .kinds import KINDS
from .records import Record, Waiter


class Verdict(Enum):
    START = auto()
    #: A lease is taken, or the backend has only just come back with less than it had.
    WAIT = auto()
    EARLY = auto()
    #: A line has changed since its first message was read.
    AGAIN = auto()
    #: The chain has no such pass due, so its successor is out of date.
    DROP = auto()
    #: The backend could not be asked.
    UNKNOWN = auto()


class Answer(NamedTuple):
    """What a claim is told. Only an answer of `Verdict.WAIT` has more than its verdict."""

    verdict: Verdict
    #: The position of the first lease in the pass's way, how many waiters go before it, and since when it has waited.
    lease: int = 0
    place: int = 0
    since: int = 0
    #: The earliest time at which asking again could succeed.
    not_before: int = 0


START, EARLY, AGAIN, DROP, UNKNOWN = (Answer(verdict) for verdict in Verdict if verdict is not Verdict.WAIT)


def occurrence(chain: Chain, actor: str, due: int, now: int, lead: int) -> tuple[Answer, Chain, Attempt | None]:
    """Judge a successor for `actor` at `due`, which may be `lead` early. Gives the chain, caught up, and its pass."""
    if not chains.stopped(chain):
        chain = catching_up.catch_up(chain, now)
    run = chains.upcoming(chain)
    if run is None or run.step != actor:
        return DROP, chain, None
    return START if run.due <= now + lead else EARLY if run.due == due else DROP, chain, run


def cause(chain: Chain | None, run: Attempt | None) -> Cause:
    cursor = chain and run and cursors.find(chain, run.cursor)
    return KINDS[cursor.kind].cause if cursor else Cause.MESSAGE


def choose(
    records: list[Record],
    sizes: Sequence[int],
    name: str,
    run: Attempt | None,
    now: int,
    patience: int,
    rank: tuple[int, int] | None = None,
    behind: Container[int] = (),
) -> tuple[Answer, list[int]]:
    """Find a free slot of each lease, and give their positions. `records` are the slots, `sizes` at a time.

    If there isn't one, put `name` among the waiters in `records` for the next `patience`. `run` is None for a message.
    A message has a `rank`, and may be `behind` the lines of some of its leases, which are then as good as taken.
    """
    since, chain = leases.waiting_since(records, name, now, message=bool(rank)), records[0].chain
    waiter = Waiter(name, since, now + patience, rank)
    # Whoever waits for a sequence's own lease waits for the whole run.
    resuming = chain is not None and chains.part_way(chain, run)
    lease_of: list[int] = []
    chosen, blocked, in_a_run, place = [], [], [], 0
    for lease, size in enumerate(sizes):
        slots = range(len(lease_of), len(lease_of) + size)
        lease_of += [lease] * size
        places = [0 if resuming and not slot else leases.ahead(records[slot], waiter, now, size) for slot in slots]
        free = [slot for slot, ahead in zip(slots, places, strict=True) if not ahead and records[slot].hold is None]
        if run is None and leases.mid_run(records[slots[0]], now):
            in_a_run.append(lease)
        if not free or lease in behind:
            blocked.append(lease)
        chosen += free[:1]
        place = max(place, *places)
    if not blocked and not in_a_run:
        return START, chosen
    for slot, (record, lease) in enumerate(zip(records, lease_of, strict=True)):
        if in_a_run:  # A message that waits for a sequence's run could hold that up by keeping a place elsewhere.
            wanted = lease in in_a_run
        else:  # A place on a later lease could block the very pass that this one waits for.
            wanted = lease == blocked[0] or (lease < blocked[0] and leases.is_waiting(record, name))
        records[slot] = leases.join(record, waiter, now) if wanted else leases.leave(record, name, now)
    return Answer(Verdict.WAIT, (in_a_run or blocked)[0], place, since), []
