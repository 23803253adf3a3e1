"""A chain as it is stored: what was asked of it, and how far it has got. All else is derived from those.

Field names are part of the stored format, and times are in microseconds. An occurrence has no jitter in it, except in
history.
"""

from enum import StrEnum
from typing import Annotated

import msgspec

from .frozen import Frozen
from .grid import Grid
from .units import NEVER

#: Trace id, span id and flags in hex, joined by dashes, or empty.
TraceContext = str
#: What a pass has asked of the next one: to come no sooner than this long after its end, and than this instant.
NextPass = tuple[int, int]


class Outcome(StrEnum):
    """How a pass ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    LOST = "lost"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"


WELL = frozenset([Outcome.SUCCEEDED, Outcome.SKIPPED])
BADLY = frozenset([Outcome.FAILED, Outcome.LOST])


class Cause(StrEnum):
    """Why a pass ran."""

    SCHEDULE = "schedule"
    TRIGGER = "trigger"
    MESSAGE = "message"
    BACKFILL = "backfill"


class Kind(StrEnum):
    """What makes a pass due. kinds.py has how each behaves."""

    #: The declared schedule, if it recurs and if it is a one-off.
    SCHEDULE = "schedule"
    ONE_OFF = "one-off"
    #: An operator's schedule, if it recurs and if it only moves one run.
    OVERRIDE = "override"
    MOVED = "moved"
    #: A pass that the one before has asked for, with `next_in` or `next_at`.
    NEXT = "next"
    TRIGGER = "trigger"
    #: A trigger for a past occurrence.
    RERUN = "rerun"
    BACKFILL = "backfill"


class Step(Frozen, frozen=True):
    """One actor of a chain, and what readers that lack the app's code need to know of it."""

    actor: str
    #: How long the step may take before the chain counts as stale.
    allowance: int
    #: Names of its shared leases. A worker takes the ones that its own code names.
    leases: tuple[str, ...] = ()
    #: How long a pass may run before it is reported. 0 means the allowance.
    warn_after: int = 0
    #: The positions of those of its arguments whose parameters are named like secrets, so that readers hide them.
    secrets: tuple[int, ...] = ()


class Spec(Frozen, frozen=True):
    """What a chain's owner has declared."""

    schedule: str
    steps: Annotated[tuple[Step, ...], msgspec.Meta(min_length=1)]
    #: JSON of `[args, kwargs]`, or empty.
    arguments: str = ""
    sequence: bool = False
    #: Made by `schedule()`, so the backend rather than the code owns it.
    run_time: bool = False
    #: JSON of its options, or empty. For a run-time chain, only those that `schedule()` was given.
    options: str = ""


class Order(Frozen, frozen=True):
    """An operator's pause or override. It stays when it is taken back, so that the later of two copies is known."""

    #: The pause's reason, which may be empty, or the override's schedule. None once it has been taken back.
    text: str | None = None
    at: int = 0
    by: str = ""


NO_ORDER = Order()


class Intent(Frozen, frozen=True):
    """What has been asked of a chain, each part as it was given."""

    spec: Spec
    declared_at: int
    #: For a run-time chain, the `Listing.options` of its actor that its cursors have been fitted to.
    inherited: str = ""
    override: Order = NO_ORDER
    pause: Order = NO_ORDER
    #: The name that it was last declared under. Empty if that is its identity.
    name: str = ""


class Attempt(Frozen, frozen=True):
    """A place in the run of one occurrence: the step whose pass comes next, and when."""

    cursor: int
    occurrence: int
    #: The pass starts no earlier than this.
    due: int
    step: str
    jitter: int = 0
    #: Occurrences that were passed over to reach this one.
    missed: int = 0
    #: The steps that have had their turn, and whether any of them went wrong.
    done: tuple[str, ...] = ()
    failed: bool = False
    #: Passes of this step that have ended, those that failed, and those that were lost other than to a shutdown.
    tries: int = 0
    failures: int = 0
    losses: int = 0
    #: How the last of those passes ended. After a failure this is a retry, and after a loss a make-up.
    after: Outcome | None = None
    next_pass: NextPass | None = None
    trace: TraceContext = ""

    @property
    def scheduled_at(self) -> int:
        return self.occurrence + self.jitter


