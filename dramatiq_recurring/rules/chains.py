"""What a chain runs next, and when its successor is sent."""

from __future__ import annotations

from typing import NamedTuple

from msgspec.structs import replace

from . import grid
from .records import NO_ORDERS, Backfill, Cause, Chain, OverrideOrder, Record, Run, Spec, StepState
from .terms import terms
from .units import DAY, MINUTE, SECOND

#: `catch_up="all"` runs at most this many of the latest occurrences.
CATCH_UP_LIMIT = 100
_KEPT = {"skip": 0, "once": 1, "all": CATCH_UP_LIMIT}

#: How overdue a one-off may be, and how long a run-time one is remembered after its pass.
ONE_OFF_GRACE = 7 * DAY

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


def run_after(chain: Chain, run: Run, ended: int, reached: int) -> Run | None:
    """The scheduled run that follows this one. `reached` is the time up to which occurrences have had their pass."""
    following = new_run(chain.spec, grid.following(chain, run, ended))
    if run.next_in is None or chain.spec.catch_up != "all":
        return following
    # The pass that `next_in` asks for goes ahead of the occurrences that are still to be caught up.
    if (owed := grid.not_before(chain, reached + 1, ended)) is None or owed > ended:
        return following
    return replace(following, resume_after=reached) if following else new_run(chain.spec, owed)


def part_way(chain: Chain, run: Run | None) -> bool:
    """Whether this is a sequence's run that has begun."""
    return chain.spec.sequence and run is not None and bool(run.done or run.attempts)


def upcoming(chain: Chain) -> Run | None:
    """The run that the next pass belongs to. Nothing splits a sequence's run.

    Triggers go first, paused or not. A backfill is due whenever its last pass ended, so the schedule cuts in.
    """
    run = chain.run if chain.paused is None else None
    order = chain.orders and chain.orders.backfill
    past = order.run if order and (chain.paused is None or order.while_paused) else None
    if past is not None and (run is None or part_way(chain, past) or (past.due < run.due and not part_way(chain, run))):
        run = past
    if chain.triggers and (part_way(chain, chain.triggers[0]) or not part_way(chain, run)):
        return chain.triggers[0]
    return run


def backfill(chain: Chain) -> Backfill | None:
    return chain.orders.backfill if chain.orders else None


def backfilling(chain: Chain | None) -> bool:
    order = backfill(chain) if chain else None
    return order is not None and order.run is not None


def override(chain: Chain) -> OverrideOrder | None:
    return chain.orders.override if chain.orders else None


def declared_schedule(chain: Chain) -> str:
    order = override(chain)
    return order.declared if order else chain.spec.schedule


def with_backfill(chain: Chain, order: Backfill) -> Chain:
    return replace(chain, orders=replace(chain.orders or NO_ORDERS, backfill=order))


def with_override(chain: Chain, order: OverrideOrder | None) -> Chain:
    orders = replace(chain.orders or NO_ORDERS, override=order)
    return replace(chain, orders=None if orders == NO_ORDERS else orders)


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
    if chain.spec.options or now - run.occurrence > ONE_OFF_GRACE:
        chain = _within_terms(chain, run, now)
        if (run := chain.run) is None:
            return lapse(chain, now)
    missed, occurrence = grid.pass_over(chain, run.occurrence, now, _KEPT[chain.spec.catch_up])
    if not missed:
        return chain
    return lapse(miss(chain, run, missed, occurrence, owed=chain.spec.catch_up == "skip"), now)


def _within_terms(chain: Chain, run: Run, now: int) -> Chain:
    """Pass over what is too late to start, and what a worker that knows no bounds has scheduled outside them."""
    spec = chain.spec
    if (first := grid.bounded(spec, chain.phase, run.occurrence)) != run.occurrence:
        return replace(chain, run=new_run(spec, first))
    allowed = terms(spec.options).max_lateness
    if allowed is None and grid.cadence(spec.schedule).once is not None:
        allowed = ONE_OFF_GRACE
    if allowed is None or now - run.occurrence <= allowed:
        return chain
    missed = grid.count(chain, run.occurrence, now - allowed - 1)
    following = grid.not_before(chain, now - allowed, now)
    # Missing what fell during a pause is no fault, unless nothing follows.
    return miss(chain, run, missed, following, owed=run.occurrence >= chain.since or following is None)


def miss(chain: Chain, run: Run, missed: int, occurrence: int | None, *, owed: bool) -> Chain:
    marks = owe(chain, run.step, run.occurrence) if owed else chain.marks
    return replace(
        chain, run=new_run(chain.spec, occurrence, run.missed + missed), missed=chain.missed + missed, marks=marks
    )


