"""The chains' status at one moment, arranged once so that a page need only pick from it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from heapq import nlargest
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from ..operations import describing, overview, selection
from ..operations.control import Control
from ..operations.overview import Crowd
from ..status import ChainStatus

ALL, PROBLEMS = "all", "problems"
#: What a list can be narrowed to, in the order shown. The first few are shown even at zero, so that none moves.
TAGS = tuple(
    dict.fromkeys([PROBLEMS, selection.FAILING, "running", "waiting", "paused", "scheduled", *selection.STATES])
)
STEADY_TAGS = TAGS[:6]
_TROUBLED_SHOWN = 3
_LATEST_SHOWN = 10


class Item(Struct, frozen=True, gc=False):
    chain: ChainStatus
    #: What a search looks in.
    text: str
    tags: frozenset[str]
    #: 0 with a problem, 1 if failing, and otherwise 2. It ignores running and waiting, or rows would keep moving.
    rank: int


class Unlisted(NamedTuple):
    """The chains of a crowd beyond its examples. They are counted, and read only to be drawn or searched."""

    size: int
    tags: frozenset[str]
    crowd: Crowd


class Group:
    """The run-time chains of one actor."""

    def __init__(self, actor: str, items: list[Item], unlisted: list[Unlisted], sooner: list[ChainStatus]) -> None:
        self.name, self.items, self.unlisted = actor, items, unlisted
        self.rank = items[0].rank
        self.counts = counts(items, unlisted)
        self.size = self.counts[ALL]
        self.troubled = [item.chain for item in items[:_TROUBLED_SHOWN] if item.rank < 2]
        orphans = sum(each.size for each in unlisted if PROBLEMS in each.tags)
        self.more_troubled = sum(item.rank < 2 for item in items) + orphans - len(self.troubled)
        chains = [item.chain for item in items]
        self.schedules = list({chain.schedule for chain in chains})
        #: The passes of those that ran last, oldest first. Unknown if some are unlisted.
        ended = () if unlisted else filter(None, (chain.last for chain in chains))
        self.latest = nlargest(_LATEST_SHOWN, ended, attrgetter("started_at"))[::-1]
        waiting = (chain for chain in (*chains, *sooner) if chain.next_at and not chain.running)
        self.soonest = min(waiting, key=attrgetter("next_at"), default=None)


class Survey:
    """With `wanted`, only the chains whose names it accepts."""

    def __init__(self, control: Control, wanted: Callable[[str], object] | None = None) -> None:
        self._store, self._wanted = control.store, wanted
        self.is_search = wanted is not None
        found = overview.read(control.store, wanted=wanted)
        self.at, self.leases = found.at, found.leases
        examples = [chain for crowd in found.crowds for chain in crowd.examples]
        self.items = sorted(map(_item, overview.by_name([*found.chains, *examples])), key=attrgetter("rank"))
        self.unlisted = [
            Unlisted(crowd.size - len(crowd.examples), _tags(crowd.state, bool(crowd.problems), False), crowd)
            for crowd in found.crowds
        ]
        by_actor: defaultdict[str | None, list[Item]] = defaultdict(list)
        for item in self.items:
            by_actor[item.chain.steps[0] if item.chain.run_time else None].append(item)
        rows: list[Item | Group] = [*by_actor.pop(None, [])]
        rows += [self._row(actor, items) for actor, items in by_actor.items() if actor]
        #: With tenants folded.
        self.rows = sorted(rows, key=lambda row: (row.rank, row.name if isinstance(row, Group) else row.chain.name))
        #: What has been worked out from this survey, and so needn't be again.
        self.derived: dict[Hashable, Any] = {}
        self._by_actor = dict(by_actor)

    def find(self, actor: str, search: str) -> list[Item]:
        """The run-time chains of `actor`, or else all, in whose names or steps each word of `search` appears."""
        items = self._by_actor.get(actor, []) if actor else self.items
        for word in _words(search):
            items = [item for item in items if word in item.text]
        return items

    def unlisted_of(self, actor: str) -> list[Unlisted]:
        return [each for each in self.unlisted if actor in ("", each.crowd.actor)]

    def searcher(self, search: str) -> Callable[[str], object] | None:
        """What another survey needs in order to find this among the unlisted chains. None if there is no need."""
        if not self.unlisted or not (words := _words(search)):
            return None
        sequences = {item.chain.name for item in self.items if item.chain.sequence}
        return lambda name: name in sequences or all(map(name.casefold().__contains__, words))

    def read(self, unlisted: Sequence[Unlisted]) -> Iterator[ChainStatus]:
        """Those chains as they now are, by a scan."""
        if kinds := {(each.crowd.actor, each.crowd.state) for each in unlisted}:
            listed, actors = {item.chain.name for item in self.items}, {actor for actor, _ in kinds}
            prefix = min(actors) if len(actors) == 1 else ""
            for chain in overview.Reader(self._store, ()).scan(prefix, self._wanted):
                if chain.name not in listed and overview.kind(chain) in kinds:
                    yield chain

    def _row(self, actor: str, items: list[Item]) -> Item | Group:
        if unlisted := self.unlisted_of(actor):
            sooner = overview.soonest(self._store, [actor], overview.EXAMPLES).items()
            return Group(actor, items, unlisted, list(overview.Reader(self._store, ()).describe(sooner)))
        return Group(actor, items, [], []) if len(items) > 1 else items[0]


def counts(items: Iterable[Item], unlisted: Iterable[Unlisted]) -> Counter[str]:
    """By tag, and in `ALL`."""
    total: Counter[str] = Counter()
    alike = [*Counter(map(attrgetter("tags"), items)).items(), *((each.tags, each.size) for each in unlisted)]
    for tags, number in alike:
        total.update(dict.fromkeys((ALL, *tags), number))
    return total


def _words(search: str) -> set[str]:
    return set(re.findall(r"[^\s*]+", search.casefold()))


def _item(chain: ChainStatus) -> Item:
    failing = describing.failing(chain)
    text = " ".join([chain.name, *chain.steps]) if chain.sequence else chain.name
    tags = _tags(selection.label(chain), bool(chain.problems), failing)
    return Item(chain, text.casefold(), tags, 0 if chain.problems else 1 if failing else 2)


@cache
def _tags(label: str, problems: bool, failing: bool) -> frozenset[str]:
    return frozenset([str(label), *[PROBLEMS] * problems, *[selection.FAILING] * failing])
