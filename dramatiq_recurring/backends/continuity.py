"""Notices that a backend has lost its data or may have gone back in time, and keeps what this process knew before."""

import threading

from ..rules import rollbacks
from ..rules.fleet import UNKNOWN, announced_at
from ..rules.fleet_records import Server
from ..rules.records import CHAIN_PREFIX, DIRECTORY_KEY, LEASE_PREFIX, Record
from .base import INFERRED, Identity
from .cache import Cache, Snapshot

#: To bound memory, only `_MOST_HEAVY` watched records of over `_HEAVY` bytes are kept with their saved state.
_HEAVY, _MOST_HEAVY = 4096, 128


class Continuity:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._lock = threading.Lock()
        #: The server that the data was last compared with. Any other refuses this process's writes.
        self.server = Identity("", "")
        self.compared = False
        #: When the backend last lost data or may have, and when it was last proved to. 0 for never.
        self.emptied_at = self.lost_at = 0
        #: The furthest that each watched key has been seen to come, however long ago.
        self.watched: dict[str, Record] = {}
        #: Copies from before `emptied_at` that have yet to be compared with what is stored.
        self.earlier: dict[str, Record] = {}
        self._heavy: set[str] = set()
        self._heard_at = 0

    def compare(
        self, server: Identity, stored: Server | None, before: Record, fleet: Record, read_at: int, now: int
    ) -> None:
        """Learn from a read. `before` is the fleet record as known when it was sent, and `fleet` as it gave it.

        `read_at` is when the server answered, which is long before `now` if the process has been stopped since.
        """
        old, new = before.fleet, fleet.fleet
        if old is UNKNOWN or new is UNKNOWN:
            old = new = None
        with self._lock:
            emptied_at = lost_at = 0
            if new is not None and (new.restored or (old is not None and old.born != new.born)):
                emptied_at = lost_at = new.born
            went_back = old is not None and (
                new is None or (old.born == new.born and 0 < fleet.revision < before.revision)
            )
            last = self.server if self.compared else stored if stored and _alike(stored.run, server.run) else None
            replaced = last and "" != last.run != server.run != "" and last.lineage != server.lineage
            if stored is not None:
                emptied_at, lost_at = max(emptied_at, stored.changed_at), max(lost_at, stored.lost_at)
            # Another thread may have heard from the new server while this one still had its `before` from the old.
            noticed = emptied_at >= self._heard_at > 0 or (
                went_back and not replaced and emptied_at > announced_at(old)
            )
            if (went_back or replaced) and not noticed:
                emptied_at = now
            if went_back:
                lost_at = emptied_at
            # If the clock has stepped back, the time of an earlier loss lies in the future, and would hold up claims.
            horizon = now + rollbacks.SETTLING
            if self.emptied_at > horizon:
                self.emptied_at = self.lost_at = 0
            if went_back or replaced or self.emptied_at < emptied_at <= horizon:
                self._set_aside()
                self.emptied_at = max(self.emptied_at, emptied_at)
            self.lost_at = max(self.lost_at, min(lost_at, self.emptied_at))
            self.server, self.compared, self._heard_at = server, True, read_at

    def to_record(self, stored: Server | None) -> Server:
        """What the record of the server should be. A run that the server gave is not replaced by an inferred one."""
        given = stored if stored and stored.run and not stored.run.startswith(INFERRED) else None
        source = given if given and self.server.run.startswith(INFERRED) else self.server
        return Server(source.run, source.lineage, self.emptied_at, self.lost_at)

    def _set_aside(self) -> None:
        copies = [(key, snapshot.record) for key, snapshot in self._cache.take().items()]
        for key, record in [*copies, *self.watched.copy().items()]:
            known = self.earlier.get(key)
            if key.startswith((CHAIN_PREFIX, LEASE_PREFIX, DIRECTORY_KEY)) and (
                known is None or rollbacks.later(record, known)
            ):
                self.earlier[key] = record

    def restored(self, key: str, stored: Record, now: int) -> Record:
        """The record as it should be, given any copy from before the rollback."""
        known = self.earlier.get(key)
        if known is None:
            return stored
        record = rollbacks.restore(stored, known, now, declared=key in self.watched)
        # A shared lease proves nothing, since one that is missing may have been deleted as idle.
        if record is not stored and record.chain is not None:
            self.lost_at = self.emptied_at
        return record

    def watch(self, key: str, snapshot: Snapshot) -> None:
        known, record = self.watched.get(key), snapshot.record
        if known is None or snapshot.unreadable or rollbacks.rank(record) < rollbacks.rank(known):
            return
        if snapshot.size > _HEAVY and key not in self._heavy:
            if len(self._heavy) < _MOST_HEAVY:
                self._heavy.add(key)
            else:
                record = rollbacks.without_state(record)
        self.watched[key] = record


def _alike(run: str, other: str) -> bool:
    return run.startswith(INFERRED) == other.startswith(INFERRED)
