"""Keeps the backend in step with this worker: what it declares, that it lives, and what it knew before a rollback."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from ... import telemetry
from ...backends.findings import known_findings, read_manifests
from ...backends.store import BATCH, Apply, Edit, Store
from ...backends.writes import ATTENDED, PAUSES, PROCESSES, partition
from ...declaring.catalog import Plan
from ...errors import BackendError
from ...rules import changes, fleet, format_1, leases, records
from ...rules.fleet_records import PROCESS_PREFIX, SERVER_KEY, Fleet, Manifest, Process
from ...rules.health import Standing
from ...rules.records import BLANK, FLEET_KEY, FORMAT_VERSION, MANIFEST_PREFIX, Record, chain_key
from ...rules.units import MINUTE, NEVER, SECOND
from ..context import Context
from ..loops import logger
from ..queue.dispatcher import Dispatcher
from . import takeover, upkeep

#: How often declared chains are read again though nothing seems to have changed.
_RECHECK = 30 * SECOND
#: A process's record is written along with an announcement once it is as old as the first, and by itself at the second.
_REFRESH, _REFRESH_ALONE = 4 * SECOND, 10 * SECOND
_PROCESS_KEPT = 10 * MINUTE
#: A pause stays in the index this long, so that every worker reads it.
_PAUSE_SHOWN = 2 * SECOND
#: Records edited at a time. Each may hold a great deal of state, and an edit keeps it.
_CHUNK = 100


class Announcer:
    def __init__(self, context: Context, dispatcher: Dispatcher) -> None:
        self._context, self._store, self._dispatcher = context, context.store, dispatcher
        self._waited = self._waiting()
        #: The parts of the index that hold what this worker can run, and what it must hear of.
        self.partitions: list[str] = []
        self.declarations = fleet.Declarations({}, self._store.names)
        self._plan: Plan | None = None
        self._manifest = Manifest({}, ())
        #: The actors of which this worker has the latest code.
        self._latest_for: set[str] = set()
        #: The digest of this worker's manifest.
        self._digest = ""
        self._manifests: dict[str, Manifest] = {}
        self._live: list[str] | None = None
        self._checked_at: int | None = None
        self._since = self._started = self._described_at = self._pruned_at = self._restored_from = 0
        self._aliases: object = None
        self._left = False
        self._key = PROCESS_PREFIX + records.escape(context.worker)
        #: The findings that have been logged and still hold, and when each began.
        self._reported: dict[str, int] = {}

    def step(self) -> bool:
        """Gives whether there is more to do at once. Makes no call to the backend unless something is to be done."""
        context, store = self._context, self._store
        plan = context.plan
        if plan is not self._plan:
            store.read(())
        if takeover.must_wait(context):
            self._report()
            return False
        if plan is not self._plan or self._aliases != (store.names.directory.actors, store.names.directory.chains):
            self._adopt(plan)
        now, emptied_at = context.clock.now(), store.emptied_at
        self.announce(now)
        live = fleet.live(store.fleet.record.fleet, now)
        if live != self._live:
            self._read_manifests(live)
        # The backend's clock may step back, so here and below any change of time counts.
        if self._checked_at is None or emptied_at != self._restored_from or abs(now - self._checked_at) > _RECHECK:
            self._reconcile(plan)
            self._checked_at, self._restored_from = now, emptied_at
        self.vouch()
        self._take_in_pauses(now)
        self._prune(now)
        self._report()
        return self._knows_the_fleet(now) and upkeep.step(store, plan, self._latest_for)

    def vouch(self) -> None:
        """Repair any rollback that has been noticed. A worker that is stopping may be the only one that can."""
        if not takeover.must_wait(self._context):
            self._put_back()
            self._record_server()

    def announce(self, now: int) -> None:
        """Say that this manifest and this process are alive, if it is time to."""
        store = self._store
        known = store.fleet.record.fleet
        if known is not None and self._digest in known.manifests:
            self._since = known.manifests[self._digest].since
        edits: list[Edit] = []
        if announcing := fleet.needs_announcing(known, self._digest, now):
            joining = known is None or self._digest not in known.manifests
            manifest, self._since = self._manifest if joining else None, self._since or now
            edits.append(_Announce(store, self._digest, self._since, manifest, fleet.forgotten(known, now)))
        waiting, age = self._waiting(), abs(now - self._described_at)
        if describing := age >= (SECOND if waiting != self._waited else _REFRESH if announcing else _REFRESH_ALONE):
            self._waited = waiting
            edits.append(Apply(self._key, self._describe))
        store.update(edits)
        if describing:
            self._described_at = now
        if announcing and edits[0].seen and not edits[0].unreadable:
            store.fleet = edits[0].seen[0]

    def leave(self) -> None:
        """Delete this process's record. If the backend is away, another worker does so later."""
        self._left = True
        with suppress(BackendError):
            self._store.update([Apply(self._key, self._describe)])
            self.vouch()

    def _describe(self, record: Record, now: int) -> Record:
        if self._left:
            return BLANK
        context, self._started = self._context, self._started or now
        queues = tuple(filter(context.consumes, self._manifest.queues))
        busy, no_presence = sum(context.running.copy().values()), self._store.no_presence
        process = Process(self._started, now, context.threads, queues, busy, {}, *self._waited, no_presence)
        return replace(BLANK, process=process)

    def _waiting(self) -> tuple[dict[str, tuple[int, ...]], str]:
        """What only this process knows of those that wait: which chains do, and why messages can't be stored."""
        chains = self._dispatcher.chains_behind()
        queued = {key: tuple(map(leases.fingerprint, chains[key][:1000])) for key in sorted(chains)[:32]}
        return queued, self._context.refusal

    def _adopt(self, plan: Plan) -> None:
        store = self._store
        self._context.enter(plan)
        if store.fleet.record.v != FORMAT_VERSION:
            store.update([Apply(key, lambda record, now: BLANK) for key in format_1.OBSOLETE_KEYS])
        names, declared = store.names, plan.declared_steps()
        actors = plan.served(self._context.consumes)
        self.partitions = [
            *dict.fromkeys(partition(each, names.identity(name)) for name in actors for each in ATTENDED),
            *(partition(Standing.DECLARED, names.identity(name)) for name in actors if name in declared),
            PAUSES,
        ]
        self._manifest = Manifest(
            {name: records.digest(spec) for name, spec in plan.specs.items()},
            tuple(actors),
            tuple(sorted(plan.queues)),
            {name: plan.actors[spec.steps[0].actor].queue_name for name, spec in plan.specs.items()},
            records.digest(plan.listings),
        )
        self._digest = records.digest(self._manifest)
        for name in plan.specs.keys() - names.declared.values():
            logger.error(
                "The chain %r doesn't run, since that is an old name of %r. Release it.", name, names.chain(name)
            )
        self._aliases = names.directory.actors, names.directory.chains
        self._plan, self._checked_at, self._live, self._since = plan, None, None, 0

    def _read_manifests(self, live: list[str]) -> None:
        manifests = {digest: self._manifests[digest] for digest in live if digest in self._manifests}
        manifests[self._digest] = self._manifest
        manifests |= read_manifests(self._store, [digest for digest in live if digest not in manifests])
        by_age = {digest: manifests[digest] for digest in live if digest in manifests}
        self.declarations = fleet.Declarations(by_age, self._store.names)
        self._latest_for = {actor for actor, digest in self.declarations.actors.items() if digest == self._digest}
        self._manifests, self._live, self._checked_at = manifests, live, None

    def _reconcile(self, plan: Plan) -> None:
        ours = self._store.names.declared
        self._update(
            Apply(chain_key(each), partial(self._declare, plan, each, ours[each]), reread=True) for each in ours
        )
        now, declared = (
            self._context.clock.now(),
            [each.chain for each in self._store.watched.copy().values() if each.chain],
        )
        telemetry.declared(self._context.broker, declared, now, first=self._checked_at is None)

    def _declare(self, plan: Plan, identity: str, name: str, record: Record, now: int) -> Record:
        if record.chain is None or (
            self.declarations.chains.get(identity) == self._digest and self._knows_the_fleet(now)
        ):
            record = changes.declare(record, name, identity, plan.specs[name], now)
        chain = record.chain
        # Clearing the reminder brings back a chain that a reviver put aside as an orphan, and converts an old record.
        if chain is not None and (record.v != FORMAT_VERSION or (chain.reminder and chain.reminder.at == NEVER)):
            return record if record.hold else replace(record, chain=replace(chain, reminder=None))
        return record

    def _knows_the_fleet(self, now: int) -> bool:
        """False if a read has just shown a later deploy, whose declarations this worker would otherwise undo."""
        return fleet.live(self._store.fleet.record.fleet, now) == self._live

    def _put_back(self) -> None:
        """Write back the records that a rollback has undone. The store does so for any edit, even an empty one."""
        if earlier := self._store.continuity.earlier:
            self._update(Apply(key, lambda record, now: record) for key in tuple(earlier))

    def _take_in_pauses(self, now: int) -> None:
        """Writing a record again takes it out of the index of pauses."""
        if pauses := self._store.pauses:
            crowded = len(pauses) >= _CHUNK
            read = [key for key, at in pauses.copy().items() if crowded or abs(now - at) >= _PAUSE_SHOWN]
            self._update(Apply(key, _rewrite) for key in read)
            # Those that are left are found by the next read, unless another worker has taken them out.
            pauses.clear()

    def _prune(self, now: int) -> None:
        def drop(record: Record, now: int) -> Record:
            return BLANK if record.process is not None and record.process.seen <= now - _PROCESS_KEPT else record

        if abs(now - self._pruned_at) >= _PROCESS_KEPT // 10:
            found = self._store.read((), [PROCESSES], BATCH, _PROCESS_KEPT)
            self._update(Apply(key, drop) for key, snapshot in found.items() if snapshot.record.process)
            self._pruned_at = now

    def _record_server(self) -> None:
        """Tell other processes which server the data has been compared with, and what came of it."""
        store, continuity = self._store, self._store.continuity

        def compared(record: Record, now: int) -> Record:
            server = continuity.to_record(record.server)
            return record if record.server == server else replace(BLANK, server=server)

        if not store.server.unreadable and compared(store.server.record, 0) is not store.server.record:
            # The read before the write brings the store up to date with what others have recorded.
            store.update([edit := Apply(SERVER_KEY, compared, reread=True)])
            store.server = edit.seen[0] if edit.seen else store.server

    def _report(self) -> None:
        continuity, reported = self._store.continuity, {}
        for finding in known_findings(self._store, self._manifests):
            kind = finding.kind
            began = {"rollback": continuity.lost_at, "server_change": continuity.emptied_at}.get(kind, self._started)
            # Once for each event, though workers notice it at different times, and not for one that is long past.
            before = self._reported.get(kind, self._started - 2 * _RECHECK)
            reported[kind] = began if began > before + _RECHECK else before
            if reported[kind] != before:
                logger.warning("%s", finding.message)
                telemetry.incident(kind)
        self._reported = reported
        while self._store.incidents:
            telemetry.incident(self._store.incidents.popleft())

    def _update(self, edits: Iterable[Edit]) -> None:
        pending = list(edits)
        while chunk := pending[:_CHUNK]:
            del pending[:_CHUNK]
            self._store.update(chunk)
            for edit in chunk:
                if edit.unreadable is not None:
                    self._context.report_unreadable(*edit.unreadable)


def _rewrite(record: Record, now: int) -> Record:
    return replace(record) if record.chain else record


class _Announce(Edit):
    """Renews this worker's manifest, stores it if it is given, and deletes those that no worker has any more."""

    def __init__(self, store: Store, digest: str, since: int, manifest: Manifest | None, forget: list[str]) -> None:
        self._digests = [other for other in forget if other != digest] + ([digest] if manifest else [])
        super().__init__([FLEET_KEY, *(MANIFEST_PREFIX + each for each in self._digests)])
        self._store, self._digest, self._since, self._manifest = store, digest, since, manifest

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        current = records[0].fleet or Fleet(now, restored=self._store.emptied_at > 0)
        if self._manifest is None and self._digest not in current.manifests:
            return records
        forget = [
            digest for digest in fleet.forgotten(current, now) if digest in self._digests and digest != self._digest
        ]
        decided = [replace(BLANK, fleet=fleet.announce(current, self._digest, self._since, now, forget))]
        for digest, record in zip(self._digests, records[1:], strict=True):
            if digest == self._digest:
                record = replace(BLANK, manifest=self._manifest)
            decided.append(BLANK if digest in forget else record)
        return decided
