"""Keeps the backend in step with what this worker declares: at boot, through deploys, and after a loss of data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from .. import telemetry
from ..backends.store import Apply, Edit, Store, partition
from ..declaring.catalog import Plan
from ..rules import chains, fleet, leases, records
from ..rules.fleet_records import Fleet, Manifest
from ..rules.records import BLANK, FLEET_KEY, MANIFEST_PREFIX, Chain, Record, chain_key
from ..rules.units import SECOND
from .context import Context
from .loop import logger

#: How often declared chains are read again though nothing seems to have changed.
_RECHECK = 30 * SECOND


class Announcer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._store = context.store
        #: The parts of the index that hold what this worker can run.
        self.partitions: list[str] = []
        self.declarations = fleet.Declarations(None, {}, 0)
        self._plan: Plan | None = None
        self._manifest = Manifest({}, ())
        self._digest = ""
        self._since = 0
        self._manifests: dict[str, Manifest] = {}
        self._live: list[str] = []
        self._checked_at: int | None = None
        self._restored_from = 0

    def step(self) -> None:
        """Makes no call to the backend unless something is to be done."""
        context, store = self._context, self._store
        plan = context.plan
        if plan is not self._plan:
            store.read(())
            self._adopt(plan)
        now = context.clock.now()
        self.announce(now)
        live = fleet.live(store.fleet.record.fleet, now)
        if live != self._live:
            self._read_manifests(live, now)
        if self._checked_at is None or now - self._checked_at > _RECHECK or store.emptied_at > self._restored_from:
            self._reconcile(plan)
            self._checked_at = now

    def watched(self) -> tuple[int, Iterable[Chain]]:
        return self._context.clock.now(), [
            record.chain for record in tuple(self._store.watched.values()) if record.chain
        ]

    def _adopt(self, plan: Plan) -> None:
        actors = sorted(name for name, actor in plan.actors.items() if self._context.consumes(actor.queue_name))
        declared = plan.declared_steps()
        self.partitions = [partition(name, True) for name in actors] + [
            partition(name, False) for name in actors if name in declared
        ]
        self._manifest = Manifest({name: records.digest(spec) for name, spec in plan.specs.items()}, tuple(actors))
        self._digest = records.digest(self._manifest)
        for name in plan.specs:
            self._store.watched.setdefault(chain_key(name), BLANK)
        self._plan, self._checked_at, self._since = plan, None, 0

    def announce(self, now: int) -> None:
        known = self._store.fleet.record.fleet
        if known is not None and self._digest in known.manifests:
            self._since = known.manifests[self._digest].since
        if not fleet.needs_announcing(known, self._digest, now):
            return
        joining = known is None or self._digest not in known.manifests
        manifest, self._since = self._manifest if joining else None, self._since or now
        edit = _Announce(self._store, self._digest, self._since, manifest, fleet.forgotten(known, now))
        self._store.update([edit])
        assert edit.seen is not None
        self._store.fleet = edit.seen[0]

    def _read_manifests(self, live: list[str], now: int) -> None:
        manifests = {digest: self._manifests[digest] for digest in live if digest in self._manifests}
        manifests[self._digest] = self._manifest
        if unknown := [MANIFEST_PREFIX + digest for digest in live if digest not in manifests]:
            for key, snapshot in self._store.read(unknown).items():
                if snapshot.record.manifest is not None:
                    manifests[key.removeprefix(MANIFEST_PREFIX)] = snapshot.record.manifest
        self.declarations = fleet.Declarations(self._store.fleet.record.fleet, manifests, now)
        self._manifests, self._live, self._checked_at = manifests, live, None

    def _reconcile(self, plan: Plan) -> None:
        emptied_at = self._store.emptied_at
        edits = [Apply(chain_key(name), partial(self._declare, plan, name)) for name in plan.specs]
        self._store.update(edits)
        for edit in edits:
            if edit.unreadable is not None:
                self._context.report_unreadable(*edit.unreadable)
        if self._checked_at is None:
            for chain in {chain.spec.steps: chain for chain in self.watched()[1]}.values():
                telemetry.announced(chain)
        if emptied_at > self._restored_from:
            # Once for each loss, and not for one that is long past.
            if self._restored_from + _RECHECK < emptied_at > self._context.clock.now() - _RECHECK:
                logger.warning("The backend lost its data. Declared chains are restored, and resume after one lease.")
            self._restored_from = emptied_at

    def _declare(self, plan: Plan, name: str, record: Record, now: int) -> Record:
        if self._store.emptied_at > self._restored_from:
            record = leases.restore(record, self._store.watched[chain_key(name)], now)
        if record.chain is None or self.declarations.specs.get(name) == self._manifest.chains[name]:
            record = chains.adopt(record, name, plan.specs[name], now)
        chain = record.chain
        if chain is not None and chain.attend_at is None and chains.upcoming(chain) and not chains.running(record):
            return replace(record, chain=chains.unsent(chain, now))
        return record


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
