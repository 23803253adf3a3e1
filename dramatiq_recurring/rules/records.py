"""What a backend stores, as JSON. Field names are part of the stored format; times are in microseconds."""

from __future__ import annotations

from enum import StrEnum
from hashlib import blake2b
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec

from .fleet_records import Fleet, Manifest, Process, Server
from .frozen import Frozen

FORMAT_VERSION = 1

CHAIN_PREFIX = "chain:"
LEASE_PREFIX = "lease:"
BACKLOG_PREFIX = "backlog:"
MANIFEST_PREFIX = "manifest:"
FLEET_KEY = "fleet"
BACKFILLS_KEY = "backfills"
CENSUS_KEY = "census"

CatchUp = Literal["once", "skip", "all"]
#: Trace id, span id and flags in hex, joined by dashes, or empty.
TraceContext = str


class Outcome(StrEnum):
    """How a pass ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    LOST = "lost"
    SKIPPED = "skipped"


class Cause(StrEnum):
    """Why a pass ran."""

    SCHEDULE = "schedule"
    TRIGGER = "trigger"
    MESSAGE = "message"
    #: Only reported. It is stored as a trigger, since the first release can't read a record with any other cause.
    BACKFILL = "backfill"


class Step(Frozen, frozen=True):
    actor: str
    #: How long the step may take before the chain counts as stale.
    allowance: int
    #: Names of its shared leases, for `status`. A worker takes the ones that its own code names.
    leases: tuple[str, ...] = ()
    #: For `status`. 0 when it is the allowance.
    warn_after: int = 0
    #: The name that a sequence's step had before.
    formerly: str = ""
    #: The positions of those of its arguments whose parameters are named like secrets, so that readers hide them.
    secrets: tuple[int, ...] = ()


class Spec(Frozen, frozen=True):
    """What a chain's owner asked for."""

    schedule: str
    steps: Annotated[tuple[Step, ...], msgspec.Meta(min_length=1)]
    #: JSON of `[args, kwargs]`, or empty.
    arguments: str = ""
    catch_up: CatchUp = "once"
    jitter: int = 0
    stale_after: int | None = None
    sequence: bool = False
    stop_on_failure: bool = False
    #: Made by `schedule()`, so the backend rather than the code owns it.
    run_time: bool = False
    #: JSON of its other options, or empty. Rules read its `Terms`; a run-time chain's also shape its passes.
    options: str = ""


class Run(Frozen, frozen=True):
    """A position in one occurrence: the step that comes next, and when."""

    occurrence: int
    due: int
    step: str
    done: tuple[str, ...] = ()
    #: Attempts at this step that have ended, and how many of them were lost.
    attempts: int = 0
    losses: int = 0
    make_up: bool = False
    #: Occurrences passed over to reach this one.
    missed: int = 0
    #: A triggered run of one step of a sequence.
    alone: bool = False
    next_in: int | None = None
    #: If set, the next occurrence is the first after this, not after its own: the schedule has changed during the run,
    #: or `next_in` has put it ahead of a backlog.
    resume_after: int | None = None
    trace: TraceContext = ""
    #: An operator asked for this past occurrence, and whether a step has failed since.
    rerun: bool = False
    failing: bool = False


class StepState(Frozen, frozen=True):
    """What one step of a chain carries from pass to pass."""

    #: JSON given to `save()`, or empty.
    state: str = ""
    #: The start of the last pass that succeeded, and the end of the last that succeeded or was skipped. Until a step
    #: that was added to a sequence has had one, the second is when it was added.
    succeeded_at: int | None = None
    healthy_at: int | None = None
    #: The first occurrence to go wrong since then.
    owed: int | None = None


class Entry(Frozen, frozen=True):
    """One pass in a chain's history."""

    step: str
    occurrence: int
    started: int
    ended: int
    outcome: Outcome
    worker: str
    attempt: int = 1
    cause: Cause = Cause.SCHEDULE
    missed: int = 0
    error: str = ""
    trace: TraceContext = ""
    #: Counts the chain's passes from 1.
    number: int = 0
    lateness: int | None = None
    #: Whether another attempt was to follow.
    again: bool = False
    backfill: bool = False
    #: Kept in history alone, not in the chain's record.
    traceback: str = ""


class ActionEntry(Frozen, frozen=True):
    """Something that an operator did, in a chain's history."""

    action: str
    at: int
    by: str
    detail: str = ""
    #: Counts the chain's actions from 1, and the passes that had ended by then.
    number: int = 0
    after: int = 0


class OverrideOrder(Frozen, frozen=True):
    """An operator's schedule, which stands in for the declared one."""

    schedule: str
    declared: str
    by: str
    at: int
    #: The chain's phase under the declared schedule. None once that has changed.
    phase: int | None = None


class Backfill(Frozen, frozen=True):
    """Past occurrences to run in order. It keeps the grid that it began on, whatever happens to the schedule."""

    schedule: str
    phase: int
    start: int
    end: int
    total: int
    by: str
    at: int
    #: None once it has finished or been cancelled.
    run: Run | None
    done: int = 0
    failed: int = 0
    #: The first few that failed.
    failures: tuple[int, ...] = ()
    #: It was asked for during the present pause, which therefore doesn't hold it up.
    while_paused: bool = False


