"""What operators do to chains. It needs only a backend, so it works from any process and with every worker dead."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from urllib.parse import unquote

from msgspec.structs import replace

from .. import status
from ..backends.store import NONSENSE, Apply, Snapshot, Store
from ..declaring.options import suggest
from ..errors import BackendError, ChainNotFound
from ..rules import chains, fleet
from ..rules.records import CHAIN_PREFIX, LEASE_PREFIX, MANIFEST_PREFIX, Chain, Record, chain_key, escape
from ..status import ChainStatus, PastPass

REASON_LIMIT = 1000
#: Comparing a wrong name with every chain's would take longer than it is worth.
_SUGGESTED_FROM = 5000


class Control:
    """Each method raises `ChainNotFound` for a wrong name, and `BackendError` if the backend fails."""

    def __init__(self, store: Store | None = None) -> None:
        self._store = store

    @property
    def store(self) -> Store:
        assert self._store is not None
        return self._store

    def status(self, prefix: str = "") -> list[ChainStatus]:
        """Every chain whose name starts with `prefix`, by name."""
        store = self.store
        declarations = self._declarations()
        now = store.clock.now()
        holders = {
            unquote(key.removeprefix(LEASE_PREFIX)): f"{hold.step} on {hold.worker}"
            for key, snapshot in store.scan(LEASE_PREFIX)
            if (hold := snapshot.record.hold) is not None and hold.expires > now
        }
        found = {}
        for key, snapshot in store.scan(CHAIN_PREFIX + escape(prefix)):
            if snapshot.unreadable:
                name = unquote(key.removeprefix(CHAIN_PREFIX))
                found[name] = status.unreadable(name, snapshot.unreadable, now)
            elif (chain := snapshot.record.chain) is not None:
                orphaned = declarations.orphaned(chain)
                try:
                    found[chain.name] = status.describe(snapshot.record, chain, now, orphaned=orphaned, holders=holders)
                except NONSENSE as error:
                    found[chain.name] = status.unreadable(chain.name, f"it is corrupt ({error!r})", now)
        return [found[name] for name in sorted(found)]

    def history(self, name: str) -> list[PastPass]:
        """The latest passes of a chain, or of one step of a sequence, newest first. About 20 a step are kept."""
        chain, step = self._find(name)
        entries = self.store.history(chain_key(chain))
        return [status.past_pass(entry) for entry in reversed(entries) if step in (None, entry.step)]

    def pause(self, name: str, reason: str = "") -> None:
        """Start no more passes until `resume`, through any deploy. A running pass finishes."""
        if len(reason) > REASON_LIMIT:
            raise ValueError(f"The reason is over the limit of {REASON_LIMIT} characters.")
        reason = reason.encode(errors="replace").decode()
        self._change(self._whole(name), lambda record, chain, now: replace(record, chain=chains.pause(chain, reason)))

    def resume(self, name: str) -> None:
        """Undo `pause`. Occurrences that fell meanwhile are subject to `catch_up`."""
        self._change(self._whole(name), lambda record, chain, now: replace(record, chain=chains.resume(chain, now)))

    def trigger(self, name: str) -> None:
        """Run a chain, a whole sequence or one step now, under its leases, even if paused. The schedule stays."""
        target, step = self._find(name)
        self._change(target, lambda record, chain, now: replace(record, chain=chains.trigger(record, chain, step, now)))

    def cancel(self, name: str) -> bool:
        """Interrupt the running pass with `PassCancelled`. It fails, with no retry. Gives whether one was running."""
        target, step = self._find(name)

        def rule(record: Record, chain: Chain, now: int) -> Record:
            hold = record.hold
            if hold is None or hold.expires <= now or step not in (None, hold.step):
                return record
            return replace(record, hold=replace(hold, cancelled=True))

        hold = self._change(target, rule).hold
        return hold is not None and hold.cancelled

    def remove(self, name: str) -> None:
        """Delete a chain with its state and history. A running pass finishes. Refused while a worker declares it."""
        key = chain_key(name)
        snapshot = self.store.read([key]).get(key)
        if snapshot is not None and snapshot.unreadable:
            if not self.store.delete(key, snapshot):
                raise BackendError(f"The record of {name!r} changed while it was being removed. Try again.")
            return
        if self._whole(name) in self._declarations().specs:
            raise ValueError(
                f"A live worker declares {name!r}, and would create it again. Pause it, or change the code first."
            )
        self._change(name, lambda record, chain, now: replace(record, chain=None))

    def _declarations(self) -> fleet.Declarations:
        store = self.store
        store.read(())
        current, now = store.fleet.record.fleet, store.clock.now()
        found = store.read([MANIFEST_PREFIX + digest for digest in fleet.live(current, now)])
        manifests = {
            key.removeprefix(MANIFEST_PREFIX): s.record.manifest for key, s in found.items() if s.record.manifest
        }
        return fleet.Declarations(current, manifests, now)

    def _change(self, name: str, rule: Callable[[Record, Chain, int], Record]) -> Record:
        edit = Apply(chain_key(name), lambda record, now: rule(record, record.chain, now) if record.chain else record)
        self.store.update([edit])
        assert edit.seen is not None
        return _readable(name, edit.seen[0])

    def _whole(self, name: str) -> str:
        chain, step = self._find(name)
        if step is not None:
            raise ChainNotFound(f"{name!r} is a step. Name its sequence, {chain!r}.")
        return chain

    def _find(self, name: str) -> tuple[str, str | None]:
        """The chain that a name means, and the step if it names one: by itself, or as `sequence/step`."""
        key = chain_key(name)
        snapshot = self.store.read([key]).get(key)
        if snapshot is not None and _readable(name, snapshot).chain is not None:
            return name, None
        names, steps = [], []
        for chain in self._chains():
            names.append(chain.name)
            if chain.spec.sequence:
                steps += [(chain.name, step.actor) for step in chain.spec.steps]
        matches = sorted({(chain, step) for chain, step in steps if name in (step, f"{chain}/{step}")})
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = " or ".join(repr(f"{chain}/{step}") for chain, step in matches)
            raise ChainNotFound(f"{name!r} is a step of several sequences. Write {choices}.")
        # Names that sort beside the wrong one are the likeliest to be near it.
        names.sort(key=lambda other: other[: len(name) // 2] != name[: len(name) // 2])
        hint = suggest(name[:300], [step for _, step in steps] + names[:_SUGGESTED_FROM])
        raise ChainNotFound(f"There is no chain named {name!r}.{hint if names else ' The backend has no chains.'}")

    def _chains(self) -> Iterator[Chain]:
        return filter(None, (snapshot.record.chain for _, snapshot in self.store.scan(CHAIN_PREFIX)))


def _readable(name: str, snapshot: Snapshot) -> Record:
    if snapshot.unreadable:
        raise BackendError(f"The record of {name!r} can't be read, because {snapshot.unreadable}.")
    return snapshot.record
