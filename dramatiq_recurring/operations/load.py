"""How many passes fall due in each tick of a stretch of time. It counts what `upcoming` would list."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from ..backends.store import BATCH, NONSENSE, Store
from ..backends.writes import ATTENDED, partition
from ..rules import chains, grid
from ..rules.records import Record
from ..rules.terms import terms
from ..rules.units import MINUTE
from . import describing, occurrences

#: The most of an actor's counted chains that are read.
SAMPLE = 20_000
#: Counting stops after about this many steps, which take a second or two, and the result is scaled up.
STEPS = 500_000
#: A chain whose successor has been sent is indexed later than its pass, by less than this.
_INDEXED_LATE = 10 * MINUTE


class Load(NamedTuple):
    #: By tick. The first begins at the epoch.
    passes: Counter[int]
    #: False if it was scaled up from a sample.
    exact: bool = True


def total(loads: Collection[Load]) -> Load:
    return Load(sum((load.passes for load in loads), Counter[int]()), all(load.exact for load in loads))


class Forecast:
    """Counts the passes from `now` up to and including `end`. Times are in microseconds."""

    def __init__(self, store: Store, now: int, end: int, tick: int, listed: Container[str]) -> None:
        self._store, self._now, self._end, self._tick = store, now, end, tick
        self._listed, self._orphaned = listed, describing.declarations(store).orphaned

    def of(self, names: Iterable[str], crowded: Collection[str] = ()) -> Load:
        """These chains, and the run-time chains of the `crowded` actors that are not listed."""
        known = self._store.names
        keys, backend, until = list(map(known.key, names)), self._store.backend, self._end + _INDEXED_LATE
        loads = [self._sum(keys, 1)]
        parts = [partition(standing, known.identity(actor)) for actor in crowded for standing in ATTENDED]
        sizes = backend.count([until], parts) if crowded else {}
        for part, [size] in sizes.items():
            every = size // SAMPLE + 1
            sample = backend.indexed([part], -1, until, SAMPLE, every)
            loads.append(self._sum([key for _, key in sample if known.name_in(key) not in self._listed], every))
        return total(loads)

    def _sum(self, keys: Sequence[str], weight: int) -> Load:
        passes, steps, done, rounds = Counter[int](), 0, 0, len(keys) // BATCH + 1
        # Each round is spread evenly over the keys, so the rounds that there is time for are a fair sample.
        for first in range(rounds):
            done += len(keys[first::rounds])
            for _, snapshot in self._store.fetch(keys[first::rounds]):
                with suppress(*NONSENSE):
                    for tick, number in self._ticks(snapshot.record):
                        passes[tick] += number
                        steps += 1
            if steps > STEPS:
                break
        scale = weight * len(keys) / done if done else 1
        return Load(Counter({tick: round(number * scale) for tick, number in passes.items()}), scale == 1)

    def _ticks(self, record: Record) -> Iterator[tuple[int, int]]:
        """Ticks, each with a number of the chain's passes. A tick may come more than once."""
        chain, tick, previous, gap = record.chain, self._tick, 0, 0
        if chain is None or self._orphaned(chain):
            return
        for at, _, _ in occurrences.to_come(record, chain, None, self._end, self._now):
            # A fast chain has too many passes to go through. Once they come at its interval, the rest is arithmetic.
            if 0 < at - previous == gap < tick and grid.cadence(chains.schedule(chain)).interval == gap:
                end = min(self._end, terms(chain).ends_at - 1)
                while at <= end:
                    number = (min(end, at - at % tick + tick - 1) - at) // gap + 1
                    yield at // tick, number
                    at += number * gap
                return
            previous, gap = at, at - previous
            yield at // tick, 1
