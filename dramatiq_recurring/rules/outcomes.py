"""What follows the end of a pass: a retry, a make-up, the next step or the next occurrence."""

from __future__ import annotations

from msgspec.structs import replace

from . import chains, grid
from .frozen import Frozen
from .records import Backfill, Cause, Chain, Entry, Hold, Outcome, Record, Run, StepState

MAKE_UP_LIMIT = 3
RECENT = 10
LETTERS = {Outcome.SUCCEEDED: "+", Outcome.FAILED: "x", Outcome.LOST: "?", Outcome.SKIPPED: "-"}


class Ending(Frozen, frozen=True):
    """What a worker reports of a pass."""

    outcome: Outcome
    started: int
    ended: int
    error: str = ""
    #: The backoff that the app's retry policy asks for. None if it asks for no retry.
    retry_in: int | None = None
    next_in: int | None = None
    #: From `history.format_traceback`.
    traceback: str = ""


def held_run(chain: Chain, hold: Hold) -> Run | None:
    """The run that a pass belongs to. None for a message, or if the chain was made anew under the pass."""
    if hold.cause is Cause.SCHEDULE:
        return chain.run if chain.run is not None and chain.run.occurrence == hold.occurrence else None
    if hold.cause is Cause.MESSAGE:
        return None
    order = chains.backfill(chain)
    runs = [run for run in (*chain.triggers[:1], order and order.run) if run and run.occurrence == hold.occurrence]
    # A trigger and a backfill may both ask for one occurrence. The pass belongs to one that was due when it began.
    return min(runs, key=lambda run: (run.step != hold.step, run.due > hold.started), default=None)


def backfill_of(chain: Chain, run: Run | None) -> Backfill | None:
    """The backfill that this run belongs to, if any."""
    order = chains.backfill(chain)
    return order if order is not None and run is not None and order.run is run else None


def settle(chain: Chain, hold: Hold, ending: Ending) -> Chain:
    """Record a pass, and move the chain on."""
    held, outcome = held_run(chain, hold), ending.outcome
    order = backfill_of(chain, held) if chain.orders else None
    run = held if held is None or ending.next_in is None or held.rerun else replace(held, next_in=ending.next_in)
    again = run and _again(chain, run, hold, ending)
    if again is not None and held is not None and run is not held:
        # Only the last attempt's `next_in` counts.
        again = replace(again, next_in=held.next_in)
    entry = Entry(
        hold.step,
        hold.occurrence,
        ending.started,
        ending.ended,
        outcome,
        hold.worker,
        hold.attempt,
        hold.cause,
        run.missed if run else 0,
        ending.error,
        hold.trace,
        chain.passes + 1,
        max(ending.started - run.due, 0) if run else None,
        again is not None,
        order is not None or (held is None and hold.cause is Cause.TRIGGER and chains.backfill(chain) is not None),
        ending.traceback,
    )
    recent = (chain.recent + LETTERS[outcome])[-RECENT:]
    if hold.attempt > 1:
        chain = replace(chain, retries=chain.retries + 1, retried=chain.retried + (again is None))
    if run is None:
        return replace(chain, last=entry, recent=recent, passes=chain.passes + 1)

    well = outcome is Outcome.SUCCEEDED or outcome is Outcome.SKIPPED
    marks, step_state = chain.marks, chain.marks.get(hold.step, chains.NO_STATE)
    # Running some old occurrence again says nothing of how up to date the chain is.
    if well and (
        not run.rerun or run.occurrence >= (chain.previous or min(chain.since, step_state.owed or chain.since))
    ):
        succeeded_at = ending.started if outcome is Outcome.SUCCEEDED else step_state.succeeded_at
        marks = {**marks, hold.step: StepState(step_state.state, succeeded_at, ending.ended)}
    elif not well and hold.cause is Cause.SCHEDULE:
        marks = chains.owe(chain, hold.step, run.occurrence)
    elif not well and run.rerun and again is None:
        run = replace(run, failing=True)

    rest = again or _onwards(chain, run, hold, ending)
    scheduled, previous = chain.run, chain.previous
    if hold.cause is Cause.SCHEDULE:
        scheduled = rest or chains.run_after(chain, run, ending.ended, run.resume_after or run.occurrence)
        previous = run.occurrence
    else:
        chain = _move_request_on(chain, order, run, rest, ending.ended)
        if rest is None:
            if run.next_in is not None and not chains.part_way(chain, scheduled):
                reached = (scheduled.resume_after or scheduled.occurrence - 1) if scheduled else ending.ended
                scheduled = chains.run_after(chain, run, ending.ended, reached)
            elif run.rerun and not run.failing and not run.alone:
                caught_up = chains.catch_up(chain, run.occurrence)
                if (owed := caught_up.run) is not None and owed.occurrence == run.occurrence:
                    # The schedule still owed this very occurrence, or a retry of it. That is now done.
                    scheduled = chains.new_run(chain.spec, grid.following(caught_up, owed, ending.ended))
                    chain, previous = caught_up, run.occurrence
    chain = replace(
        chain,
        run=scheduled,
        marks=marks,
        last=entry,
        previous=previous,
        recent=recent,
        passes=chain.passes + 1,
        copies=0,
    )
    if chain.spec.sequence or hold.step != chain.spec.steps[0].actor:
        chain = chains.realign(chain, ending.ended)
    return chain if chain.run else chains.lapse(chain, previous or ending.ended)


