"""Which of a chain's cursors has the next pass, and when its successor is sent."""

from typing import NamedTuple

from msgspec.structs import replace

from . import cursors, grid
from .chain_records import Attempt, Cause, Chain, Cursor, Reminder, StepState
from .kinds import KINDS, OVERRIDES, Paused
from .records import Record
from .terms import terms
from .units import MINUTE, NEVER, SECOND

NO_STATE = StepState()


class Pace(NamedTuple):
    """How a worker sends successors."""

    #: A successor that is due later than this from now isn't sent yet, and rests in the backend.
    horizon: int
    #: A successor that is this late is sent again. Each further copy waits three times as long, up to `longest_wait`.
    grace: int
    longest_wait: int


#: Overdue work goes straight to the reviver's own threads, so copies cost nothing and needn't back off far.
DIRECT = Pace(MINUTE, 2 * SECOND, 6 * SECOND)
#: When a process has too many successors to send, they rest in the backend until nearly due, for all revivers to share.
CROWDED = DIRECT._replace(horizon=10 * SECOND)
#: Without the hand-off, Dramatiq's two polling loops can take 2 s, and copies would pile up behind a busy queue.
BROKERED = Pace(MINUTE, 4 * SECOND, 5 * MINUTE)


def scheduled(chain: Chain) -> Attempt | None:
    """The schedule's next pass, paused or not. A run that has begun is finished first."""
    for cursor in chain.cursors:
        if cursor.attempt is not None and KINDS[cursor.kind].cause is Cause.SCHEDULE:
            return cursor.attempt
    return cursors.coming(chain, terms(chain))


def requested(chain: Chain) -> list[tuple[Cursor, Attempt]]:
    """The next pass of each of the operators' requests that may run."""
    limits = terms(chain)
    ours = [each for each in chain.cursors if KINDS[each.kind].cause is not Cause.SCHEDULE and may_run(chain, each)]
    return [(each, attempt) for each in ours if (attempt := each.attempt or cursors.pending(chain, each, limits))]


def declared_zone(chain: Chain) -> str:
    """The zone of its declared schedule, or else its `timezone` option. Empty if it has neither."""
    return grid.zone(chain.spec.schedule) or terms(chain).timezone


def may_run(chain: Chain, cursor: Cursor) -> bool:
    pause, under_pause = chain.intent.pause, KINDS[cursor.kind].paused
    free = pause.text is None or under_pause is Paused.RUNS or (under_pause is Paused.OWN and cursor.id > pause.at)
    return free and terms(chain).enabled


def upcoming(chain: Chain) -> Attempt | None:
    """The chain's next pass. A sequence's run that has begun goes first, and then cursors go by rank and due time."""
    if chain.reminder is not None:
        return chain.reminder.attempt
    attempt = scheduled(chain)
    cursor = attempt and cursors.find(chain, attempt.cursor)
    ready = [(cursor, attempt)] if attempt and cursor and may_run(chain, cursor) else []
    if len(chain.cursors) > 1:
        ready += requested(chain)
        ready.sort(key=lambda pair: (not part_way(chain, pair[1]), KINDS[pair[0].kind].rank, pair[1].due))
    return ready[0][1] if ready else None


def part_way(chain: Chain, attempt: Attempt | None) -> bool:
    """Whether this is a sequence's run that has begun."""
    return chain.spec.sequence and attempt is not None and bool(attempt.done or attempt.tries)


def stopped(chain: Chain) -> bool:
    """Whether its schedule is paused or switched off."""
    return chain.intent.pause.text is not None or not terms(chain).enabled


def override(chain: Chain) -> Cursor | None:
    """The cursor of the operator's schedule, until that has been ended or has run out."""
    for cursor in cursors.of_kinds(chain, *OVERRIDES):
        if cursor.attempt or cursors.pending(chain, cursor, replace(terms(chain), ends_at=NEVER)):
            return cursor
    return None


def schedule(chain: Chain) -> str:
    """The schedule in force."""
    cursor = override(chain) if len(chain.cursors) > 1 else None
    return cursor.schedule if cursor else chain.spec.schedule


def held(record: Record) -> int:
    """The id of the cursor whose pass is running, or 0."""
    return record.hold.cursor if record.hold else 0


def running(record: Record) -> bool:
    """Whether a pass of the chain itself holds its lease, rather than a message that someone sent."""
    return record.hold is not None and record.hold.cause is not Cause.MESSAGE


def owe(chain: Chain, step: str, occurrence: int) -> Chain:
    """The step lacks a success for this occurrence, and turns stale unless it gets one."""
    mark = chain.marks.get(step, NO_STATE)
    return replace(chain, marks={**chain.marks, step: replace(mark, owed=mark.owed or occurrence)})


def removal_at(chain: Chain) -> int | None:
    """When a run-time one-off that has had its pass is to be deleted. One that went wrong stays, to be seen."""
    spec = chain.spec
    if not spec.run_time or (once := grid.cadence(spec.schedule).once) is None or scheduled(chain) or upcoming(chain):
        return None
    mark = chain.marks.get(spec.steps[0].actor, NO_STATE)
    if mark.healthy_at is None or mark.owed is not None:
        return None
    # It stays until its time is too old to schedule, or repeating the call that made it would run it again.
    return max(mark.healthy_at, once) + cursors.ONE_OFF_GRACE + SECOND


def remind(chain: Chain, at: int, offered: int = 0) -> Chain:
    """Have a reviver look at the chain at this time, and send its successor afresh."""
    attempt = upcoming(chain)
    return replace(chain, reminder=attempt and Reminder(attempt, at, 0, offered))


def dispatch(chain: Chain, now: int, pace: Pace) -> tuple[Chain, Attempt | None]:
    """Decide whether to send a successor now. Gives the pass to send it for, if so."""
    attempt, copies = upcoming(chain), chain.reminder.copies if chain.reminder else 0
    if attempt is None or attempt.due - now > DIRECT.horizon:
        return replace(chain, reminder=None), None
    if attempt.due - now > pace.horizon:
        return replace(chain, reminder=Reminder(attempt, attempt.due - pace.horizon)), None
    wait = min(pace.grace * 3 ** min(copies, 10), pace.longest_wait) if copies else pace.grace
    return replace(chain, reminder=Reminder(attempt, max(attempt.due, now) + wait, copies + 1)), attempt


def attention(record: Record) -> tuple[int, str] | None:
    """When a reviver must next look at a record, and the actor that it must be able to run."""
    chain, hold = record.chain, record.hold
    if chain is None:
        return None
    steps = chain.spec.steps
    if hold is not None and running(record):
        cursor = cursors.find(chain, hold.cursor) if len(steps) > 1 else None
        step = cursor.attempt.step if cursor and cursor.attempt else ""
        # The actor must be a step that still exists, since no worker looks for one that a deploy has removed.
        return hold.lapses, step if step and any(each.actor == step for each in steps) else steps[0].actor
    if (attempt := upcoming(chain)) is not None:
        return chain.reminder.at if chain.reminder else attempt.due - DIRECT.horizon, attempt.step
    return None if (at := removal_at(chain)) is None else (at, steps[0].actor)
