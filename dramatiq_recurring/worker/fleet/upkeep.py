"""Keeps the directory in step with this worker's code, and indexes an actor's chains anew when their options change."""

from functools import partial

from msgspec.structs import replace

from ...backends.store import BATCH, Apply, Store
from ...declaring import directory
from ...declaring.catalog import Plan
from ...rules.fleet_records import Directory, Listing
from ...rules.records import BLANK, Record, chain_key


def step(store: Store, plan: Plan, latest: set[str]) -> bool:
    """`latest` are the actors of which this worker has the latest code. Gives whether there is more to do at once.

    Makes no call to the backend unless something is to be done.
    """
    names = store.names
    ours = {identity: actor for identity in names.directory.listings if (actor := names.spelled(identity)) in latest}
    directory.list_actors(store, [plan.listings[actor] for actor in ours.values()], latest)
    for identity in ours:
        if (listing := store.names.directory.listings.get(identity)) is not None and listing.reindex_from:
            _reindex_page(store, plan, identity, listing)
            return True
    return False


def _reindex_page(store: Store, plan: Plan, identity: str, listing: Listing) -> None:
    """Reading a chain fits it to its actor's options, so writing it back is all that it takes to index it rightly."""
    unkeyed = chain_key(identity)
    page = store.backend.names(unkeyed + ":", BATCH, listing.reindex_from)
    keys = [unkeyed, *page] if listing.reindex_from == unkeyed else page
    store.update([Apply(key, partial(_refreshed, plan, store.names.spelled(identity)), reread=True) for key in keys])
    moved = replace(listing, reindex_from=page[-1] + " " if len(page) == BATCH else "")

    def move_on(entries: Directory, now: int) -> Directory:
        # Unless another worker has got further, or the options have changed again.
        unchanged = entries.listings.get(identity) == listing
        return replace(entries, listings={**entries.listings, identity: moved}) if unchanged else entries

    directory.change(store, move_on)


def _refreshed(plan: Plan, actor: str, record: Record, now: int) -> Record:
    chain = record.chain
    if chain is None:
        # Format 1 left a record with no chain under a name that had been changed.
        return record if record.hold or record is BLANK else BLANK
    if not chain.spec.run_time or chain.spec.steps[0].actor != actor:
        return record
    spec = replace(chain.spec, steps=(plan.step_of(chain.spec),))
    return replace(record, chain=replace(chain, intent=replace(chain.intent, spec=spec)))
