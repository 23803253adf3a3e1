"""What a declaration, an edit, a new name or the end of a pause does to a chain."""

from __future__ import annotations

from msgspec.structs import replace

from . import chains, grid, renames
from .records import BLANK, Cause, Chain, Record, Spec, StepState
from .terms import terms

#: The reason for the pause of a chain that is not `enabled`.
SWITCHED_OFF = "enabled = false in the jobs file"


def resume(record: Record, chain: Chain, now: int) -> Chain:
    if chain.paused is None:
        return chain
    run = chain.run
    overdue = run is not None and run.occurrence < now and not has_begun(record, chain)
    if run and overdue and chain.spec.catch_up == "skip" and not grid.cadence(chain.spec.schedule).fixed_delay:
        missed = grid.count(chain, run.occurrence, now - 1)
        chain = chains.lapse(chains.miss(chain, run, missed, grid.not_before(chain, now, now), owed=False), now)
    return chains.unsent(replace(chain, paused=None, since=now), now)


def adopt(record: Record, name: str, spec: Spec, now: int) -> Record:
    """Create the chain, or give it this spec. An operator's override goes on standing in for its schedule."""
    chain, limits = record.chain, terms(spec.options)
    if chain is None:
        phase, first = grid.begin(name, spec, now)
        if first is not None and now - first > chains.ONE_OFF_GRACE:
            first = None
        paused = "" if limits.paused else None if limits.enabled else SWITCHED_OFF
        chain = Chain(name, spec, now, phase, chains.new_run(spec, first), paused=paused)
        return replace(record, chain=chains.unsent(chain, now), renamed_to="")
    if spec.sequence and (steps := renames.renamed_steps(chain, spec)):
        if chains.running(record):
            return record
        chain = renames.rename_steps(chain, steps)
    if (order := chains.override(chain)) is not None and order.declared != spec.schedule:
        # One that has run out has nothing to set against a new time.
        order = replace(order, declared=spec.schedule, phase=None) if chain.run else None
        chain = chains.with_override(chain, order)
    chain = edit(record, chain, replace(spec, schedule=order.schedule) if order else spec, now)
    if not limits.enabled and chain.paused is None:
        chain = replace(chain, paused=SWITCHED_OFF)
    elif limits.enabled and chain.paused == SWITCHED_OFF:
        chain = resume(record, chain, now)
    return chains.wake_backfill(record if chain is record.chain else replace(record, chain=chain), now)


def rename(chain: Chain, name: str) -> Chain:
    """For a chain with no pass running. Its jitter comes from its name, so its occurrences move."""
    by = grid.jitter_offset(name, chain.spec) - grid.jitter_offset(chain.name, chain.spec)
    return replace(_shift(chain, by, has_begun(BLANK, chain)), name=name, formerly=chain.name)


def edit(record: Record, chain: Chain, spec: Spec, now: int, phase: int | None = None) -> Chain:
    """Give a chain another spec. Its due time moves only if the schedule, its bounds or its jitter have changed.

    `phase` is that of an interval which the chain has had before.
    """
    moved = phase not in (None, chain.phase)
    if chain.spec == spec and not moved:
        return chain
    begun = has_begun(record, chain)
    if spec.jitter != chain.spec.jitter:
        chain = _shift(chain, grid.jitter_offset(chain.name, spec) - grid.jitter_offset(chain.name, chain.spec), begun)
    if moved or spec.schedule != chain.spec.schedule or _rebounded(chain, spec, now):
        chain = _reschedule(chain, spec, now, begun, phase)
    # A step that is new has had no time to succeed, so its `stale_after` counts from now.
    added = {step.actor for step in spec.steps} - {step.actor for step in chain.spec.steps} if spec.sequence else ()
    chain = replace(chain, spec=spec, marks=dict.fromkeys(sorted(added), StepState(healthy_at=now)) | chain.marks)
    # A running pass keeps its position, and is realigned when it ends.
    return chain if chains.running(record) else chains.unsent(chains.lapse(chains.realign(chain, now), now), now)


def has_begun(record: Record, chain: Chain) -> bool:
    """Whether the scheduled run has had a pass, or is having one."""
    held = record.hold is not None and record.hold.cause is Cause.SCHEDULE
    return chain.run is not None and (held or bool(chain.run.done or chain.run.attempts))


def _rebounded(chain: Chain, spec: Spec, now: int) -> bool:
    """Whether new bounds shut out the next occurrence, or may let an earlier one in."""
    old, new, run = terms(chain.spec.options), terms(spec.options), chain.run
    if (old.starts_at, old.ends_at) == (new.starts_at, new.ends_at):
        return False
    if run is None:
        return grid.cadence(spec.schedule).once is None or not (chain.previous or chain.missed)
    waiting = old.starts_at != new.starts_at and (old.starts_at or 0) > now
    return waiting or grid.bounded(spec, chain.phase, run.occurrence) != run.occurrence


def _reschedule(chain: Chain, spec: Spec, now: int, begun: bool, phase: int | None) -> Chain:
    """A run that has begun goes on, retries included. So does an overdue occurrence that both schedules have."""
    run = chain.run
    # A pass is claimed a little before its time, so one that has begun may be for an occurrence still to come.
    since, previous = (max(now, run.occurrence), run.occurrence) if run and begun else (now, chain.previous)
    phase, first = grid.begin(chain.name, spec, since, previous, phase)
    if run is None:
        return replace(chain, since=now, phase=phase, run=chains.new_run(spec, first))
    start = (run.resume_after or run.occurrence) + 1 if begun else run.occurrence
    # Jitter that was added since the last pass may have moved its occurrence to a time that is still to come.
    ran = first and previous and first < start and first - grid.jitter_offset(chain.name, spec) <= previous
    if first and ran and grid.shared(chain, spec, phase, first, first):
        first = grid.bounded(spec, phase, grid.after(spec.schedule, phase, first))
    first = grid.shared(chain, spec, phase, start, now) or first
    run = (
        replace(run, resume_after=max(first - 1, run.occurrence) if first else since)
        if begun
        else chains.new_run(spec, first)
    )
    return replace(chain, since=now, phase=phase, run=run)


def _shift(chain: Chain, by: int, begun: bool) -> Chain:
    """Move the same occurrences. Starting afresh could repeat one or lose one."""
    run = chain.run
    if run is not None and begun:
        run = replace(run, resume_after=(run.resume_after or run.occurrence) + by)
    elif run is not None:
        resume_after = run.resume_after and run.resume_after + by
        run = replace(run, occurrence=run.occurrence + by, due=run.due + by, resume_after=resume_after)
    if (order := chains.override(chain)) is not None and order.phase is not None:
        chain = chains.with_override(chain, replace(order, phase=order.phase + by))
    return replace(chain, phase=chain.phase + by, run=run)
