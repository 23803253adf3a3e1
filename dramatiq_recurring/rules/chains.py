"""What a chain runs next, when its successor is sent, and what declarations and operators do to it."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from . import grid
from .records import Cause, Chain, Record, Run, Spec, StepState
from .units import MINUTE, SECOND

#: `catch_up="all"` runs at most this many of the latest occurrences.
CATCH_UP_LIMIT = 100
_KEPT = {"skip": 0, "once": 1, "all": CATCH_UP_LIMIT}

NO_STATE = StepState()


class Pace(NamedTuple):
    """How a worker sends successors."""

    #: One that is further off than this rests in the backend.
    horizon: int
    #: One that is this late is sent again. Each further copy waits three times as long, up to `longest_wait`.
    grace: int
    longest_wait: int


#: Overdue work goes straight to the reviver's own threads, so copies cost nothing and needn't back off far.
DIRECT = Pace(MINUTE, 2 * SECOND, 6 * SECOND)
#: Dramatiq's two polling loops can take 2 s, and copies pile up behind a busy queue.
BROKERED = Pace(MINUTE, 4 * SECOND, 5 * MINUTE)


def new_run(spec: Spec, occurrence: int | None, missed: int = 0) -> Run | None:
    return None if occurrence is None else Run(occurrence, occurrence, spec.steps[0].actor, missed=missed)


def part_way(chain: Chain, run: Run | None) -> bool:
    """Whether this is a sequence's run that has begun."""
    return chain.spec.sequence and run is not None and bool(run.done or run.attempts)


def upcoming(chain: Chain) -> Run | None:
    """The run that the next pass belongs to. Triggers go first, paused or not, but never split a sequence's run."""
    run = chain.run if chain.paused is None else None
    if chain.triggers and (part_way(chain, chain.triggers[0]) or not part_way(chain, run)):
        return chain.triggers[0]
    return run


def running(record: Record) -> bool:
    """Whether a pass of the chain itself holds its lease, rather than a message that someone sent."""
    return record.hold is not None and record.hold.cause is not Cause.MESSAGE


def owe(chain: Chain, step: str, occurrence: int) -> dict[str, StepState]:
    step_state = chain.marks.get(step, NO_STATE)
    return chain.marks if step_state.owed is not None else {**chain.marks, step: replace(step_state, owed=occurrence)}


def catch_up(chain: Chain, now: int) -> Chain:
    """Pass over missed occurrences. Gives the same object if there are none."""
    run = chain.run
    if run is None or run.make_up or part_way(chain, run):
        return chain
    if run.attempts:
        overtaker = grid.following(chain, run, now)
        if overtaker is None or overtaker > now:
            return chain
        return catch_up(replace(chain, run=new_run(chain.spec, overtaker)), now)
    missed, occurrence = grid.pass_over(chain, run.occurrence, now, _KEPT[chain.spec.catch_up])
    if not missed:
        return chain
    marks = owe(chain, run.step, run.occurrence) if chain.spec.catch_up == "skip" else chain.marks
    return replace(
        chain, run=new_run(chain.spec, occurrence, run.missed + missed), missed=chain.missed + missed, marks=marks
    )


def dispatch(chain: Chain, now: int, pace: Pace) -> tuple[Chain, Run | None]:
    """Decide whether to send a successor now. Gives the run to send it for, if so."""
    run = upcoming(chain)
    if run is None:
        return replace(chain, attend_at=None, copies=0), None
    if run.due - now > pace.horizon:
        return replace(chain, attend_at=run.due - pace.horizon, copies=0), None
    wait = min(pace.grace * 3 ** min(chain.copies, 10), pace.longest_wait)
    return replace(chain, attend_at=max(run.due, now) + wait, copies=chain.copies + 1), run


def unsent(chain: Chain, now: int) -> Chain:
    """Leave it to any reviver to send the successor."""
    run = upcoming(chain)
    return replace(chain, attend_at=None if run is None else max(now, run.due - DIRECT.horizon), copies=0)


