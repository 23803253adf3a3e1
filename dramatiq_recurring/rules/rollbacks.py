"""How to tell the later of two copies of a record, and what to put back when a backend has gone back in time.

Progress is taken from the copy that has come further, which tokens tell, and then `revision`. Each part of the intent
is taken from the copy where it is later, since an operator may have given an order on a copy that was rolled back.
"""

from msgspec.structs import replace

from . import chains, changes, cursors
from .chain_records import Cause, Chain, Intent, Outcome
from .fleet_records import Directory
from .kinds import KINDS
from .records import FORMAT_VERSION, Record
from .units import MINUTE

#: Workers put back their copies within this long of a rollback. It is the longest default lease.
SETTLING = 2 * MINUTE
#: An ordinary write raises a revision by at least this, so that it outranks many writes made while settling, of 1 each.
_STEP = 100
#: Stands for state that a copy had no room for. It is not JSON, so no pass can have saved it.
_FORGOTTEN = "?"


def stamp(old: Record, restored: Record, new: Record, now: int, emptied_at: int) -> Record:
    """`new` as it is written over `old`. It was decided on `restored`, which is `old` or a copy that is put back."""
    revision = old.revision if old.revision > new.revision else new.revision
    if not emptied_at or now >= emptied_at + SETTLING:
        revision = max(revision + _STEP, now)
    elif _adds_to(restored, new):
        # What is written on a copy that was rolled back must not pass for later than the true one.
        revision += 1
    before, chain = old.chain, new.chain
    if before is not None and chain is not None and chain.since != before.since and chain.reminder is None:
        # A new or changed chain needs attention at once, so that some worker has a copy to put back after a rollback.
        chain = chains.remind(chain, now)
    return replace(new, v=FORMAT_VERSION, chain=chain, revision=revision)


def _adds_to(old: Record, new: Record) -> bool:
    """Whether a write does more than put a copy back or send its successor, neither of which makes a copy later."""
    if old.chain is None or new.chain is None:
        return True
    return old != replace(new, chain=replace(new.chain, reminder=old.chain.reminder))


def rank(record: Record) -> tuple[int, bool]:
    """Orders two copies of a record by how far the chain had come."""
    return record.token, record.hold is None


def later(one: Record, other: Record) -> bool:
    """Whether `one` is provably the later copy. Early records have no revision, which proves nothing."""
    # A hold that was rolled back looks overdue, and may have been given up for lost while its pass goes on.
    doubtful = one.token == other.token and one.revision and other.revision and (_lost(one) or _lost(other))
    if doubtful or rank(one) == rank(other):
        return one.revision > other.revision > 0
    return rank(one) > rank(other)


def _lost(record: Record) -> bool:
    last = record.chain.last if record.chain else None
    return record.hold is None and last is not None and last.outcome is Outcome.LOST


def restore(stored: Record, known: Record, now: int, *, declared: bool) -> Record:
    """`stored`, with what it lacks of the copy that was `known` before a rollback. The same object if it lacks none.

    Only a chain that the process has `declared` is created again. Any other may have been removed on purpose.
    """
    chain, ours = stored.chain, known.chain
    if known.directory is not None:
        return _with_aliases(stored, known, known.directory)
    if ours is None:
        # A lease that was freed lately is put back too, or a process that last saw it held would bring back that hold.
        held_until = known.hold.expires if known.hold else max(known.revision, known.token) + SETTLING
        in_use = stored.hold is not None or held_until > now
        return _revived(known, now) if chain is None and in_use and later(known, stored) else stored
    if chain is None:
        return _revived(replace(known, chain=_with_state(ours, None)), now) if declared else stored
    if not declared and chain.created > _seen_at(known, ours) and not (stored.token and later(known, stored)):
        # It may have been removed and made anew since this copy was seen.
        return stored
    if later(known, stored):
        record = replace(known, chain=_with_state(ours, chain))
        return _revived(_merged(record, _with_requests(record, chain), chain.intent, now), now)
    merged = _merged(stored, _with_requests(stored, ours), ours.intent, now)
    return stored if merged.chain is chain else _revived(merged, now)


def without_state(record: Record) -> Record:
    """A copy that is small enough to keep. Putting it back leaves the state that is stored."""
    chain = record.chain
    if chain is None:
        return record
    marks = {step: replace(mark, state=_FORGOTTEN) for step, mark in chain.marks.items()}
    return replace(record, chain=replace(chain, marks=marks))


def _with_state(chain: Chain, stored: Chain | None) -> Chain:
    theirs = stored.marks if stored else {}
    marks = {
        step: replace(mark, state=theirs.get(step, chains.NO_STATE).state) if mark.state == _FORGOTTEN else mark
        for step, mark in chain.marks.items()
    }
    return replace(chain, marks=marks)


def _merged(record: Record, chain: Chain, other: Intent, now: int) -> Record:
    """The record with this chain in it, and with whatever is later in the other copy's intent."""
    own = chain.intent
    intent = replace(
        other if other.declared_at > own.declared_at else own,
        inherited=own.inherited,
        override=other.override if other.override.at > own.override.at else own.override,
        pause=other.pause if other.pause.at > own.pause.at else own.pause,
    )
    if intent != own:
        # The intent is applied as of when it was given, since a pause or an override governs from then.
        asked_at = min(max(intent.declared_at, intent.override.at, intent.pause.at), now)
        chain = changes.intend(chain, intent, chains.held(record), asked_at)
    return replace(record, chain=chain)


def _seen_at(record: Record, chain: Chain) -> int:
    """A time at which this copy was current. It can know of no request that was made later."""
    return max(record.revision, record.token, chain.since, chain.last_gone)


def _with_requests(record: Record, other: Chain) -> Chain:
    """The record's chain, with the requests that were made or cancelled after a rollback, on the `other` copy."""
    chain = record.chain
    assert chain is not None
    seen_at = _seen_at(record, chain)
    for cursor in other.cursors:
        if KINDS[cursor.kind].cause is Cause.SCHEDULE:
            continue
        if (ours := cursors.find(chain, cursor.id)) is None and cursor.id > seen_at:
            chain = cursors.put(chain, cursor)
        elif ours is not None and cursor.closed and not ours.closed:
            chain = cursors.close(chain, ours, chains.held(record))
    return chain


def _with_aliases(stored: Record, known: Record, ours: Directory) -> Record:
    """Merge two copies of the directory. If an alias were lost, its chain would be made anew under the new name."""
    theirs = stored.directory or Directory()
    under, over = (theirs, ours) if later(known, stored) else (ours, theirs)
    merged = Directory(under.actors | over.actors, under.chains | over.chains, under.listings | over.listings)
    return stored if merged == theirs else replace(stored, directory=merged, revision=known.revision)


def _revived(record: Record, now: int) -> Record:
    """Give the record's holder a whole lease to find the backend again, and have its successor sent afresh."""
    if hold := record.hold:
        until = now + hold.ttl
        hold = replace(hold, expires=max(hold.expires, until), silent_at=hold.silent_at and max(hold.silent_at, until))
    return replace(record, hold=hold, chain=record.chain and chains.remind(record.chain, now))
