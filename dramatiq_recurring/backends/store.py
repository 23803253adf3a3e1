"""Applies rules to records: read, decide in Python, write if nothing has changed meanwhile, and otherwise repeat."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache

import msgspec

from ..errors import BackendError
from ..rules import chains, encoding, leases, outcomes, records
from ..rules.encoding import Unreadable
from ..rules.fleet_records import Fleet
from ..rules.frozen import Frozen
from ..rules.records import BLANK, FLEET_KEY, Entry, Record
from .base import Backend, Row, Write
from .clock import Clock

BATCH = 500
#: What rules raise on a record that is well formed but makes no sense. It must not stop the others.
NONSENSE = (ValueError, LookupError, ArithmeticError, TypeError)
#: Seconds that an edit may go on losing races.
_PATIENCE = 5.0


class Snapshot(Frozen, frozen=True):
    version: str
    record: Record
    #: Why the stored data can't be read, if it can't.
    unreadable: str = ""


MISSING = Snapshot("", BLANK)


class Edit:
    """One atomic change to one or more records."""

    #: Set by the store once the last decision has been written, or needed no write.
    done = False
    #: Set instead of deciding when a record can't be read: its key, and why.
    unreadable: tuple[str, str] | None = None

    def __init__(self, keys: Sequence[str], seen: Sequence[Snapshot] | None = None) -> None:
        self.keys = keys
        #: The records as last seen, which saves a read if they are still current. Once done, as they now are.
        self.seen = seen

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        """Give the records as they should be; those given back unchanged are not written. May be called again."""
        raise NotImplementedError

    def after_write(self) -> None:
        """Act on the last decision, once it is done."""


class Apply(Edit):
    """An edit of one record by a function."""

    def __init__(self, key: str, rule: Callable[[Record, int], Record], seen: Snapshot | None = None) -> None:
        super().__init__((key,), (seen,) if seen else None)
        self.rule = rule

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        return (self.rule(records[0], now),)


@lru_cache(maxsize=4096)
def partition(actor: str, run_time: bool) -> str:
    """Chains are indexed by what a worker needs in order to run them."""
    return ("stored:" if run_time else "declared:") + records.escape(actor)


class Store:
    def __init__(self, backend: Backend, clock: Clock) -> None:
        self.backend = backend
        self.clock = clock
        #: Every read fetches this too, so nothing is decided on fresh data without noticing that data was lost.
        self.fleet = MISSING
        #: When the backend is known to have lost its data, or 0.
        self.emptied_at = 0
        #: The furthest that each watched key has been seen to come, kept in case the backend loses it.
        self.watched: dict[str, Record] = {}

    def read(
        self, keys: Iterable[str], partitions: Sequence[str] = (), limit: int = 0, age: int = 0
    ) -> dict[str, Snapshot]:
        """Those of `keys` that exist, and up to `limit` records in `partitions` that have been due for `age`."""
        before, sent_at = self.fleet.record.fleet, self.clock.monotonic()
        now, rows = self.backend.read([FLEET_KEY, *keys], partitions, self.clock.now() - age, limit)
        self.clock.observe(now, sent_at)
        found = dict(map(self._open, rows))
        fleet = found.get(FLEET_KEY, MISSING)
        self._notice_loss(before, fleet.record.fleet)
        self.fleet = fleet
        return found

    def scan(self, prefix: str) -> Iterator[tuple[str, Snapshot]]:
        return map(self._open, self.backend.scan(prefix))

    def history(self, key: str) -> list[Entry]:
        entries = []
        for data in self.backend.history(key):
            try:
                entries.append(msgspec.json.decode(data, type=Entry))
            except msgspec.DecodeError:
                continue
        return sorted(entries, key=lambda entry: (entry.started, entry.number))

    def delete(self, key: str, snapshot: Snapshot) -> bool:
        """Delete a record whatever it holds, readable or not."""
        return self.backend.commit("", [[Write(key, snapshot.version, "")]])[1][0]

    def update(self, edits: Sequence[Edit]) -> None:
        """Carry out edits. If this raises, those that are not `done` may or may not have been written."""
        for first in range(0, len(edits), BATCH):
            pending, deadline = edits[first : first + BATCH], time.monotonic() + _PATIENCE
            while pending := self._attempt(pending):
                if time.monotonic() > deadline:
                    raise BackendError(f"Too many writers are competing for {pending[0].keys[0]}")

    def carry_out(self, edits: Sequence[Edit]) -> None:
        """`update`, and then tell each edit that is done, even if others are not."""
        try:
            self.update(edits)
        finally:
            for edit in edits:
                if edit.done:
                    edit.after_write()

    def _attempt(self, edits: Sequence[Edit]) -> list[Edit]:
        unseen = {key for edit in edits if edit.seen is None for key in edit.keys}
        found = self.read(unseen) if unseen else {}
        now, version = self.clock.now(), os.urandom(8).hex()
        again, changes, writers = [], [], []
        taken: set[str] = set()
        for edit in edits:
            fresh = edit.seen is None
            seen = edit.seen or [found.get(key, MISSING) for key in edit.keys]
            edit.seen = None
            if not taken.isdisjoint(edit.keys):
                again.append(edit)
                continue
            writes, after = self._decide(edit, seen, now, version)
            if writes:
                taken.update(edit.keys)
                changes.append(writes)
                writers.append((edit, after))
            elif fresh:
                edit.seen, edit.done = seen, True
            else:
                # Only a write proves that remembered records were current.
                again.append(edit)
        if changes:
            sent_at = self.clock.monotonic()
            backend_time, made = self.backend.commit(version, changes)
            self.clock.observe(backend_time, sent_at)
            for (edit, after), landed in zip(writers, made, strict=True):
                if landed:
                    edit.seen, edit.done = after, True
                    if self.watched:
                        self._watch(edit.keys[0], after[0].record)
                else:
                    again.append(edit)
        return again

    def _decide(
        self, edit: Edit, seen: Sequence[Snapshot], now: int, version: str
    ) -> tuple[list[Write], list[Snapshot]]:
        edit.unreadable = None
        current: list[Record] = []
        for snapshot in seen:
            if snapshot.unreadable:
                edit.unreadable = edit.keys[len(current)], snapshot.unreadable
                return [], []
            current.append(snapshot.record)
        writes, after = [], []
        try:
            for position, record in enumerate(edit.decide(current, now)):
                snapshot = seen[position]
                if record is not snapshot.record:
                    write = _write(edit.keys[position], snapshot, record)
                    writes.append(write)
                    snapshot = Snapshot(version, record) if write.data else MISSING
                after.append(snapshot)
        except NONSENSE as error:
            edit.unreadable = edit.keys[0], f"it is corrupt ({error!r})"
            return [], []
        return writes, after

    def _open(self, row: Row) -> tuple[str, Snapshot]:
        key, version, data = row
        try:
            record = encoding.decode(data)
        except Unreadable as unreadable:
            # Workers write the fleet record anew from what they know, so a damaged one needn't stop them all.
            return key, Snapshot(version, BLANK, "" if key == FLEET_KEY else str(unreadable))
        self._watch(key, record)
        return key, Snapshot(version, record)

    def _watch(self, key: str, record: Record) -> None:
        known = self.watched.get(key)
        if known is not None and leases.rank(record) >= leases.rank(known):
            self.watched[key] = record

    def _notice_loss(self, before: Fleet | None, fleet: Fleet | None) -> None:
        if fleet is None:
            if before is not None:
                self.emptied_at = self.clock.now()
        elif fleet.restored or (before is not None and before.born != fleet.born):
            self.emptied_at = max(self.emptied_at, fleet.born)


def _write(key: str, old: Snapshot, record: Record) -> Write:
    chain = record.chain
    if chain is None:
        # A shared lease stays for the sake of its token; a removed chain goes once its last pass has ended.
        needed = (
            record.hold or record.waiters or record.fleet or record.manifest or key.startswith(records.LEASE_PREFIX)
        )
        return Write(key, old.version, encoding.encode(record) if needed else "")
    attention = chains.attention(record)
    attend_at, where = (attention[0], partition(attention[1], chain.spec.run_time)) if attention else (0, "")
    previous = old.record.chain
    if chain.last is None or (previous is not None and previous.last is chain.last):
        return Write(key, old.version, encoding.encode(record), where, attend_at)
    slot, entry = outcomes.history_slot(chain), encoding.encode(chain.last)
    return Write(key, old.version, encoding.encode(record), where, attend_at, slot, entry)
