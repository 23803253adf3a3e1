"""The `history` table, and one of its entries in full."""

import shlex
from collections.abc import Sequence
from functools import partial
from zoneinfo import ZoneInfo

from ..operations import times, words
from ..status import Action, PastPass
from .output import OUTCOME_STYLES, Cell, Output, Row


def show(output: Output, name: str, entries: Sequence[PastPass | Action], zone: ZoneInfo) -> None:
    passes = [entry for entry in entries if isinstance(entry, PastPass)]
    # Only a sequence's passes have an actor that the name doesn't give.
    steps = not all(name == past.actor or name.startswith(past.actor + ":") for past in passes)
    rows = [_row(entry, steps, zone) for entry in entries]
    traced = next((past for past in passes if past.traceback), None)
    footer = [Cell(f"For a traceback: history {shlex.quote(name)} --entry {traced.number}", "dim")] if traced else []
    output.table((f"STARTED ({zone})", "LATE", "TOOK", "OUTCOME", "WORKER", "ENTRY"), rows, footer)


def _row(entry: PastPass | Action, steps: bool, zone: ZoneInfo) -> Row:
    when = partial(times.exact, zone=zone)
    if isinstance(entry, Action):
        return Row([Cell(times.on_clock(entry.at, zone)), Cell(f"* {words.action(entry, when)}", "yellow")])
    cells = [
        Cell(times.on_clock(entry.started_at, zone)),
        Cell("-" if entry.lateness is None else words.finely(entry.lateness)),
        Cell(words.finely(entry.duration)),
        Cell(entry.outcome, OUTCOME_STYLES[entry.outcome]),
        Cell(entry.worker),
        Cell(str(entry.number or "-"), "dim"),
    ]
    step, trace = f"step {entry.actor}" if steps else None, entry.trace_id and f"trace {entry.trace_id}"
    about = ", ".join(filter(None, [step, *words.about(entry, when), trace]))
    return Row(cells, [Cell(text, style) for text, style in ((about, "dim"), (entry.error, "red")) if text])


def in_full(name: str, past: PastPass, zone: ZoneInfo) -> list[str]:
    """Lines that say all that is known of a pass of this chain or step."""
    facts = {
        "occurrence": times.exact(past.occurrence, zone),
        "started": f"{times.exact(past.started_at, zone)}, on {past.worker}",
        "attempt": ", ".join(filter(None, [str(past.attempt), words.CAUSES.get(past.cause)])),
        "mended": past.mended and "a later pass for this occurrence succeeded",
        "missed": past.missed and f"{words.count(past.missed, 'occurrence')} before it",
        "trace": past.trace_id,
    }
    heading, *error = ending(past)
    lines = [
        f"Entry {past.number}: {heading}",
        *(f"  {key:<12}{value}" for key, value in facts.items() if value),
        *error,
    ]
    if words.may_rerun(past):
        lines.append(f"To run it again: trigger {shlex.quote(name)} --at {facts['occurrence']} --wait")
    return lines


def ending(past: PastPass) -> list[str]:
    """How a pass ended, with its traceback. That is indented, so that no line of it can pass for one of ours."""
    error = (past.traceback or past.error or "").rstrip("\n")
    verb = past.outcome if past.outcome in ("succeeded", "failed") else f"was {past.outcome}"
    lines = error.split("\n") if error else []
    return [f"{past.actor} {verb} after {words.finely(past.duration)}.", *(f"  | {line}" for line in lines)]
