"""Watching a running fleet for a while, and what its passes say about that stretch of time."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from benchmarks import recorder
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

    def __contains__(self, moment: float) -> bool:
        return self.start <= moment < self.start + self.seconds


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


def _sleep_through(fleets: Sequence[Fleet], seconds: int) -> list[_Interval]:
    before = [(fleet.worker_cpu(), fleet.backend_cpu()) for fleet in fleets]
    start = time.time()
    time.sleep(seconds)
    return [
        _Interval(start, seconds, fleet.worker_cpu() - worker_cpu, fleet.backend_cpu() - backend_cpu)
        for fleet, (worker_cpu, backend_cpu) in zip(fleets, before, strict=True)
    ]


def _summarize(fleet: Fleet, interval: _Interval) -> Window:
    passes = recorder.passes.read(fleet.folder)
    lateness = sorted((began - scheduled) * 1000 for scheduled, began in passes if scheduled in interval)
    begun = sum(began in interval for _, began in passes)
    delayed = sum(delay > 0 and sent in interval for delay, sent in recorder.enqueues.read(fleet.folder))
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
