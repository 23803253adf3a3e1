"""What the checker is given. Times are seconds on the one host's clock."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

KILL = "kill -9"
TERMINATE = "SIGTERM"
FREEZE = "SIGSTOP, within the lease"
LONG_FREEZE = "SIGSTOP, past the lease"
CUT = "cut link"
HANG = "hung link"
BACKEND_RESTART = "backend restart"
BACKEND_CRASH = "backend kill -9"
EMPTY = "emptied backend"
BROKER_RESTART = "broker restart"
PURGE = "queue purge"


class Fault(NamedTuple):
    kind: str
    start: float
    end: float
    #: A process such as `w2.7`, or `w2` for all the processes of that worker. None for a fault that all feel.
    process: str | None = None


#: An attempt that the backend's history calls a success: its chain, step, occurrence and attempt.
Success = tuple[str, str, int, int]


@dataclass
class Pass:
    chain: str
    step: str
    occurrence: int
    attempt: int
    token: int
    process: str
    start: float
    #: Infinite if it noted none.
    end: float = math.inf
    failed: bool = False
    #: When each write was asked for, and whether it was accepted.
    writes: list[tuple[float, bool]] = field(default_factory=list)

    @property
    def key(self) -> Success:
        return self.chain, self.step, self.occurrence, self.attempt


def read_notes(paths: Iterable[Path]) -> Iterator[dict]:
    for path in paths:
        yield from map(json.loads, path.read_text().split("\n")[:-1])


def passes_of(notes: Iterable[dict]) -> list[Pass]:
    passes, latest = [], {}
    for note in notes:
        event, key = note["event"], (note["process"], note.get("chain"), note.get("token"))
        if event == "start":
            fields = (note[name] for name in ("chain", "step", "occurrence", "attempt", "token", "process", "at"))
            latest[key] = Pass(*fields)
            passes.append(latest[key])
        elif key not in latest:
            continue
        elif event == "end":
            latest[key].end = min(latest[key].end, note["at"])
        elif event == "failure":
            latest[key].failed = True
        elif event == "write":
            latest[key].writes.append((note["asked"], note["accepted"]))
    return passes
