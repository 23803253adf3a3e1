"""The `status` table: a row for each chain, and under it whatever needs more room than a column has."""

from collections.abc import Iterator, Sequence

from ..backends.findings import Finding
from ..operations import selection, words
from ..operations.overview import Crowd, Overview
from ..rules.chain_records import BADLY, Outcome
from ..status import ChainStatus, RunningPass
from .output import GAP, OUTCOME_STYLES, Cell, Output, Row, width_of

_HEADER = ("CHAIN", "SCHEDULE", "STATE", "LAST", "RECENT", "NEXT")
_MARKS = {"succeeded": ".", "failed": "F", "lost": "L", "skipped": "s", "cancelled": "c"}
_LEGEND = "RECENT, oldest first: " + "  ".join(f"{mark} {outcome}" for outcome, mark in _MARKS.items())
_STATE_STYLES = {"scheduled": "", "running": "cyan", "waiting": "yellow", "paused": "yellow", "ended": "dim"}
_NOTE_STYLES = {"problem": "red", "failure": "red", "held": "yellow", "busy": "cyan"}
_RECENT = 8
_BAR = 10
#: Room that names leave for schedules, which is enough for "0 3 * * * UTC".
_SHORT_SCHEDULE = 13


def show(output: Output, shown: Sequence[ChainStatus], matching: Overview, findings: Sequence[Finding] | None) -> None:
    """Without `findings`, it has no summary."""
    rows = [Row(_cells(chain), list(_notes(chain))) for chain in shown]
    if output.width is not None:
        rows = _fit(rows, output.width)
    rows += map(_crowd, matching.crowds)
    footer = _summary(matching, findings or ())
    if len(shown) < matching.total:
        footer.append(Cell(f"Showing {len(shown):,}, problems first. Filter them, or see all with --limit 0.", "bold"))
    output.table(_HEADER, rows, [*footer, Cell(_LEGEND, "dim")] if findings is not None else [])


def _crowd(crowd: Crowd) -> Row:
    name = Cell(f"{crowd.actor}:*", "bold red" if crowd.problems else "bold")
    return Row([name, Cell(selection.crowd_in_words(crowd), _STATE_STYLES.get(crowd.state, "red"))])


def _cells(chain: ChainStatus) -> list[Cell]:
    label, last = selection.label(chain), Cell("-", "dim")
    if past := chain.last:
        outcome = "ok" if past.outcome is Outcome.SUCCEEDED else past.outcome
        ago = words.roughly(chain.at - past.started_at - past.duration)
        last = Cell(f"{outcome} {ago} ago", OUTCOME_STYLES[past.outcome])
    recent = chain.recent[-_RECENT:]
    wait = words.wait(chain.next_at, chain.at) if chain.next_at and not chain.running else "-"
    marks = "".join(map(_MARKS.__getitem__, recent))
    return [
        Cell(chain.name, "bold red" if chain.problems else "bold"),
        Cell(words.typed(chain.schedule)),
        Cell(label, _STATE_STYLES.get(label, "red")),
        last,
        Cell(marks, "green" if BADLY.isdisjoint(recent) else "red"),
        Cell(wait, "red" if wait.endswith("late") else ""),
    ]


def _notes(chain: ChainStatus) -> Iterator[Cell]:
    for kind, label, text in words.notes(chain):
        yield Cell(f"{'! ' if kind == 'problem' else ''}{label}: {text}", _NOTE_STYLES[kind])
    if chain.sequence:
        yield Cell("steps: " + " > ".join(_step(chain, step) for step in chain.steps), "dim")
    if chain.running:
        yield Cell(_running(chain, chain.running), "cyan")


def _step(chain: ChainStatus, step: str) -> str:
    if chain.running and chain.running.actor == step:
        return f"{step} (running)"
    return f"{step} (done)" if step in chain.done_steps else step


def _running(chain: ChainStatus, running: RunningPass) -> str:
    parts = [f"running for {words.roughly(chain.at - running.started_at)} on {running.worker}"]
    if running.done is not None and running.total:
        filled = min(max(running.done * _BAR // running.total, 0), _BAR)
        parts.append(f"[{'#' * filled:-<{_BAR}}] {running.done:,}/{running.total:,}")
    elif running.done is not None:
        parts.append(f"{running.done:,} done")
    if running.attempt > 1:
        parts.append(f"attempt {running.attempt}")
    if running.cancelled:
        parts.append("being cancelled")
    return "  ".join(parts)


def _fit(rows: list[Row], width: int) -> list[Row]:
    """Move names and schedules that are too long out of their columns, whole, so that they can still be copied."""
    sizes = [[len(title), *(width_of(row.cells[n].text) for row in rows)] for n, title in enumerate(_HEADER)]
    room = width - sum(map(max, sizes[2:])) - GAP * (len(_HEADER) - 1)
    for_names = room - min(max(sizes[1]), _SHORT_SCHEDULE)
    name_width = max((size for size in sizes[0] if size <= for_names), default=len(_HEADER[0]))
    schedule_width = max(room - name_width, len(_HEADER[1]))
    fitted = []
    for (name, schedule, *rest), notes, heading in rows:
        if width_of(name.text) > name_width:
            heading, name = name, Cell("")
        if width_of(schedule.text) > schedule_width:
            notes = [Cell(f"schedule: {schedule.text}", "dim"), *notes]
            schedule = Cell(words.cut(schedule.text, schedule_width))
        fitted.append(Row([name, schedule, *rest], notes, heading))
    return fitted


def _summary(found: Overview, findings: Sequence[Finding]) -> list[Cell]:
    counts = selection.counts(found.chains, found.crowds)
    states = ", ".join(f"{number:,} {tag}" for tag, number in counts.most_common() if tag in selection.STATES)
    style = "bold red" if counts[selection.PROBLEMS] else "bold"
    return [Cell(f"{selection.verdict(counts, findings)}.", style), Cell(f"{states}.")]
