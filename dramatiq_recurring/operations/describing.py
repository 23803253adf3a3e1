"""Turns stored records into what `status` and `history` report."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from itertools import islice

from ..backends.findings import read_manifests
from ..backends.store import NONSENSE, Snapshot, Store
from ..declaring import options, payloads
from ..rules import chains, cursors, fleet, grid, health, outcomes
from ..rules.chain_records import BADLY, ActionEntry, Cause, Chain, Entry, Kind, Outcome
from ..rules.fleet_records import Process
from ..rules.health import Problem
from ..rules.leases import LONGEST, term
from ..rules.records import Record
from ..rules.terms import layered, terms
from ..rules.units import DAY, NEVER, to_datetime, to_timedelta
from ..status import (
    Action,
    BackfillStatus,
    ChainDetail,
    ChainLease,
    ChainStatus,
    LeaseStatus,
    Override,
    PastPass,
    RunningPass,
    State,
    WorkerStatus,
)
from . import leases, names, occurrences, words

#: Shown as the reason for a pause.
SWITCHED_OFF = "switched off by enabled = false"
_OUTCOMES = {letter: outcome for outcome, letter in outcomes.LETTERS.items()}


def past_pass(entry: Entry, *, mended: bool = False) -> PastPass:
    return PastPass(
        entry.step,
        to_datetime(entry.occurrence),
        to_datetime(entry.started),
        to_timedelta(entry.ended - entry.started),
        entry.outcome,
        entry.error or None,
        entry.worker,
        entry.trace.partition("-")[0] or None,
        entry.attempt,
        entry.cause,
        entry.missed,
        entry.traceback or None,
        entry.number,
        None if entry.lateness is None else to_timedelta(entry.lateness),
        mended,
    )


def activity(items: Iterable[Entry | ActionEntry]) -> Iterator[PastPass | Action]:
    """A history, newest first."""
    well = set()
    for item in items:
        if isinstance(item, ActionEntry):
            yield action(item)
            continue
        yield past_pass(item, mended=item.outcome in BADLY and (item.step, item.occurrence) in well)
        if item.outcome is Outcome.SUCCEEDED:
            well.add((item.step, item.occurrence))


def action(stored: ActionEntry) -> Action:
    return Action(stored.action, to_datetime(stored.at), stored.by, stored.detail or None)


class Reader:
    """One look at the fleet: what its workers declare, and which shared leases are in use.

    Given `only`, it reads the holders of just those leases, and if that is empty it reads nothing of any lease.
    """

    def __init__(self, store: Store, only: Collection[str] | None = None) -> None:
        self._store, self.declarations = store, declarations(store)
        self.leases = leases.in_use(store, only) if only is None or only else {}

    def scan(self, prefix: str = "", wanted: Callable[[str], object] | None = None) -> Iterator[ChainStatus]:
        """Each chain whose name starts with `prefix` and is `wanted`, once, in no order."""
        return self.describe(self._store.scan_chains(prefix, wanted))

    def describe(self, found: Iterable[tuple[str, Snapshot]]) -> Iterator[ChainStatus]:
        now, seen = self._store.clock.now(), set()
        for key, snapshot in found:
            if key in seen:
                continue
            seen.add(key)
            reason, chain = snapshot.unreadable, snapshot.record.chain
            try:
                yield from [self._status(snapshot.record, chain, now)] if chain else ()
            except NONSENSE as error:
                reason = f"it is corrupt ({error!r})"
            if reason:
                name = chain.name if chain else self._store.names.name_in(key)
                yield ChainStatus(name, State.UNREADABLE, (Problem.UNREADABLE,), to_datetime(now), reason=reason)

    def detail(self, record: Record, chain: Chain, last_error: PastPass | None) -> ChainDetail:
        status = self._status(record, chain, now := self._store.clock.now())
        shared = {name: self._lease(name) for name in shared_leases(chain)}
        spec, given = chain.spec, {"catch_up": "once"} | layered(chain.spec.options, chain.intent.inherited)
        triggers = cursors.of_kinds(chain, Kind.TRIGGER, Kind.RERUN)
        coming = occurrences.to_come(record, chain, None, now + 100 * 365 * DAY, now)
        return ChainDetail(
            status,
            grid.cadence(status.schedule).schedule.explain(),
            grid.zone(status.schedule) or given.get("timezone"),
            tuple(islice((to_datetime(at) for at, _, cause in coming if cause is Cause.SCHEDULE), 5)),
            {name: options.written(name, value) for name, value in sorted(given.items())},
            {step.actor: to_timedelta(step.warn_after or step.allowance) for step in spec.steps},
            payloads.shown(spec.arguments),
            {step: mark.state for step, mark in chain.marks.items() if mark.state and step in status.steps},
            tuple(ChainLease(name, leases.held_by(it), it.waiting if it else 0) for name, it in shared.items()),
            last_error,
            action(chain.action) if chain.action else None,
            tuple(to_datetime(cursor.anchor + cursor.jitter) for cursor in triggers),
            spec.steps[0].secrets,
            tuple(old for old, new in names.renames(self._store.names).items() if new in (chain.name, *status.steps)),
        )

    def _status(self, record: Record, chain: Chain, now: int) -> ChainStatus:
        orphaned = self.declarations.orphaned(chain)
        spec, run, stale = chain.spec, chains.upcoming(chain), health.stale_at(chain)
        running, limits, scheduled = _running(record, now), terms(chain), chains.scheduled(chain)
        paused = chain.intent.pause.text if limits.enabled else SWITCHED_OFF
        state, reason = State.SCHEDULED, paused
        if running is not None:
            state = State.RUNNING
        elif orphaned:
            state = State.ORPHANED
        elif run is None:
            state = State.ENDED if paused is None else State.PAUSED
        elif run.due <= now and (obstacle := self._obstacle(chain, run.step, now)):
            state, reason = State.WAITING, obstacle
        elif run.tries:
            state = State.RETRYING
        succeeded_at = min([chain.marks.get(step.actor, chains.NO_STATE).succeeded_at or 0 for step in spec.steps])
        return ChainStatus(
            chain.name,
            state,
            health.problems(record, chain, now, orphaned=orphaned, stale=stale is not None and stale[0] < now),
            _read_at(now),
            chains.schedule(chain),
            tuple([step.actor for step in spec.steps]),
            spec.sequence,
            spec.run_time,
            to_datetime(run.due) if run else None,
            run.step if run else None,
            run.done if run else (),
            running,
            past_pass(chain.last) if chain.last else None,
            to_datetime(succeeded_at) if succeeded_at else None,
            _recent(chain.recent),
            chain.passes,
            chain.missed,
            to_datetime(stale[0]) if stale else None,
            stale[1] if stale else None,
            reason,
            _override(chain) if len(chain.cursors) > 1 else None,
            _backfill(chain) if len(chain.cursors) > 1 else None,
            to_datetime(scheduled.scheduled_at) if scheduled and paused is None else None,
            None if limits.ends_at == NEVER else to_datetime(limits.ends_at),
            health.failing(chain),
            paused,
        )

    def _obstacle(self, chain: Chain, step: str, now: int) -> str | None:
        """Why a pass that is due can't start."""
        needed = [name for each in chain.spec.steps if each.actor == step for name in each.leases]
        for name in needed:
            if holder := leases.held_by(self._lease(name)):
                return f"the lease {words.lease(name)} is held by {holder}"
        if emptied_at := self._store.emptied_at:
            ttl = layered(chain.spec.options, chain.intent.inherited).get("lease_ttl")
            # Actors that share a lease may give it different terms, which only workers know, so the longest is assumed.
            length = max(term(ttl, chains.schedule(chain)).length, LONGEST if needed else 0)
            if now < emptied_at + length:
                left = words.roughly(to_timedelta(emptied_at + length - now))
                return f"the backend has restarted, and a pass from before may hold its lease for up to {left} more"
        return None

    def _lease(self, name: str) -> LeaseStatus | None:
        return self.leases.get(leases.stored_as(self._store, name))


