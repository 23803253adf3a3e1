"""Chains made at run time, which live in the backend."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import islice
from types import NoneType
from typing import Any

from dramatiq import Broker
from msgspec.structs import replace

from ..backends.store import BATCH, Edit, Store
from ..declaring import declarations
from ..declaring import options as opts
from ..declaring.catalog import Catalog
from ..errors import BackendError, DeclarationError
from ..rules import chains, changes, grid
from ..rules.records import CHAIN_PREFIX, Chain, Record, Spec, chain_key, escape
from .names import name_in

_PLAIN = frozenset([str, int, float, bool, timedelta, NoneType])


class Tenants:
    """The run-time chains of one actor."""

    def __init__(self, broker: Broker, catalog: Catalog, store: Store, actor: declarations.ActorLike) -> None:
        self._broker, self._catalog, self._store = broker, catalog, store
        self._actor = declarations.actor_name(actor)
        self._policies = catalog.policies(broker)
        self._schedules: dict[object, str] = {}
        #: A spec for each set of options, which others may copy with their own schedule and arguments.
        self._alike: dict[object, Spec] = {}
        self._former = self._policies.of_ordinary(self._actor).renamed_from if self._actor in broker.actors else ""

    def put(self, entries: Mapping[Any, Mapping[str, Any]], *, only: bool = False) -> None:
        """Create or update a chain for each key, once all are known to be valid. With `only`, remove the others."""
        actor = self._actor
        if actor not in self._broker.actors:
            hint = opts.suggest(actor, self._broker.actors) or " Import the module that declares it."
            raise DeclarationError(f"The broker has no actor named {actor!r}.{hint}")
        specs = dict(self._spec(key, **entry) for key, entry in entries.items())
        self._refuse_past(specs)
        owners = filter(None, (actor, self._former) if only else ())
        others = [(key, owner) for owner in owners for key in self._others(owner, specs)]
        errors = list(self._write(specs))
        for first in range(0, len(others), BATCH):
            self._store.update([_Drop([key], [owner]) for key, owner in others[first : first + BATCH]])
        if errors:
            raise errors[0]

    def _write(self, specs: Mapping[str, Spec]) -> Iterator[Exception]:
        """Gives an error for each that can't be stored. Edits keep their records, so only a batch is made at a time."""
        remaining = iter(specs.items())
        while edits := [_Put(self._keys(name), name, spec, self._former) for name, spec in islice(remaining, BATCH)]:
            self._store.update(edits)
            for edit in edits:
                if edit.unreadable is not None:
                    yield BackendError(f"The record of {edit.name!r} can't be read, because {edit.unreadable[1]}.")
                elif edit.taken:
                    yield DeclarationError(
                        f"Another chain is already named {edit.name!r}. Choose another key, or remove that one."
                    )

    def _others(self, owner: str, kept: Container[str]) -> list[str]:
        def unwanted(key: str) -> bool:
            return self._actor + name_in(key).removeprefix(owner) not in kept

        found = self._store.scan(CHAIN_PREFIX + escape(owner), unwanted)
        return [key for key, snapshot in found if (chain := snapshot.record.chain) and _owner(chain) == owner]

    def remove(self, key: object) -> bool:
        name = declarations.chain_name(self._actor, key)
        self._refuse_declared(name)
        edit = _Drop(self._keys(name), [self._actor, self._former])
        self._store.update([edit])
        return edit.existed

    def _keys(self, name: str) -> list[str]:
        """Its record and, if the actor has been renamed, the one that it may still be in."""
        former = [chain_key(self._former + name.removeprefix(self._actor))] if self._former else []
        return [chain_key(name), *former]

    def _refuse_past(self, specs: Mapping[str, Spec]) -> None:
        """A schedule that can never run is a mistake, unless the chain has had it since before its time."""
        self._store.read(())
        now = self._store.clock.now()
        reasons = {text: reason for text in self._schedules.values() if (reason := _why_past(text, now))}
        past = {name: spec.schedule for name, spec in specs.items() if spec.schedule in reasons}
        stored = self._store.read([key for name in past for key in self._keys(name)]) if past else {}
        for name, text in past.items():
            found = [stored[key].record.chain for key in self._keys(name) if key in stored]
            if not any(chain is not None and chains.declared_schedule(chain) == text for chain in found):
                raise DeclarationError(f"The chain {name!r} would never run: {text!r} {reasons[text]}")

    def _spec(
        self, key: object, /, schedule: Any = None, args: Any = None, kwargs: Any = None, **options: Any
    ) -> tuple[str, Spec]:
        actor = self._actor
        owner = f"Actor {actor!r}" if key is None else f"Actor {actor!r}, key {str(key)[:40]!r}"
        for option in ("only_if", "renamed_from"):
            if options.get(option) is not None:
                raise DeclarationError(f"{owner}: {option} can't be stored in the backend. Set it on the actor.")
        text = self._schedules.get(schedule) if isinstance(schedule, str) else None
        if text is None:
            text = opts.parse_schedule_option(owner, "schedule", schedule, self._catalog.timezone)
            self._schedules[schedule if isinstance(schedule, str) else text] = text
        likeness = (*options.items(), *map(type, options.values()))
        shareable = _PLAIN.issuperset(map(type, options.values()))
        alike = self._alike.get(likeness) if shareable else None
        declaration = declarations.of_actor(
            actor, text, key=key, args=args, kwargs=kwargs, options={} if alike else options, owner=owner
        )
        self._refuse_declared(declaration.name)
        declarations.check_call(self._broker.get_actor(actor), declaration)
        if alike:
            return declaration.name, replace(alike, schedule=text, arguments=declaration.arguments or "")
        policy = self._policies.of_chain(actor, self._policies.overridden(actor, declaration.options))
        spec = self._policies.spec(declaration, [policy], run_time=True)
        if shareable and not policy.limits.keyed:
            self._alike[likeness] = spec
        return declaration.name, spec

    def _refuse_declared(self, name: str) -> None:
        if self._catalog.declares(name):
            raise DeclarationError(
                f"The app declares {name!r} as a chain or a step. Change it there, or pass a key for a separate chain."
            )


