"""Finds the chains that a name or a pattern means."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ..backends.findings import read_manifests
from ..backends.store import MISSING, Found, Snapshot, Store
from ..declaring.declarations import ActorLike, actor_name
from ..declaring.options import suggest
from ..errors import BackendError, ChainNotFound
from ..rules.chain_records import Chain
from ..rules.names import Names
from ..rules.records import CHAIN_PREFIX

#: A wrong name is compared with the declared chains and this many others. More would take longer than it is worth.
_SAMPLE = 1000

Among = Callable[[], Iterable[str] | None]


class Match(NamedTuple):
    snapshot: Snapshot
    chain: Chain
    #: Set if the name was that of one step of a sequence.
    step: str | None = None


def find(store: Store, actor: ActorLike, *, exact: bool = False) -> Match:
    """The chain that a name means. Unless `exact`, it may also name a step: by itself, or as `sequence/step`."""
    name = actor_name(actor)
    if (found := lookup(store, name)) is not None:
        return found
    if exact:
        raise ChainNotFound(f"There is no chain named {name!r}.")
    known = {each.chain.name: each for each in _candidates(store, name)}
    steps = [
        (each, step.actor) for each in known.values() if each.chain.spec.sequence for step in each.chain.spec.steps
    ]
    wanted = name, store.names.actor(name)
    matches = [
        each._replace(step=step) for each, step in steps if step in wanted or name == f"{each.chain.name}/{step}"
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(sorted(repr(f"{each.chain.name}/{each.step}") for each in matches))
        raise ChainNotFound(f"{name!r} is a step of several sequences. Write {choices}.")
    if keyed := min((other for other in known if other.startswith(name + ":")), default=None):
        raise ChainNotFound(f"The chains of {name!r} have keys. Name one, such as {keyed!r}.")
    hint = suggest(name[:300], [*(step for _, step in steps), *known])
    raise ChainNotFound(f"There is no chain named {name!r}.{hint if known else ' The backend has no chains.'}")


def lookup(store: Store, name: str) -> Match | None:
    """The chain that has, or had, exactly this name."""
    snapshot = stored(store, name)[1]
    if snapshot.unreadable:
        raise BackendError(f"The record of {name!r} can't be read, because {snapshot.unreadable}.")
    return Match(snapshot, snapshot.record.chain) if snapshot.record.chain else None


def stored(store: Store, name: str) -> tuple[str, Snapshot]:
    """The key that a name leads to, and what is there. Only a name that is new to this process takes a second read."""
    key, found = "", Found()
    while key != store.names.key(name):
        found = store.read([key := store.names.key(name)])
    return key, found.get(key, MISSING)


def renames(known: Names) -> dict[str, str]:
    """Each old name that is still taken, and the name of the actor or chain that it leads to."""
    pairs = [*known.directory.actors.items(), *known.directory.chains.items()]
    # Releasing a name gives it an identity that ends in a tilde, which nobody ever used as a name.
    every = sorted({name for pair in pairs for name in pair if not name.endswith("~")})
    return {name: new for name in every for new in (known.chain(name), known.actor(name)) if new != name}


def whole(store: Store, name: ActorLike) -> Match:
    found = find(store, name)
    if found.step is not None:
        raise ChainNotFound(f"{actor_name(name)!r} is a step. Name its sequence, {found.chain.name!r}.")
    return found


def select(store: Store, pattern: ActorLike, *, steps: bool = False, among: Among | None = None) -> Iterator[Match]:
    """The chain with this name or, failing that, all whose whole names match, where `*` is any text. In no order.

    With `steps`, a step's name gives its sequence. `among` gives the keys that could be of use, or None for all.
    """
    name = actor_name(pattern)
    if "*" not in name:
        return iter([find(store, name) if steps else whole(store, name)])
    if (found := lookup(store, name)) is not None:
        return iter([found])
    return _matches(store, name, among() if among else None)


def _matches(store: Store, pattern: str, keys: Iterable[str] | None) -> Iterator[Match]:
    prefix, *middle, suffix = pattern.split("*")
    # Atomic groups, so that no pattern takes long.
    inner = "".join(f"(?>.*?{re.escape(part)})" for part in middle)
    matches = re.compile(f"{re.escape(prefix)}{inner}.*{re.escape(suffix)}", re.DOTALL).fullmatch
    seen = set()

    def wanted(key: str) -> bool:
        return key.startswith(CHAIN_PREFIX) and bool(store.names.alone(key) or matches(store.names.name_in(key)))

    for key, snapshot in store.scan_chains(prefix, matches) if keys is None else store.fetch(filter(wanted, keys)):
        if (chain := snapshot.record.chain) is not None and key not in seen and matches(chain.name):
            seen.add(key)
            yield Match(snapshot, chain)


def _candidates(store: Store, name: str) -> Iterator[Match]:
    """Sequences are always declared, so the manifests lead to them however many run-time chains there are."""
    fleet = store.fleet.record.fleet
    manifests = read_manifests(store, list(fleet.manifests if fleet else ()))
    names = {chain for manifest in manifests.values() for chain in manifest.chains}
    declared = store.read(map(store.names.key, names | {name.partition("/")[0]})).values()
    sample = (snapshot for _, snapshot in islice(store.scan(CHAIN_PREFIX), _SAMPLE))
    return (Match(snapshot, snapshot.record.chain) for snapshot in (*declared, *sample) if snapshot.record.chain)


def unwritten(name: str, reason: str) -> BackendError:
    return BackendError(f"The record of {name!r} can't be changed, because {reason}.")
