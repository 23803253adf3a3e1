"""When a chain needs a person."""

from enum import StrEnum

from . import chains, cursors, grid
from .chain_records import Attempt, Chain, Kind
from .records import Hold, Record
from .terms import terms
from .units import MINUTE, SECOND

#: A pass is overdue once it is this late, which is longer than a revival, a handover or a worker's restart takes.
OVERDUE_AFTER = 30 * SECOND
#: Added to a derived deadline, so that a deploy, or a crash and the longest default lease, raises no alarm.
RECOVERY = 2 * MINUTE
#: A dead holder is replaced within this long of falling silent, so one that is still there is alive but stuck.
SILENT_AFTER = 5 * SECOND


class Problem(StrEnum):
    STALE = "stale"
    OVERDUE = "overdue"
    ORPHANED = "orphaned"
    PAST_WARN_DEADLINE = "past its warn deadline"
    SILENT_HOLDER = "silent holder"
    UNREADABLE = "unreadable"
    MISSING = "missing"


class Standing(StrEnum):
    """What is certain of a chain until it next needs attention. Each value starts the name of a part of the index."""

    DECLARED = "declared"
    #: A run-time chain that has something to report, or may have.
    STORED = "stored"
    #: These three are run-time chains with no problem, unless they are orphaned, which the reader tells from the fleet.
    CALM = "calm"
    PAUSED = "paused"
    ENDED = "ended"


def standing(record: Record, chain: Chain, until: int, now: int) -> Standing:
    """How the chain stands before `until`, so long as nobody writes it."""
    if not chain.spec.run_time:
        return Standing.DECLARED
    if record.hold or chain.reminder or until <= now or failing(chain):
        return Standing.STORED
    if sum(not each.closed for each in chain.cursors) > 1:
        return Standing.STORED
    if chains.stopped(chain):
        return Standing.PAUSED
    attempt = chains.scheduled(chain)
    stale = _stale_at(chain, attempt)
    if (stale is not None and stale[0] < until) or (attempt is not None and (attempt.due < until or attempt.tries)):
        return Standing.STORED
    return Standing.ENDED if attempt is None else Standing.CALM


def failing(chain: Chain) -> bool:
    """Whether any step went wrong at the latest occurrence, and hasn't gone well since."""
    return any(chain.marks.get(step.actor, chains.NO_STATE).failing for step in chain.spec.steps)


def stale_at(chain: Chain) -> tuple[int, str] | None:
    """When the chain turns stale unless a pass succeeds first, and the step that does. None if it never will."""
    return None if chains.stopped(chain) else _stale_at(chain, chains.scheduled(chain))


def _stale_at(chain: Chain, attempt: Attempt | None) -> tuple[int, str] | None:
    limits, allowance, deadlines = terms(chain), RECOVERY, []
    once = grid.cadence(chain.spec.schedule).once is not None and not cursors.of_kinds(chain, Kind.OVERRIDE)
    for step in chain.spec.steps:
        allowance += step.allowance
        mark = chain.marks.get(step.actor, chains.NO_STATE)
        owed = mark.owed
        # A one-off that has been given a new time no longer owes the occurrence at its old time.
        if (owed is None or once) and attempt is not None and step.actor not in attempt.done:
            owed = attempt.scheduled_at
        if owed is None:
            continue
        deadline = derived = max(owed, chain.since) + allowance
        if limits.stale_after is not None:
            deadline = max(mark.healthy_at or 0, chain.since, limits.starts_at) + limits.stale_after
            # `stale_after` was chosen for a declared schedule that recurs, so it may be too short for any other.
            if once or chains.override(chain):
                deadline = max(deadline, derived)
        deadlines.append((deadline, step.actor))
    return min(deadlines, default=None)


def silent(hold: Hold, now: int) -> bool:
    """Whether a holder has stopped renewing its lease, but keeps it for now."""
    return hold.silent_at > 0 and hold.silent_at + SILENT_AFTER < now < hold.expires


def overdue(record: Record, chain: Chain, now: int) -> bool:
    if record.hold is not None and chains.running(record):
        return record.hold.expires + OVERDUE_AFTER < now
    run = chains.upcoming(chain)
    if run is None:
        return False
    # A chain whose passes outlast its period is always behind, yet never idle.
    return max(run.due, chain.since, chain.last.ended if chain.last else 0) + OVERDUE_AFTER < now


def problems(record: Record, chain: Chain, now: int, *, orphaned: bool, stale: bool) -> tuple[Problem, ...]:
    hold = record.hold
    found = {
        Problem.STALE: stale,
        Problem.ORPHANED: orphaned,
        Problem.OVERDUE: overdue(record, chain, now),
        Problem.PAST_WARN_DEADLINE: hold is not None and hold.warn_at < now < hold.expires,
        Problem.SILENT_HOLDER: hold is not None and silent(hold, now),
    }
    return tuple(problem for problem, present in found.items() if present)