class _Put(Edit):
    #: Whether a chain of another kind has the name.
    taken = False

    def __init__(self, keys: Sequence[str], name: str, spec: Spec, former: str) -> None:
        super().__init__(keys)
        self.name, self._spec, self._former = name, spec, former

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        own, spec = records[0], self._spec
        self.taken = own.chain is not None and _owner(own.chain) != spec.steps[0].actor
        old = records[-1].chain
        if own.chain is None and old is not None and _owner(old) == self._former:
            # Workers move it, once none has the old actor.
            spec = replace(spec, steps=(replace(spec.steps[0], actor=self._former),))
            return own, changes.adopt(records[1], old.name, spec, now)
        return records if self.taken else (changes.adopt(own, self.name, spec, now), *records[1:])


class _Drop(Edit):
    """Deletes the chain under each key, if it is a run-time chain of the matching actor."""

    existed = False

    def __init__(self, keys: Sequence[str], actors: Sequence[str]) -> None:
        super().__init__(keys)
        self._actors = actors

    def decide(self, records: list[Record], now: int) -> Sequence[Record]:
        ours = [bool(r.chain and _owner(r.chain) == actor) for r, actor in zip(records, self._actors, strict=False)]
        self.existed = any(ours)
        return [replace(record, chain=None) if drop else record for record, drop in zip(records, ours, strict=True)]


def _owner(chain: Chain) -> str | None:
    return chain.spec.steps[0].actor if chain.spec.run_time else None


def _why_past(text: str, now: int) -> str | None:
    steady = grid.cadence(text)
    if steady.once is not None:
        return "is more than 7 days ago." if now - steady.once > chains.ONE_OFF_GRACE else None
    if steady.interval or grid.after(text, 0, now) is not None:
        return None
    return "has no occurrence left. For one pass that runs even if it is overdue, give at(...) or an aware datetime."
