"""The `status` table: a row for each chain, and under it whatever needs more room than a column has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta

from ..operations import describing, selection, words
from ..operations.overview import Crowd, Overview
from ..rules.health import Problem
from ..rules.records import Outcome
from ..status import ChainStatus, RunningPass, State
from .output import GAP, OUTCOME_STYLES, Cell, Output, Row, width_of

_HEADER = ("CHAIN", "SCHEDULE", "STATE", "LAST", "RECENT", "NEXT")
_MARKS = {Outcome.SUCCEEDED: ".", Outcome.FAILED: "F", Outcome.LOST: "L", Outcome.SKIPPED: "s"}
_LEGEND = "RECENT, oldest first: " + "  ".join(f"{mark} {outcome}" for outcome, mark in _MARKS.items())
_STATE_STYLES: dict[str, str] = {
    State.SCHEDULED: "",
    State.RUNNING: "cyan",
    State.WAITING: "yellow",
    State.PAUSED: "yellow",
    State.ENDED: "dim",
}
_RECENT = 8
_ERROR_LENGTH = 150
_BAR = 10
#: Room that names leave for schedules, which is enough for "0 3 * * * UTC".
_SHORT_SCHEDULE = 13
#: A pass that is due is given this long to start before it is called late.
_PUNCTUAL = timedelta(seconds=2)


def show(output: Output, shown: Sequence[ChainStatus], matching: Overview, *, summary: bool) -> None:
    rows = [Row(_cells(chain), list(_notes(chain))) for chain in shown]
    if output.width is not None:
        rows = _fit(rows, output.width)
    rows += map(_crowd, matching.crowds)
    footer = _summary(matching)
    if len(shown) < matching.total:
        footer.append(Cell(f"Showing {len(shown):,}, problems first. Filter them, or see all with --limit 0.", "bold"))
    output.table(_HEADER, rows, [*footer, Cell(_LEGEND, "dim")] if summary else [])


def _crowd(crowd: Crowd) -> Row:
    name = Cell(f"{crowd.actor}:*", "bold red" if crowd.problems else "bold")
    return Row([name], rest=Cell(words.crowd(crowd), _STATE_STYLES.get(crowd.state, "red")))


def _cells(chain: ChainStatus) -> list[Cell]:
    label, last = selection.label(chain), Cell("-", "dim")
    if past := chain.last:
        outcome = "ok" if past.outcome is Outcome.SUCCEEDED else past.outcome
        ago = words.roughly(chain.at - past.started_at - past.duration)
        last = Cell(f"{outcome} {ago} ago", OUTCOME_STYLES[past.outcome])
    recent = chain.recent[-_RECENT:]
    return [
        Cell(chain.name, "bold red" if chain.problems else "bold"),
        Cell(chain.schedule),
        Cell(label, _STATE_STYLES.get(label, "red")),
        last,
        Cell(
            "".join(map(_MARKS.__getitem__, recent)), "green" if describing.BAD_OUTCOMES.isdisjoint(recent) else "red"
        ),
        _next(chain),
    ]


def _next(chain: ChainStatus) -> Cell:
    if chain.next_at is None or chain.running:
        return Cell("-", "dim")
    wait = chain.next_at - chain.at
    if wait < -_PUNCTUAL:
        return Cell(f"{words.roughly(-wait)} late", "red")
    return Cell(f"in {words.roughly(wait)}" if wait.total_seconds() > 0.5 else "now")


def _notes(chain: ChainStatus) -> Iterator[Cell]:
    for problem in words.problems(chain):
        yield Cell(f"! {problem}", "red")
    if chain.sequence:
        yield Cell("steps: " + " > ".join(_step(chain, step) for step in chain.steps), "dim")
    if override := chain.override:
        since = f"{override.by}, {words.roughly(chain.at - override.at)} ago"
        yield Cell(f"overridden by {since}; its own schedule is {override.declared}", "yellow")
    if (backfill := chain.backfill) and backfill.state in ("running", "paused"):
        failed = f", {backfill.failed:,} failed" if backfill.failed else ""
        yield Cell(f"backfill {backfill.state}  {_bar(backfill.done, backfill.total)}{failed}", "cyan")
    if chain.running:
        yield Cell(_running(chain, chain.running), "cyan")
    if chain.state is State.WAITING:
        if Problem.OVERDUE not in chain.problems:
            yield Cell(chain.reason or "", "yellow")
    elif chain.state is not State.UNREADABLE and chain.reason is not None:
        yield Cell(f"paused: {chain.reason or 'no reason given'}", "yellow")
    if (last := chain.last) and last.outcome in describing.BAD_OUTCOMES:
        error = words.masked(last.error or f"on {last.worker}")
        step = f"{last.actor} " if chain.sequence else ""
        yield Cell(f"{step}{last.outcome}: {_cut(error, _ERROR_LENGTH)}", "red")
    elif describing.failing(chain):
        yield Cell("an earlier step went wrong: see `history`", "red")


def _step(chain: ChainStatus, step: str) -> str:
    if chain.running and chain.running.actor == step:
        return f"{step} (running)"
    return f"{step} (done)" if step in chain.done_steps else step


def _running(chain: ChainStatus, running: RunningPass) -> str:
    parts = [f"running for {words.roughly(chain.at - running.started_at)} on {running.worker}"]
    if running.done is not None and running.total:
        parts.append(_bar(running.done, running.total))
    elif running.done is not None:
        parts.append(f"{running.done:,} done")
    if running.attempt > 1:
        parts.append(f"attempt {running.attempt}")
    if running.cancelled:
        parts.append("being cancelled")
    return "  ".join(parts)


def _bar(done: int, total: int) -> str:
    filled = min(max(done * _BAR // total, 0), _BAR)
    return f"[{'#' * filled:-<{_BAR}}] {done:,}/{total:,}"


def _fit(rows: list[Row], width: int) -> list[Row]:
    """Move names and schedules that are too long out of their columns, whole, so that they can still be copied."""
    sizes = [[len(title), *(width_of(row.cells[n].text) for row in rows)] for n, title in enumerate(_HEADER)]
    room = width - sum(map(max, sizes[2:])) - GAP * (len(_HEADER) - 1)
    for_names = room - min(max(sizes[1]), _SHORT_SCHEDULE)
    name_width = max((size for size in sizes[0] if size <= for_names), default=len(_HEADER[0]))
    schedule_width = max(room - name_width, len(_HEADER[1]))
    fitted = []
    for (name, schedule, *rest), notes, heading, _ in rows:
        if width_of(name.text) > name_width:
            heading, name = name, Cell("")
        if width_of(schedule.text) > schedule_width:
            notes = [Cell(f"schedule: {schedule.text}", "dim"), *notes]
            schedule = Cell(_cut(schedule.text, schedule_width))
        fitted.append(Row([name, schedule, *rest], notes, heading))
    return fitted


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1].rstrip() + "…"


def _summary(found: Overview) -> list[Cell]:
    labels = Counter(map(selection.label, found.chains))
    for crowd in found.crowds:
        labels[crowd.state] += crowd.size
    states = ", ".join(f"{number:,} {label}" for label, number in labels.most_common())
    unhealthy = found.unhealthy
    return [Cell(words.verdict(found.total, unhealthy), "bold red" if unhealthy else "bold"), Cell(f"{states}.")]
