"""Which actors may take one of the worker's threads, going by how long each has been taking."""

from collections.abc import Sized

from ...rules.units import MILLISECOND, MINUTE

#: Waiting for a thread any longer would make a pass noticeably late. An actor that takes this long is slow.
SLOW = 500 * MILLISECOND
#: Dramatiq's other work goes on this often, however many passes there are. A pass that takes less is brief.
SLICE = 20 * MILLISECOND
#: An instant pass takes no longer than this, so that a write or a share is much of what it costs.
INSTANT = MILLISECOND


class Threads:
    """`actors` are all that the app has. Passes leave the last free thread for whoever would give it back soon.

    A message is never refused a free thread, since those on the others may be waiting for it. So that slow messages
    still can't stop a brief chain, a worker has one spare thread beyond `count`.
    """

    def __init__(self, count: int, actors: Sized) -> None:
        self._count, self._actors = count, actors
        self.free = count
        #: Whether every other thread is busy, so that the one which is asking is the spare.
        self.spare = False
        self._taken: dict[str, int] = {}
        self._costs: dict[str, int] = {}
        self._chains: set[str] = set()
        self._brief_until = 0

    def cost(self, actor: str) -> int:
        """How long its next run should take, up to `SLICE`."""
        return min(self._costs.get(actor, SLICE), SLICE)

    def soon_free(self) -> int:
        """The threads that are free, or are running something brief."""
        return self.free + sum(count for actor, count in self._taken.items() if self.cost(actor) < SLICE)

    def expect(self, actor: str, due: int) -> None:
        """A chain has come to this process. Unless it is known to be slow, keep a thread for it and its successors."""
        self._chains.add(actor)
        if due + MINUTE > self._brief_until and self._costs.get(actor, 0) < SLOW:
            self._brief_until = due + MINUTE

    def allow(self, actor: str, recurring: bool, now: int) -> bool:
        if self.spare:
            return recurring and self.free < 1 and not self._is_slow(actor) and self._all_slow()
        if self.free > 1:
            return True
        if self.free < 1:
            # The thread that asks is promised to an early claim, and will be back in time.
            return self.cost(actor) < SLICE and actor not in self._taken
        if self._count == 1 or not recurring:
            return True
        all_to_slow = now < self._brief_until and self._is_slow(actor) and self._all_slow()
        return not (all_to_slow or self._all_to_chains(actor))

    def _all_to_chains(self, actor: str) -> bool:
        """However quick they have been, a thousand tenants' passes can all hang together."""
        return actor in self._taken and len(self._actors) > 1 and self._chains.issuperset(self._taken)

    def _is_slow(self, actor: str) -> bool:
        """An actor that hasn't finished a run yet gets the benefit of the doubt, once."""
        return self._costs.get(actor, SLOW if actor in self._taken else 0) >= SLOW

    def _all_slow(self) -> bool:
        return all(self._costs.get(actor, SLOW) >= SLOW for actor in self._taken)

    def take(self, actor: str) -> None:
        self.free -= 1
        self._taken[actor] = self._taken.get(actor, 0) + 1

    def release(self, actor: str, took: int | None = None) -> None:
        self.free += 1
        if (left := self._taken.pop(actor) - 1) > 0:
            self._taken[actor] = left
        if took is not None:
            # Capped, so that one long run is forgotten after a few dozen short ones.
            took = min(took, 2 * SLOW)
            self._costs[actor] = (7 * self._costs.get(actor, took) + took) // 8