class Orders(Frozen, frozen=True):
    """What operators have asked of a chain that lasts. rules/orders.py has where it is stored."""

    override: OverrideOrder | None = None
    backfill: Backfill | None = None


NO_ORDERS = Orders()


class Chain(Frozen, frozen=True):
    name: str
    spec: Spec
    #: When it was created, resumed or given a new schedule. Staleness never counts from earlier.
    since: int
    #: An instant on a fixed rate's grid; for cron and calendar, the jitter added to each occurrence.
    phase: int
    #: The scheduled run in progress or to come. None once a dated schedule has run out.
    run: Run | None
    #: When a reviver should next look at it. None when there is nothing to send.
    attend_at: int | None = None
    #: Successors sent for the pass to come.
    copies: int = 0
    #: If a worker has the successor but would share it: that worker's load, in thousandths of a thread.
    offered: int = 0
    triggers: tuple[Run, ...] = ()
    #: The reason, which may be empty. None when not paused.
    paused: str | None = None
    marks: dict[str, StepState] = msgspec.field(default_factory=dict)
    last: Entry | None = None
    #: The latest occurrence of the schedule to have had a pass.
    previous: int | None = None
    #: Outcomes of the latest passes, a letter each, oldest first.
    recent: str = ""
    passes: int = 0
    missed: int = 0
    #: Passes that were not a first attempt, and how many of those were a last one.
    retries: int = 0
    retried: int = 0
    #: The latest.
    action: ActionEntry | None = None
    orders: Orders | None = None
    #: JSON of the history that it had under another name, on its way to the backend. Never in the stored record.
    inherited: str = ""
    #: The name that it was renamed from.
    formerly: str = ""


class Hold(Frozen, frozen=True):
    """A claim. The same one is written to every lease that a pass takes."""

    worker: str
    #: Tells a worker its own claim when the reply to it was lost.
    ticket: int
    step: str
    occurrence: int
    started: int
    ttl: int
    expires: int
    warn_at: int
    cause: Cause = Cause.SCHEDULE
    attempt: int = 1
    #: Whether the pass is made up if it is lost.
    make_up: bool = True
    cancelled: bool = False
    progress: tuple[int, int | None] | None = None
    trace: TraceContext = ""
    run_trace: TraceContext = ""
    #: From this time a holder that is absent loses the lease. 0 when only `expires` counts.
    silent_at: int = 0
    #: The run of the server on which the holder had presence at its last renewal. Empty if it had none.
    presence: str = ""
    #: The pass's `concurrency`, for `status`.
    limit: int = 1

    @property
    def lapses(self) -> int:
        """The earliest that the lease could be taken from its holder."""
        return self.silent_at or self.expires


class Backlog(Frozen, frozen=True):
    """A holding queue that is in use. Workers that consume `queue` consume that too."""

    name: str
    queue: str
    #: When a worker last moved a message there, or had one from there in hand.
    active_at: int
    #: About how many messages are there, by the key of the lease that they wait for.
    counts: dict[str, int] = msgspec.field(default_factory=dict)


class Waiter(Frozen, frozen=True):
    name: str
    since: int
    until: int


class Tally(Frozen, frozen=True):
    """Some chains of one actor, summed up."""

    chains: int
    stale: int
    #: The earliest of their last successes.
    oldest_success: int | None


class Census(Frozen, frozen=True):
    """The run-time chains of each actor, as some worker last counted them."""

    at: int
    actors: dict[str, Tally]


class Record(Frozen, frozen=True):
    """The value under one key. Any record is a lease; a chain's own lease shares its record, to halve the writes."""

    v: int
    token: int = 0
    hold: Hold | None = None
    waiters: tuple[Waiter, ...] = ()
    chain: Chain | None = None
    fleet: Fleet | None = None
    manifest: Manifest | None = None
    server: Server | None = None
    process: Process | None = None
    backlog: Backlog | None = None
    #: Writes raise it, so of two copies the later is known.
    revision: int = 0
    #: When the chain was last paused or resumed, so that the later of two copies' pauses is known.
    paused_at: int = 0
    census: Census | None = None
    #: The run-time chains that have a backfill in progress.
    backfills: tuple[str, ...] = ()
    #: Left under a declared chain's old name, so that a worker which missed the rename doesn't take it for lost data.
    renamed_to: str = ""


#: Stands for a key with nothing under it.
BLANK = Record(FORMAT_VERSION)


def digest(value: Frozen) -> str:
    # Unlike the first release's for the same spec. Its workers then leave a spec to ours, and don't undo an override.
    return blake2b(msgspec.json.encode(value, order="deterministic"), digest_size=8, person=b"2").hexdigest()


def escape(name: str) -> str:
    """Any text as ASCII with no spaces or wildcards, so that backends need no escaping of their own."""
    return quote(name, safe=":", errors="surrogatepass")


def chain_key(name: str) -> str:
    return CHAIN_PREFIX + escape(name)


def lease_key(name: str) -> str:
    return LEASE_PREFIX + escape(name)
