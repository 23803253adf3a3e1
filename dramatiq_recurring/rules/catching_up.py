"""Which occurrences are missed, when no pass could start in time."""

from msgspec.structs import replace

from . import chains, cursors, grid
from .chain_records import Attempt, Chain, Cursor, Kind, Outcome
from .kinds import ONE_OFFS
from .terms import terms
from .units import NEVER, SECOND

_KEPT = {"skip": 0, "once": 1, "all": cursors.CATCH_UP_LIMIT}


def catch_up(chain: Chain, now: int) -> Chain:
    """Pass over missed occurrences, and a retry that the next one has overtaken. The same object if there are none."""
    while not _on_time(chain, now) and (attempt := chains.scheduled(chain)) is not None and now > attempt.scheduled_at:
        cursor = cursors.find(chain, attempt.cursor)
        assert cursor is not None
        if cursor.attempt is None:
            if (last := _last_missed(chain, cursor, attempt, now)) is None:
                break
            chain = _miss(chain, cursor, attempt, last, now)
        elif (after := overtake(chain, attempt, now)) is not chain:
            chain = after
        else:
            break
    return chain


def overtake(chain: Chain, attempt: Attempt, now: int) -> Chain:
    """Drop a retry that can't come before the next occurrence. A sequence's run goes on, for its other steps' sake."""
    retry = attempt.after is Outcome.FAILED and not chain.spec.sequence
    if not retry or (cursors.following(chain) or NEVER) > max(attempt.due, now):
        return chain
    cursor = cursors.find(chain, attempt.cursor)
    assert cursor is not None
    return cursors.end_run(chain, cursor, now)


def resume(chain: Chain, now: int) -> Chain:
    """The schedule goes on after a pause. With `catch_up="skip"`, nothing that fell meanwhile runs."""
    chain, limits = replace(chain, since=now), terms(chain)
    while limits.catch_up == "skip" and (attempt := cursors.coming(chain, limits)) is not None and attempt.due < now:
        cursor = cursors.find(chain, attempt.cursor)
        assert cursor is not None
        if cursors.delay(cursor):
            break
        chain = _miss(chain, cursor, attempt, now - attempt.jitter - 1, now)
    return chain


def _on_time(chain: Chain, now: int) -> bool:
    """A quick proof that nothing has been missed: the pass is less late than its period, or any `max_lateness`."""
    if chain.reminder is None or len(chain.cursors) > 1:
        return False
    interval = grid.cadence(chain.cursors[0].schedule).interval
    return now - chain.reminder.attempt.scheduled_at < min(interval or SECOND, SECOND)


def _last_missed(chain: Chain, cursor: Cursor, attempt: Attempt, now: int) -> int | None:
    """The time up to which the cursor's occurrences are passed over. None if this one is to run."""
    limits, first, reached = terms(chain), attempt.occurrence, now - attempt.jitter
    allowed = limits.max_lateness or (cursors.ONE_OFF_GRACE if cursor.kind in ONE_OFFS else NEVER)
    if reached - first > allowed:
        return reached - allowed - 1
    if cursor.kind in ONE_OFFS and cursors.may_have_run(chain, first):
        return first
    points, keep = cursors.grid_of(cursor, limits), _KEPT[limits.catch_up]
    second = replace(points, end=NEVER).after(first)
    if second is None and cursor.kind in (Kind.NEXT, Kind.OVERRIDE) and limits.catch_up != "all":
        # The last pass that stands in for the schedule is missed once the schedule's next occurrence is due too.
        # With `catch_up="once"` that one runs in its place, so it has to be within `ends_at`.
        bounds = limits if keep else replace(limits, ends_at=NEVER)
        following = cursors.coming(cursors.begin(chain, attempt, now), bounds)
        return first if following and following.due <= now else None
    if (second or NEVER) > reached:
        return None
    last = points.latest(first, reached, keep)[0] - 1 if keep else reached
    return last if last >= first else None


def _miss(chain: Chain, cursor: Cursor, attempt: Attempt, last: int, now: int) -> Chain:
    limits, first = terms(chain), attempt.occurrence
    points = cursors.grid_of(cursor, limits)
    # An occurrence that a rerun has seen to is not missed.
    missed = points.size(first, last) - sum(points.has(each) for each in chain.done if first < each <= last)
    # A cursor with a single occurrence stands in for other cursors only up to that occurrence, not up to `last`.
    chain = cursors.advance(chain, cursor, last if points.after(first) else first, attempt.jitter, now)
    chain = cursors.count_delay_from(chain, [each for each in chain.cursors if each.anchor <= each.through], now)
    if cursor.attempt is None:
        chain = cursors.end_run(chain, cursors.find(chain, cursor.id) or cursor, now)
    chain = replace(chain, missed=chain.missed + missed, just_missed=chain.just_missed + missed)
    # Missed occurrences make the chain stale, unless a later pass replaces them, or one follows the pause they fell in.
    later = chains.scheduled(chain)
    excused = chain.previous > last or (later is not None and (later.due <= now or attempt.due < chain.since))
    return chain if excused else chains.owe(chain, attempt.step, attempt.scheduled_at)
