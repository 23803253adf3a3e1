"""Which chains `status` shows, and in what order."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress

from ..backends.store import NONSENSE
from ..errors import ChainNotFound
from ..rules.records import Outcome, chain_key
from ..status import ChainDetail, ChainStatus, State
from .control import Control

ROW_LIMIT = 50
FAILING = "failing"
STATES = (*map(str, State), FAILING)
BAD_OUTCOMES = frozenset([Outcome.FAILED, Outcome.LOST])


def failing(chain: ChainStatus) -> bool:
    """Whether its latest pass went wrong or, for a sequence, any of its latest round of passes."""
    return not BAD_OUTCOMES.isdisjoint(chain.recent[-len(chain.steps) :])


def label(chain: ChainStatus) -> str:
    """Its state, except that "scheduled" would be too kind a word for a failing chain."""
    return FAILING if chain.state is State.SCHEDULED and failing(chain) else chain.state


def named(control: Control, name: str) -> list[ChainStatus]:
    """Chains whose names start with `name`, in which `*` is any text. Failing that, the sequence with such a step."""
    prefix, *rest = name.split("*")
    chains = control.status(prefix)
    if rest:
        pattern = re.compile(re.escape(prefix) + "".join(f"(?>.*?{re.escape(part)})" for part in rest), re.DOTALL)
        return [chain for chain in chains if pattern.match(chain.name)]
    return chains if chains or not name else [control.detail(name).status]


def exactly(control: Control, name: str) -> ChainDetail | None:
    """The chain of this very name, with no scan. None if there is none, or if only `named` can say what is wrong."""
    snapshot = control.store.read([chain_key(name)]).get(chain_key(name))
    if snapshot is not None and not snapshot.unreadable:
        with suppress(ChainNotFound, *NONSENSE):
            return control.detail(name, exact=True)
    return None


def narrowed(chains: list[ChainStatus], states: Collection[str], problems: bool) -> list[ChainStatus]:
    if states:
        chains = [chain for chain in chains if label(chain) in states or (FAILING in states and failing(chain))]
    return [chain for chain in chains if chain.problems] if problems else chains


def by_urgency(chains: list[ChainStatus]) -> list[ChainStatus]:
    return sorted(chains, key=_rank)


def _rank(chain: ChainStatus) -> int:
    if chain.problems:
        return 0
    if failing(chain):
        return 1
    if chain.state is not State.SCHEDULED:
        return 2
    # A thousand tenants mustn't push the app's own few chains off the page.
    return 4 if chain.run_time else 3
