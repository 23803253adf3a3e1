"""Reads records, and learns from each read what the backend's time is and whether it has gone back."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from ..errors import BackendError
from ..rules import chains, changes, encoding, format_1
from ..rules.encoding import Newer, Unreadable
from ..rules.fleet import UNKNOWN
from ..rules.fleet_records import SERVER_KEY, Directory, Manifest
from ..rules.names import Names
from ..rules.records import BLANK, DIRECTORY_KEY, FLEET_KEY, FORMAT_VERSION, Record, chain_key
from ..rules.units import SECOND
from .base import BATCH_BYTES, Backend, Disconnected
from .cache import MISSING, Cache, Snapshot
from .clock import Clock
from .continuity import Continuity
from .sockets import NOT_PRIMARY
from .writes import PAUSES

BATCH = 500
#: What rules raise on a record that is well formed but makes no sense. It must not stop the others.
NONSENSE = (ValueError, LookupError, ArithmeticError, TypeError)
#: Every read fetches these too.
_ALWAYS = (FLEET_KEY, SERVER_KEY, DIRECTORY_KEY)
#: Seconds for which the server's cautions are kept before it is asked again.
_CAUTIONS_STAND = 30.0
#: Beside an old Postgres snapshot, `read_due` looks back `_LOOK_BACK`, and at the whole index every `_LOOK_AT_ALL`.
_LOOK_BACK, _LOOK_AT_ALL = 10 * SECOND, 30 * SECOND
_CHAIN_PARTITIONS = ("declared:", "stored:", "calm:")


class Found(dict[str, Snapshot]):
    """Records by key."""

    #: Whether more may be due than were given, because of the limit or of their size.
    more = False


class Reader:
    def __init__(self, backend: Backend, clock: Clock) -> None:
        self.backend = backend
        self.clock = clock
        #: Every read fetches these too, so nothing is decided on fresh data without noticing that data was lost.
        self.fleet = self.server = MISSING
        self.names = Names(Directory())
        #: Gives what the app in this process declares, if there is one.
        self.app: Callable[[], Manifest | None] | None = None
        self._directory = MISSING
        self._code: tuple[Collection[str], Collection[str]] = (), ()
        self._cache = Cache()
        self.continuity = Continuity(self._cache)
        self.watched = self.continuity.watched
        #: Chains that reads have found in the index of pauses, and when each was paused.
        self.pauses: dict[str, int] = {}
        #: When the last call that was answered was made. None if a read has lost its connection since.
        self._answered_at: int | None = None
        self._cautions: dict[str, str] = {}
        self._cautions_until = 0.0
        #: For each `age` that is polled: where the next poll starts, and when one next looks at all times.
        self._polls: dict[int, tuple[int, int]] = {}

    @property
    def emptied_at(self) -> int:
        """When the backend was last found to have lost data, or to be a server that may have. 0 for never."""
        return self.continuity.emptied_at

    def cautions(self) -> dict[str, str]:
        """What the backend last said, which is asked again twice a minute."""
        if time.monotonic() >= self._cautions_until:
            self._cautions, self._cautions_until = self.backend.cautions(), time.monotonic() + _CAUTIONS_STAND
        return self._cautions

    def speak(self, actors: Collection[str], declared: Collection[str]) -> None:
        """Read records in these names of actors and of declared chains, whatever other deploys call them."""
        self._code = actors, declared
        self.names = Names(self.names.directory, actors, declared)

    def cached(self, key: str) -> Record:
        """The copy that this process saw last, which may be out of date. `BLANK` if it has none."""
        copies = self._cache.get((key,))
        return copies[0].record if copies else BLANK

    def read(self, keys: Iterable[str], partitions: Sequence[str] = (), limit: int = 0, age: int = 0) -> Found:
        """Those of `keys` that exist, and up to `limit` records in `partitions` that have been due for `age`."""
        found, unread = self._read_page(list(keys), partitions, limit, age)
        while unread:
            page, unread = self._read_page(unread, partitions, limit, age)
            found.update(page)
            found.more = page.more
        if PAUSES in partitions:
            for key, snapshot in found.items():
                if (chain := snapshot.record.chain) is not None and chains.attention(snapshot.record) is None:
                    self.pauses[key] = chain.intent.pause.at
        return found

    def read_due(self, keys: Sequence[str], partitions: Sequence[str], limit: int, age: int = 0) -> Found:
        """`read`, for a caller that polls.

        Beside an old snapshot, Postgres's index keeps every time at which a chain was ever due. So a poll for chains
        goes on from about where the last one ended, and only a seldom look at all times finds any that were left.
        """
        if "old_snapshot" not in self._cautions:
            self._polls.clear()
            return self.read(keys, partitions, limit, age)
        of_chains = [each for each in partitions if each.startswith(_CHAIN_PARTITIONS)]
        began, until = self.clock.monotonic(), self.clock.now() - age
        after, look_at_all_at = self._polls.get(age, (-1, began))
        due = self.backend.indexed(of_chains, -1 if began >= look_at_all_at else after, until, limit)
        if began >= look_at_all_at:
            # A look at the whole index is slow, so such looks are spaced to take at most a fiftieth of the time.
            look_at_all_at = began + max(_LOOK_AT_ALL, 50 * (self.clock.monotonic() - began))
        self._polls[age] = due[-1][0] - 1 if len(due) == limit else until - _LOOK_BACK, look_at_all_at
        others = [each for each in partitions if each not in of_chains]
        found = self.read([*keys, *(key for _, key in due)], others, limit, age)
        found.more |= len(due) == limit
        return found

    def scan(self, prefix: str, wanted: Callable[[str], object] | None = None) -> Iterator[tuple[str, Snapshot]]:
        """The records whose keys start with `prefix` and are `wanted`, at least once."""
        rows = self.backend.scan(prefix)
        return ((row[0], self._fit(_open(*row))) for row in rows if wanted is None or wanted(row[0]))

    def scan_chains(self, prefix: str, wanted: Callable[[str], object] | None = None) -> Iterator[tuple[str, Snapshot]]:
        """As `scan`, but by the chains' names, as the last read of the directory has them."""
        names = self.names

        def ours(name: str) -> bool:
            return name.startswith(prefix) and (wanted is None or bool(wanted(name)))

        for start in names.prefixes(prefix):
            if names.renamed:
                found = self.scan(chain_key(start), lambda key: names.alone(key) or ours(names.name_in(key)))
                yield from (each for each in found if (chain := each[1].record.chain) is None or ours(chain.name))
            else:
                yield from self.scan(chain_key(start), wanted and (lambda key: ours(names.name_in(key))))

    def fetch(self, keys: Iterable[str]) -> Iterator[tuple[str, Snapshot]]:
        """As `read`, for more keys than should be in memory at once."""
        remaining = iter(keys)
        while page := list(islice(remaining, BATCH)):
            yield from self.read(page).items()

    def _read_page(
        self, keys: list[str], partitions: Sequence[str] = (), limit: int = 0, age: int = 0
    ) -> tuple[Found, list[str]]:
        """What one call gives, and the keys that it had no room for."""
        continuity, before, sent_at = self.continuity, self.fleet, self.clock.monotonic()
        asked = list(dict.fromkeys([*_ALWAYS, *keys]))
        try:
            now, rows, run = self.backend.read(asked, partitions, self.clock.now() - age, limit)
        except Disconnected:
            was_well, self._answered_at = self._answered_at is not None, None
            if was_well:
                return self._read_page(keys, partitions, limit, age)
            raise
        self._answered_at = sent_at
        self.clock.observe(now, sent_at)
        server = continuity.server
        if run != server.run or not continuity.compared:
            server = self.backend.identity()
            if server.run != run or (server.replica and continuity.compared):
                raise BackendError(f"The backend's calls reach another server than before. {NOT_PRIMARY}")
        # The records that every read fetches seldom change, and decoding them would be most of a small read's cost.
        known = dict(zip(_ALWAYS, (before, self.server, self._directory), strict=True))
        found, size = Found(), 0
        for key, version, data in rows:
            copy = known.get(key)
            found[key] = copy if copy and copy.version == version else _open(key, version, data)
            size += len(data)
        self.fleet, self.server = fleet, stored = found.get(FLEET_KEY, MISSING), found.get(SERVER_KEY, MISSING)
        if server.replica:
            # A replica lags, and has a run of its own, so a comparison would take it for a rollback.
            continuity.server = server
        else:
            continuity.compare(server, stored.record.server, before.record, fleet.record, now, self.clock.now())
        self._take_in(found.get(DIRECTORY_KEY, MISSING), now)
        if self.names.directory.listings or self.names.renamed:
            found.update({key: self._fit(snapshot) for key, snapshot in found.items()})
        full = size >= BATCH_BYTES
        answered = asked.index(rows[-1][0]) + 1 if full and rows[-1][0] in asked else len(asked)
        missing = [(key, MISSING) for key in asked[:answered] if key not in found]
        found.more = full or 0 < limit <= len(rows) - answered + len(missing)
        self._remember([*missing, *found.items()])
        for key in _ALWAYS:
            if key not in keys:
                found.pop(key, None)
        return found, asked[answered:]

    def _take_in(self, snapshot: Snapshot, now: int) -> None:
        if snapshot.version != self._directory.version and not snapshot.unreadable:
            directory = self.continuity.restored(DIRECTORY_KEY, snapshot.record, now).directory
            self._directory, self.names = snapshot, Names(directory or Directory(), *self._code)

    def _fit(self, snapshot: Snapshot) -> Snapshot:
        """A chain in this process's names and, if it was made at run time, with its actor's latest options."""
        names, record = self.names, snapshot.record
        if (chain := record.chain) is None:
            return snapshot
        try:
            if chain.spec.run_time and (listing := names.directory.listings.get(chain.spec.steps[0].actor)):
                chain = chain if record.v == FORMAT_VERSION else format_1.separate(chain, listing)
                chain = changes.inherit(chain, listing, chains.held(record))
            chain = names.opened(chain) if names.renamed else chain
        except NONSENSE as error:
            return replace(snapshot, record=BLANK, unreadable=f"it is corrupt ({error!r})")
        return snapshot if chain is record.chain else replace(snapshot, record=replace(record, chain=chain))

    def _remember(self, seen: list[tuple[str, Snapshot]]) -> None:
        self._cache.put(seen)
        for key, snapshot in seen:
            if key in self.watched:
                self.continuity.watch(key, snapshot)


def _open(key: str, version: str, data: bytes) -> Snapshot:
    try:
        return Snapshot(version, encoding.decode(data), "", len(data))
    except Newer as newer:
        return Snapshot(version, replace(BLANK, fleet=UNKNOWN) if key == FLEET_KEY else BLANK, str(newer), len(data))
    except Unreadable as corrupt:
        # Workers can write the fleet's and the server's records anew, so a damaged one of those counts as empty.
        return Snapshot(version, BLANK, "" if key in (FLEET_KEY, SERVER_KEY) else str(corrupt), len(data))
