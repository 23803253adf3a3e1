"""How a cursor moves: which occurrence it has next, and what starting, ending and closing it do."""

from collections.abc import Iterable

from msgspec.structs import replace

from . import grid
from .chain_records import Attempt, Cause, Chain, Cursor, Kind
from .grid import Grid
from .kinds import DECLARED, KINDS, ONE_OFFS, RECURRING, Rest
from .terms import Terms, jitter, terms
from .units import DAY, NEVER, SECOND

#: `catch_up="all"` runs at most this many of the latest occurrences.
CATCH_UP_LIMIT = 100
#: How overdue a one-off may be, and how long a run-time one is remembered after its pass.
ONE_OFF_GRACE = 7 * DAY
_FAILURES_LISTED = 10
_STREAKS_KEPT = 16


def find(chain: Chain, id: int) -> Cursor | None:
    for cursor in chain.cursors:
        if cursor.id == id:
            return cursor
    return None


def of_kinds(chain: Chain, *kinds: Kind) -> list[Cursor]:
    """The open cursors of these kinds, oldest first."""
    return [cursor for cursor in chain.cursors if cursor.kind in kinds and not cursor.closed]


def fresh_id(chain: Chain, now: int) -> int:
    """A time for a new cursor or order, which is later than that of any other, even if the clock has stepped back."""
    intent = chain.intent
    return max(now - 1, intent.pause.at, intent.override.at, chain.last_gone, *[each.id for each in chain.cursors]) + 1


def one_off(chain: Chain, id: int, kind: Kind, schedule: str, once: int) -> Cursor:
    declared = grid.cadence(chain.spec.schedule).once
    return Cursor(id, kind, once - 1, schedule, once, moves=None if declared == once else declared)


def put(chain: Chain, cursor: Cursor) -> Chain:
    """Store a new or changed cursor. A closed one goes once its run is over, unless it is the last backfill."""
    if len(chain.cursors) == 1 and chain.cursors[0].id == cursor.id:
        return replace(chain, cursors=(cursor,), reminder=None)
    cursors = ({each.id: each for each in chain.cursors} | {cursor.id: cursor}).values()
    shown = max([each.id for each in cursors if each.backfill], default=0)
    gone = {each.id for each in cursors if each.closed and not each.attempt and each.id != shown}
    kept = tuple([each for each in cursors if each.id not in gone])
    return replace(chain, cursors=kept, last_gone=max([chain.last_gone, *gone]), reminder=None)


def grid_of(cursor: Cursor, limits: Terms) -> Grid:
    if KINDS[cursor.kind].cause is Cause.SCHEDULE:
        return Grid(cursor.schedule, cursor.anchor, limits.starts_at, limits.ends_at)
    return Grid(cursor.schedule, cursor.anchor, 0, cursor.until)


def steps_of(chain: Chain, cursor: Cursor, done: tuple[str, ...] = ()) -> list[str]:
    """The steps that a run of the cursor has yet to take, in the order of today's spec."""
    actors = [step.actor for step in chain.spec.steps if step.actor not in done]
    return [actor for actor in actors if actor in cursor.steps] if cursor.steps else actors


def pending(chain: Chain, cursor: Cursor, limits: Terms) -> Attempt | None:
    """The first pass of the cursor's next run. None if it has no more."""
    if cursor.closed:
        return None
    points = grid_of(cursor, limits)
    occurrence = points.after(cursor.through)
    if KINDS[cursor.kind].cause is not Cause.SCHEDULE:
        if occurrence is None or not (steps := steps_of(chain, cursor)):
            return None
        return Attempt(cursor.id, occurrence, cursor.due, steps[0], cursor.jitter)
    while occurrence is not None and occurrence in chain.done:
        # A fixed delay has only its anchor, so the next is counted from the one that is done.
        occurrence = (replace(points, anchor=occurrence + gap) if (gap := delay(cursor)) else points).after(occurrence)
    if occurrence is None or (cursor.kind in ONE_OFFS and any(each.has(occurrence) for each in chain.streaks)):
        return None
    late = jitter(chain, limits) if cursor.schedule else 0
    return Attempt(cursor.id, occurrence, occurrence + late, chain.spec.steps[0].actor, late, chain.just_missed)


