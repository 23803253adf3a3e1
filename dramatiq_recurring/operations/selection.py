"""Which chains `status` shows, and in what order."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress

from ..backends.store import NONSENSE
from ..errors import ChainNotFound
from ..rules.records import chain_key
from ..status import ChainDetail, ChainStatus, State
from . import overview
from .control import Control
from .describing import failing
from .overview import Overview

ROW_LIMIT = 50
FAILING = "failing"
STATES = (*map(str, State), FAILING)


def label(chain: ChainStatus) -> str:
    """Its state, except that "scheduled" would be too kind a word for a failing chain."""
    return FAILING if chain.state is State.SCHEDULED and failing(chain) else chain.state


def named(control: Control, name: str, limit: int | None) -> Overview:
    """Chains whose names start with `name`, in which `*` is any text. Failing that, the sequence with such a step.

    Each crowd has at least `limit` examples. With None there are no crowds.
    """
    prefix, *rest = name.rstrip("*").split("*")
    pattern = re.compile(re.escape(prefix) + "".join(f"(?>.*?{re.escape(part)})" for part in rest), re.DOTALL)
    found = overview.read(control.store, prefix, pattern.match if rest else None, examples=limit)
    if found.chains or found.crowds or not name or "*" in name:
        return found
    return found._replace(chains=[control.detail(name).status])


def exactly(control: Control, name: str) -> ChainDetail | None:
    """The chain of this very name, with no scan. None if there is none, or if only `named` can say what is wrong."""
    snapshot = control.store.read([chain_key(name)]).get(chain_key(name))
    if snapshot is not None and not snapshot.unreadable:
        with suppress(ChainNotFound, *NONSENSE):
            return control.detail(name, exact=True)
    return None


def narrowed(found: Overview, states: Collection[str], problems: bool) -> Overview:
    chains, crowds = found.chains, found.crowds
    if states:
        chains = [chain for chain in chains if label(chain) in states or (FAILING in states and failing(chain))]
        crowds = [crowd for crowd in crowds if crowd.state in states]
    if problems:
        chains, crowds = [chain for chain in chains if chain.problems], [crowd for crowd in crowds if crowd.problems]
    return found._replace(chains=chains, crowds=crowds)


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
