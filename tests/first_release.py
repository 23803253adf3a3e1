"""The first release's chain records, field for field, so that a test can rewrite them as its workers would."""

from typing import Literal

import msgspec

from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.backends.store import partition

Cause = Literal["schedule", "trigger", "message"]


class Stored(msgspec.Struct, omit_defaults=True):
    pass


class Step(Stored):
    actor: str
    allowance: int
    leases: tuple[str, ...] = ()


class Spec(Stored):
    schedule: str
    steps: tuple[Step, ...]
    arguments: str = ""
    catch_up: Literal["once", "skip", "all"] = "once"
    jitter: int = 0
    stale_after: int | None = None
    sequence: bool = False
    stop_on_failure: bool = False
    run_time: bool = False
    options: str = ""


class Run(Stored):
    occurrence: int
    due: int
    step: str
    done: tuple[str, ...] = ()
    attempts: int = 0
    losses: int = 0
    make_up: bool = False
    missed: int = 0
    alone: bool = False
    next_in: int | None = None
    resume_after: int | None = None
    trace: str = ""


class Mark(Stored):
    state: str = ""
    succeeded_at: int | None = None
    healthy_at: int | None = None
    owed: int | None = None


class Entry(Stored):
    step: str
    occurrence: int
    started: int
    ended: int
    outcome: Literal["succeeded", "failed", "lost", "skipped"]
    worker: str
    attempt: int = 1
    cause: Cause = "schedule"
    missed: int = 0
    error: str = ""
    trace: str = ""
    number: int = 0


class Chain(Stored):
    name: str
    spec: Spec
    since: int
    phase: int
    run: Run | None
    attend_at: int | None = None
    copies: int = 0
    triggers: tuple[Run, ...] = ()
    paused: str | None = None
    marks: dict[str, Mark] = {}
    last: Entry | None = None
    previous: int | None = None
    recent: str = ""
    passes: int = 0
    missed: int = 0


class Hold(Stored):
    worker: str
    ticket: int
    step: str
    occurrence: int
    started: int
    ttl: int
    expires: int
    warn_at: int
    cause: Cause = "schedule"
    attempt: int = 1
    make_up: bool = True
    cancelled: bool = False
    progress: tuple[int, int | None] | None = None
    trace: str = ""
    run_trace: str = ""


class Waiter(Stored):
    name: str
    since: int
    until: int


class Manifest(Stored):
    chains: dict[str, str]
    actors: tuple[str, ...]


class Record(Stored):
    v: Literal[1]
    token: int = 0
    hold: Hold | None = None
    waiters: tuple[Waiter, ...] = ()
    chain: Chain | None = None
    manifest: Manifest | None = None


def rewrite(backend, change=lambda chain: None):
    """Visit every chain as its reviver does: drop what it doesn't know, and rest the chain until its next pass."""
    for key, version, data in list(backend.scan("chain:")):
        record = msgspec.json.decode(data, type=Record)
        chain = record.chain
        change(chain)
        run = chain.triggers[0] if chain.triggers else chain.run if chain.paused is None else None
        chain.attend_at, chain.copies = run and run.due - 60_000_000, 0
        where = partition(run.step, chain.spec.run_time) if run else ""
        due = record.hold.expires if record.hold else chain.attend_at or 0
        backend.commit(version[::-1], [[Write(key, version, msgspec.json.encode(record).decode(), where, due)]])
