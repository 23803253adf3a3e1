"""Applies rules to records: read, decide in Python, write if nothing has changed meanwhile, and otherwise repeat."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache

import msgspec

from ..errors import BackendError
from ..rules import chains, encoding, leases, outcomes, records
from ..rules.encoding import Unreadable
from ..rules.fleet_records import Fleet
from ..rules.records import BLANK, FLEET_KEY, Entry, Hold, Record
from .base import BATCH_BYTES, Backend, Row, Write
from .cache import MISSING as MISSING
from .cache import Cache
from .cache import Snapshot as Snapshot
from .clock import Clock
from .presence import Presence

BATCH = 500
#: What rules raise on a record that is well formed but makes no sense. It must not stop the others.
NONSENSE = (ValueError, LookupError, ArithmeticError, TypeError)
#: Seconds that an edit may go on losing races.
_PATIENCE = 5.0
#: The run on which each worker was found absent, or empty, for the length of one attempt.
_absences: ContextVar[dict[str, str]] = ContextVar("absences")


class Found(dict[str, Snapshot]):
    """Records by key."""

    #: Whether more may be due than were given, because of the limit or of their size.
    more = False


class Edit:
    """One atomic change to one or more records."""

    #: Set by the store once the last decision has been written, or needed no write.
    done = False
    #: Set instead of deciding when a record can't be read: its key, and why.
    unreadable: tuple[str, str] | None = None
    #: Whether to read the records first. That saves a call when another process has probably written them.
    reread = False

    def __init__(self, keys: Sequence[str], seen: Sequence[Snapshot] | None = None) -> None:
        self.keys = keys
        #: Once the edit is done, the records as they now are.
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
        self._cache = Cache()
        self._presence = Presence(backend, clock)
        self._run = ""

    @property
    def presence(self) -> str:
        """The run of the server on which this process is present. Empty if it isn't, or that can't be trusted."""
        return self._presence.run

    def keep_presence(self, worker: str) -> None:
        """Open this process's presence connection, or open it again. Makes no call if nothing is to be done."""
        self._presence.keep(worker, self._run)

    def drop_presence(self) -> None:
        self._presence.drop()

    def absent(self, hold: Hold) -> bool:
        """Whether the holder is proved dead: it was present on this run of the server, and no longer is."""
        if not hold.presence:
            return False
        answers = _absences.get({})
        if hold.worker not in answers:
            run, present = self.backend.present([hold.worker])
            answers[hold.worker] = "" if present else run
        return answers[hold.worker] == hold.presence

    def read(self, keys: Iterable[str], partitions: Sequence[str] = (), limit: int = 0, age: int = 0) -> Found:
        """Those of `keys` that exist, and up to `limit` records in `partitions` that have been due for `age`."""
        found, unread = self._read_page(list(keys), partitions, limit, age)
        while unread:
            page, unread = self._read_page(unread, partitions, limit, age)
            page.update({key: snapshot for key, snapshot in found.items() if key not in page})
            found = page
        return found

    def _read_page(
        self, keys: list[str], partitions: Sequence[str] = (), limit: int = 0, age: int = 0
    ) -> tuple[Found, list[str]]:
        """What one call gives, and the keys that it had no room for."""
        before, sent_at = self.fleet.record.fleet, self.clock.monotonic()
        asked = list(dict.fromkeys([FLEET_KEY, *keys]))
        now, rows, self._run = self.backend.read(asked, partitions, self.clock.now() - age, limit)
        self.clock.observe(now, sent_at)
        found = Found(map(self._open, rows))
        full = sum(len(row[2]) for row in rows) >= BATCH_BYTES
        answered = len(asked)
        if full and rows[-1][0] in asked:
            answered = asked.index(rows[-1][0]) + 1
        found.more = full or 0 < limit <= len(rows) - sum(key in found for key in asked)
        fleet = found.get(FLEET_KEY, MISSING)
        self._notice_loss(before, fleet.record.fleet)
        self.fleet = fleet
        self._cache.put([*((key, MISSING) for key in asked[:answered] if key not in found), *found.items()])
        return found, asked[answered:]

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
            cached = True
            while again := self._attempt(pending, cached):
                if len(again) < len(pending):
                    deadline = time.monotonic() + _PATIENCE
                elif time.monotonic() > deadline:
                    raise BackendError(f"Too many writers are competing for {pending[0].keys[0]}")
                pending, cached = again, False

    def carry_out(self, edits: Sequence[Edit]) -> None:
        """`update`, and then tell each edit that is done, even if others are not."""
        try:
            self.update(edits)
        finally:
            for edit in edits:
                if edit.done:
                    edit.after_write()

    def _attempt(self, edits: Sequence[Edit], cached: bool) -> list[Edit]:
        """Read, decide and commit once. Gives the edits that are not done."""
        run = self._run
        copies = [edit.seen or self._cache.get(edit.keys) if cached and not edit.reread else None for edit in edits]
        unseen = [key for edit, seen in zip(edits, copies, strict=True) if seen is None for key in edit.keys]
        found, unread = self._read_enough(unseen, len(edits[0].keys)) if unseen else (Found(), set())
        now, version, size = self.clock.now(), os.urandom(8).hex(), 0
        again, changes, writers = [], [], []
        taken: set[str] = unread
        asking = _absences.set({})
        try:
            for edit, copy in zip(edits, copies, strict=True):
                edit.seen = None
                if size >= BATCH_BYTES or not taken.isdisjoint(edit.keys):
                    again.append(edit)
                    continue
                seen = copy or [found.get(key, MISSING) for key in edit.keys]
                writes, after = self._decide(edit, seen, now, version)
                if copy is not None and len(writes) < len(seen):
                    # Only a write proves that a cached copy was current.
                    again.append(edit)
                elif writes:
                    taken.update(edit.keys)
                    changes.append(writes)
                    writers.append((edit, after))
                    for write in writes:
                        size += len(write.data)
                else:
                    edit.seen, edit.done = seen, True
        finally:
            _absences.reset(asking)
        if changes:
            sent_at = self.clock.monotonic()
            backend_time, made = self.backend.commit(version, changes, run or self._run)
            self.clock.observe(backend_time, sent_at)
            written: list[tuple[str, Snapshot]] = []
            for (edit, after), landed in zip(writers, made, strict=True):
                if landed:
                    edit.seen, edit.done = after, True
                    written += zip(edit.keys, after, strict=True)
                    if self.watched:
                        self._watch(edit.keys[0], after[0].record)
                else:
                    again.append(edit)
            self._cache.put(written)
        return again

    def _read_enough(self, keys: list[str], least: int) -> tuple[Found, set[str]]:
        """One page of `keys`, or more if it lacks some of the first `least`, and the keys that were not read."""
        found, unread = self._read_page(keys)
        if needed := [key for key in keys[:least] if key in unread]:
            found.update(self.read(needed))
        return found, set(unread).difference(needed)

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
                    snapshot = Snapshot(version, record, "", len(write.data)) if write.data else MISSING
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
            return key, Snapshot(version, BLANK, "" if key == FLEET_KEY else str(unreadable), len(data))
        self._watch(key, record)
        return key, Snapshot(version, record, "", len(data))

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
