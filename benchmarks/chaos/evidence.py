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
GIL = "GIL held"
CUT = "cut link"
HANG = "hung link"
BACKEND_RESTART = "backend restart"
BACKEND_CRASH = "backend kill -9"
FAILOVER = "failover"
RESHARD = "resharding"
#: From when the last worker of the old release is told to stop until its replacement is ready.
UPGRADE = "upgrade"
EMPTY = "emptied backend"
BROKER_RESTART = "broker restart"
PURGE = "queue purge"
#: From a process's end until its replacement is ready. It follows from a fault, and isn't counted as one.
REPLACEMENT = "replacement"


class Fault(NamedTuple):
    kind: str
    start: float
    end: float
    #: A process such as `w2.7`, or `w2` for all the processes of that worker. None for a fault that all feel.
    process: str | None = None
    #: The backend forgot what was written after this time.
    back_to: float = math.inf


#: An attempt's chain, step, occurrence and number. After a rollback, two runs can have the same.
Key = tuple[str, str, int, int]
#: An attempt that the backend's history calls a success, and when it started.
Success = tuple[Key, float]


@dataclass
class Run:
    """One run of a body. For a sent message `chain` is empty, `step` its actor and `occurrence` its number."""

    chain: str
    step: str
    occurrence: int
    attempt: int
    token: int
    process: str
    start: float
    #: Infinite if it noted none.
    end: float = math.inf
    #: When it raised, if it did: an error, or `LeaseLost`.
    failed: float | None = None
    interrupted: float | None = None
    #: When each write was asked for, and whether it was accepted.
    writes: list[tuple[float, bool]] = field(default_factory=list)

    @property
    def key(self) -> Key:
        return self.chain, self.step, self.occurrence, self.attempt

    @property
    def finished(self) -> bool:
        return self.end < math.inf and self.failed is None and self.interrupted is None


class Hold(NamedTuple):
    """A lease that was seen in the backend and was not being renewed. Its body may have ended, or never begun."""

    lease: str
    process: str
    start: float
    renewed: float
    #: When it was last seen there.
    seen: float


@dataclass
class Notes:
    """What the processes wrote down."""

    runs: list[Run] = field(default_factory=list)
    #: When each message was sent, by its actor and number.
    sent: dict[tuple[str, int], float] = field(default_factory=dict)
    #: The processes that ran an exported revision of the package.
    released: set[str] = field(default_factory=set)
    _started: dict[tuple[str, int], Run] = field(default_factory=dict)
    _bytes_read: dict[Path, int] = field(default_factory=dict)

    @property
    def passes(self) -> list[Run]:
        return [run for run in self.runs if run.chain]

    @property
    def messages(self) -> list[Run]:
        return [run for run in self.runs if not run.chain]

    def catch_up(self, folder: Path) -> "Notes":
        for path in sorted(folder.glob("*.notes")):
            self.add(self._new_lines(path))
        return self

    def add(self, notes: Iterable[dict]) -> None:
        for note in notes:
            event, at, key = note["event"], note["at"], (note["process"], note.get("run"))
            if event == "boot" and note["released"]:
                self.released.add(note["process"])
            elif event == "sent":
                self.sent[note["actor"], note["number"]] = at
            elif event == "start":
                fields = (note[name] for name in ("chain", "step", "occurrence", "attempt", "token", "process"))
                self.runs.append(self._started.setdefault(key, Run(*fields, at)))
            elif (run := self._started.get(key)) is None:
                continue
            elif event == "end":
                run.end = min(run.end, at)
            elif event == "failure":
                run.failed = at
            elif event == "interrupt":
                run.end, run.interrupted = min(run.end, at), at
            elif event == "write":
                run.writes.append((note["asked"], note["accepted"]))

    def _new_lines(self, path: Path) -> Iterator[dict]:
        with open(path, "rb") as file:
            file.seek(self._bytes_read.get(path, 0))
            text, _, _ = file.read().rpartition(b"\n")
        if text:
            self._bytes_read[path] = self._bytes_read.get(path, 0) + len(text) + 1
            yield from map(json.loads, text.split(b"\n"))
