"""Watching a running fleet for a while, and what its passes say about that stretch of time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import sub
from typing import TYPE_CHECKING

from benchmarks import recorder

if TYPE_CHECKING:
    from benchmarks.fleet import Fleet


@dataclass(frozen=True)
class Window:
    """Times are in milliseconds, and infinite if nothing ran."""

    share: float  # Of the passes due in the window, those that ran.
    p50: float
    p99: float
    rate: float  # Passes begun in the window, a second.
    crossed: float  # Delayed messages that the workers enqueued, for each pass begun.
    worker_cpu: float  # For each pass begun.
    backend_cpu: float

    def held(self, limit: float) -> bool:
        """Whether 99% of the passes ran, with a p99 lateness under `limit` seconds."""
        # More passes than were due would mean that chains had forked.
        return 0.99 <= self.share <= 1.01 and self.p99 < limit * 1000

    def __str__(self) -> str:
        return f"{self.share:.1%} ran, p50 {self.p50:,.1f} ms, p99 {self.p99:,.1f} ms, {self.rate:,.0f} passes/s"


@dataclass(frozen=True)
class _Interval:
    start: float
    seconds: float
    worker_cpu: float
    backend_cpu: float


def warm_up(*fleets: Fleet, settle: float = 1) -> None:
    """Wait for as many passes as there are chains. A fleet that can't manage it is measured all the same."""
    for fleet in fleets:
        fleet.wait_until(
            lambda fleet=fleet: recorder.passes.count(fleet.folder) >= fleet.load.chains, timeout=fleet.load.period + 8
        )
    time.sleep(settle)


def watch(
    fleets: Sequence[Fleet],
    *,
    seconds: int,
    patience: float,
    repeats: int = 1,
    before_each: Callable[[], None] = lambda: None,
) -> list[list[Window]]:
    """Return `repeats` consecutive windows for each fleet, after waiting `patience` seconds for late passes.

    `seconds` must be a whole number of periods, so that the number of passes due is known whatever the phases.
    """
    rounds = []
    for _ in range(repeats):
        before_each()
        rounds.append(_sleep_through(fleets, seconds))
    # Samples are read only at the end, so that the driver takes no CPU from what it measures.
    time.sleep(patience + recorder.FLUSH_INTERVAL)
    for fleet in fleets:
        fleet.check_alive()
    return [[_summarize(fleet, intervals[index]) for intervals in rounds] for index, fleet in enumerate(fleets)]


def stretches(fleet: Fleet, *, seconds: int, count: int, patience: float) -> Iterator[Window]:
    """Windows with no gap between them, each given `patience` seconds after its end. The caller can stop early."""
    began, before = time.time(), _cpu(fleet)
    for start in (began + number * seconds for number in range(count)):
        time.sleep(max(0, start + seconds - time.time()))
        after = _cpu(fleet)
        time.sleep(patience + recorder.FLUSH_INTERVAL)
        fleet.check_alive()
        yield _summarize(fleet, _Interval(start, seconds, *map(sub, after, before)))
        before = after


def _cpu(fleet: Fleet) -> tuple[float, float]:
    return fleet.worker_cpu(), fleet.backend_cpu()


def _sleep_through(fleets: Sequence[Fleet], seconds: int) -> list[_Interval]:
    before = [_cpu(fleet) for fleet in fleets]
    start = time.time()
    time.sleep(seconds)
    return [_Interval(start, seconds, *map(sub, _cpu(fleet), was)) for fleet, was in zip(fleets, before, strict=True)]


def _summarize(fleet: Fleet, interval: _Interval) -> Window:
    start, end = interval.start, interval.start + interval.seconds
    # From a little earlier, since a peer's pass may begin just before it is due.
    passes, enqueues = (stream.read(fleet.folder, since=start - 0.1) for stream in (recorder.passes, recorder.enqueues))
    lateness = sorted((began - scheduled) * 1000 for scheduled, began in passes if start <= scheduled < end)
    begun = sum(start <= began < end for _, began in passes)
    delayed = sum(delay > 0 and start <= sent < end for delay, sent in enqueues)
    return Window(
        share=len(lateness) / (fleet.load.chains * interval.seconds / fleet.load.period),
        p50=_percentile(lateness, 0.5),
        p99=_percentile(lateness, 0.99),
        rate=begun / interval.seconds,
        crossed=delayed / begun if begun else 0.0,
        worker_cpu=interval.worker_cpu * 1000 / begun if begun else math.inf,
        backend_cpu=interval.backend_cpu * 1000 / begun if begun else math.inf,
    )


def _percentile(ordered: list[float], fraction: float) -> float:
    return ordered[math.ceil(len(ordered) * fraction) - 1] if ordered else math.inf
