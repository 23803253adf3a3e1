"""What operators do to a chain. One that changes nothing gives back the same object."""

from msgspec.structs import replace

from . import chains, changes, cursors, grid
from .chain_records import ActionEntry, Chain, Cursor, Kind, Order
from .kinds import OVERRIDES
from .records import BLANK, Record
from .terms import terms


def noted(chain: Chain, action: str, by: str, now: int, detail: str = "") -> Chain:
    number = chain.action.number + 1 if chain.action else 1
    return replace(chain, action=ActionEntry(action, now, by, detail, number, chain.passes))


def pause(reason: str | None, record: Record, chain: Chain, now: int) -> Chain:
    """With None, resume. Pausing again holds up a backfill that was asked for during the pause."""
    order = chain.intent.pause
    running_on = any(cursor.id > order.at for cursor in cursors.of_kinds(chain, Kind.BACKFILL))
    if order.text == reason and (reason is None or not running_on):
        return chain
    intent = replace(chain.intent, pause=Order(reason, cursors.fresh_id(chain, now)))
    return changes.intend(chain, intent, chains.held(record), now)


def reschedule(schedule: str | None, by: str, record: Record, chain: Chain, now: int) -> Chain:
    """Override the schedule, or with None go back to the declared one."""
    if schedule == (cursor.schedule if (cursor := chains.override(chain)) else None):
        return chain
    intent = replace(chain.intent, override=Order(schedule, cursors.fresh_id(chain, now), by))
    return changes.intend(chain, intent, chains.held(record), now)


def has_future(chain: Chain, schedule: str, now: int) -> bool:
    """Whether overriding the chain's schedule with this one would leave it an occurrence to come."""
    chain = reschedule(schedule, "", BLANK, reschedule(None, "", BLANK, chain, now), now)
    attempts = [cursors.pending(chain, cursor, terms(chain)) for cursor in cursors.of_kinds(chain, *OVERRIDES)]
    once = grid.cadence(schedule).once
    return any(attempt is not None and (once is None or attempt.due >= now) for attempt in attempts)


def trigger(chain: Chain, steps: tuple[str, ...], past: tuple[int, int] | None, now: int) -> tuple[Chain, Cursor]:
    """Ask for one more run: of these steps or of all, and for now or for a `past` occurrence, given with its jitter.

    Asking again before it starts adds nothing. Gives its cursor too.
    """
    kind, (occurrence, jitter) = Kind.RERUN if past else Kind.TRIGGER, past or (now, 0)
    for other in cursors.of_kinds(chain, kind):
        if other.attempt is None and other.steps[:1] == steps[:1] and (past is None or other.anchor == occurrence):
            return chain, other
    id = cursors.fresh_id(chain, now)
    cursor = Cursor(id, kind, occurrence - 1, anchor=occurrence, jitter=jitter, due=now, steps=steps)
    return cursors.put(chain, cursor), cursor


def backfill(planned: Cursor, record: Record, chain: Chain, now: int) -> Chain:
    """Start the backfill that has been planned, unless one is in progress."""
    if cursors.of_kinds(chain, Kind.BACKFILL):
        return chain
    return cursors.put(chain, replace(planned, id=cursors.fresh_id(chain, now), due=now))


def cancel_backfill(step: str | None, record: Record, chain: Chain, now: int) -> Chain:
    """With `step`, only a backfill of that step alone."""
    for cursor in cursors.of_kinds(chain, Kind.BACKFILL):
        if step is None or cursor.steps == (step,):
            chain = cursors.close(chain, cursor, chains.held(record))
    return chain