def in_force(chain: Chain, limits: Terms) -> list[Cursor]:
    """The open cursors of the schedule, but for those that another stands in for.

    So an override ends when its cursor has no occurrence left, or is closed. The declared cursor was open all along.
    """
    if len(chain.cursors) == 1:
        return list(chain.cursors)
    ours = [cursor for cursor in chain.cursors if KINDS[cursor.kind].cause is Cause.SCHEDULE and not cursor.closed]
    # An override that has reached `ends_at` still stands in, or the declared schedule would run until `ends_at`.
    endless = replace(limits, ends_at=NEVER)
    waiting = {kind for each in ours for kind in KINDS[each.kind].stands_in_for if pending(chain, each, endless)}
    return [cursor for cursor in ours if cursor.kind not in waiting]


def coming(chain: Chain, limits: Terms) -> Attempt | None:
    """The first pass of the schedule's next run, after any that has begun."""
    first = None
    for cursor in in_force(chain, limits):
        if (attempt := pending(chain, cursor, limits)) is not None and (first is None or attempt.due < first.due):
            first = attempt
    return first


def following(chain: Chain) -> int | None:
    """When the schedule's next run is due or, past `ends_at`, would have been. A run is retried until then."""
    attempt = coming(chain, replace(terms(chain), ends_at=NEVER))
    return None if attempt is None else attempt.due


def begin(chain: Chain, attempt: Attempt, now: int) -> Chain:
    """The chain as a claim leaves it: with the attempt in its cursor, which has moved past that occurrence."""
    cursor = find(chain, attempt.cursor)
    assert cursor is not None
    if cursor.attempt is not None:
        return put(chain, cursor)
    if KINDS[cursor.kind].cause is not Cause.SCHEDULE:
        return put(chain, replace(cursor, through=attempt.occurrence, attempt=attempt))
    chain = advance(chain, replace(cursor, attempt=attempt), attempt.occurrence, attempt.jitter, now)
    chain = count_delay_from(chain, chain.cursors, now)
    return replace(chain, previous=max(chain.previous, attempt.occurrence), just_missed=0)


def take_back(chain: Chain, id: int) -> Chain:
    """Undo `begin`, for a pass that never started. Its occurrence is then subject to `catch_up` again."""
    cursor = find(chain, id)
    if cursor is None or (attempt := cursor.attempt) is None or attempt.tries or attempt.done:
        return chain
    anchor = attempt.occurrence if delay(cursor) else cursor.anchor
    chain = put(chain, replace(cursor, through=attempt.occurrence - 1, anchor=anchor, attempt=None))
    return replace(chain, just_missed=chain.just_missed + attempt.missed)


def advance(chain: Chain, cursor: Cursor, through: int, late: int, now: int) -> Chain:
    """Move a cursor of the schedule on, and those that it stands in for to the same time. `late` is its jitter."""
    chain = put(chain, replace(cursor, through=through))
    if cursor.moves is not None:
        chain = add_to_streaks(chain, replace(cursor, schedule=""), cursor.moves, now)
    for other in of_kinds(chain, *kinds) if (kinds := KINDS[cursor.kind].stands_in_for) else ():
        limits = terms(chain)
        theirs = pending(chain, other, limits)
        if not (cursor.kind is Kind.NEXT and limits.catch_up == "all" and theirs and theirs.due <= cursor.id):
            # With `catch_up="all"`, occurrences that were overdue before `next_in` was called still run.
            chain = put(chain, replace(other, through=max(other.through, through + late - jitter(chain, limits))))
    return chain


def count_delay_from(chain: Chain, among: Iterable[Cursor], now: int) -> Chain:
    """Each of these cursors that has a fixed delay is next due that long after `now`."""
    for cursor in among:
        if (gap := delay(cursor)) and not cursor.closed:
            limits = terms(chain)
            anchor = max(now + gap - jitter(chain, limits), cursor.through + 1, limits.starts_at)
            chain = put(chain, replace(cursor, anchor=anchor))
    return chain


