"""Every chain's status at one moment, arranged once so that a page need only pick from it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from datetime import datetime
from functools import cache
from heapq import nlargest
from operator import attrgetter
from typing import Any

from msgspec import Struct

from ..operations import describing, selection
from ..operations.control import Control
from ..status import ChainStatus

PROBLEMS = "problems"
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


class Group:
    """The run-time chains of one actor."""

    def __init__(self, actor: str, items: list[Item]) -> None:
        self.name, self.items = actor, items
        self.rank = items[0].rank
        self.counts = counts(items)
        self.troubled = [item.chain for item in items[:_TROUBLED_SHOWN] if item.rank < 2]
        self.more_troubled = sum(item.rank < 2 for item in items) - len(self.troubled)
        chains = [item.chain for item in items]
        self.schedules = list({chain.schedule for chain in chains})
        #: The passes of those that ran last, oldest first.
        self.latest = nlargest(_LATEST_SHOWN, filter(None, (c.last for c in chains)), attrgetter("started_at"))[::-1]
        self.soonest = min((c for c in chains if c.next_at and not c.running), key=attrgetter("next_at"), default=None)


class Survey:
    def __init__(self, control: Control) -> None:
        self.at: datetime = control.now()
        #: Listing these takes a scan too.
        self.leases = control.leases()
        self.items = sorted(map(_item, control.status()), key=attrgetter("rank"))
        by_actor: defaultdict[str | None, list[Item]] = defaultdict(list)
        for item in self.items:
            by_actor[item.chain.steps[0] if item.chain.run_time else None].append(item)
        rows: list[Item | Group] = [*by_actor.pop(None, [])]
        rows += [Group(actor, items) if actor and len(items) > 1 else items[0] for actor, items in by_actor.items()]
        #: With tenants folded.
        self.rows = sorted(rows, key=lambda row: (row.rank, row.name if isinstance(row, Group) else row.chain.name))
        #: What has been worked out from this survey, and so needn't be again.
        self.derived: dict[Hashable, Any] = {}
        self._by_actor = dict(by_actor)

    def find(self, actor: str, search: str) -> list[Item]:
        """The run-time chains of `actor`, or else all, in whose names or steps each word of `search` appears."""
        items = self._by_actor.get(actor, []) if actor else self.items
        for word in set(re.findall(r"[^\s*]+", search.casefold())):
            items = [item for item in items if word in item.text]
        return items


def counts(items: Iterable[Item]) -> Counter[str]:
    total: Counter[str] = Counter()
    for tags, number in Counter(map(attrgetter("tags"), items)).items():
        total.update(dict.fromkeys(tags, number))
    return total


def members(rows: Sequence[Item | Group]) -> list[Item]:
    return [item for row in rows for item in (row.items if isinstance(row, Group) else (row,))]


def _item(chain: ChainStatus) -> Item:
    failing = describing.failing(chain)
    text = " ".join([chain.name, *chain.steps]) if chain.sequence else chain.name
    tags = _tags(selection.label(chain), bool(chain.problems), failing)
    return Item(chain, text.casefold(), tags, 0 if chain.problems else 1 if failing else 2)


@cache
def _tags(label: str, problems: bool, failing: bool) -> frozenset[str]:
    return frozenset([str(label), *[PROBLEMS] * problems, *[selection.FAILING] * failing])
