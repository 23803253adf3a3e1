"""Reads the lines in which messages wait for leases, and counts them exactly."""

from collections import Counter

from ..rules import lines
from ..rules.line_records import LINE_PREFIX, Line
from .store import Store


def read_lines(store: Store) -> dict[str, tuple[Line, int]]:
    """Each line by its key, and how many of its messages have not been taken."""
    # Workers overshoot the limit only by what they store before they next read the lines.
    keys = store.backend.names(LINE_PREFIX, 10 * lines.MOST_LINES)
    found = {key: line for key, snapshot in store.fetch(keys) if (line := snapshot.record.line)}
    counts = store.backend.count([lines.BEYOND], list(found)) if found else {}
    return {key: (line, counts.get(key, [0])[0]) for key, line in found.items()}


def waiting_messages(store: Store) -> Counter[tuple[str, str]]:
    """How many messages wait, by actor and by lease as declared."""
    waiting = Counter[tuple[str, str]]()
    for line, count in read_lines(store).values():
        waiting[line.actor, line.label] += count
    return waiting
