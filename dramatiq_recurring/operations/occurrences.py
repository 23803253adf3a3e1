"""Reads the times that operators give as occurrences of a chain, and lists those to come."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import islice

from msgspec.structs import replace

from ..rules import catching_up, chains, cursors, grid
from ..rules.chain_records import Backfill, Cause, Chain, Cursor, Kind
from ..rules.kinds import DECLARED, KINDS, RECURRING
from ..rules.records import Record
from ..rules.terms import jitter, terms
from ..rules.units import SECOND, from_datetime, to_datetime
from ..schedules import parse_zone
from .times import exact

BACKFILL_LIMIT = 10_000


def instant(label: str, moment: object) -> int:
    if not isinstance(moment, datetime):
        raise ValueError(f"{label}={moment!r} is not a datetime. Give one with a time zone.")
    if moment.utcoffset() is None:
        raise ValueError(f"{label}={moment.isoformat()} has no time zone. Give an aware datetime, with tzinfo=UTC say.")
    return from_datetime(moment)


def written(chain: Chain, moment: int) -> str:
    """ISO text to the second, in the zone of the chain's schedule."""
    return exact(to_datetime(moment), parse_zone(grid.zone(chains.schedule(chain)) or "UTC"))


def usual(chain: Chain) -> Cursor:
    """The cursor of the schedule that past occurrences belong to: a recurring override's, or else the declared one."""
    return (cursors.of_kinds(chain, Kind.OVERRIDE) or cursors.of_kinds(chain, *DECLARED))[0]


def past(chain: Chain, at: int, remembered: Mapping[int, int], now: int) -> tuple[int, int]:
    """The occurrence that `at` means, to the second and with or without its jitter, and that jitter.

    `remembered` has the jitter of each time in the chain's history.
    """
    if at > now:
        raise ValueError(f"{written(chain, at)} is in the future. Give a past occurrence, or no time to run it now.")
    limits = terms(chain)
    second, late, points = at - at % SECOND, jitter(chain, limits), cursors.grid_of(usual(chain), limits)
    for start, end in ((at, at + 1), (second, second + SECOND), (second + late, second + late + SECOND)):
        last = min(end - 1, now)
        known = {time: each for time, each in remembered.items() if start <= time <= last}
        for occurrence in islice(points.between(start - late, last - late), 1):
            if not known or occurrence + late in known:
                return occurrence, late
        if known:
            return min(known) - known[min(known)], known[min(known)]
    around = [*points.latest(0, at - late, 1), *islice(points.between(at - late, now - late), 1)]
    others = {*remembered, *(each + late for each in around)}
    nearest = sorted(each for each in others if each < at)[-1:] + sorted(each for each in others if each > at)[:1]
    listed = " and ".join(written(chain, each) for each in nearest)
    hint = f"The nearest {'are' if len(nearest) > 1 else 'is'} {listed}." if nearest else "It has had none."
    raise ValueError(f"{written(chain, at)} is not an occurrence of {chain.name!r}. {hint}")


def to_backfill(chain: Chain, step: str | None, start: int, end: int, by: str, now: int) -> tuple[Cursor, list[int]]:
    """The cursor of a backfill, which keeps the grid that it began on, and the times of its runs."""
    if end > now:
        raise ValueError(f"The end, {written(chain, end)}, is in the future. A backfill runs past occurrences.")
    if start >= end:
        raise ValueError(f"The start, {written(chain, start)}, is not before the end, {written(chain, end)}.")
    source, limits, passes_each = usual(chain), terms(chain), 1 if step else len(chain.spec.steps)
    if cursors.delay(source):
        raise ValueError(f"{chain.name!r} runs {source.schedule}, so it has no fixed occurrences to backfill.")
    late = jitter(chain, limits)
    points = cursors.grid_of(source, limits).between(start - late, end - late - 1)
    times = [each + late for each in islice(points, BACKFILL_LIMIT // passes_each + 1)]
    if len(times) * passes_each > BACKFILL_LIMIT:
        raise ValueError(
            f"That is over the limit of {BACKFILL_LIMIT:,} passes. End it at {written(chain, times[-1])} or earlier."
        )
    if not times:
        raise ValueError(
            f"{chain.name!r} has no occurrence from {written(chain, start)} up to {written(chain, end)}. "
            "The end itself is left out."
        )
    cursor = Cursor(0, Kind.BACKFILL, times[0] - late - 1, source.schedule, source.anchor, jitter=late)
    tally = Backfill(times[0], end, len(times), by)
    return replace(cursor, until=times[-1] - late + 1, steps=(step,) if step else (), backfill=tally), times


def to_come(record: Record, chain: Chain, start: int | None, end: int, now: int) -> Iterator[tuple[int, str, Cause]]:
    """Its passes due up to and including `end`, in order. With no `start`, from those that are overdue."""
    held = chains.held(record) if record.hold and record.hold.expires > now else 0
    for cursor, _ in chains.requested(chain) if start is None else ():
        if cursor.id != held:
            yield now, chain.name, KINDS[cursor.kind].cause
    if not chains.stopped(chain):
        for due in _scheduled(chain if held else catching_up.catch_up(chain, now), held, start or 0, end, now):
            yield max(due, now), chain.name, Cause.SCHEDULE


def _scheduled(chain: Chain, held: int, start: int, end: int, now: int) -> Iterator[int]:
    """Moves the chain's cursors on as its passes would, if they took no time."""
    limits = terms(chain)
    while (attempt := chains.scheduled(chain)) is not None and attempt.due <= end:
        cursor, due, late = cursors.find(chain, attempt.cursor), max(attempt.due, now), attempt.jitter
        assert cursor is not None
        if cursor.attempt is not None or cursor.kind not in RECURRING:
            if cursor.id != held and start <= due:
                yield due
            chain = cursors.begin(chain, attempt, due)
        elif gap := cursors.delay(cursor):
            skipped = max(-((due - start) // gap), 0) * gap
            yield from range(due + skipped, min(end + 1, limits.ends_at + late), gap)
            return
        else:
            points = cursors.grid_of(cursor, limits)
            first = attempt.occurrence if start <= now else max(attempt.occurrence, start - late)
            yield from (each + late for each in points.between(first, end - late) if each not in chain.done)
            if cursor.kind is Kind.SCHEDULE:
                return
            chain = cursors.advance(chain, cursor, points.latest(attempt.occurrence, end - late, 1)[0], late, due)
        chain = cursors.count_delay_from(chain, chain.cursors, due)
        chain = catching_up.catch_up(cursors.end_run(chain, cursors.find(chain, cursor.id) or cursor, due), now)
