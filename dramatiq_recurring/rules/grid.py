"""Where a chain's occurrences fall."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

from ..schedules import After, At, Every, Schedule, parse_stored_schedule
from ..schedules.wall_clock import WallClockSchedule
from .records import Chain, Run, Spec
from .terms import terms
from .units import SECOND, from_datetime, from_timedelta, to_datetime

#: Cron and calendar occurrences can only be counted one by one, so one gap counts as at most this many.
COUNT_LIMIT = 1000


class Cadence(NamedTuple):
    schedule: Schedule
    #: Zero for cron and calendar schedules.
    interval: int = 0
    fixed_delay: bool = False
    start: int | None = None
    #: The time of a one-off.
    once: int | None = None


@lru_cache(maxsize=4096)
def cadence(text: str) -> Cadence:
    schedule = parse_stored_schedule(text)
    if isinstance(schedule, Every):
        start = from_datetime(schedule.start) if schedule.start else None
        return Cadence(schedule, from_timedelta(schedule.period), start=start)
    if isinstance(schedule, After):
        return Cadence(schedule, from_timedelta(schedule.delay), fixed_delay=True)
    return Cadence(schedule, once=from_datetime(schedule.when) if isinstance(schedule, At) else None)


@lru_cache(maxsize=4096)
def _on_wall_clock(text: str, second: int) -> int | None:
    moment = cadence(text).schedule.next_after(to_datetime(second * SECOND))
    return from_datetime(moment) if moment else None


def after(text: str, phase: int, instant: int) -> int | None:
    """The first point of the grid that is later than `instant`."""
    interval = cadence(text).interval
    if interval:
        return instant + interval - (instant - phase) % interval
    moment = _on_wall_clock(text, (instant - phase) // SECOND)
    return None if moment is None else moment + phase


def zone(text: str) -> str | None:
    """The zone of a cron or calendar schedule."""
    schedule = cadence(text).schedule
    return schedule.zone if isinstance(schedule, WallClockSchedule) else None


def period(text: str) -> int | None:
    """The interval, or a typical gap between occurrences. None if there is only one."""
    first = after(text, 0, 0)
    second = None if first is None else after(text, 0, first)
    return None if first is None or second is None else second - first


def jitter_offset(name: str, spec: Spec) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest()) % spec.jitter if spec.jitter else 0


def begin(
    name: str, spec: Spec, now: int, previous: int | None = None, kept: int | None = None
) -> tuple[int, int | None]:
    """The phase and first occurrence of a new schedule.

    `previous` is the last occurrence under the old one, and `kept` the phase of a fixed rate that is taken up again.
    """
    phase = offset = jitter_offset(name, spec)
    _, interval, fixed_delay, start, once = cadence(spec.schedule)
    first: int | None
    if once is not None:
        first = None if once <= (previous or 0) <= once + spec.jitter else once + offset
    elif not interval:
        first = after(spec.schedule, offset, now)
    elif start is not None:
        phase = start + offset
        first = phase if phase >= now else after(spec.schedule, phase, now)
    elif kept is not None and not fixed_delay:
        phase, first = kept, max(kept, after(spec.schedule, kept, now) or 0)
    else:
        first = max(now, terms(spec.options).starts_at or 0) + offset
        phase = first = first if previous is None else max(first, previous + interval)
    return phase, bounded(spec, phase, first)


def bounded(spec: Spec, phase: int, occurrence: int | None) -> int | None:
    """That occurrence or, if it is before `starts_at`, the first that isn't. None from `ends_at` on."""
    if not spec.options or occurrence is None:
        return occurrence
    limits = terms(spec.options)
    if (start := limits.starts_at) is not None and occurrence < start:
        occurrence = start if cadence(spec.schedule).fixed_delay else after(spec.schedule, phase, start - 1)
    return None if occurrence is None or (limits.ends_at is not None and occurrence >= limits.ends_at) else occurrence


