"""The chains' status at one moment, arranged once so that a page need only pick from it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import nlargest
from operator import attrgetter

from ..operations import names, selection
from ..operations.control import Control
from ..operations.overview import Crowd
from ..status import ChainStatus

_TROUBLED_SHOWN = 3
_LATEST_SHOWN = 10
#: Chains of this `selection.rank` or a later one are sorted by name alone, or rows would move whenever a pass began.
_UNTROUBLED = 2


class Group:
    """The run-time chains of one actor: those that are listed, and crowds that are only counted."""

    def __init__(self, actor: str, chains: list[ChainStatus], crowds: list[Crowd]) -> None:
        self.name, self.chains, self.crowds = actor, chains, crowds
        self.counts = selection.counts(chains, crowds)
        troubled = [chain for chain in chains if selection.rank(chain) < _UNTROUBLED]
        self.troubled = troubled[:_TROUBLED_SHOWN]
        self.more_troubled = len(troubled) - len(self.troubled) + sum(each.size for each in crowds if each.problems)
        self.schedules = sorted({chain.schedule for chain in chains})
        #: The latest passes among its chains, oldest first. Empty if some chains were counted without being read.
        ended = () if crowds else filter(None, (chain.last for chain in chains))
        self.latest = nlargest(_LATEST_SHOWN, ended, attrgetter("started_at"))[::-1]
        waiting = (chain for chain in chains if chain.next_at and not chain.running)
        self.soonest = min(waiting, key=attrgetter("next_at"), default=None)


Row = ChainStatus | Group


class Survey:
    def __init__(self, control: Control) -> None:
        found = selection.named(control)
        self.at, self.leases, self._renames = found.at, found.leases, names.renames(control.store.names)
        self.counts: Counter[str] = selection.counts(found.chains, found.crowds)
        self.chains = sorted([*found.chains, *(each for crowd in found.crowds for each in crowd.examples)], key=_place)
        #: A crowd's size here leaves out its examples, since those are in `chains`.
        self.crowds = [crowd._replace(size=crowd.size - len(crowd.examples)) for crowd in found.crowds]
        by_actor: defaultdict[str, list[ChainStatus]] = defaultdict(list)
        for chain in self.chains:
            by_actor[chain.steps[0] if chain.run_time else ""].append(chain)
        self.rows: list[Row] = []
        for actor, chains in by_actor.items():
            crowds = [crowd for crowd in self.crowds if crowd.actor == actor]
            self.rows += [Group(actor, chains, crowds)] if actor and (crowds or len(chains) > 1) else chains
        self.rows.sort(key=_place)

    def search(self, text: str, looked_up: Sequence[ChainStatus]) -> list[ChainStatus]:
        """The chains with each word in their names, old names or steps. One with that very name or key comes first."""
        found, whole = [*looked_up, *self.chains], text.casefold()
        for word in selection.search_words(text):
            found = [each for each in found if word in self._searched(each)]

        def place(chain: ChainStatus) -> tuple[bool, tuple[int, str]]:
            return whole not in (chain.name.casefold(), chain.name.casefold().partition(":")[2]), _place(chain)

        return sorted({chain.name: chain for chain in found}.values(), key=place)

    def _searched(self, chain: ChainStatus) -> str:
        current = chain.name, *chain.steps
        text = " ".join(current)
        earlier = [text.replace(new, old) for old, new in self._renames.items() if new in current]
        return " ".join([text, *earlier]).casefold()


def _place(row: Row) -> tuple[int, str]:
    worst = row.chains[0] if isinstance(row, Group) else row
    return min(selection.rank(worst), _UNTROUBLED), selection.natural(row.name)
