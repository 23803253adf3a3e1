"""Sums up chains by actor, for the gauges."""

from __future__ import annotations

from collections.abc import Iterable

from . import chains, grid, health
from .records import Chain, Tally

Series = tuple[str, str]


def label(chain: Chain) -> str:
    """The chain's name without its key: a series for each tenant would swamp a metrics backend."""
    return chain.name if chain.spec.sequence else chain.spec.steps[0].actor


def count(chain: Chain, now: int) -> Iterable[tuple[Series, Tally]]:
    """One chain's part, for each of its steps."""
    stale, spec = health.stale_at(chain), chain.spec
    for step in spec.steps:
        succeeded_at = chain.marks.get(step.actor, chains.NO_STATE).succeeded_at or chain.since
        # A one-off is not expected to succeed again, nor before its time.
        once = spec.run_time and grid.cadence(spec.schedule).once is not None
        is_stale = stale is not None and stale[0] < now and stale[1] == step.actor
        yield (label(chain), step.actor), Tally(1, int(is_stale), None if once else succeeded_at)


def add(tallies: dict[Series, Tally], more: Iterable[tuple[Series, Tally]]) -> None:
    for series, tally in more:
        if (other := tallies.get(series)) is not None:
            oldest = min(filter(None, (tally.oldest_success, other.oldest_success)), default=None)
            tally = Tally(tally.chains + other.chains, tally.stale + other.stale, oldest)
        tallies[series] = tally
