"""What follows the end of a pass: a retry, a make-up, the next step or the end of its run."""

from msgspec.structs import replace

from . import chains, changes, cursors
from .chain_records import BADLY, WELL, Attempt, Cause, Chain, Cursor, Entry, Kind, NextPass, Outcome, StepState
from .frozen import Frozen
from .kinds import KINDS, ONE_OFFS, Rest
from .records import Hold, Record
from .terms import terms
from .units import NEVER

MAKE_UP_LIMIT = 3
RECENT = 10
LETTERS = {Outcome.SUCCEEDED: "+", Outcome.FAILED: "x", Outcome.LOST: "?", Outcome.SKIPPED: "-", Outcome.CANCELLED: "/"}


class Ending(Frozen, frozen=True):
    """What a worker reports of a pass."""

    outcome: Outcome
    started: int
    ended: int
    error: str = ""
    #: The backoff that the app's retry policy asks for. None if it asks for no retry.
    retry_in: int | None = None
    next_pass: NextPass | None = None
    #: As `history.format_traceback` gives it.
    traceback: str = ""
    #: It was lost to a graceful shutdown, which says nothing against the pass, and so uses up no make-up.
    shut_down: bool = False


def settle(chain: Chain, hold: Hold, ending: Ending) -> Chain:
    """Record a pass, and move on the cursor that its hold names. If that has gone, only history is written."""
    cursor = cursors.find(chain, hold.cursor)
    run, again = cursor.attempt if cursor else None, None
    if cursor is not None and run is not None:
        chain = _with_health(chain, cursor, run, ending)
        if KINDS[cursor.kind].cause is Cause.SCHEDULE:
            chain = cursors.count_delay_from(chain, chain.cursors, ending.ended)
            cursor = cursors.find(chain, cursor.id) or cursor
        if (again := _again(chain, cursor, run, hold, ending)) is not None:
            chain = cursors.put(chain, replace(cursor, attempt=again))
        else:
            chain = _onwards(chain, cursor, run, hold, ending)
        if chain.spec.sequence:
            chain = changes.realign(chain, 0, ending.ended)
    return _with_entry(chain, hold, ending, cursor, again is not None)


def lose(record: Record, hold: Hold, now: int) -> Record:
    """Free a lease that its holder has forfeited, and record its pass as lost."""
    ending = Ending(Outcome.LOST, hold.started, hold.lapses, f"{hold.worker} stopped renewing its lease")
    return replace(record, hold=None, chain=record.chain and settle(record.chain, hold, ending))


def withdraw(record: Record, now: int) -> Record:
    """Undo a claim whose pass never began."""
    chain = record.chain and changes.realign(cursors.take_back(record.chain, chains.held(record)), 0, now)
    return replace(record, hold=None, chain=chain)


def _with_entry(chain: Chain, hold: Hold, ending: Ending, cursor: Cursor | None, again: bool) -> Chain:
    scheduled, run = hold.cause is Cause.SCHEDULE, cursor.attempt if cursor else None
    entry = Entry(
        run.step if run else hold.step,
        hold.occurrence,
        ending.started,
        ending.ended,
        ending.outcome,
        hold.worker,
        hold.attempt,
        hold.cause,
        run.missed if run else 0,
        ending.error,
        hold.trace,
        chain.passes + 1,
        max(ending.started - run.due, 0) if run else None,
        again,
        run.jitter if run else 0,
        0 if scheduled else hold.cursor,
        cursor is not None and len(cursor.steps) == 1,
        ending.traceback,
    )
    if not scheduled:
        chain = replace(chain, requested={**chain.requested, hold.cause: chain.requested.get(hold.cause, 0) + 1})
    elif hold.attempt > 1:
        chain = replace(chain, retries=chain.retries + 1, retried=chain.retried + (not again))
    recent = (chain.recent + LETTERS[ending.outcome])[-RECENT:]
    return replace(chain, last=entry, recent=recent, passes=entry.number)


def _with_health(chain: Chain, cursor: Cursor, run: Attempt, ending: Ending) -> Chain:
    behaviour, outcome, mark = KINDS[cursor.kind], ending.outcome, chain.marks.get(run.step, chains.NO_STATE)
    if not behaviour.current:
        # Running some old occurrence again says nothing of how up to date the chain is.
        first = min(chain.created, mark.owed or NEVER) - run.jitter
        if run.occurrence < (chain.previous or first):
            return chain
        chain = replace(chain, previous=run.occurrence)
    if outcome in WELL:
        succeeded_at = ending.started if outcome is Outcome.SUCCEEDED else mark.succeeded_at
        mark = StepState(mark.state, succeeded_at, ending.ended)
    elif outcome in BADLY:
        owed = run.scheduled_at if behaviour.cause is Cause.SCHEDULE else None
        mark = replace(mark, failing=True, owed=mark.owed or owed)
    return replace(chain, marks={**chain.marks, run.step: mark})


