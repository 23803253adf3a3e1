"""What `status` and `history` report."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from .rules.chain_records import Cause, Outcome
from .rules.health import Problem


class State(StrEnum):
    """What a chain is doing."""

    SCHEDULED = "scheduled"
    RUNNING = "running"
    #: Due, but a lease that it needs isn't free.
    WAITING = "waiting"
    RETRYING = "retrying"
    PAUSED = "paused"
    #: Its dated schedule has run out.
    ENDED = "ended"
    ORPHANED = "orphaned"
    UNREADABLE = "unreadable"
    #: The app declares it, and the backend lacks it. Only the command and the dashboard list such chains.
    MISSING = "missing"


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
    traceback: str | None = None
    #: Counts the chain's passes from 1.
    number: int = 0
    #: How long after its due time it began. None for a message that someone sent.
    lateness: timedelta | None = None
    #: It went wrong, and a later pass for the same occurrence has succeeded. Only `history` and `activity` tell.
    mended: bool = False


class Action(Struct, frozen=True, gc=False):
    """Something that an operator did to a chain."""

    action: str
    at: datetime
    by: str
    detail: str | None


class Override(Struct, frozen=True, gc=False):
    """An operator's schedule, and the declared one that it stands in for."""

    schedule: str
    declared: str
    by: str
    at: datetime


class BackfillStatus(Struct, frozen=True, gc=False):
    """How far a backfill has come. The counts are of occurrences, and `done` includes `failed`."""

    state: Literal["running", "paused", "finished", "cancelled"]
    start: datetime
    end: datetime
    total: int
    done: int
    failed: int
    #: The first ten that failed.
    failures: tuple[datetime, ...]
    next: datetime | None
    by: str
    at: datetime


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
    #: Its worker has stopped renewing the lease, but is not known to be dead.
    silent: bool = False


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
    override: Override | None = None
    #: The latest, which may be over.
    backfill: BackfillStatus | None = None
    #: The schedule's own occurrence in progress or to come. None when paused or ended.
    next_occurrence: datetime | None = None
    ends_at: datetime | None = None
    #: Whether a step went wrong at the latest occurrence, and hasn't gone well since.
    failing: bool = False
    #: The reason for its pause, which may be empty. None when it isn't paused.
    paused: str | None = None


class Holder(Struct, frozen=True, gc=False):
    actor: str
    worker: str
    since: datetime
    token: int
    #: Its worker has stopped renewing the lease, but is not known to be dead.
    silent: bool


class LeaseStatus(Struct, frozen=True, gc=False):
    """A shared lease that is held or waited for, or a chain's own for which messages wait."""

    name: str
    #: How many may hold it at once, as far as its holders say.
    limit: int
    holders: tuple[Holder, ...]
    #: How many messages and chains' passes wait for it.
    waiting: int


class ChainLease(Struct, frozen=True, gc=False):
    """A shared lease that a chain's passes take."""

    name: str
    #: "ACTOR on WORKER", or None when it is free.
    holder: str | None
    waiters: int


class ChainDetail(Struct, frozen=True):
    """Everything that is known of one chain."""

    status: ChainStatus
    #: The schedule in words, and the zone that it names.
    words: str
    zone: str | None
    next_times: tuple[datetime, ...]
    #: Those that are stored, each as one would write it.
    options: dict[str, str]
    warn_after: dict[str, timedelta]
    #: JSON of `[args, kwargs]`.
    arguments: str | None
    #: For each step that has saved any, its JSON.
    state: dict[str, str]
    leases: tuple[ChainLease, ...]
    #: The last failure of the latest occurrence that has had one.
    last_error: PastPass | None
    last_action: Action | None
    #: The occurrences of triggered runs that are waiting or in progress.
    triggers: tuple[datetime, ...]
    #: The positions in `args` whose parameters are named like secrets.
    secret_args: tuple[int, ...] = ()
    #: Names from before a rename, which stay taken until `release`.
    old_names: tuple[str, ...] = ()


class Upcoming(Struct, frozen=True, gc=False):
    chain: str
    at: datetime
    cause: Cause = Cause.SCHEDULE


class Triggered(Struct, frozen=True, gc=False):
    """A run that `trigger` has asked for. Give it to `wait`."""

    chain: str
    step: str | None
    occurrence: datetime
    #: The number of the last pass to have ended before it was asked for.
    after: int
    #: Tells this run from any other.
    request: int = 0


class TriggerResult(Struct, frozen=True, gc=False):
    #: For a sequence, the worst of its steps'.
    outcome: Outcome
    #: Oldest first.
    passes: tuple[PastPass, ...]


class BackfillPlan(Struct, frozen=True, gc=False):
    chain: str
    occurrences: tuple[datetime, ...]
    passes: int


class WorkerStatus(Struct, frozen=True, gc=False):
    """One worker process."""

    #: As in `RunningPass.worker` and in history.
    name: str
    started_at: datetime
    seen_at: datetime
    #: It has missed its last announcements, so it is dead, frozen or cut off.
    silent: bool
    threads: int
    queues: tuple[str, ...]
    #: Passes that it was running when last seen.
    running: int
