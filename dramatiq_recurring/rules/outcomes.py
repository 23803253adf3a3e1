"""What follows the end of a pass: a retry, a make-up, the next step or the next occurrence."""

from __future__ import annotations

from msgspec.structs import replace

from . import chains, grid
from .frozen import Frozen
from .records import Cause, Chain, Entry, Hold, Outcome, Record, Run, StepState

MAKE_UP_LIMIT = 3
HISTORY_PER_STEP = 20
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


def history_slot(chain: Chain) -> int:
    """Where the latest entry goes. History is a ring, so it never grows."""
    return chain.passes % (HISTORY_PER_STEP * len(chain.spec.steps))


def held_run(chain: Chain, hold: Hold) -> Run | None:
    """The run that a pass belongs to. None for a message, or if the chain was made anew under the pass."""
    run = chain.run if hold.cause is Cause.SCHEDULE else None
    if hold.cause is Cause.TRIGGER and chain.triggers:
        run = chain.triggers[0]
    return run if run is not None and run.occurrence == hold.occurrence else None


def settle(chain: Chain, hold: Hold, ending: Ending) -> Chain:
    """Record a pass, and move the chain on."""
    run, outcome = held_run(chain, hold), ending.outcome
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
    )
    recent = (chain.recent + LETTERS[outcome])[-RECENT:]
    if run is None:
        return replace(chain, last=entry, recent=recent, passes=chain.passes + 1)

    if outcome is Outcome.SUCCEEDED or outcome is Outcome.SKIPPED:
        step_state = chain.marks.get(hold.step, chains.NO_STATE)
        succeeded_at = ending.started if outcome is Outcome.SUCCEEDED else step_state.succeeded_at
        marks = {**chain.marks, hold.step: StepState(step_state.state, succeeded_at, ending.ended)}
    else:
        marks = chains.owe(chain, hold.step, run.occurrence) if hold.cause is Cause.SCHEDULE else chain.marks

    if ending.next_in is not None:
        run = replace(run, next_in=ending.next_in)
    rest = _again(chain, run, hold, ending) or _onwards(chain, run, hold, ending)
    scheduled, triggers, previous = chain.run, chain.triggers, chain.previous
    if hold.cause is Cause.SCHEDULE:
        scheduled = rest or chains.new_run(chain.spec, grid.following(chain, run, ending.ended))
        previous = run.occurrence
    elif rest is not None:
        triggers = (rest, *triggers[1:])
    else:
        triggers = triggers[1:]
        if run.next_in is not None and not chains.part_way(chain, scheduled):
            scheduled = chains.new_run(chain.spec, ending.ended + run.next_in)
    chain = replace(
        chain,
        run=scheduled,
        triggers=triggers,
        marks=marks,
        last=entry,
        previous=previous,
        recent=recent,
        passes=chain.passes + 1,
        copies=0,
    )
    return (
        chains.realign(chain, ending.ended) if chain.spec.sequence or hold.step != chain.spec.steps[0].actor else chain
    )


def expire(record: Record, now: int) -> Record:
    """Free a lease whose holder has gone silent, and record its pass as lost. Gives the same object otherwise."""
    hold, chain = record.hold, record.chain
    if hold is None or hold.expires > now:
        return record
    if chain is not None:
        ending = Ending(Outcome.LOST, hold.started, hold.expires, f"{hold.worker} stopped renewing its lease")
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
    )
