"""How many passes fall due in each tick of a stretch of time. It counts what `upcoming` would list."""

from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import suppress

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


class Forecast:
    """Counts the passes from `now` up to and including `end`. Times are in microseconds."""

    def __init__(self, store: Store, now: int, end: int, tick: int, listed: Container[str]) -> None:
        self._store, self._now, self._end, self._tick = store, now, end, tick
        self._listed, self._orphaned = listed, describing.declarations(store).orphaned
        #: False once any count has been scaled up from a sample.
        self.exact = True

    def of(self, names: Iterable[str], crowded: Collection[str] = ()) -> Counter[int]:
        """The passes of these chains and of the `crowded` actors' unlisted ones, by tick, counted from the epoch."""
        known, backend, until = self._store.names, self._store.backend, self._end + _INDEXED_LATE
        passes = self._sum(list(map(known.key, names)), 1)
        parts = [partition(standing, known.identity(actor)) for actor in crowded for standing in ATTENDED]
        for part, [size] in backend.count([until], parts).items() if crowded else ():
            every = size // SAMPLE + 1
            sample = backend.indexed([part], -1, until, SAMPLE, every)
            passes += self._sum([key for _, key in sample if known.name_in(key) not in self._listed], every)
        return passes

    def _sum(self, keys: Sequence[str], weight: int) -> Counter[int]:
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
        self.exact &= scale == 1
        return Counter({tick: round(number * scale) for tick, number in passes.items()})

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
