"""The `history` table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ..operations import words
from ..rules.records import Cause
from ..status import PastPass
from .output import OUTCOME_STYLES, Cell, Output, Row

_HEADER = ("STARTED (UTC)", "LATE", "TOOK", "OUTCOME", "WORKER")
_CAUSES = {Cause.TRIGGER: "triggered", Cause.MESSAGE: "sent as a message"}


def show(output: Output, name: str, passes: Sequence[PastPass]) -> None:
    # Only a sequence's passes have an actor that the name doesn't give.
    steps = not all(name == past.actor or name.startswith(past.actor + ":") for past in passes)
    rows = [Row(_cells(past), list(_notes(past, steps))) for past in passes]
    output.table(_HEADER, rows)


def _cells(past: PastPass) -> list[Cell]:
    return [
        Cell(f"{past.started_at:%Y-%m-%d %H:%M:%S}"),
        Cell(words.finely(past.started_at - past.occurrence)),
        Cell(words.finely(past.duration)),
        Cell(past.outcome, OUTCOME_STYLES[past.outcome]),
        Cell(past.worker),
    ]


def _notes(past: PastPass, steps: bool) -> Iterator[Cell]:
    facts = [
        f"step {past.actor}" if steps else None,
        _CAUSES.get(past.cause),
        f"attempt {past.attempt}" if past.attempt > 1 else None,
        f"{words.count(past.missed, 'occurrence')} missed before it" if past.missed else None,
        f"trace {past.trace_id}" if past.trace_id else None,
    ]
    if any(facts):
        yield Cell(", ".join(filter(None, facts)), "dim")
    if past.error:
        yield Cell(past.error, "red")
