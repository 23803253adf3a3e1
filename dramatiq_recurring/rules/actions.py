"""What operators do to a chain. One that changes nothing gives back the same object."""

from __future__ import annotations

from msgspec.structs import replace

from . import chains, changes, grid, outcomes
from .records import NO_ORDERS, ActionEntry, Backfill, Chain, OverrideOrder, Record, Run


def noted(chain: Chain, action: str, by: str, now: int, detail: str = "") -> Chain:
    number = chain.action.number + 1 if chain.action else 1
    return replace(chain, action=ActionEntry(action, now, by, detail, number, chain.passes))


def pause(chain: Chain, reason: str) -> Chain:
    backfill = chains.backfill(chain)
    if backfill is not None and backfill.while_paused:
        chain = chains.with_backfill(chain, replace(backfill, while_paused=False))
    return chain if chain.paused == reason else replace(chain, paused=reason)


def trigger(record: Record, chain: Chain, step: str | None, at: int | None, now: int) -> tuple[Chain, Run]:
    """Ask for one more run, of one step or of all. Asking again before it starts adds nothing. Gives that run too."""
    first = step or chain.spec.steps[0].actor
    run = Run(now if at is None else at, now, first, alone=step is not None, rerun=at is not None)
    held = record.hold and outcomes.held_run(chain, record.hold)
    for other in chain.triggers:
        same = other.occurrence == at if run.rerun else not other.rerun
        if same and other is not held and (other.step, other.alone, other.done) == (run.step, run.alone, ()):
            return chain, other
    return chains.unsent(replace(chain, triggers=(*chain.triggers, run)), now), run


def backfill(
    chain: Chain, planned: Chain, step: str | None, occurrences: list[int], end: int, by: str, now: int
) -> Chain:
    """`planned` is the chain as it was when its `occurrences` were listed."""
    run = Run(occurrences[0], now, step or chain.spec.steps[0].actor, alone=step is not None, rerun=True)
    order = Backfill(planned.spec.schedule, planned.phase, occurrences[0], end, len(occurrences), by, now, run)
    return chains.unsent(chains.with_backfill(chain, replace(order, while_paused=chain.paused is not None)), now)


def cancel_backfill(chain: Chain, step: str | None, now: int) -> Chain:
    """With `step`, only a backfill of that step alone."""
    order = chains.backfill(chain)
    if order is None or order.run is None or step not in (None, order.run.alone and order.run.step):
        return chain
    return chains.unsent(chains.with_backfill(chain, replace(order, run=None)), now)


def reschedule(schedule: str | None, by: str, record: Record, chain: Chain, now: int) -> Chain:
    """Override the schedule, or with None go back to the declared one."""
    orders = chain.orders or NO_ORDERS
    before = orders.override
    if schedule == (before and before.schedule) and schedule in (None, chain.spec.schedule):
        return chain
    declared = chains.declared_schedule(chain)
    phase = before.phase if before else chain.phase
    chain = chains.with_override(chain, None if schedule is None else OverrideOrder(schedule, declared, by, now, phase))
    spec = replace(chain.spec, schedule=schedule or declared)
    run, once = chain.run, grid.cadence(declared).once
    if schedule is None and once is not None and (run is None or changes.has_begun(record, chain)):
        # It was a one-off that was moved, and it has had its pass or is having it.
        return replace(chain, spec=spec, run=run and replace(run, resume_after=max(run.occurrence, once + spec.jitter)))
    return changes.edit(record, chain, spec, now, phase if schedule is None else None)
