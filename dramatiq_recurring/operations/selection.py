"""Which chains `status`, `check` and the dashboard show, how they count them, and in what order."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice

from ..backends.findings import Finding
from ..backends.store import NONSENSE
from ..errors import ChainNotFound, DeclarationError
from ..rules.health import Problem
from ..status import ChainDetail, ChainStatus, LeaseStatus, State
from . import names, overview, words
from .control import Control
from .describing import Reader
from .overview import Crowd, Overview
from .scheduling import Scheduling

ROW_LIMIT = 50
ALL, PROBLEMS, FAILING = "all", "problems", "failing"
STATES = (*map(str, State), FAILING)
#: A search of a large fleet reads this many chains at most. It picks them from `_NAMES` names, which cost far less.
FOUND_LIMIT, _NAMES = 200, 12_000
_DIGITS = re.compile(r"[0-9]+")


def label(chain: ChainStatus) -> str:
    """Its state, except that "scheduled" would be too kind a word for a failing chain."""
    return FAILING if chain.state is State.SCHEDULED and chain.failing else chain.state


def tags(row: ChainStatus | Crowd) -> frozenset[str]:
    """The words that it is counted and filtered by."""
    if isinstance(row, Crowd):
        return frozenset([ALL, row.state, *[PROBLEMS] * bool(row.problems)])
    # A paused chain has another state while a trigger runs or waits, and is counted as paused all the same.
    also = {PROBLEMS: row.problems, FAILING: row.failing, "paused": row.paused is not None and row.state != "orphaned"}
    return frozenset([ALL, label(row), *filter(also.get, also)])


def counts(chains: Iterable[ChainStatus], crowds: Iterable[Crowd] = ()) -> Counter[str]:
    total = Counter[str]()
    for alike, number in [*Counter(map(tags, chains)).items(), *((tags(crowd), crowd.size) for crowd in crowds)]:
        total.update(dict.fromkeys(alike, number))
    return total


def verdict(counted: Counter[str], findings: Iterable[Finding]) -> str:
    """The headline. It says "none with problems" only where `check` would pass."""
    grave = sum(finding.needs_person for finding in findings)
    parts = [words.count(counted[ALL], "chain")]
    well = not counted[PROBLEMS] and not grave
    if counted[PROBLEMS] or well:
        parts.append(f"{'none' if well else format(counted[PROBLEMS], ',')} with problems")
    if counted[FAILING]:
        parts.append(f"{'but ' if well else ''}{counted[FAILING]:,} failing")
    if grave:
        parts.append(f"and {words.count(grave, 'problem')} with the fleet")
    return ", ".join(parts)


def crowd_in_words(crowd: Crowd) -> str:
    return (
        f"{words.count(crowd.size, 'chain')} {crowd.state}{': no live worker has their actor' * bool(crowd.problems)}"
    )


def declared(control: Control) -> Collection[str]:
    """Names of the chains in the app's code and jobs file. Empty for a bare backend."""
    return control.catalog.plan(control.broker).specs if isinstance(control, Scheduling) else ()


def findings(control: Control) -> list[Finding]:
    """The backend's, and what is wrong with the app, whose mistake mustn't keep anyone from seeing the chains."""
    try:
        declared(control)
    except DeclarationError as error:
        return [Finding("declaration", f"No worker could start with this app. {error}", True), *control.findings()]
    return control.findings()


def named(control: Control, name: str = "", limit: int | None = 0) -> Overview:
    """Chains whose names start with `name`, in which `*` is any text. Failing that, the sequence with such a step.

    Those that the app declares and the backend lacks are among them. Each crowd has at least `limit` examples, and
    with None there are no crowds.
    """
    prefix, _, rest = name.rstrip("*").partition("*")
    matches = names.matcher(name + "*")
    found = overview.read(control.store, prefix, matches if rest else None, examples=limit)
    with suppress(DeclarationError):
        unseen = set(filter(matches, declared(control))).difference(chain.name for chain in found.chains)
        missing = [each for each in sorted(unseen) if not (found.crowds and names.lookup(control.store, each))]
        found.chains.extend(ChainStatus(each, State.MISSING, (Problem.MISSING,), found.at) for each in missing)
    if found.chains or found.crowds or not name or "*" in name:
        return found
    return found._replace(chains=[control.detail(name).status])


def exactly(control: Control, name: str) -> ChainDetail | None:
    """The chain of this very name, with no scan. None if there is none, or if only `named` can say what is wrong."""
    if not names.stored(control.store, name)[1].unreadable:
        with suppress(ChainNotFound, *NONSENSE):
            return control.detail(name, exact=True)
    return None


def search_words(search: str) -> list[str]:
    """A name matches a search if it has each of these in it, in any case."""
    return re.findall(r"[^\s*]+", search.casefold())


def look_up(control: Control, search: str, actors: Iterable[str]) -> list[ChainStatus]:
    """Up to `FOUND_LIMIT` chains whose names, or keys under these actors, start with `search`, from the index.

    If there are none, or the search has a `*`, it goes through every name. It is for chains at rest, so it doesn't
    ask who holds their leases.
    """
    store, wanted = control.store, search_words(search)
    reader, texts = Reader(store, ()), (search, search.lower())
    starts = {store.names.key(start + text) for text in texts for start in ("", *(f"{each}:" for each in actors))}
    keys = {key for start in starts if "*" not in search for key in store.backend.names(start, _NAMES)}
    if not keys:
        return list(islice(reader.scan("", lambda name: all(map(name.casefold().__contains__, wanted))), FOUND_LIMIT))
    # Exact matches come first, and then shorter keys, so that a search for 7 finds 70 before 700.
    nearest = [*keys & starts, *sorted(sorted(keys), key=len)]
    return list(reader.describe(store.fetch(islice(dict.fromkeys(nearest), FOUND_LIMIT))))


def narrowed(found: Overview, states: Collection[str], problems: bool) -> Overview:
    def keep(row: ChainStatus | Crowd) -> bool:
        return (not states or not tags(row).isdisjoint(states)) and (not problems or bool(row.problems))

    return found._replace(chains=list(filter(keep, found.chains)), crowds=list(filter(keep, found.crowds)))


def by_urgency(chains: Iterable[ChainStatus]) -> list[ChainStatus]:
    return sorted(chains, key=lambda chain: (rank(chain), natural(chain.name)))


def rank(chain: ChainStatus) -> int:
    if chain.problems:
        return 0
    if chain.failing:
        return 1
    if chain.state is not State.SCHEDULED:
        return 2
    # A thousand tenants mustn't push the app's own few chains off the page.
    return 4 if chain.run_time else 3


def natural(name: str) -> str:
    """Text that sorts as the name should, with 9 before 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def leases(in_use: Iterable[LeaseStatus], search: str = "") -> list[LeaseStatus]:
    """Those whose names or holders match a search, the longest line first."""

    def matches(lease: LeaseStatus) -> bool:
        text = " ".join([lease.name, words.lease(lease.name), *(holder.actor for holder in lease.holders)]).casefold()
        return all(word in text for word in search_words(search))

    return sorted(filter(matches, in_use), key=lambda lease: (-lease.waiting, natural(lease.name)))
