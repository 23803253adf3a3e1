"""What `status` and `history` report."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime, timedelta
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct

from .rules import chains, health, outcomes
from .rules.health import Problem
from .rules.records import Cause, Chain, Entry, Outcome, Record
from .rules.units import to_datetime, to_timedelta

_OUTCOMES = {letter: outcome for outcome, letter in outcomes.LETTERS.items()}


class State(StrEnum):
    """What a chain is doing."""

    SCHEDULED = "scheduled"
    RUNNING = "running"
    #: Due, but another pass holds a lease that it needs.
    WAITING = "waiting"
    RETRYING = "retrying"
    PAUSED = "paused"
    #: Its dated schedule has run out.
    ENDED = "ended"
    ORPHANED = "orphaned"
    UNREADABLE = "unreadable"


class PastPass(Struct, frozen=True, gc=False):
    actor: str
    occurrence: datetime
    started_at: datetime
    duration: timedelta
    outcome: Outcome
    error: str | None
    worker: str
    trace_id: str | None
    attempt: int
    cause: Cause
    #: Occurrences passed over just before this one.
    missed: int


class RunningPass(Struct, frozen=True, gc=False):
    actor: str
    occurrence: datetime
    started_at: datetime
    warn_at: datetime
    lease_expires_at: datetime
    worker: str
    token: int
    attempt: int
    cause: Cause
    cancelled: bool
    done: int | None
    total: int | None


class ChainStatus(Struct, frozen=True, gc=False):
    name: str
    state: State
    #: Empty when the chain is healthy.
    problems: tuple[Problem, ...]
    #: The backend's time when this was read.
    at: datetime
    schedule: str = ""
    #: Its actors in order: one, unless it is a sequence.
    steps: tuple[str, ...] = ()
    sequence: bool = False
    #: Whether `schedule()` made it, rather than a declaration.
    run_time: bool = False
    #: The pass to come or, while one is running, that pass's due time. None when paused or ended.
    next_at: datetime | None = None
    next_step: str | None = None
    #: Steps that the run in progress has finished.
    done_steps: tuple[str, ...] = ()
    running: RunningPass | None = None
    last: PastPass | None = None
    #: For a sequence, the earliest among its steps.
    last_success_at: datetime | None = None
    #: Outcomes of the latest passes, oldest first.
    recent: tuple[Outcome, ...] = ()
    passes: int = 0
    missed: int = 0
    stale_at: datetime | None = None
    #: The step that turns stale then.
    stale_step: str | None = None
    #: Why it is paused, waiting or unreadable.
    reason: str | None = None


def past_pass(entry: Entry) -> PastPass:
    return PastPass(
        entry.step,
        to_datetime(entry.occurrence),
        to_datetime(entry.started),
        to_timedelta(entry.ended - entry.started),
        entry.outcome,
        entry.error or None,
        entry.worker,
        entry.trace.partition("-")[0] or None,
        entry.attempt,
        entry.cause,
        entry.missed,
    )


def describe(record: Record, chain: Chain, now: int, *, orphaned: bool, holders: Mapping[str, str]) -> ChainStatus:
    """`holders` says who holds each shared lease that is taken."""
    spec, run, stale = chain.spec, chains.upcoming(chain), health.stale_at(chain)
    running = _running(record, now)
    state, reason = State.SCHEDULED, chain.paused
    if running is not None:
        state = State.RUNNING
    elif orphaned:
        state = State.ORPHANED
    elif run is None:
        state = State.ENDED if chain.paused is None else State.PAUSED
    elif run.due <= now and (taken := [n for s in spec.steps if s.actor == run.step for n in s.leases if n in holders]):
        state, reason = State.WAITING, f"the lease {taken[0]} is held by {holders[taken[0]]}"
    elif run.attempts:
        state = State.RETRYING
    succeeded_at = min([chain.marks.get(step.actor, chains.NO_STATE).succeeded_at or 0 for step in spec.steps])
    return ChainStatus(
        chain.name,
        state,
        health.problems(record, chain, now, orphaned=orphaned, stale=stale is not None and stale[0] < now),
        _read_at(now),
        spec.schedule,
        tuple([step.actor for step in spec.steps]),
        spec.sequence,
        spec.run_time,
        to_datetime(run.due) if run else None,
        run.step if run else None,
        run.done if run else (),
        running,
        past_pass(chain.last) if chain.last else None,
        to_datetime(succeeded_at) if succeeded_at else None,
        _recent(chain.recent),
        chain.passes,
        chain.missed,
        to_datetime(stale[0]) if stale else None,
        stale[1] if stale else None,
        reason,
    )


def unreadable(name: str, reason: str, now: int) -> ChainStatus:
    return ChainStatus(name, State.UNREADABLE, (Problem.UNREADABLE,), to_datetime(now), reason=reason)


# Most chains of one listing share these, and there may be 100,000 of them.
_read_at = lru_cache(maxsize=1)(to_datetime)


@lru_cache(maxsize=1024)
def _recent(letters: str) -> tuple[Outcome, ...]:
    return tuple([_OUTCOMES[letter] for letter in letters])


def _running(record: Record, now: int) -> RunningPass | None:
    hold = record.hold
    if hold is None or hold.expires <= now:
        return None
    times = map(to_datetime, (hold.occurrence, hold.started, hold.warn_at, hold.expires))
    occurrence, started_at, warn_at, expires_at = times
    done, total = hold.progress or (None, None)
    return RunningPass(
        hold.step,
        occurrence,
        started_at,
        warn_at,
        expires_at,
        hold.worker,
        record.token,
        hold.attempt,
        hold.cause,
        hold.cancelled,
        done,
        total,
    )
