"""Chains made at run time, which live in the backend."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from types import NoneType
from typing import Any, TypeVar

from dramatiq import Broker
from msgspec.structs import replace

from ..backends.store import MISSING, Store
from ..declaring import declarations, directory
from ..declaring import options as opts
from ..declaring.catalog import Catalog
from ..errors import DeclarationError
from ..rules import changes, cursors, grid
from ..rules.chain_records import Spec
from ..rules.records import Record, chain_key
from . import names

_PLAIN = frozenset([str, int, float, bool, timedelta, NoneType])
_ACTORS_ONLY = frozenset({"only_if", "renamed_from", "when_busy"})
K = TypeVar("K")


class Tenants:
    """The run-time chains of one actor."""

    def __init__(self, broker: Broker, catalog: Catalog, store: Store, actor: declarations.ActorLike) -> None:
        self._broker, self._catalog, self._store = broker, catalog, store
        self._actor = declarations.actor_name(actor)
        self._policies = catalog.policies(broker)
        #: A spec and a zone for each set of options. Entries with the same options copy it, which saves checking them.
        self._alike: dict[object, tuple[Spec, str]] = {}

    def put(self, key: object, entry: Mapping[str, Any]) -> None:
        """Create or update one chain. A schedule that can never run is a mistake."""
        self._check_actor()
        name, spec = self._spec(key, entry)
        self._look_up()
        for reason in self._spent({name: spec}).values():
            raise DeclarationError(f"The chain {name!r} would never run: {spec.schedule!r} {reason}")
        for _, error in self._write({name: spec}):
            raise error

    def put_many(self, entries: Mapping[K, Mapping[str, Any]], *, only: bool, skip: bool) -> dict[K, Exception]:
        """Give the errors by key. Unless `skip`, a bad entry stops every write. With `only`, remove other chains."""
        self._check_actor()
        specs: dict[str, Spec] = {}
        keys: dict[str, K] = {}
        errors: dict[K, Exception] = {}
        for key, entry in entries.items():
            try:
                if (other := keys.setdefault(name := declarations.chain_name(self._actor, key), key)) is not key:
                    raise DeclarationError(f"The keys {other!r} and {key!r} both name {name!r}. Leave one out.")
                specs[name] = self._spec(key, entry)[1]
            except DeclarationError as error:
                errors[key] = error.with_traceback(None)
        if errors and not skip:
            return errors
        self._look_up()
        # An app's table keeps rows whose time has passed. Such a row gets no chain, and loses any that it had.
        spent = self._spent(specs)
        unwanted = [*spent, *(self._others(keys) if only else ())]
        written = self._write({name: spec for name, spec in specs.items() if name not in spent})
        errors |= {keys[name]: error for name, error in written}
        self._drop(unwanted)
        return errors

    def remove(self, key: object) -> bool:
        name = declarations.chain_name(self._actor, key)
        self._refuse_declared(name)
        self._look_up()
        return self._drop([name])

    def _check_actor(self) -> None:
        if self._actor not in self._broker.actors:
            hint = opts.suggest(self._actor, self._broker.actors) or " Import the module that declares it."
            raise DeclarationError(f"The broker has no actor named {self._actor!r}.{hint}")

    def _look_up(self) -> None:
        """Learn where the actor's name leads. This process may be the first to know that it has been renamed."""
        actor, store, actors = self._actor, self._store, self._broker.actors
        store.read(())
        renamed = self._catalog.renamed_actors(self._broker)
        heirs = [new for new, old in renamed.items() if old == actor]
        for other in heirs or ([] if actor in renamed else [store.names.actor(actor)]):
            # The name leads to the other actor's chains, which this call would then edit or remove.
            if actor in actors and actors.get(other, actors[actor]) is not actors[actor]:
                raise DeclarationError(
                    f"{actor!r} is an old name of {other!r}. Use that, or remove its renamed_from and release the name."
                )
        if actor in renamed:
            directory.rename_actors(store, {actor: renamed[actor]})

    def _write(self, specs: Mapping[str, Spec]) -> Iterator[tuple[str, Exception]]:
        """Gives an error for each chain that can't be stored."""
        directory.list_actors(self._store, [self._policies.listing(self._actor)] if specs else [])
        known = self._store.names
        actor, listing = known.actor(self._actor), known.directory.listings.get(known.identity(self._actor))

        def put(name: str, record: Record, now: int) -> Record:
            if record.chain and _owner(record) != actor:
                return record
            spec = specs[name]
            if actor != self._actor:
                # The latest deploy has another name for the actor.
                spec = replace(spec, steps=(replace(spec.steps[0], actor=actor),))
            inherited = listing.options if listing else ""
            return changes.declare(record, known.chain(name), known.of_chain(name), spec, now, inherited)

        for name, record, error in names.edit(self._store, specs, put):
            if error or _owner(record) != actor:
                taken = f"Another chain is already named {name!r}. Choose another key, or remove that one."
                yield name, error or DeclarationError(taken)

    def _others(self, kept: Iterable[str]) -> list[str]:
        """The names of the actor's run-time chains, but for those that are `kept`."""
        known = self._store.names
        keys, owner = set(map(known.key, kept)), known.actor(self._actor)
        found = self._store.scan(chain_key(known.identity(self._actor)), lambda key: key not in keys)
        return [chain.name for _, each in found if (chain := each.record.chain) and _owner(each.record) == owner]

    def _drop(self, unwanted: Iterable[str]) -> bool:
        """Delete those of these chains that are the actor's run-time chains. Gives whether any was."""
        actor, ours = self._store.names.actor(self._actor), {}

        def drop(name: str, record: Record, now: int) -> Record:
            ours[name] = _owner(record) == actor
            return replace(record, chain=None) if ours[name] else record

        for name, _, error in names.edit(self._store, unwanted, drop):
            if error and ours.get(name):
                raise error
        return any(ours.values())

    def _spent(self, specs: Mapping[str, Spec]) -> dict[str, str]:
        """Why each of these can never run, leaving out chains that have had the schedule since before its time."""
        store, now = self._store, self._store.clock.now()
        reasons = {text: _why_past(text, now) for text in {spec.schedule for spec in specs.values()}}
        past = {name: reason for name, spec in specs.items() if (reason := reasons[spec.schedule])}
        stored = store.read(map(store.names.key, past)) if past else {}
        chains = {name: stored.get(store.names.key(name), MISSING).record.chain for name in past}
        return {
            name: past[name] for name, had in chains.items() if not had or had.spec.schedule != specs[name].schedule
        }

    def _spec(self, key: object, entry: Mapping[str, Any]) -> tuple[str, Spec]:
        actor, options = self._actor, dict(entry)
        owner = f"Actor {actor!r}" if key is None else f"Actor {actor!r}, key {str(key)[:40]!r}"
        schedule, args, kwargs = (options.pop(field, None) for field in ("schedule", "args", "kwargs"))
        likeness = (*options.items(), *map(type, options.values()))
        shareable = _PLAIN.issuperset(map(type, options.values()))
        alike, zone = self._alike.get(likeness, (None, "")) if shareable else (None, "")
        declaration = declarations.of_actor(
            actor, schedule, key=key, args=args, kwargs=kwargs, options={} if alike else options, owner=owner
        )
        self._refuse_declared(declaration.name)
        declarations.check_call(self._broker.get_actor(actor), declaration)
        if alike:
            text = opts.parse_schedule_option(owner, "schedule", schedule, zone)
            return declaration.name, replace(alike, schedule=text, arguments=declaration.arguments or "")
        opts.refuse(owner, options, _ACTORS_ONLY, "can't be stored in the backend. Set it on the actor.")
        chosen = self._policies.overridden(actor, declaration.options)
        policy = self._policies.of_chain(actor, chosen)
        queues = self._broker.get_declared_queues() | self._catalog.queues() if "queue_name" in chosen else None
        if queues is not None and policy.queue_name not in queues:
            raise DeclarationError(
                f"{owner}: no worker would consume the queue {policy.queue_name!r}, as the app doesn't declare it."
                f"{opts.suggest(policy.queue_name, queues) or ' Call broker.declare_queue where it is set up.'}"
            )
        spec = self._policies.spec(declaration, [policy], run_time=True)
        if shareable and not policy.limits.keyed:
            self._alike[likeness] = spec, self._policies.zone(actor, chosen)
        return declaration.name, spec

    def _refuse_declared(self, name: str) -> None:
        if self._catalog.declares(name):
            raise DeclarationError(
                f"The app declares {name!r} as a chain or a step. Change it there, or pass a key for a separate chain."
            )


def _owner(record: Record) -> str | None:
    """The actor of a run-time chain."""
    return record.chain.spec.steps[0].actor if record.chain and record.chain.spec.run_time else None


def _why_past(text: str, now: int) -> str | None:
    steady = grid.cadence(text)
    if steady.once is not None:
        return "is more than 7 days ago." if now - steady.once > cursors.ONE_OFF_GRACE else None
    if steady.interval or grid.Grid(text, 0).after(now) is not None:
        return None
    return "has no occurrence left. For one pass that runs even if it is overdue, give at(...) or an aware datetime."
