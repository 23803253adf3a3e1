"""Applies rules to records: read, decide in Python, write if nothing has changed meanwhile, and otherwise repeat."""

import os
import time
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from itertools import repeat

from ..errors import BackendError
from ..rules import format_1, rollbacks
from ..rules.records import BLANK, FORMAT_VERSION, Hold, Record
from ..rules.units import SECOND
from .base import BATCH_BYTES, Backend, Rejected, Write
from .cache import MISSING, Snapshot
from .clock import Clock
from .edits import Apply, Edit
from .presence import Presence
from .reader import BATCH, NONSENSE, Found, Reader
from .writes import partition, prepare

__all__ = ["BATCH", "MISSING", "NONSENSE", "Apply", "Edit", "Found", "Snapshot", "Store", "partition"]

#: Seconds that an edit may go on losing races.
_PATIENCE = 5.0
#: A process that has had no reply for this long reads before it writes. Its connection may have been dropped, and
#: only a read can safely be sent again.
_IDLE = 2 * SECOND
#: The run on which each worker was found absent, or empty, for the length of one attempt.
_absences: ContextVar[dict[str, str]] = ContextVar("absences")

#: An edit's writes, and its records as they will then be.
_Change = tuple[Edit, list[Write], list[Snapshot]]


class Store(Reader):
    def __init__(self, backend: Backend, clock: Clock) -> None:
        super().__init__(backend, clock)
        #: The keys of records that are slow to write.
        self.big = self._cache.big
        #: The kind of each thing that has gone wrong with a record, until a worker counts it.
        self.incidents: deque[str] = deque(maxlen=1000)
        self._presence = Presence(backend, clock)

    @property
    def presence(self) -> str:
        """The run of the server on which this process is present. Empty if it isn't, or that can't be trusted."""
        return self._presence.stamp

    @property
    def no_presence(self) -> str:
        """Why this process was refused presence, if it was."""
        return self._presence.lacking

    def keep_presence(self, worker: str) -> None:
        """Open this process's presence connection, and keep it and the others open. Most calls do nothing."""
        self._presence.keep(worker, self.continuity.server.run)

    def drop_presence(self) -> None:
        self._presence.drop()

    def absent(self, hold: Hold) -> bool:
        """Whether the holder is proved dead: it was present on this run of the server, and no longer is."""
        if not (judged_on := self._presence.judges(hold)):
            return False
        answers = _absences.get({})
        if hold.worker not in answers:
            run, present = self.backend.present([hold.worker])
            answers[hold.worker] = "" if present else run
        return answers[hold.worker] == judged_on

    def delete(self, key: str, snapshot: Snapshot) -> bool:
        """Delete a record whatever it holds, readable or not."""
        return self.backend.commit("", [[Write(key, snapshot.version, "")]], self.continuity.server.run)[1][0]

    def update(self, edits: Sequence[Edit]) -> None:
        """Carry out edits. If this raises, those that are not `done` may or may not have been written."""
        for first in range(0, len(edits), BATCH):
            pending, deadline = edits[first : first + BATCH], time.monotonic() + _PATIENCE
            cached = self._answered_at is not None and self.clock.monotonic() < self._answered_at + _IDLE
            while again := self._attempt(pending, cached):
                if len(again) < len(pending):
                    deadline = time.monotonic() + _PATIENCE
                elif time.monotonic() > deadline:
                    raise BackendError(f"Too many writers are competing for {pending[0].keys[0]}")
                pending, cached = again, False

    def insist(self, edits: Sequence[Edit]) -> None:
        """`update`, and wait a little for any record that a worker of the previous release holds."""
        deadline = time.monotonic() + _PATIENCE
        self.update(edits)
        while time.monotonic() < deadline:
            if not (edits := [edit for edit in edits if edit.unreadable and edit.unreadable[1] == format_1.HELD]):
                break
            time.sleep(0.1)
            self.update(edits)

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
        run = self.continuity.server.run
        copies = [self._cache.get(edit.keys) if cached and not edit.reread else None for edit in edits]
        found, busy = self._read_for([edit for edit, copy in zip(edits, copies, strict=True) if copy is None])
        now, version, size = self.clock.now(), os.urandom(8).hex(), 0
        changes: list[_Change] = []
        asking = _absences.set({})
        try:
            for edit, copy in zip(edits, copies, strict=True):
                edit.seen, edit.done = None, False
                if size >= BATCH_BYTES or not busy.isdisjoint(edit.keys):
                    continue
                seen = copy or [found.get(key, MISSING) for key in edit.keys]
                writes, after = self._decide(edit, seen, now, version)
                if copy is not None and len(writes) < len(seen):
                    # Only a write proves that a cached copy was current.
                    continue
                if writes:
                    busy.update(edit.keys)
                    changes.append((edit, writes, after))
                    for write in writes:
                        size += len(write.data) + len(write.entry)
                else:
                    edit.seen, edit.done = seen, True
        finally:
            _absences.reset(asking)
        if changes:
            self._commit(version, changes, run or self.continuity.server.run)
        if earlier := self.continuity.earlier:
            for edit in edits:
                if edit.done:
                    for key in edit.unreadable[:1] if edit.unreadable else edit.keys:
                        earlier.pop(key, None)
        return [edit for edit in edits if not edit.done]

    def _read_for(self, edits: list[Edit]) -> tuple[Found, set[str]]:
        """One page of the edits' records, or more if the first needs it, and the keys that were not read."""
        if not edits:
            return Found(), set()
        found, unread = self._read_page([key for edit in edits for key in edit.keys])
        if needed := [key for key in edits[0].keys if key in unread]:
            found.update(self.read(needed))
        return found, set(unread).difference(needed)

    def _decide(
        self, edit: Edit, seen: Sequence[Snapshot], now: int, version: str
    ) -> tuple[list[Write], list[Snapshot]]:
        continuity, keys, edit.unreadable = self.continuity, edit.keys, None
        current: list[Record] = []
        for snapshot in seen:
            if snapshot.unreadable:
                edit.unreadable = keys[len(current)], snapshot.unreadable
                return [], []
            current.append(snapshot.record)
        writes, after = [], []
        try:
            if continuity.earlier:
                current = [continuity.restored(key, record, now) for key, record in zip(keys, current, strict=True)]
            for position, record in enumerate(edit.decide(current.copy(), now)):
                snapshot = seen[position]
                if record is not snapshot.record:
                    if snapshot.record.v != FORMAT_VERSION and format_1.held(snapshot.record, record, now):
                        edit.unreadable = keys[position], format_1.HELD
                        return [], []
                    record = rollbacks.stamp(snapshot.record, current[position], record, now, continuity.emptied_at)
                    write, record = prepare(keys[position], snapshot, record, self.names, now)
                    writes.append(write)
                    snapshot = Snapshot(version, record, "", len(write.data)) if write.data else MISSING
                after.append(snapshot)
        except NONSENSE as error:
            edit.unreadable = keys[0], f"it is corrupt ({error!r})"
            return [], []
        return writes, after

    def _commit(self, version: str, changes: list[_Change], run: str) -> None:
        sent_at = self.clock.monotonic()
        try:
            backend_time, made = self.backend.commit(version, [change[1] for change in changes], run)
        except Rejected as error:
            if half := len(changes) // 2:
                # Halved until the write at fault is alone.
                self._commit(version, changes[:half], run)
                return self._commit(version, changes[half:], run)
            edit = changes[0][0]
            edit.done, edit.unreadable = True, (edit.keys[0], f"the backend refuses to store it ({error})")
            edit.seen = [Snapshot("", BLANK, edit.unreadable[1])] * len(edit.keys)
            return self.incidents.append("rejected_write")
        self._answered_at = sent_at
        self.clock.observe(backend_time, sent_at)
        written: list[tuple[str, Snapshot]] = []
        for (edit, _, after), landed in zip(changes, made, strict=True):
            if landed:
                edit.seen, edit.done = after, True
                written += zip(edit.keys, after if edit.cache else repeat(MISSING), strict=False)
        return self._remember(written)
