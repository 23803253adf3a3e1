"""How each kind of cursor behaves. A new way of being due is a new row here."""

from enum import Enum, IntEnum, auto
from typing import NamedTuple

from .chain_records import Cause, Kind


class Paused(Enum):
    """What a pause does to a cursor's passes."""

    HELD = auto()
    RUNS = auto()
    #: They are held, unless they were asked for during that very pause.
    OWN = auto()


class Rest(IntEnum):
    """How much of a run that has begun goes on once its cursor is closed. A pass that is running always finishes."""

    NOTHING = 0
    STEPS = 1
    STEPS_AND_RETRIES = 2


class Behaviour(NamedTuple):
    #: The passes of `Cause.SCHEDULE` keep to the chain's bounds and `catch_up`, and it is stale without them.
    cause: Cause
    #: A lower rank goes first. Within a rank, whichever is due first does.
    rank: int
    #: Whether the app's retry policy applies. A lost pass is made up either way.
    retried: bool
    paused: Paused
    #: Whether a pass counts for the chain's health, and may ask for the next. If not, it is for a past occurrence, and
    #: counts only if no later one has had a pass.
    current: bool
    rest: Rest
    #: Cursors of these kinds wait while this one has an occurrence to come, and skip to each one that it runs.
    stands_in_for: tuple[Kind, ...] = ()


#: The kinds of a declared schedule, and of an override. In each pair the first recurs.
DECLARED, OVERRIDES = (Kind.SCHEDULE, Kind.ONE_OFF), (Kind.OVERRIDE, Kind.MOVED)
RECURRING, ONE_OFFS = (Kind.SCHEDULE, Kind.OVERRIDE), (Kind.ONE_OFF, Kind.MOVED)

KINDS = {
    Kind.SCHEDULE: Behaviour(Cause.SCHEDULE, 1, True, Paused.HELD, True, Rest.STEPS_AND_RETRIES),
    Kind.ONE_OFF: Behaviour(Cause.SCHEDULE, 1, True, Paused.HELD, True, Rest.STEPS),
    Kind.OVERRIDE: Behaviour(Cause.SCHEDULE, 1, True, Paused.HELD, True, Rest.STEPS_AND_RETRIES, DECLARED),
    Kind.MOVED: Behaviour(Cause.SCHEDULE, 1, True, Paused.HELD, True, Rest.STEPS, DECLARED),
    Kind.NEXT: Behaviour(Cause.SCHEDULE, 1, True, Paused.HELD, True, Rest.STEPS_AND_RETRIES, RECURRING),
    Kind.TRIGGER: Behaviour(Cause.TRIGGER, 0, False, Paused.RUNS, True, Rest.NOTHING),
    Kind.RERUN: Behaviour(Cause.TRIGGER, 0, False, Paused.RUNS, False, Rest.NOTHING),
    Kind.BACKFILL: Behaviour(Cause.BACKFILL, 1, False, Paused.OWN, False, Rest.NOTHING),
}
