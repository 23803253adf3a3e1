"""Enters what an app declares in the backend's directory: its renames, and what its run-time chains inherit."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from ..backends.store import BATCH, Apply, Store
from ..backends.writes import partition
from ..rules import format_1, names
from ..rules.chain_records import Chain
from ..rules.fleet_records import Directory, Listing
from ..rules.health import Standing
from ..rules.records import DIRECTORY_KEY, Record, chain_key, lease_key
from ..rules.units import NEVER
from .catalog import Plan


def change(store: Store, rule: Callable[[Directory, int], Directory]) -> None:
    """Write the directory, unless the rule finds nothing to do in the copy that the store read last."""

    def apply(record: Record, now: int) -> Record:
        before = record.directory or Directory()
        return record if (after := rule(before, now)) == before else replace(record, directory=after)

    if rule(store.names.directory, store.clock.now()) != store.names.directory:
        store.update([Apply(DIRECTORY_KEY, apply, reread=True)])
        store.read(())


def enter(store: Store, plan: Plan) -> None:
    """Have the plan's names lead to the right identities. This comes before any write to a chain or a lease."""
    store.speak(plan.actors.keys() - plan.renamed_actors.values(), plan.specs.keys())
    rename_actors(store, plan.renamed_actors, [*plan.specs, *(old for each in plan.renames.values() for old in each)])
    _rename_chains(store, plan.renames, plan.specs)
    # An actor whose run-time chains were made by an earlier release has no listing, and getting one converts them.
    known = store.names
    unlisted = {
        partition(standing, known.identity(actor)): actor
        for actor in plan.actors
        for standing in (Standing.STORED, format_1.RESTING)
        if known.identity(actor) not in known.directory.listings
    }
    with_chains = [unlisted[each] for each in store.backend.count([NEVER], list(unlisted))]
    list_actors(store, [plan.listings[actor] for actor in (*with_chains, *plan.renamed_actors)])


def rename_actors(store: Store, renamed: Mapping[str, str], declared: Collection[str] = ()) -> None:
    """Have each actor's new and old names lead to one identity, unless both have chains.

    `declared` are the names that the app's declared chains have or had, since an actor may be only a step of one.
    """
    for new, old in renamed.items():
        if store.names.identity(new) == store.names.identity(old):
            continue
        stored = _chains(store, map(store.names.key, declared))
        ours, theirs = (_use(store, name, stored) for name in (new, old))
        if (ours, theirs) != (2, 2):
            # The name that has more stored under it gives the identity. With nothing under either, the old one does.
            _join(store, "actors", *((old, new) if ours >= max(theirs, 1) else (new, old)))


def _rename_chains(store: Store, renamed: Mapping[str, Sequence[str]], declared: Collection[str]) -> None:
    """Have each declared chain's name lead to the same identity as the likeliest of its possible old names."""
    for new, formers in renamed.items():
        known = store.names
        if known.of_chain(new) in map(known.of_chain, formers):
            continue
        free = [old for old in formers if known.of_chain(old) not in map(known.of_chain, declared)]
        stored = {chain.id for chain in _chains(store, map(known.key, (new, *free)))}
        found = [old for old in free if known.of_chain(old) in stored]
        if free and not (found and known.of_chain(new) in stored):
            pair = [known.under_identity(name) for name in (new, (found or free)[0])]
            _join(store, "chains", *(reversed(pair) if known.of_chain(new) in stored else pair))


def list_actors(store: Store, listings: Iterable[Listing], latest: Collection[str] = ()) -> None:
    """Enter the actors that have no listing. Those whose code here is the `latest` have theirs replaced."""
    given = {store.names.identity(listing.name): listing for listing in listings}

    def rule(directory: Directory, now: int) -> Directory:
        entered = dict(directory.listings)
        for identity, new in given.items():
            old = entered.get(identity)
            if old is None or (new.name in latest and (old.options, old.code) != (new.options, new.code)):
                entered[identity] = replace(new, at=now, reindex_from=chain_key(identity))
            elif new.name in latest:
                entered[identity] = replace(old, name=new.name)
        return replace(directory, listings=entered)

    change(store, rule)


def release(store: Store, name: str) -> bool:
    """Free an actor's or a declared chain's old name for something new. Gives whether it was such a name."""
    known, key = store.names, store.names.key(name)
    if known.actor(name) != name:
        change(store, lambda directory, _: replace(directory, actors=names.released(directory.actors, name)))
    elif any(chain.name != name for chain in _chains(store, [key])):
        alone = known.under_identity(name)
        change(store, lambda directory, _: replace(directory, chains=names.released(directory.chains, alone)))
    return store.names.key(name) != key


def _join(store: Store, table: str, name: str, other: str) -> None:
    change(store, lambda was, _: replace(was, **{table: names.joined(getattr(was, table), name, other)}))


def _use(store: Store, actor: str, declared: Iterable[Chain]) -> int:
    """2 if the actor has a chain or is a step of one, 1 if it has only taken a lease of its own, and otherwise 0."""
    known, key = store.names, chain_key(store.names.identity(actor))
    stored = [*declared, *_chains(store, [key, *store.backend.names(key + ":", BATCH)])]
    if any(step.actor == known.actor(actor) for chain in stored for step in chain.spec.steps):
        return 2
    return int(bool(store.read(known.lease(lease_key(kind + actor)) for kind in names.ACTOR_LEASES)))


def _chains(store: Store, keys: Iterable[str]) -> list[Chain]:
    return [snapshot.record.chain for snapshot in store.read(keys).values() if snapshot.record.chain]