def attention(record: Record) -> tuple[int, str] | None:
    """When a reviver must next look at a record, and the actor that it must be able to run."""
    chain = record.chain
    if chain is None:
        return None
    if record.hold is not None and running(record):
        # Under a step that still exists: no worker asks after one that a deploy has removed.
        steps = chain.spec.steps
        step = record.hold.step if chain.spec.sequence and any(s.actor == record.hold.step for s in steps) else None
        return record.hold.expires, step or steps[0].actor
    run = upcoming(chain)
    return None if run is None or chain.attend_at is None else (chain.attend_at, run.step)


def next_step(spec: Spec, done: tuple[str, ...]) -> str | None:
    return next((step.actor for step in spec.steps if step.actor not in done), None)


def realign(chain: Chain, now: int) -> Chain:
    """Point each run at a step that the spec has. The step that was cut off resumes, if it still exists."""
    actors = {step.actor for step in chain.spec.steps}

    def aim(run: Run) -> Run | None:
        if run.step in actors and (run.alone or run.done or run.attempts):
            return run
        step = None if run.alone else next_step(chain.spec, run.done)
        return None if step is None else replace(run, step=step, attempts=0, losses=0, make_up=False)

    run = chain.run and (aim(chain.run) or new_run(chain.spec, grid.following(chain, chain.run, now)))
    triggers = tuple(filter(None, map(aim, chain.triggers)))
    return replace(chain, run=run, triggers=triggers, marks={a: m for a, m in chain.marks.items() if a in actors})


def adopt(record: Record, name: str, spec: Spec, now: int) -> Record:
    """Create the chain, or give it this spec. Its due time moves only if the schedule has changed."""
    chain = record.chain
    if chain is None:
        phase, first = grid.begin(name, spec, now)
        return replace(record, chain=unsent(Chain(name, spec, now, phase, new_run(spec, first)), now))
    if chain.spec == spec:
        return record
    begun = part_way(chain, chain.run) or (record.hold is not None and record.hold.cause is Cause.SCHEDULE)
    if spec.schedule != chain.spec.schedule:
        chain = _reschedule(chain, spec, now, chain.run if begun else None)
    elif spec.jitter != chain.spec.jitter:
        chain = _shift(chain, grid.jitter_offset(name, spec) - grid.jitter_offset(name, chain.spec), begun)
    chain = replace(chain, spec=spec)
    # A running pass keeps its position, and is realigned when it ends.
    return replace(record, chain=chain if running(record) else unsent(realign(chain, now), now))


def _reschedule(chain: Chain, spec: Spec, now: int, begun: Run | None) -> Chain:
    phase, first = grid.begin(chain.name, spec, now, begun.occurrence if begun else chain.previous)
    run = replace(begun, resume_after=first - 1 if first else now) if begun else new_run(spec, first)
    return replace(chain, since=now, phase=phase, run=run)


def _shift(chain: Chain, by: int, begun: bool) -> Chain:
    """Move the same occurrences. Starting afresh could repeat one or lose one."""
    run = chain.run
    if run is not None and begun:
        run = replace(run, resume_after=(run.resume_after or run.occurrence) + by)
    elif run is not None:
        run = replace(run, occurrence=run.occurrence + by, due=run.due + by)
    return replace(chain, phase=chain.phase + by, run=run)


def pause(chain: Chain, reason: str) -> Chain:
    return replace(chain, paused=reason)


def resume(chain: Chain, now: int) -> Chain:
    return chain if chain.paused is None else unsent(replace(chain, paused=None, since=now), now)


def trigger(record: Record, chain: Chain, step: str | None, now: int) -> Chain:
    """Ask for one more run, of one step or of all. Asking again before it starts adds nothing."""
    run = Run(now, now, step or chain.spec.steps[0].actor, alone=step is not None)
    started = record.hold is not None and record.hold.cause is Cause.TRIGGER
    if any((other.step, other.alone, other.done) == (run.step, run.alone, ()) for other in chain.triggers[started:]):
        return chain
    return unsent(replace(chain, triggers=(*chain.triggers, run)), now)
