"""Reaches chains by their names: finds those that a name or a pattern means, and edits them."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from ..backends.findings import read_manifests
from ..backends.store import BATCH, MISSING, Apply, Found, Snapshot, Store
from ..declaring.declarations import ActorLike, actor_name
from ..declaring.options import suggest
from ..errors import BackendError, ChainNotFound
from ..rules.chain_records import Chain
from ..rules.names import Names
from ..rules.records import BLANK, CHAIN_PREFIX, Record

#: A wrong name is compared with the declared chains and this many others. More would take longer than it is worth.
_SAMPLE = 1000

#: Gives the keys of the only chains that could be of use, or None if any could.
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
    sequences = [each for each in known.values() if each.chain.spec.sequence]
    steps = [each._replace(step=step.actor) for each in sequences for step in each.chain.spec.steps]
    wanted = name, store.names.actor(name)
    matches = [each for each in steps if each.step in wanted or name == f"{each.chain.name}/{each.step}"]
    if len(matches) == 1:
        return matches[0]
    if matches:
        choices = " or ".join(sorted(repr(f"{each.chain.name}/{each.step}") for each in matches))
        raise ChainNotFound(f"{name!r} is a step of several sequences. Write {choices}.")
    if keyed := min((other for other in known if other.startswith(name + ":")), default=None):
        raise ChainNotFound(f"The chains of {name!r} have keys. Name one, such as {keyed!r}.")
    hint = suggest(name[:300], [*(each.step for each in steps if each.step), *known])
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

    With `steps`, a step's name gives its sequence.
    """
    name = actor_name(pattern)
    if "*" not in name:
        return iter([find(store, name) if steps else whole(store, name)])
    if (found := lookup(store, name)) is not None:
        return iter([found])
    return _matches(store, name, among() if among else None)


def matcher(pattern: str) -> Callable[[str], object]:
    """Tests a whole name. Only `*` is special, so the other wildcards of `fnmatch` are escaped."""
    return re.compile(fnmatch.translate(re.sub(r"[?\[]", r"[\g<0>]", pattern))).match


def _matches(store: Store, pattern: str, keys: Iterable[str] | None) -> Iterator[Match]:
    prefix, matches = pattern.partition("*")[0], matcher(pattern)
    seen = set()

    def wanted(key: str) -> bool:
        return key.startswith(CHAIN_PREFIX) and bool(store.names.alone(key) or matches(store.names.name_in(key)))

    for key, snapshot in store.scan_chains(prefix, matches) if keys is None else store.fetch(filter(wanted, keys)):
        if (chain := snapshot.record.chain) is not None and key not in seen and matches(chain.name):
            seen.add(key)
            yield Match(snapshot, chain)


def _candidates(store: Store, name: str) -> Iterator[Match]:
    """Every declared chain, which includes every sequence, and a sample of the others to suggest names from."""
    fleet = store.fleet.record.fleet
    manifests = read_manifests(store, list(fleet.manifests if fleet else ()))
    names = {chain for manifest in manifests.values() for chain in manifest.chains}
    declared = store.read(map(store.names.key, names | {name.partition("/")[0]})).values()
    sample = (snapshot for _, snapshot in islice(store.scan(CHAIN_PREFIX), _SAMPLE))
    return (Match(snapshot, snapshot.record.chain) for snapshot in (*declared, *sample) if snapshot.record.chain)


def edit(
    store: Store, selected: Iterable[str], rule: Callable[[str, Record, int], Record]
) -> Iterator[tuple[str, Record, BackendError | None]]:
    """Apply a rule to each of these chains. Gives its name, its record afterwards, and any reason why it is unchanged.

    An edit keeps its record in memory, so only a batch of them is made at a time.
    """
    remaining, key = iter(selected), store.names.key
    while edits := {name: Apply(key(name), partial(rule, name)) for name in islice(remaining, BATCH)}:
        store.insist(list(edits.values()))
        for name, done in edits.items():
            reason = done.unreadable and f"The record of {name!r} can't be changed, because {done.unreadable[1]}."
            yield name, done.seen[0].record if done.seen else BLANK, BackendError(reason) if reason else None
