"""Counts chains by the index, so that only those that may have something to report need be read."""

from collections import defaultdict

from ..rules.format_1 import RESTING
from ..rules.health import Standing
from ..rules.units import NEVER
from .store import Store
from .writes import PAUSES, actor_of

#: The most keys that one call lists. More would keep Redis from its other clients for too long.
MOST = 100_000
#: The standings of chains that have no problem. For a calm one, that holds until its time in the index.
_COUNTED = (Standing.CALM, Standing.PAUSED, Standing.ENDED)
_RUN_TIME = (*_COUNTED, Standing.STORED, RESTING)


class Count:
    """How chains will stand before `until`. Of run-time chains, it takes those whose actors start with `prefix`."""

    def __init__(self, store: Store, until: int, prefix: str = "") -> None:
        self._backend, self._others = store.backend, []
        #: By actor and standing: the partition, its size, and how many at its start may have a problem.
        self._parts: defaultdict[str, dict[str, tuple[str, int, int]]] = defaultdict(dict)
        #: How many run-time chains there are, how many of them were taken, and how many chains must be read.
        self.total = self.taken = self.doubtful = 0
        for partition, (due, size) in store.backend.count([until, NEVER]).items():
            standing, actor = partition.partition(":")[0], store.names.spelled(actor_of(partition))
            self.total += size if standing in _RUN_TIME else 0
            if standing in (Standing.DECLARED, PAUSES):
                self._others.append(partition)
                self.doubtful += size
            elif standing in _RUN_TIME and actor.startswith(prefix):
                doubtful = due if standing == Standing.CALM else 0 if standing in _COUNTED else size
                self._parts[actor][standing] = partition, size, doubtful
                self.taken, self.doubtful = self.taken + size, self.doubtful + doubtful

    def others(self) -> list[str]:
        """The keys of the declared chains, and of any that have only just been paused."""
        return self._earliest(self._others, MOST)

    def split(self, examples: int) -> tuple[list[str], dict[tuple[str, str], int]]:
        """The keys of the doubtful run-time chains and some examples, and how many are left by actor and standing."""
        keys, left = list[str](), dict[tuple[str, str], int]()
        for actor, parts in self._parts.items():
            listed, unread = set[str](), dict[str, int]()
            for standing, (partition, size, doubtful) in parts.items():
                limit = min(doubtful + examples, MOST) if standing in _COUNTED else MOST
                listed.update(self._earliest([partition], limit))
                if size > limit:
                    unread[standing] = size - limit
            if unread:
                # A chain that moves between partitions meanwhile is listed twice, or never. The actor's total is exact.
                strayed = sum(size for _, size, _ in parts.values()) - len(listed) - sum(unread.values())
                unread[max(unread, key=unread.__getitem__)] += strayed
            keys += listed
            left |= {(actor, standing): size for standing, size in unread.items() if size > 0}
        return keys, left

    def _earliest(self, partitions: list[str], limit: int) -> list[str]:
        return [key for _, key in self._backend.indexed(partitions, -1, NEVER, limit)] if partitions and limit else []
