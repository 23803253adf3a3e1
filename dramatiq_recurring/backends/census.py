"""Counts the run-time chains. That means reading them all, so one process does it and the others use its result."""

from __future__ import annotations

from contextlib import suppress

from msgspec.structs import replace

from ..rules import census
from ..rules.census import Series
from ..rules.records import CENSUS_KEY, CHAIN_PREFIX, Census, Record, Tally
from ..rules.units import MILLISECOND, SECOND
from .store import NONSENSE, Apply, Store

#: A count stands for this long, and longer for each chain, so that counting takes about a hundredth of one process.
_STANDS = 30 * SECOND
_STANDS_PER_CHAIN = MILLISECOND


def run_time_tallies(store: Store) -> dict[str, Tally]:
    """By actor."""
    current, ours = Census(0, {}), False

    def claim(record: Record, now: int) -> Record:
        nonlocal current, ours
        current = record.census or Census(0, {})
        stands = _STANDS + _STANDS_PER_CHAIN * sum(tally.chains for tally in current.actors.values())
        ours = abs(now - current.at) >= stands
        return replace(record, census=replace(current, at=now)) if ours else record

    store.update([Apply(CENSUS_KEY, claim)])
    if not ours:
        return current.actors
    began, found = store.clock.now(), dict[Series, Tally]()
    for _, snapshot in store.scan(CHAIN_PREFIX):
        if (chain := snapshot.record.chain) is not None and chain.spec.run_time:
            with suppress(*NONSENSE):
                census.add(found, census.count(chain, began))
    counted = Census(began, {actor: tally for (_, actor), tally in found.items()})
    store.update([Apply(CENSUS_KEY, lambda record, now: replace(record, census=counted))])
    return counted.actors
