"""Where a chain's occurrences fall."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

from ..schedules import After, Every, Schedule, parse_schedule
from .records import Chain, Run, Spec
from .units import SECOND, from_datetime, from_timedelta, to_datetime

#: Cron and calendar occurrences can only be counted one by one, so one gap counts as at most this many.
COUNT_LIMIT = 1000


class Cadence(NamedTuple):
    schedule: Schedule
    #: Zero for cron and calendar schedules.
    interval: int = 0
    fixed_delay: bool = False
    start: int | None = None


@lru_cache(maxsize=4096)
def cadence(text: str) -> Cadence:
    schedule = parse_schedule(text)
    if isinstance(schedule, Every):
        start = from_datetime(schedule.start) if schedule.start else None
        return Cadence(schedule, from_timedelta(schedule.period), start=start)
    if isinstance(schedule, After):
        return Cadence(schedule, from_timedelta(schedule.delay), fixed_delay=True)
    return Cadence(schedule)


@lru_cache(maxsize=4096)
def _on_wall_clock(text: str, second: int) -> int | None:
    moment = cadence(text).schedule.next_after(to_datetime(second * SECOND))
    return from_datetime(moment) if moment else None


def _after(text: str, phase: int, instant: int) -> int | None:
    interval = cadence(text).interval
    if interval:
        return instant + interval - (instant - phase) % interval
    moment = _on_wall_clock(text, (instant - phase) // SECOND)
    return None if moment is None else moment + phase


def period(text: str) -> int | None:
    """The interval, or a typical gap between occurrences. None if there is only one."""
    first = _after(text, 0, 0)
    second = None if first is None else _after(text, 0, first)
    return None if first is None or second is None else second - first


def jitter_offset(name: str, spec: Spec) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=8).digest()) % spec.jitter if spec.jitter else 0


def begin(name: str, spec: Spec, now: int, previous: int | None = None) -> tuple[int, int | None]:
    """The phase and first occurrence of a new schedule. `previous` is the last occurrence under the old one."""
    offset = jitter_offset(name, spec)
    _, interval, _, start = cadence(spec.schedule)
    if not interval:
        return offset, _after(spec.schedule, offset, now)
    if start is not None:
        phase = start + offset
        return phase, phase if phase >= now else _after(spec.schedule, phase, now)
    first = now + offset if previous is None else max(now + offset, previous + interval)
    return first, first


def following(chain: Chain, run: Run, ended: int) -> int | None:
    """The occurrence that comes after a run which ended at `ended`."""
    if run.next_in is not None:
        return ended + run.next_in
    text = chain.spec.schedule
    _, interval, fixed_delay, _ = cadence(text)
    return ended + interval if fixed_delay else _after(text, chain.phase, run.resume_after or run.occurrence)


def pass_over(chain: Chain, first: int, now: int, keep: int) -> tuple[int, int | None]:
    """Drop all but the last `keep` occurrences from `first` to `now`. Gives how many went, and the one to run next."""
    text, phase = chain.spec.schedule, chain.phase
    _, interval, fixed_delay, _ = cadence(text)
    second = None if fixed_delay else _after(text, phase, first)
    if second is None or second > now:
        return 0, first
    if interval:
        missed = 2 + (now - second) // interval - keep
        return (missed, second + (missed - 1) * interval) if missed > 0 else (0, first)

    def walk(instant: int | None) -> Iterator[int]:
        while instant is not None and instant <= now:
            yield instant
            instant = _after(text, phase, instant)

    due = list(islice(walk(first), COUNT_LIMIT))
    missed = max(len(due) - keep, 0)
    if not keep:
        return missed, _after(text, phase, now)
    if len(due) == COUNT_LIMIT:
        window = SECOND
        while len(due := list(walk(_after(text, phase, now - window)))) < keep:
            window *= 2
    return missed, due[-keep:][0]
