"""The metrics that are observed when an exporter asks, rather than counted as things happen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from weakref import WeakKeyDictionary

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Observation

from .backends import Backend
from .backends.counting import Count
from .backends.lines import waiting_messages
from .backends.store import NONSENSE, Store
from .errors import BackendError
from .rules import chains, grid, health
from .rules.chain_records import Chain
from .rules.units import MILLISECOND, SECOND

PREFIX = "dramatiq_recurring."
#: Of each actor's run-time chains that have no problem, this many are read: those that are next due.
_SOONEST = 10
#: A reading of the run-time chains is reused for the first of these, plus the others for each chain read or counted.
_STANDS, _PER_READ, _PER_COUNTED = 30 * SECOND, MILLISECOND, MILLISECOND // 5

#: The stores of the workers in this process.
stores: list[Store] = []

#: By gauge, chain and actor.
_Values = dict[tuple[str, str, str], float]
_COMBINE: dict[str, Callable[[Iterable[float]], float]] = {"last_success.age": max, "stale": sum, "stale_in": min}
#: When each backend's run-time chains were read, how long that stands, and what it gave.
_readings: WeakKeyDictionary[Backend, tuple[int, int, _Values]] = WeakKeyDictionary()
#: Each actor and lease that has been seen to have a line.
_lines: set[tuple[str, str]] = set()


def label(chain: Chain) -> str:
    """The chain's name without its key: a series for each tenant would swamp a metrics backend."""
    return chain.name if chain.spec.sequence else chain.spec.steps[0].actor


def _own_stores() -> list[Store]:
    """A new store for each backend. Reading through a worker's store would push its records out of its cache."""
    return [Store(*pair) for pair in {store.backend: store.clock for store in tuple(stores)}.items()]


def _measure(found: Iterable[Chain | None], now: int) -> _Values:
    values = defaultdict[tuple[str, str, str], list[float]](list)
    for chain in filter(None, found):
        with suppress(*NONSENSE):
            deadline, late_step = health.stale_at(chain) or (now, None)
            for step in chain.spec.steps:
                series = label(chain), step.actor
                values["stale", *series].append(step.actor == late_step and deadline < now)
                if step.actor == late_step:
                    values["stale_in", *series].append((deadline - now) / SECOND)
                # A one-off is not expected to succeed again, nor before its time.
                if not chain.spec.run_time or grid.cadence(chain.spec.schedule).once is None:
                    succeeded_at = chain.marks.get(step.actor, chains.NO_STATE).succeeded_at or chain.since
                    values["last_success.age", *series].append((now - succeeded_at) / SECOND)
    return {key: _COMBINE[key[0]](each) for key, each in values.items()}


def _run_time(store: Store) -> _Values:
    backend, now = store.backend, store.clock.now()
    read_at, stands, values = _readings.get(backend, (0, 0, {}))
    if abs(now - read_at) >= stands:
        keys = (count := Count(store, now)).split(_SOONEST)[0]
        values = _measure((snapshot.record.chain for _, snapshot in store.fetch(keys)), now)
        _readings[backend] = now, _STANDS + _PER_READ * len(keys) + _PER_COUNTED * count.total, values
    return values


def _observe(gauge: str, _: CallbackOptions) -> Iterator[Observation]:
    parts: list[_Values] = []
    for own in _own_stores():
        ours = [store for store in tuple(stores) if store.backend is own.backend]
        declared = {key: record.chain for store in ours for key, record in store.watched.copy().items()}
        parts.append(_measure(declared.values(), own.clock.now()))
        with suppress(BackendError):
            parts.append(_run_time(own))
    for key in {key for part in parts for key in part if key[0] == gauge}:
        value = _COMBINE[gauge](part[key] for part in parts if key in part)
        yield Observation(value, {PREFIX + "chain": key[1], PREFIX + "actor": key[2]})


def _waiting(_: CallbackOptions) -> Iterator[Observation]:
    """A line that has emptied goes on at zero. Left out, it would seem to keep its last length for minutes."""
    with suppress(BackendError):
        waiting = sum(map(waiting_messages, _own_stores()), Counter[tuple[str, str]]())
        _lines.update(waiting)
        for actor, lease in tuple(_lines) if stores else ():
            yield Observation(waiting[actor, lease], {PREFIX + "actor": actor, PREFIX + "lease": lease})


def _workers(_: CallbackOptions) -> list[Observation]:
    """Reported even by a worker that declares no chain, so that its absence means that no worker is alive."""
    return [Observation(len(stores))] if stores else []


meter = metrics.get_meter("dramatiq_recurring")
meter.create_observable_up_down_counter(PREFIX + "worker.count", [_workers], "{worker}", "Workers that are running.")
meter.create_observable_gauge(PREFIX + "lease.waiting", [_waiting], "{message}", "Messages that wait for a lease.")
for _name, _unit, _description in [
    ("last_success.age", "s", "Time since the last success began."),
    ("stale", "{chain}", "Chains that are stale."),
    ("stale_in", "s", "Time until a chain is stale, unless a pass goes well."),
]:
    meter.create_observable_gauge(PREFIX + _name, [partial(_observe, _name)], _unit, _description)