def lapse(chain: Chain, since: int) -> Chain:
    """An override that has run out gives way to the declared schedule, unless it has only moved a one-off."""
    order = override(chain)
    if order is None or chain.run is not None or grid.cadence(order.declared).once is not None:
        return chain
    spec = replace(chain.spec, schedule=order.declared)
    phase, first = grid.begin(chain.name, spec, since, chain.previous, order.phase)
    return replace(with_override(chain, None), spec=spec, phase=phase, run=new_run(spec, first))


def after_override(chain: Chain, last: int) -> Chain:
    """The chain as it will be once its `last` occurrence has run. It has no run unless an override then gives way."""
    return lapse(replace(chain, run=None, previous=last), last)


def removal_at(chain: Chain) -> int | None:
    """When a run-time one-off that has had its pass is to be deleted. One that went wrong stays, to be seen."""
    spec = chain.spec
    if chain.run is not None or not spec.run_time or upcoming(chain) is not None:
        return None
    mark = chain.marks.get(spec.steps[0].actor, NO_STATE)
    if mark.healthy_at is None or mark.owed is not None:
        return None
    once = grid.cadence(declared_schedule(chain)).once
    # Not before its declared time is too old to schedule, or the same call could repeat it.
    return None if once is None else max(mark.healthy_at, once) + ONE_OFF_GRACE + SECOND


def spent(chain: Chain, now: int) -> bool:
    """Whether a reviver should delete the chain."""
    return chain.run is None and (at := removal_at(chain)) is not None and at <= now


def dispatch(chain: Chain, now: int, pace: Pace) -> tuple[Chain, Run | None]:
    """Decide whether to send a successor now. Gives the run to send it for, if so."""
    run = upcoming(chain)
    if run is None:
        return replace(chain, attend_at=None, copies=0, offered=0), None
    if run.due - now > pace.horizon:
        return replace(chain, attend_at=run.due - pace.horizon, copies=0, offered=0), None
    wait = min(pace.grace * 3 ** min(chain.copies, 10), pace.longest_wait)
    return replace(chain, attend_at=max(run.due, now) + wait, copies=chain.copies + 1, offered=0), run


def unsent(chain: Chain, now: int, offered: int = 0) -> Chain:
    """Leave it to any reviver to send the successor."""
    run = upcoming(chain)
    return replace(
        chain, attend_at=None if run is None else max(now, run.due - DIRECT.horizon), copies=0, offered=offered
    )


def attention(record: Record) -> tuple[int, str] | None:
    """When a reviver must next look at a record, and the actor that it must be able to run."""
    chain = record.chain
    if chain is None:
        return None
    if record.hold is not None and running(record):
        # Under a step that still exists: no worker asks after one that a deploy has removed.
        steps = chain.spec.steps
        step = record.hold.step if chain.spec.sequence and any(s.actor == record.hold.step for s in steps) else None
        return record.hold.lapses, step or steps[0].actor
    run = upcoming(chain)
    if run is None:
        return None if (at := removal_at(chain)) is None else (at, chain.spec.steps[0].actor)
    return None if chain.attend_at is None else (chain.attend_at, run.step)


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
    if (order := backfill(chain)) is not None and order.run is not None:
        if (past := aim(order.run)) is None and not order.run.alone:
            chain = with_backfill(chain, move_on(chain, order, order.run, now))
        elif past != order.run:
            chain = with_backfill(chain, replace(order, run=past))
    return replace(chain, run=run, triggers=triggers, marks={a: m for a, m in chain.marks.items() if a in actors})


def move_on(chain: Chain, order: Backfill, run: Run, now: int) -> Backfill:
    """A backfill, once this run of it is over."""
    done = order.done + 1
    occurrence = grid.after(order.schedule, order.phase, run.occurrence) if done < order.total else None
    step = run.step if run.alone else chain.spec.steps[0].actor
    return replace(
        order,
        run=None if occurrence is None else Run(occurrence, now, step, alone=run.alone, rerun=True),
        done=done,
        failed=order.failed + run.failing,
        failures=(*order.failures, run.occurrence)[:10] if run.failing else order.failures,
    )


def wake_backfill(record: Record, now: int) -> Record:
    """A worker of the first release sees no backfill, and may put the chain to rest until its next occurrence."""
    chain = record.chain
    if chain is None or not backfilling(chain) or running(record) or (run := upcoming(chain)) is None or run.due > now:
        return record
    resting = chain.attend_at is None or (chain.attend_at > now and not chain.copies)
    return replace(record, chain=unsent(chain, now)) if resting else record