def following(chain: Chain, run: Run, ended: int) -> int | None:
    """The occurrence that comes after a run which ended at `ended`."""
    spec = chain.spec
    if run.next_in is not None:
        return bounded(spec, chain.phase, ended + run.next_in)
    return not_before(chain, (run.resume_after or run.occurrence) + 1, ended)


def not_before(chain: Chain, instant: int, now: int) -> int | None:
    """The first occurrence from `instant` on. A fixed delay has no grid, so it counts from `now`."""
    spec = chain.spec
    _, interval, fixed_delay, _, _ = cadence(spec.schedule)
    occurrence = now + interval if fixed_delay else after(spec.schedule, chain.phase, instant - 1)
    return bounded(spec, chain.phase, occurrence) if spec.options else occurrence


def walk(text: str, phase: int, first: int | None, last: int) -> Iterator[int]:
    """`first` and the points of the grid after it, up to and including `last`."""
    while first is not None and first <= last:
        yield first
        first = after(text, phase, first)


def between(chain: Chain, start: int, end: int) -> Iterator[int]:
    """The occurrences from `start` up to `end`, by the schedule as it now stands. A fixed delay has none."""
    spec, steady = chain.spec, cadence(chain.spec.schedule)
    if steady.fixed_delay:
        return iter(())
    first = not_before(chain, max(start, steady.start or start), start)
    return walk(spec.schedule, chain.phase, first, min(end, terms(spec.options).ends_at or end) - 1)


def latest(chain: Chain, instant: int) -> int | None:
    """The last occurrence up to and including `instant`."""
    low, high = 0, instant + 1
    found = next(between(chain, low, high), None)
    # A schedule can only be asked what comes next, so this halves the time in which a later one might lie.
    while found is not None and (low := found + 1) < high:
        middle = (low + high) // 2
        if (later := next(between(chain, middle, high), None)) is None:
            high = middle
        else:
            found = later
    return found


def shared(chain: Chain, spec: Spec, phase: int, start: int, now: int) -> int | None:
    """The first occurrence from `start` to `now` that both the chain and a new spec with this phase have."""
    if cadence(chain.spec.schedule).fixed_delay or cadence(spec.schedule).fixed_delay:
        return None
    start = max(start, cadence(spec.schedule).start or start)
    for _ in range(COUNT_LIMIT):
        old = not_before(chain, start, now)
        new = None if old is None else bounded(spec, phase, after(spec.schedule, phase, old - 1))
        if new is None or new > now:
            break
        if new == old:
            return new
        start = new
    return None


def count(chain: Chain, first: int, last: int) -> int:
    """How many occurrences there are from `first`, which is one, up to and including `last`."""
    text = chain.spec.schedule
    _, interval, fixed_delay, _, _ = cadence(text)
    last = min(last + 1, terms(chain.spec.options).ends_at or last + 1) - 1
    if fixed_delay:
        return 1
    if interval:
        return 1 + max((last - chain.phase) // interval - (first - chain.phase) // interval, 0)
    return len(list(islice(walk(text, chain.phase, first, last), COUNT_LIMIT)))


def pass_over(chain: Chain, first: int, now: int, keep: int) -> tuple[int, int | None]:
    """Drop all but the last `keep` occurrences from `first` to `now`. Gives how many went, and the one to run next."""
    text, phase = chain.spec.schedule, chain.phase
    _, interval, fixed_delay, _, _ = cadence(text)
    second = None if fixed_delay else after(text, phase, first)
    if second is None or second > now:
        return 0, first
    last = min(now + 1, terms(chain.spec.options).ends_at or now + 1) - 1
    missed = max(count(chain, first, last) - keep, 0)
    if not keep:
        return missed, not_before(chain, now + 1, now)
    if not missed:
        return 0, first
    if interval:
        return missed, second + (missed - 1) * interval
    window = SECOND
    while len(due := list(walk(text, phase, after(text, phase, max(last - window, first)), last))) < keep:
        window *= 2
    return missed, due[-keep]
