"""The `history` table, and one of its entries in full."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from datetime import timedelta
from zoneinfo import ZoneInfo

from ..operations import describing, times, words
from ..rules.records import Cause
from ..status import Action, PastPass
from .output import OUTCOME_STYLES, Cell, Output, Row

_CAUSES = {Cause.TRIGGER: "triggered", Cause.MESSAGE: "sent as a message", Cause.BACKFILL: "backfill"}


def show(output: Output, name: str, entries: Sequence[PastPass | Action], zone: ZoneInfo) -> None:
    passes = [entry for entry in entries if isinstance(entry, PastPass)]
    # Only a sequence's passes have an actor that the name doesn't give.
    steps = not all(name == past.actor or name.startswith(past.actor + ":") for past in passes)
    rows = [
        Row(_cells(entry, zone), list(_notes(entry, steps, zone))) if isinstance(entry, PastPass) else _row(entry, zone)
        for entry in entries
    ]
    traced = next((past for past in passes if past.traceback), None)
    footer = [Cell(f"For a traceback: history {shlex.quote(name)} --entry {traced.number}", "dim")] if traced else []
    output.table((f"STARTED ({zone})", "LATE", "TOOK", "OUTCOME", "WORKER", "ENTRY"), rows, footer)


def _cells(past: PastPass, zone: ZoneInfo) -> list[Cell]:
    return [
        Cell(times.on_clock(past.started_at, zone)),
        Cell("-" if past.lateness is None else words.finely(past.lateness)),
        Cell(words.finely(past.duration)),
        Cell(past.outcome, OUTCOME_STYLES[past.outcome]),
        Cell(past.worker),
        Cell(str(past.number or "-"), "dim"),
    ]


def _row(action: Action, zone: ZoneInfo) -> Row:
    return Row([Cell(times.on_clock(action.at, zone))], rest=Cell(f"* {action_in_words(action)}", "yellow"))


def action_in_words(action: Action) -> str:
    return f"{action.action} by {action.by}" + (f": {action.detail}" if action.detail else "")


def _notes(past: PastPass, steps: bool, zone: ZoneInfo) -> Iterator[Cell]:
    apart = abs(past.started_at - past.occurrence) >= timedelta(seconds=1)
    facts = [
        f"step {past.actor}" if steps else None,
        _CAUSES.get(past.cause),
        f"for {times.exact(past.occurrence, zone)}" if apart or past.outcome in describing.BAD_OUTCOMES else None,
        f"attempt {past.attempt}" if past.attempt > 1 else None,
        f"{words.count(past.missed, 'occurrence')} missed before it" if past.missed else None,
        f"trace {past.trace_id}" if past.trace_id else None,
    ]
    if any(facts):
        yield Cell(", ".join(filter(None, facts)), "dim")
    if past.error:
        yield Cell(past.error, "red")


def in_full(name: str, past: PastPass, zone: ZoneInfo) -> list[str]:
    """Lines that say all that is known of a pass of this chain or step."""
    facts = {
        "occurrence": times.exact(past.occurrence, zone),
        "started": f"{times.exact(past.started_at, zone)}, on {past.worker}",
        "attempt": ", ".join(filter(None, [str(past.attempt), _CAUSES.get(past.cause)])),
        "missed": past.missed and f"{words.count(past.missed, 'occurrence')} before it",
        "trace": past.trace_id,
    }
    heading, *error = ending(past)
    lines = [
        f"Entry {past.number}: {heading}",
        *(f"  {key:<12}{value}" for key, value in facts.items() if value),
        *error,
    ]
    if past.outcome in describing.BAD_OUTCOMES and past.cause in (Cause.SCHEDULE, Cause.BACKFILL):
        lines.append(f"To run it again: trigger {shlex.quote(name)} --at {facts['occurrence']} --wait")
    return lines


def ending(past: PastPass) -> list[str]:
    """How a pass ended, with its traceback. That is indented, so that no line of it can pass for one of ours."""
    error = (past.traceback or past.error or "").rstrip("\n")
    verb = past.outcome if past.outcome in ("succeeded", "failed") else f"was {past.outcome}"
    lines = error.split("\n") if error else []
    return [f"{past.actor} {verb} after {words.finely(past.duration)}.", *(f"  | {line}" for line in lines)]