class Backfill(Frozen, frozen=True):
    """What `status` tells of a backfill. The counts are of occurrences."""

    start: int
    end: int
    total: int
    by: str
    done: int = 0
    failed: int = 0
    #: The first few that failed.
    failures: tuple[int, ...] = ()


class Cursor(Frozen, frozen=True):
    """Some occurrences that have been asked for, and how far their passes have got."""

    #: When it was opened, made unique among the chain's cursors and orders.
    id: int
    kind: Kind
    #: Its occurrences up to this one have been started or passed over.
    through: int
    #: With no schedule, or one that has no grid, its next occurrence is `anchor`. A fixed rate passes through `anchor`.
    schedule: str = ""
    anchor: int = 0
    #: The run that has begun, if any.
    attempt: Attempt | None = None
    #: It starts no further run.
    closed: bool = False
    #: For a move, the time of the declared one-off that it takes to another time.
    moves: int | None = None
    # The fields below are for triggers, reruns and backfills. Other cursors take bounds and jitter from the terms.
    until: int = NEVER
    jitter: int = 0
    #: When its next run may start.
    due: int = 0
    #: The steps to run. Empty for all.
    steps: tuple[str, ...] = ()
    backfill: Backfill | None = None


class StepState(Frozen, frozen=True):
    """What one step of a chain carries from pass to pass."""

    #: JSON given to `save()`, or empty.
    state: str = ""
    #: The start of the last pass that succeeded, and the end of the last that succeeded or was skipped. Until a step
    #: that was added to a sequence has had one, the second is when it was added.
    succeeded_at: int | None = None
    healthy_at: int | None = None
    #: The first occurrence to go wrong since `healthy_at`, with its jitter.
    owed: int | None = None
    #: Whether its last pass for the latest occurrence failed or was lost. One that was cancelled doesn't count.
    failing: bool = False


class Reminder(Frozen, frozen=True):
    """A chain's next pass, and when a reviver should look at it. Any change of a cursor or of the intent drops it."""

    attempt: Attempt
    at: int
    #: Successors sent for that pass.
    copies: int = 0
    #: If a worker has the successor but would share it: that worker's load, in thousandths of a thread.
    offered: int = 0


class Entry(Frozen, frozen=True):
    """One pass in a chain's history."""

    step: str
    #: The occurrence with its jitter added. The field `jitter` has that part alone.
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
    jitter: int = 0
    #: The id of its cursor, if an operator asked for it.
    request: int = 0
    #: Whether it was asked for as one step, rather than as part of a run.
    alone: bool = False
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


class Chain(Frozen, frozen=True):
    name: str
    intent: Intent
    created: int
    #: When it was created, resumed or given a new schedule. Staleness never counts from earlier.
    since: int
    cursors: tuple[Cursor, ...] = ()
    #: The highest id of a cursor that has gone, so that no other takes it.
    last_gone: int = 0
    #: Each step's state, by actor. A step that a deploy removes keeps its entry, in case that deploy is rolled back.
    marks: dict[str, StepState] = msgspec.field(default_factory=dict)
    #: The latest occurrence to have had a pass.
    previous: int = 0
    #: Recent occurrences that have gone well as a one-off or a rerun, and that no schedule may therefore run again.
    done: tuple[int, ...] = ()
    #: The latest unbroken stretches of occurrences that have gone well under any recurring schedule or `next_in`,
    #: and the times that one-offs were moved from. Only a one-off heeds them, since a recurring schedule never goes
    #: back before `previous`.
    streaks: tuple[Grid, ...] = ()
    reminder: Reminder | None = None
    last: Entry | None = None
    action: ActionEntry | None = None
    #: Outcomes of the latest passes, a letter each, oldest first.
    recent: str = ""
    passes: int = 0
    #: Occurrences that have been passed over: in all, and since the schedule's last pass.
    missed: int = 0
    just_missed: int = 0
    #: The schedule's passes that were not a first attempt, and how many of those were a last one.
    retries: int = 0
    retried: int = 0
    #: Passes that were not the schedule's, by cause.
    requested: dict[Cause, int] = msgspec.field(default_factory=dict)
    #: Set only in memory, when a process calls the chain by another name than the one that it is stored under.
    identity: str = ""

    @property
    def id(self) -> str:
        """What the chain is stored under, and its jitter comes from. No rename changes it."""
        return self.identity or self.name

    @property
    def spec(self) -> Spec:
        return self.intent.spec