def declarations(store: Store) -> fleet.Declarations:
    """What the live workers declare or, with none alive, the app in this process."""
    store.read(())
    manifests = read_manifests(store, fleet.live(store.fleet.record.fleet, store.clock.now()))
    app = store.app() if store.app and not manifests and not store.fleet.unreadable else None
    return fleet.Declarations(manifests, store.names, app)


def shared_leases(chain: Chain) -> list[str]:
    return sorted({lease for step in chain.spec.steps for lease in step.leases})


def worker(name: str, process: Process, now: int) -> WorkerStatus:
    started, seen = to_datetime(process.started), to_datetime(process.seen)
    silent = now - process.seen > 2 * fleet.LIVE_FOR
    return WorkerStatus(name, started, seen, silent, process.threads, process.queues, process.running)


def _override(chain: Chain) -> Override | None:
    order, cursor = chain.intent.override, chains.override(chain)
    return Override(cursor.schedule, chain.spec.schedule, order.by, to_datetime(order.at)) if cursor else None


def _backfill(chain: Chain) -> BackfillStatus | None:
    """The latest, which may be over."""
    cursor = max((each for each in chain.cursors if each.backfill), key=lambda each: each.id, default=None)
    if cursor is None or (tally := cursor.backfill) is None:
        return None
    attempt = None if cursor.closed else cursor.attempt or cursors.pending(chain, cursor, terms(chain))
    going, over = chains.may_run(chain, cursor), tally.done == tally.total
    return BackfillStatus(
        ("running" if going else "paused") if attempt else ("finished" if over else "cancelled"),
        to_datetime(tally.start),
        to_datetime(tally.end),
        tally.total,
        tally.done,
        tally.failed,
        tuple(map(to_datetime, tally.failures)),
        to_datetime(attempt.scheduled_at) if attempt else None,
        tally.by,
        to_datetime(cursor.id),
    )


# A listing may have 100,000 chains. These caches let them share one time of reading, and a few tuples of outcomes.
_read_at = lru_cache(maxsize=1)(to_datetime)


@lru_cache(maxsize=1024)
def _recent(letters: str) -> tuple[Outcome, ...]:
    return tuple([_OUTCOMES[letter] for letter in letters])


def _running(record: Record, now: int) -> RunningPass | None:
    hold, chain = record.hold, record.chain
    if hold is None or chain is None or hold.expires <= now:
        return None
    times = map(to_datetime, (hold.occurrence, hold.started, hold.warn_at, hold.expires))
    occurrence, started_at, warn_at, expires_at = times
    done, total = hold.progress or (None, None)
    return RunningPass(
        hold.step,
        occurrence,
        started_at,
        warn_at,
        expires_at,
        hold.worker,
        record.token,
        hold.attempt,
        hold.cause,
        hold.cancelled,
        done,
        total,
        health.silent(hold, now),
    )