def _move_request_on(chain: Chain, order: Backfill | None, run: Run, rest: Run | None, now: int) -> Chain:
    """Put `rest` in the place of an operator's run: the backfill's if there is an `order`, else the first trigger."""
    if order is None:
        return replace(chain, triggers=(rest, *chain.triggers[1:]) if rest else chain.triggers[1:])
    order = replace(order, run=rest)
    return chains.with_backfill(chain, order if rest else chains.move_on(chain, order, run, now))


def lose(record: Record, hold: Hold, now: int) -> Record:
    """Free a lease that its holder has forfeited, and record its pass as lost."""
    chain = record.chain
    if chain is not None:
        ending = Ending(Outcome.LOST, hold.started, hold.lapses, f"{hold.worker} stopped renewing its lease")
        chain = chains.unsent(settle(chain, replace(hold, make_up=hold.make_up and not hold.cancelled), ending), now)
    return replace(record, hold=None, chain=chain)


def _again(chain: Chain, run: Run, hold: Hold, ending: Ending) -> Run | None:
    """Another attempt at the same step, if there is to be one."""
    lost = ending.outcome is Outcome.LOST
    if lost and hold.make_up and run.losses < MAKE_UP_LIMIT:
        due = ending.ended
    elif ending.outcome is Outcome.FAILED and ending.retry_in is not None and hold.cause is Cause.SCHEDULE:
        due = ending.ended + ending.retry_in
        following = grid.following(chain, run, ending.ended)
        if following is None and (declared := chains.after_override(chain, run.occurrence).run):
            following = declared.occurrence
        if following is not None and due >= following:
            return None
    else:
        return None
    attempts, losses = run.attempts + 1, run.losses + lost
    return replace(run, due=due, attempts=attempts, losses=losses, make_up=lost, missed=0, trace=hold.run_trace)


def _onwards(chain: Chain, run: Run, hold: Hold, ending: Ending) -> Run | None:
    """The sequence's next step, if the run goes on."""
    spec = chain.spec
    if not spec.sequence or run.alone or (spec.stop_on_failure and ending.outcome in (Outcome.FAILED, Outcome.LOST)):
        return None
    done = (*run.done, hold.step)
    step = chains.next_step(spec, done)
    if step is None:
        return None
    return Run(
        run.occurrence,
        ending.ended,
        step,
        done,
        next_in=run.next_in,
        resume_after=run.resume_after,
        trace=hold.run_trace,
        rerun=run.rerun,
        failing=run.failing,
    )
