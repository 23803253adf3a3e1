"""Taking a lease from a holder that has gone, which a claim and the reviver both do."""

from ... import telemetry
from ...backends.base import TIMEOUT
from ...backends.store import MISSING
from ...rules import fleet, leases, outcomes
from ...rules.records import Record
from ...rules.units import SECOND
from ..context import Context
from ..loops import logger

#: An outage that this process saw may have kept holders away too. They get two calls' time to renew, or to record.
_AFTER_OUTAGE = int(2 * TIMEOUT * SECOND)


def free_if_forfeit(context: Context, record: Record, now: int) -> Record:
    """Gives the same object unless the lease is now free."""
    hold, store = record.hold, context.store
    if hold is None or now < hold.lapses:
        return record
    if hold.worker == context.worker:
        return record if hold.ticket in context.running else outcomes.withdraw(record, now)
    # A hold that has been rolled back looks long overdue, though its pass may be running.
    if unsettled(context) or now < store.emptied_at + hold.ttl:
        return record
    return outcomes.lose(record, hold, now) if leases.forfeit(hold, now, store.absent) else record


def in_doubt_for(token: int, term: leases.Term, emptied_at: int, now: int) -> int:
    """How much longer a holder must allow for a takeover that a rollback has undone to be put back.

    Nobody starts a pass or gives this one up for lost in that time.
    """
    if emptied_at < token + term.length or now < emptied_at:
        return 0
    return max(emptied_at + min(_AFTER_OUTAGE, term.length // 2) - now, 0)


def unsettled(context: Context) -> bool:
    """Whether an outage may have only just ended. A process that is new can't know that none has."""
    new = context.started_at is not None and context.clock.monotonic() - context.started_at < _AFTER_OUTAGE
    return new or context.outage.within(_AFTER_OUTAGE)


def must_wait(context: Context) -> bool:
    """Whether this process may write no chain or lease yet.

    Workers of the previous release couldn't read it. And if a backend that this process has never known has just come
    up empty, the workers that did know it need time to put back what it held.
    """
    store = context.store
    if store.fleet is MISSING:
        return not store.emptied_at and context.outage.within(_AFTER_OUTAGE)
    return fleet.previous_release_runs(store.fleet.record, context.clock.now())


def has_news(before: Record, after: Record) -> bool:
    old, new = before.chain, after.chain
    return old is not None and new is not None and (new.passes > old.passes or new.missed > old.missed)


def report(context: Context, before: Record, after: Record) -> None:
    """Tell of a lost pass or missed occurrences that this worker has just recorded. It may call an exporter."""
    old, new = before.chain, after.chain
    assert old is not None and new is not None
    if before.hold is not None and new.last is not None and new.passes > old.passes:
        logger.warning("A pass of %r was lost: %s.", new.name, new.last.error)
        telemetry.lost(new, before.hold, before.token, old.last)
        telemetry.written(context.broker, old, new)
    if new.missed > old.missed:
        telemetry.missed(new, new.missed - old.missed)