def delay(cursor: Cursor) -> int:
    """The cursor's fixed delay, or 0 if its schedule is of another kind."""
    steady = grid.cadence(cursor.schedule) if cursor.kind in RECURRING else None
    return steady.interval if steady and steady.fixed_delay else 0


def go_on(chain: Chain, cursor: Cursor, run: Attempt, now: int) -> Chain:
    """Move a run to the first step that it hasn't taken, or end it if there is none."""
    if not (steps := steps_of(chain, cursor, run.done)):
        return end_run(chain, cursor, now, failed=run.failed)
    attempt = replace(run, step=steps[0], due=now, missed=0, tries=0, failures=0, losses=0, after=None)
    return put(chain, replace(cursor, attempt=attempt))


def end_run(chain: Chain, cursor: Cursor, now: int, *, failed: bool = False) -> Chain:
    """The cursor's run is over. With no occurrence left it is closed, unless it is the declared schedule."""
    attempt, cursor = cursor.attempt, replace(cursor, attempt=None)
    if attempt is not None and (tally := cursor.backfill) is not None:
        failures = (*tally.failures, attempt.scheduled_at)[:_FAILURES_LISTED] if failed else tally.failures
        tally = replace(tally, done=tally.done + 1, failed=tally.failed + failed, failures=failures)
        # The backfill's next run is due from now, so a scheduled pass that fell due meanwhile goes before it.
        cursor = replace(cursor, backfill=tally, due=now)
    if cursor.kind not in DECLARED and pending(chain, cursor, Terms()) is None:
        cursor = replace(cursor, closed=True)
    return put(chain, cursor)


def close(chain: Chain, cursor: Cursor, held: int) -> Chain:
    """Start no more of its runs. `held` is the id of the cursor whose pass is running, or 0."""
    attempt, rest = cursor.attempt, KINDS[cursor.kind].rest
    goes_on = attempt and (cursor.id == held or rest >= (Rest.STEPS if attempt.done else Rest.STEPS_AND_RETRIES))
    return put(chain, replace(cursor, closed=True, attempt=attempt if goes_on else None))


def mark_done(chain: Chain, occurrence: int, now: int) -> Chain:
    """Keep any schedule from running this occurrence, for as long as one could."""
    oldest = _oldest_in_reach(chain, now)
    done = sorted(each for each in {*chain.done, occurrence} if each >= oldest)
    return replace(chain, done=tuple(done[-CATCH_UP_LIMIT:]), reminder=None)


def add_to_streaks(chain: Chain, cursor: Cursor, occurrence: int, now: int) -> Chain:
    """Keep any one-off from running this occurrence of the cursor, which has gone well or been moved."""
    if streaks := chain.streaks:
        last = streaks[-1]
        if occurrence == last.end - 1:  # An earlier step of the same run has added it.
            return chain
        if (longer := replace(last, end=occurrence + 1)).after(last.end - 1) == occurrence:
            return replace(chain, streaks=(*streaks[:-1], longer))
    if occurrence % SECOND:  # A one-off is always at a whole second, so none can name this occurrence.
        return chain
    oldest = _oldest_in_reach(chain, now)
    # The earliest make room, and not the first added, since a time that was moved may be yet to come.
    kept = sorted([each for each in streaks if each.end > oldest], key=lambda each: each.end)[1 - _STREAKS_KEPT :]
    # A fixed delay's anchor has moved on by now, and a wall-clock schedule has none.
    streak = Grid(cursor.schedule, cursor.anchor and occurrence, occurrence, occurrence + 1)
    return replace(chain, streaks=(*kept, streak))


def may_have_run(chain: Chain, occurrence: int) -> bool:
    """Whether a streak that had this occurrence may have been dropped to make room for later ones."""
    return len(chain.streaks) == _STREAKS_KEPT and occurrence < min(each.start for each in chain.streaks)


def _oldest_in_reach(chain: Chain, now: int) -> int:
    """No schedule can run an occurrence from before this, so the chain needn't remember those."""
    return min([now - ONE_OFF_GRACE, *(cursor.through for cursor in of_kinds(chain, *DECLARED))])
