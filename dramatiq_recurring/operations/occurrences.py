"""Reads the times that operators give as occurrences of a chain, and lists those to come."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from datetime import datetime
from itertools import islice

from msgspec.structs import replace

from ..rules import chains, grid
from ..rules.records import Cause, Chain, Record, Run
from ..rules.terms import terms
from ..rules.units import SECOND, from_datetime, to_datetime
from ..schedules import parse_zone

BACKFILL_LIMIT = 10_000


def instant(label: str, moment: object) -> int:
    if not isinstance(moment, datetime):
        raise ValueError(f"{label}={moment!r} is not a datetime. Give one with a time zone.")
    if moment.utcoffset() is None:
        raise ValueError(f"{label}={moment.isoformat()} has no time zone. Give an aware datetime, with tzinfo=UTC say.")
    return from_datetime(moment)


def written(chain: Chain, moment: int) -> str:
    """ISO text to the second, in the zone of the chain's schedule."""
    zone = grid.zone(chain.spec.schedule)
    when = to_datetime(moment - moment % SECOND)
    return (when.astimezone(parse_zone(zone)) if zone else when).isoformat()


def usual(chain: Chain) -> Chain:
    """The chain on the schedule that its past occurrences belong to. An override that moves one run has none."""
    order = chains.override(chain)
    if order is None or grid.cadence(order.schedule).once is None:
        return chain
    return chains.lapse(replace(chain, run=None), order.at)


def past(chain: Chain, at: int, remembered: Collection[int], now: int) -> int:
    """The occurrence that `at` means, to the second, with or without its jitter. `remembered` are those in history."""
    if at > now:
        raise ValueError(f"{written(chain, at)} is in the future. Give a past occurrence, or no time to run it now.")
    second, jitter = at - at % SECOND, grid.jitter_offset(chain.name, chain.spec)
    for start, end in ((at, at + 1), (second, second + SECOND), (second + jitter, second + jitter + SECOND)):
        end = min(end, now + 1)
        matches = [each for each in remembered if start <= each < end] or [*islice(grid.between(chain, start, end), 1)]
        if matches:
            return min(matches)
    others = {*remembered, *filter(None, [grid.latest(chain, at)]), *islice(grid.between(chain, at, now + 1), 1)}
    nearest = sorted(each for each in others if each < at)[-1:] + sorted(each for each in others if each > at)[:1]
    listed = " and ".join(written(chain, each) for each in nearest)
    hint = f"The nearest {'are' if len(nearest) > 1 else 'is'} {listed}." if nearest else "It has had none."
    raise ValueError(f"{written(chain, at)} is not an occurrence of {chain.name!r}. {hint}")


def to_backfill(chain: Chain, passes_each: int, start: int, end: int, now: int) -> list[int]:
    if end > now:
        raise ValueError(f"The end, {written(chain, end)}, is in the future. A backfill runs past occurrences.")
    if start >= end:
        raise ValueError(f"The start, {written(chain, start)}, is not before the end, {written(chain, end)}.")
    if grid.cadence(chain.spec.schedule).fixed_delay:
        raise ValueError(f"{chain.name!r} runs {chain.spec.schedule}, so it has no fixed occurrences to backfill.")
    found = list(islice(grid.between(chain, start, end), BACKFILL_LIMIT // passes_each + 1))
    if len(found) * passes_each > BACKFILL_LIMIT:
        raise ValueError(
            f"That is over the limit of {BACKFILL_LIMIT:,} passes. End it at {written(chain, found[-1])} or earlier."
        )
    if not found:
        raise ValueError(
            f"{chain.name!r} has no occurrence from {written(chain, start)} up to {written(chain, end)}. "
            "The end itself is left out."
        )
    return found


def to_come(record: Record, chain: Chain, start: int | None, end: int, now: int) -> Iterator[tuple[int, str, Cause]]:
    """Its passes due up to and including `end`, in order. With no `start`, from those that are overdue."""
    name, hold = chain.name, record.hold
    held = (hold.cause, hold.occurrence) if hold is not None and hold.expires > now else None
    if start is None and (chain.triggers or chain.orders):
        order = chains.backfill(chain)
        asked = [(run, Cause.TRIGGER) for run in chain.triggers]
        if order is not None and order.run is not None and (chain.paused is None or order.while_paused):
            asked.append((order.run, Cause.BACKFILL))
        yield from ((now, name, cause) for run, cause in asked if held != (Cause.TRIGGER, run.occurrence))
    if chain.paused is not None or chain.run is None or chain.run.due > end:
        return
    running = held == (Cause.SCHEDULE, chain.run.occurrence)
    if chain.run.due < now and not running:
        chain = chains.catch_up(chain, now)
    yield from _scheduled(chain, running, start, end, now)


def _scheduled(chain: Chain, running: bool, start: int | None, end: int, now: int) -> Iterator[tuple[int, str, Cause]]:
    name, run = chain.name, chain.run
    if run is None:
        return
    if not running and (start or 0) <= (due := max(run.due, now)) <= end:
        yield due, name, Cause.SCHEDULE
    yield from ((max(occurrence, now), name, Cause.SCHEDULE) for occurrence in _after(chain, run, start, end, now))
    if chains.override(chain) and grid.not_before(chain, end + 1, end) is None:
        last = max(grid.latest(chain, end) or 0, run.occurrence)
        yield from _scheduled(chains.catch_up(chains.after_override(chain, last), now), False, start, end, now)


def _after(chain: Chain, run: Run, start: int | None, end: int, now: int) -> Iterator[int]:
    spec, first = chain.spec, grid.following(chain, run, max(run.due, now))
    if first is None or first > end:
        return iter(())
    phase = first if grid.cadence(spec.schedule).fixed_delay else chain.phase
    if start is not None and first < start:
        first = grid.after(spec.schedule, phase, start - 1)
    return grid.walk(spec.schedule, phase, first, min(end + 1, terms(spec.options).ends_at or end + 1) - 1)
