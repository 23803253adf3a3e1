"""How to tell the later of two copies of a record, and what to put back when a backend has gone back in time.

Tokens say how far a chain has come, and are kept by every release. Between copies that have come equally far,
`revision` decides. A pause has a time of its own, since an operator may give one on a copy that was rolled back.
"""

from __future__ import annotations

from msgspec.structs import replace

from . import chains, changes
from .records import BLANK, Chain, Outcome, Record
from .units import MINUTE

#: Workers put back their copies within this long of a rollback. It is the longest default lease.
SETTLING = 2 * MINUTE
#: An ordinary write raises a revision by more than a run of writes does while settling, even if no time has passed.
_STEP = 100
#: Stands for state that a copy had no room for. It is not JSON, so no pass can have saved it.
_FORGOTTEN = "?"


def stamp(old: Record, restored: Record, new: Record, now: int, emptied_at: int) -> Record:
    """`new` as it is written over `old`. It was decided on `restored`, which is `old` or a copy that is put back."""
    revision = old.revision if old.revision > new.revision else new.revision
    if not emptied_at or now >= emptied_at + SETTLING:
        revision = max(revision + _STEP, now)
    elif (revision or old is BLANK) and _adds_to(restored, new):
        # What is written on a copy that was rolled back must not pass for later than the true one. A revision that
        # the first release has dropped stays unknown, since a low one would pass for a rollback.
        revision += 1
    before, chain = old.chain, new.chain
    if before is None or chain is None or (before.paused == chain.paused and before.since == chain.since):
        return replace(new, revision=revision)
    if chain.attend_at is not None and chain.attend_at > now and not chain.copies:
        # Due at once, so that a worker reads it and can vouch for it.
        chain = replace(chain, attend_at=now)
    paused_at = now if before.paused != chain.paused and new.paused_at == old.paused_at else new.paused_at
    return replace(new, chain=chain, revision=revision, paused_at=paused_at)


def _adds_to(old: Record, new: Record) -> bool:
    """Putting a copy back, or sending its successor, must not make it pass for later after a second rollback."""
    if old.chain is None or new.chain is None:
        return True
    return old != replace(new, chain=replace(new.chain, attend_at=old.chain.attend_at, copies=old.chain.copies))


def rank(record: Record) -> tuple[int, bool]:
    """Orders two copies of a record by how far the chain had come."""
    return record.token, record.hold is None


def later(one: Record, other: Record) -> bool:
    """Whether `one` is provably the later copy. The first release drops revisions, so a missing one proves nothing."""
    # A hold that was rolled back looks overdue, and may have been given up for lost while its pass goes on.
    doubtful = one.token == other.token and one.revision and other.revision and (_lost(one) or _lost(other))
    if doubtful or rank(one) == rank(other):
        return one.revision > other.revision > 0
    return rank(one) > rank(other)


def _lost(record: Record) -> bool:
    last = record.chain.last if record.chain else None
    return record.hold is None and last is not None and last.outcome is Outcome.LOST


def restore(stored: Record, known: Record, now: int, *, declared: bool) -> Record:
    """`stored`, with what a process `known` from before a rollback shows to be missing. The same object if nothing is.

    Only a chain that the process has `declared` is created again. Any other may have been removed on purpose.
    """
    chain, ours = stored.chain, known.chain
    if stored.renamed_to and not later(known, stored):
        return stored
    if ours is None:
        # One that was freed lately counts, or a process that last saw it held would bring that hold back.
        held_until = known.hold.expires if known.hold else max(known.revision, known.token) + SETTLING
        in_use = stored.hold is not None or held_until > now
        return _revived(known, now) if chain is None and in_use and later(known, stored) else stored
    if chain is None:
        return _revived(replace(known, chain=_with_state(ours, None)), now) if declared else stored
    seen_at = max(known.revision, known.token, ours.since)
    if not declared and chain.since > seen_at and not (stored.token and later(known, stored)):
        # It may have been removed and made anew since this copy was seen.
        return stored
    if later(known, stored):
        record = replace(known, chain=_with_state(ours, chain))
        if stored.paused_at > seen_at:
            record = _with_pause(record, stored)
        return _revived(_with_orders_after(seen_at, record, chain, now), now)
    if known.paused_at > stored.paused_at and max(known.revision, known.paused_at) > stored.revision > 0:
        return _revived(_with_pause(stored, known), now)
    return stored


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
    # The same object, or its entry in history would be written again without its traceback.
    return replace(chain, marks=marks, last=stored.last if stored and stored.last == chain.last else chain.last)


def _with_pause(record: Record, source: Record) -> Record:
    assert record.chain is not None and source.chain is not None
    return replace(record, chain=replace(record.chain, paused=source.chain.paused), paused_at=source.paused_at)


def _with_orders_after(seen_at: int, record: Record, stored: Chain, now: int) -> Record:
    """Keep what was asked of the chain after the rollback, on the stored copy."""
    chain = record.chain
    assert chain is not None
    if (backfill := chains.backfill(stored)) is not None and backfill.at > seen_at:
        chain = chains.with_backfill(chain, backfill)
    if stored.since > seen_at and stored.spec.schedule != chain.spec.schedule:
        order, action = chains.override(stored), stored.action
        if (order and order.at > seen_at) or (action and action.at > seen_at and action.action == "end override"):
            chain = changes.edit(record, chains.with_override(chain, order), stored.spec, now, stored.phase)
        else:
            # It was only declared anew or resumed, which leaves an override standing.
            spec = replace(stored.spec, schedule=chains.declared_schedule(stored))
            chain = changes.adopt(replace(record, chain=chain), chain.name, spec, now).chain or chain
    asked = [run for run in stored.triggers if run.due > seen_at and not run.attempts and run not in chain.triggers]
    return replace(record, chain=replace(chain, triggers=(*chain.triggers, *asked)))


def _revived(record: Record, now: int) -> Record:
    """Its holder gets a whole lease to find the backend again, and its successor may have been lost."""
    if hold := record.hold:
        until = now + hold.ttl
        hold = replace(hold, expires=max(hold.expires, until), silent_at=hold.silent_at and max(hold.silent_at, until))
    return replace(record, hold=hold, chain=record.chain and chains.unsent(record.chain, now))