def _again(chain: Chain, cursor: Cursor, run: Attempt, hold: Hold, ending: Ending) -> Attempt | None:
    """Another attempt at the same step, if there is to be one. Only the last attempt's `next_in` counts."""
    behaviour, outcome = KINDS[cursor.kind], ending.outcome
    if outcome not in BADLY or (cursor.closed and behaviour.rest < Rest.STEPS_AND_RETRIES):
        return None
    run = replace(run, tries=run.tries + 1, after=outcome, missed=0, trace=hold.run_trace)
    if outcome is Outcome.LOST:
        run = replace(run, due=ending.ended, losses=run.losses + (not ending.shut_down))
        return run if hold.make_up and not hold.cancelled and run.losses <= MAKE_UP_LIMIT else None
    if ending.retry_in is None or not behaviour.retried:
        return None
    # A retry that would come after the next pass is dropped, since that pass is the retry.
    asked = ending.next_pass or run.next_pass
    following = min(_time_of(asked, ending.ended) if asked else NEVER, cursors.following(chain) or NEVER)
    due = ending.ended + ending.retry_in
    return replace(run, due=due, failures=run.failures + 1) if due < following else None


def _onwards(chain: Chain, cursor: Cursor, run: Attempt, hold: Hold, ending: Ending) -> Chain:
    """The step has had its last attempt. Go on to the sequence's next, or end the run."""
    behaviour, now, well = KINDS[cursor.kind], ending.ended, ending.outcome in WELL
    asked, failed = ending.next_pass or run.next_pass, run.failed or not well
    if well and cursor.kind in ONE_OFFS:
        chain = cursors.mark_done(chain, run.occurrence, now)
    elif well and behaviour.cause is Cause.SCHEDULE:
        chain = cursors.add_to_streaks(chain, cursor, run.occurrence, now)
    elif well and not behaviour.current:
        chain = _satisfy(chain, run, now)
    done = (*run.done, run.step)
    if left := cursors.steps_of(chain, cursor, done) if chain.spec.sequence else ():
        if cursor.closed and behaviour.rest is Rest.NOTHING:
            return cursors.put(chain, replace(cursor, attempt=None))
        if well or not terms(chain).stop_on_failure:
            run = replace(run, done=done, failed=failed, next_pass=asked, trace=hold.run_trace)
            return cursors.go_on(chain, cursor, run, now)
        for step in left if behaviour.cause is Cause.SCHEDULE and ending.outcome in BADLY else ():
            chain = chains.owe(chain, step, run.scheduled_at)
    chain = cursors.end_run(chain, cursor, now, failed=failed)
    if behaviour.current:
        return _ask_next(chain, max(_time_of(asked, now), run.scheduled_at + 1), now) if asked else chain
    whole = all(step.actor in done for step in chain.spec.steps)
    return cursors.mark_done(chain, run.occurrence, now) if whole and not failed else chain


def _time_of(asked: NextPass, ended: int) -> int:
    return max(ended + asked[0], asked[1])


def _ask_next(chain: Chain, at: int, now: int) -> Chain:
    for cursor in cursors.of_kinds(chain, Kind.NEXT):
        chain = cursors.close(chain, cursor, 0)
    # If a triggered pass asked, the schedule may be waiting for a later retry. A claim at this time gives that up.
    for cursor in () if chain.spec.sequence else chain.cursors:
        if cursor.attempt and cursor.attempt.due > at and KINDS[cursor.kind].cause is Cause.SCHEDULE:
            chain = cursors.put(chain, replace(cursor, attempt=replace(cursor.attempt, due=at)))
    return cursors.put(chain, Cursor(cursors.fresh_id(chain, now), Kind.NEXT, at - 1, anchor=at))


def _satisfy(chain: Chain, rerun: Attempt, now: int) -> Chain:
    """A step has been run again, and well, so the schedule's unfinished run of that occurrence leaves it out."""
    for cursor in chain.cursors:
        run = cursor.attempt if KINDS[cursor.kind].cause is Cause.SCHEDULE else None
        if run is not None and run.occurrence == rerun.occurrence and rerun.step not in run.done:
            run = replace(run, done=(*run.done, rerun.step))
            chain = cursors.put(chain, replace(cursor, attempt=run))
            if run.step == rerun.step:
                chain = cursors.go_on(chain, cursor, run, now)
    return chain
