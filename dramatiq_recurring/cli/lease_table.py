"""The tables of shared leases, and of what waits for one."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from ..operations import selection, words
from ..operations.leases import WaitingMessage
from ..status import LeaseStatus
from .output import Cell, Output, Row

#: Leases under the table of chains. There may be one for each customer.
BRIEF = 10
_MOST_HOLDERS = 5


def show(output: Output, leases: Sequence[LeaseStatus], limit: int | None, now: datetime) -> None:
    shown = selection.leases(leases)[: limit or None]
    rows = [Row(_cells(lease), list(_holders(lease, now))) for lease in shown]
    cut = f"Showing {len(shown):,} of {len(leases):,}, most waited for first. See all with status --leases --limit 0."
    output.table(("LEASE", "HELD", "WAITING"), rows, [Cell(cut, "bold")] if len(shown) < len(leases) else [])


def show_line(output: Output, messages: Sequence[WaitingMessage], more: bool, now: datetime) -> None:
    rows = [
        Row([Cell(each.actor, "bold"), Cell(words.roughly(now - each.sent_at)), Cell(each.message_id)])
        for each in messages
    ]
    footer = [Cell(f"Showing the first {len(rows):,}. See all with --limit 0.", "bold")] if more else []
    output.table(("ACTOR", "WAITED", "MESSAGE"), rows, footer)


def _cells(lease: LeaseStatus) -> list[Cell]:
    held = f"{len(lease.holders):,} of {lease.limit:,}" if lease.holders else "free"
    waiting = Cell(f"{lease.waiting:,}", "yellow") if lease.waiting else Cell("-", "dim")
    return [Cell(words.lease(lease.name), "bold"), Cell(held), waiting]


def _holders(lease: LeaseStatus, now: datetime) -> Iterator[Cell]:
    # Whatever is in the way is likeliest to be silent, or else to have held it longest.
    for holder in sorted(lease.holders, key=lambda holder: (not holder.silent, holder.since))[:_MOST_HOLDERS]:
        text = f"{holder.actor} on {holder.worker}, for {words.roughly(now - holder.since)}"
        yield Cell(f"{text}; it has stopped renewing", "red") if holder.silent else Cell(text, "cyan")
    if len(lease.holders) > _MOST_HOLDERS:
        yield Cell(f"and {len(lease.holders) - _MOST_HOLDERS:,} more", "dim")
