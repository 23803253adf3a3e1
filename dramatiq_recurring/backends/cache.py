"""The latest copies of records that a process has seen."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from ..rules.frozen import Frozen
from ..rules.records import BLANK, Record

#: About as many chains as one process can run in the few seconds for which it keeps their successors.
MOST_COPIES = 30_000
MOST_BYTES = 32 * 2**20
#: A record of more bytes than this is slow to write.
_BIG = 8192


class Snapshot(Frozen, frozen=True):
    """A record as it was stored under one version."""

    version: str
    record: Record
    #: Why the stored data can't be read, if it can't.
    unreadable: str = ""
    #: The length of the stored data.
    size: int = 0


MISSING = Snapshot("", BLANK)


class Cache:
    """Keeps the copies seen last, up to a count and a size.

    It never holds that a key is missing: a write that expects so would land on a backend that has lost its data.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._copies: OrderedDict[str, Snapshot] = OrderedDict()
        self._bytes = 0
        #: Keys whose latest copy was big, even if it has since been dropped.
        self.big: set[str] = set()

    def get(self, keys: Sequence[str]) -> list[Snapshot] | None:
        """The copies of all these keys, or None."""
        try:
            return list(map(self._copies.__getitem__, keys))
        except KeyError:
            return None

    def put(self, seen: Iterable[tuple[str, Snapshot]]) -> None:
        with self._lock:
            copies = self._copies
            for key, snapshot in seen:
                self._bytes -= copies.pop(key, MISSING).size
                if snapshot.version:
                    copies[key] = snapshot
                    self._bytes += snapshot.size
                if snapshot.size > _BIG:
                    if len(self.big) < MOST_COPIES:
                        self.big.add(key)
                elif self.big:
                    self.big.discard(key)
            while self._bytes > MOST_BYTES or len(copies) > MOST_COPIES:
                self._bytes -= copies.popitem(last=False)[1].size

    def take(self) -> dict[str, Snapshot]:
        """Give every copy, and keep none."""
        with self._lock:
            copies, self._copies, self._bytes = self._copies, OrderedDict(), 0
        return copies
