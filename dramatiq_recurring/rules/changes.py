"""How a chain follows what is asked of it. Every change of its intent goes through `intend`."""

from msgspec.structs import replace

from . import catching_up, chains, cursors, grid, names
from .chain_records import NO_ORDER, Chain, Cursor, Intent, Kind, Order, Spec
from .fleet_records import Listing
from .kinds import DECLARED, OVERRIDES, RECURRING
from .records import Record
from .terms import jitter, terms


def declare(record: Record, name: str, identity: str, spec: Spec, now: int, inherited: str = "") -> Record:
    """Create the chain, or give it this name and spec. The same object if it has both."""
    chain, (new_name, identity) = record.chain, ("", "") if identity == name else (name, identity)
    if chain is None:
        chain = Chain(name, Intent(spec, now, inherited, name=new_name), now, now, identity=identity)
        chain = _open(chain, chain, DECLARED, spec.schedule, None, now)
        # A declared pause has no time, so that after a loss of data any operator's pause or resume wins over it.
        pause = Order("") if terms(chain).paused else NO_ORDER
        return replace(record, chain=replace(chain, intent=replace(chain.intent, pause=pause)))
    if chain.intent.name != new_name:
        chain = replace(chain, name=name, identity=identity, intent=replace(chain.intent, name=new_name))
    if chain.spec != spec:
        chain = intend(chain, replace(chain.intent, spec=spec, declared_at=now), chains.held(record), now)
    return record if chain is record.chain else replace(record, chain=chain)


def inherit(chain: Chain, listing: Listing, held: int) -> Chain:
    """Fit a run-time chain to its actor's options as of when they changed, so that every reader gets the same."""
    if chain.intent.inherited == listing.options:
        return chain
    return intend(chain, replace(chain.intent, inherited=listing.options), held, max(listing.at, chain.since))


def intend(before: Chain, intent: Intent, held: int, now: int) -> Chain:
    """Give a chain this intent, and fit its cursors to it. `held` is the cursor whose pass is running, or 0."""
    chain, old = replace(before, intent=intent, reminder=None), before.intent
    if intent.spec.steps != old.spec.steps:
        chain = realign(replace(_with_new_steps(before, intent.spec, now), intent=intent, reminder=None), held, now)
    overridden = intent.override != old.override
    # To move a one-off that has begun is to begin it afresh, without the retry that it may be waiting for.
    begun = any(cursor.attempt for cursor in cursors.of_kinds(chain, Kind.ONE_OFF))
    moved = overridden and intent.override.text is not None and begun
    if intent.spec.schedule != old.spec.schedule or moved:
        chain = _replace_cursor(before, chain, DECLARED, intent.spec.schedule, held, now)
    if overridden:
        chain = _replace_cursor(before, chain, OVERRIDES, intent.override.text, held, now)
    was, limits = terms(before), terms(chain)
    if rebounded := (was.starts_at, was.ends_at) != (limits.starts_at, limits.ends_at):
        for cursor in cursors.of_kinds(chain, *RECURRING):
            if cursors.find(before, cursor.id) is not None:
                chain = cursors.put(chain, _placed(before, chain, cursor, cursor, now))
    if rescheduled := overridden or chains.schedule(chain) != chains.schedule(before):
        for cursor in cursors.of_kinds(chain, Kind.NEXT):
            chain = cursors.close(chain, cursor, held)
    if (attempt := chains.scheduled(chain)) is not None and attempt.cursor != held:
        chain = catching_up.overtake(chain, attempt, now)
    if chains.stopped(before) and not chains.stopped(chain):
        return catching_up.resume(chain, now)
    return replace(chain, since=now) if rescheduled or rebounded else chain


def realign(chain: Chain, held: int, now: int) -> Chain:
    """Point each run at a step that the spec has. A running pass keeps its place, and this is done when it ends."""
    for cursor in chain.cursors:
        attempt = cursor.attempt
        if cursor.id == held:
            continue
        if not (steps := cursors.steps_of(chain, cursor)):
            chain = cursors.close(chain, cursor, held)
        elif attempt is not None and attempt.step not in steps:
            chain = cursors.go_on(chain, cursor, attempt, now)
    return chain


def _with_new_steps(chain: Chain, spec: Spec, now: int) -> Chain:
    old = chain.spec
    if not spec.sequence and not old.sequence:
        # A chain that passes to another actor takes its state along.
        return names.with_steps(chain, {old.steps[0].actor: spec.steps[0].actor})
    # A step that is new has had no time to succeed, so its `stale_after` counts from now.
    added = sorted({step.actor for step in spec.steps} - {step.actor for step in old.steps})
    marks = {step: replace(chain.marks.get(step, chains.NO_STATE), healthy_at=now) for step in added}
    return replace(chain, marks=chain.marks | marks)


def _replace_cursor(
    before: Chain, chain: Chain, kinds: tuple[Kind, Kind], schedule: str | None, held: int, now: int
) -> Chain:
    """Close the cursor of either of these kinds, and open one for the schedule, if there is one."""
    replaced = cursors.of_kinds(chain, *kinds)
    if schedule is not None:
        old = [*replaced, *cursors.of_kinds(before, *DECLARED)][0]
        chain = _open(before, chain, kinds, schedule, old, now)
    for cursor in replaced:
        chain = cursors.close(chain, cursor, held)
    return chain


def _open(before: Chain, chain: Chain, kinds: tuple[Kind, Kind], schedule: str, old: Cursor | None, now: int) -> Chain:
    id = cursors.fresh_id(chain, now)
    if (once := grid.cadence(schedule).once) is None:
        return cursors.put(chain, _placed(before, chain, Cursor(id, kinds[0], 0, schedule), old, now))
    cursor = cursors.one_off(chain, id, kinds[1], schedule, once)
    return cursors.put(chain, replace(cursor, through=once) if now - once > cursors.ONE_OFF_GRACE else cursor)


def _placed(before: Chain, chain: Chain, cursor: Cursor, old: Cursor | None, now: int) -> Cursor:
    """A recurring cursor as it starts now in the place of `old`, which is itself if only the bounds have changed."""
    was, limits = terms(before), terms(chain)
    _, interval, fixed_delay, anchor, _ = grid.cadence(cursor.schedule)
    reached = now - jitter(chain, limits)
    if anchor is None and interval:
        if limits.starts_at > now:
            anchor = limits.starts_at
        elif cursor is old and was.starts_at <= now:
            anchor = cursor.anchor
        elif chain.previous:
            anchor = max(now, chain.previous + interval)
        else:
            anchor = now if fixed_delay else limits.starts_at or now
    cursor = replace(cursor, anchor=anchor or 0)
    # An occurrence that is overdue is kept only if both the old cursor and the new one have it.
    if old is not None and (owed := cursors.pending(before, old, was)) is not None:
        overdue = cursors.grid_of(old, was).shared(cursors.grid_of(cursor, limits), owed.occurrence, reached)
        # A one-off may be for a time that the chain has gone past. Going on from there would repeat what came after.
        if overdue is not None and (old.kind in RECURRING or overdue > chain.previous):
            return replace(cursor, through=overdue - 1)
    if fixed_delay and cursor.anchor <= reached:
        cursor = replace(cursor, anchor=now)
    return replace(cursor, through=max(cursor.anchor - 1 if cursor.anchor >= now else reached, chain.previous))
