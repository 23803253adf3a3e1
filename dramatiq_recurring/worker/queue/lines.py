"""Passes in this process that need the same lease wait in one line, and only the first asks the backend."""

from collections import OrderedDict
from collections.abc import Callable

from ...rules.claims import Verdict
from ...rules.leases import Need
from .passes import QueuedPass


class _Line:
    def __init__(self, key: str) -> None:
        self.key = key
        #: How many passes in this process hold a slot, and the one pass that may ask for another.
        self.holders = 0
        self.first: QueuedPass | None = None
        #: Those behind it. Chains and messages take turns, so that neither starves the other.
        self.chains: OrderedDict[object, QueuedPass] = OrderedDict()
        self.messages: OrderedDict[object, QueuedPass] = OrderedDict()
        self.chain_went_last = False

    def side(self, local: QueuedPass) -> tuple[OrderedDict[object, QueuedPass], object]:
        """The queue that a pass stands in, and its key there. All a chain's successors share one in its first line."""
        place = (local.name, local.actor) if local.wakeup and local.needs[0].key == self.key else local.number
        return self.chains if local.wakeup else self.messages, place


class Lines:
    """A pass gets to the front of each of its lines in turn. All go in one order, so none can wait on each other.

    Methods that free a place give the passes that are now first in all their lines, and so may ask.
    """

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}

    def join(self, local: QueuedPass) -> list[QueuedPass]:
        """Stand in the next of its lines. A chain that is there already doesn't, and is left with no `line`."""
        if local.fronts == len(local.needs):
            return [local]
        key = local.needs[local.fronts].key
        line = self._lines.get(key) or self._lines.setdefault(key, _Line(key))
        side, place = line.side(local)
        if (line.first is None or line.side(line.first)[1] != place) and side.setdefault(place, local) is local:
            local.line = key
        return self._advance(key)

    def leave(self, local: QueuedPass, keep: int = 0) -> list[QueuedPass]:
        """Give up its place in all but the first `keep` of its lines."""
        keys = [need.key for need in local.needs[keep : local.fronts]]
        for key in keys:
            self._lines[key].first = None
        if local.line is not None:
            side, place = self._lines[local.line].side(local)
            del side[place]
            keys.append(local.line)
        local.fronts, local.line = min(local.fronts, keep), None
        return [following for key in keys for following in self._advance(key)]

    def hold(self, local: QueuedPass) -> list[QueuedPass]:
        for need in local.needs:
            self._lines[need.key].holders += 1
        return self.leave(local)

    def release(self, local: QueuedPass) -> list[QueuedPass]:
        for need in local.needs:
            self._lines[need.key].holders -= 1
        return [following for need in local.needs for following in self._advance(need.key)]

    def firsts(self, local: QueuedPass) -> list[QueuedPass]:
        """Those that are asking for any of the leases which this pass holds."""
        return [first for need in local.needs if (first := self._lines[need.key].first)]

    def overtake(self, first: QueuedPass, allowed: Callable[[QueuedPass], bool]) -> list[QueuedPass] | None:
        """Let a chain that is `allowed` go before a pass that is first in all its lines. None if none is behind it."""
        for line in (self._lines[need.key] for need in first.needs):
            for place, chain in line.chains.items():
                if allowed(chain):
                    line.chains.move_to_end(place, last=False)
                    line.chain_went_last = False
                    following = self.leave(first) + self.join(first)
                    if first.line is not None:
                        side, place = self._lines[first.line].side(first)
                        side.move_to_end(place, last=False)
                    return following
        return None

    def awaited(self, needs: tuple[Need, ...]) -> bool:
        """Whether any pass here stands in line for one of these leases. It may be asked without the lock."""
        return any(
            (line := self._lines.get(need.key)) and (line.first or line.chains or line.messages) for need in needs
        )

    def stuck_at(self, local: QueuedPass) -> Need | None:
        """The lease in whose line it stands, if that is taken here, or the first in that line has been refused."""
        if local.line is None:
            return None
        line, need = self._lines[local.line], local.needs[local.fronts]
        first = line.first
        refused = first is not None and (first.answer.verdict is Verdict.WAIT or self.stuck_at(first) is not None)
        return need if refused or line.holders >= need.limit else None

    def chains_behind(self) -> dict[str, list[str]]:
        """The keys of the chains that stand behind the first, in each line."""
        return {key: [chain.name for chain in line.chains.values()] for key, line in self._lines.items() if line.chains}

    def _advance(self, key: str) -> list[QueuedPass]:
        line = self._lines.get(key)
        if line is None or line.first is not None:
            return []
        side = line.chains if line.chains and not (line.chain_went_last and line.messages) else line.messages
        if not side:
            if not line.holders:
                del self._lines[key]
            return []
        local = next(iter(side.values()))
        if line.holders >= local.needs[local.fronts].limit:
            return []
        side.popitem(last=False)
        line.first, line.chain_went_last, local.line = local, side is line.chains, None
        local.fronts += 1
        return self.join(local)
