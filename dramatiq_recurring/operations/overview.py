"""Lists chains with their status. In a large fleet, run-time chains that are alike and at rest are only counted."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from heapq import nsmallest
from typing import NamedTuple

from ..backends.counting import MOST, Count
from ..backends.store import BATCH, Found, Store
from ..backends.writes import partition
from ..rules.health import Problem, Standing
from ..rules.units import NEVER, to_datetime
from ..status import ChainStatus, LeaseStatus, State
from .describing import Reader

#: Up to this many chains are all listed.
LARGE = 10_000
#: In a larger fleet, this many chains of each crowd are listed, unless more are asked for.
EXAMPLES = 50

_STATES: dict[str, State] = {Standing.CALM: State.SCHEDULED, Standing.PAUSED: State.PAUSED, Standing.ENDED: State.ENDED}
_AT_REST = {*((state, ()) for state in _STATES.values()), (State.ORPHANED, (Problem.ORPHANED,))}

#: An actor and a state.
Kind = tuple[str, State]


class Crowd(NamedTuple):
    """An actor's run-time chains in one state. If they have a problem, it is only that they are orphaned."""

    actor: str
    state: State
    size: int
    #: Some of those that are due soonest, by name.
    examples: list[ChainStatus]

    @property
    def problems(self) -> tuple[Problem, ...]:
        return (Problem.ORPHANED,) if self.state is State.ORPHANED else ()


class Overview(NamedTuple):
    at: datetime
    #: Those that are in no crowd, by name.
    chains: list[ChainStatus]
    crowds: list[Crowd]
    leases: list[LeaseStatus]

    @property
    def total(self) -> int:
        return len(self.chains) + sum(crowd.size for crowd in self.crowds)


def read(
    store: Store, prefix: str = "", wanted: Callable[[str], object] | None = None, *, examples: int | None = 0
) -> Overview:
    """The chains whose names start with `prefix` and are `wanted`. Without the index it is slower, but the same.

    A crowd has at least this many `examples`. With None, there are no crowds.
    """
    reader, now = Reader(store), store.clock.now()
    most = sys.maxsize if examples is None else max(examples, EXAMPLES)
    counted = Counter[Kind]()
    # The index is by actor, so it can't answer for a pattern, or for a prefix that reaches past the colon into a key.
    count = _count(store, now, prefix) if examples is not None and wanted is None and ":" not in prefix else None
    if count is None:
        chains = reader.scan(prefix, wanted)
    else:
        # If the prefix leaves no more than `LARGE` chains, every one of them is listed.
        keys, left = count.split(most if count.taken > LARGE else LARGE)
        found = reader.describe(store.fetch([*count.others(), *keys]))
        chains = (chain for chain in found if chain.name.startswith(prefix))
        for (actor, standing), size in left.items():
            counted[actor, _STATES[standing] if reader.declarations.runs(actor) else State.ORPHANED] += size
    return Overview(to_datetime(now), *_gather(chains, counted, most), list(reader.leases.values()))


def _count(store: Store, until: int, prefix: str = "") -> Count | None:
    """None if counting would save little over a scan, which also finds records that the index is wrong about."""
    count = Count(store, until, prefix)
    return count if count.total > LARGE and count.doubtful < min(count.total / 2, MOST) else None


def due_by(store: Store, until: int) -> list[str] | None:
    """The keys of all chains that may have a pass due by then, among others. None if a scan would be as quick."""
    count = _count(store, until)
    return None if count is None else [*count.others(), *count.split(0)[0]]


def soonest(store: Store, actors: Iterable[str], count: int) -> Found:
    """About this many of the actors' run-time chains that will need attention first."""
    partitions = [partition(Standing.CALM, store.names.identity(actor)) for actor in actors]
    return store.read((), partitions, min(count, 4 * BATCH), -NEVER)


def kind(chain: ChainStatus) -> Kind | None:
    """The crowd that a chain may be counted in."""
    at_rest = chain.run_time and (chain.state, chain.problems) in _AT_REST
    if not at_rest or chain.override or (chain.backfill and chain.backfill.next) or chain.failing:
        return None
    return chain.steps[0], chain.state


def _gather(
    chains: Iterable[ChainStatus], counted: Mapping[Kind, int], most: int
) -> tuple[list[ChainStatus], list[Crowd]]:
    listed, sizes, total = [], Counter(counted), sum(counted.values())
    alike: defaultdict[Kind, list[ChainStatus]] = defaultdict(list)
    for chain in chains:
        total += 1
        if (crowd := kind(chain)) is None:
            listed.append(chain)
            continue
        sizes[crowd] += 1
        alike[crowd].append(chain)
        if total > LARGE and len(alike[crowd]) > 2 * most:
            alike[crowd] = nsmallest(most, alike[crowd], _by_due_time)
    crowds = []
    for crowd, size in sorted(sizes.items()):
        if size > len(alike[crowd]) or (total > LARGE and size > most):
            crowds.append(Crowd(*crowd, size, by_name(nsmallest(most, alike[crowd], _by_due_time))))
        else:
            listed += alike[crowd]
    return by_name(listed), crowds


def _by_due_time(chain: ChainStatus) -> datetime:
    return chain.next_at or chain.at


def by_name(chains: Iterable[ChainStatus]) -> list[ChainStatus]:
    return sorted(chains, key=lambda chain: chain.name)
