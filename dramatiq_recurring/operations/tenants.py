"""Chains made at run time, which live in the backend."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from dramatiq import Broker
from msgspec.structs import replace

from ..backends.store import Apply, Store
from ..declaring import declarations
from ..declaring import options as opts
from ..declaring.catalog import Catalog
from ..errors import BackendError, DeclarationError
from ..rules import chains
from ..rules.records import CHAIN_PREFIX, Record, Spec, chain_key, escape


class Tenants:
    """The run-time chains of one actor."""

    def __init__(self, broker: Broker, catalog: Catalog, store: Store, actor: declarations.ActorLike) -> None:
        self._broker, self._catalog, self._store = broker, catalog, store
        self._actor = declarations.actor_name(actor)
        self._policies = catalog.policies(broker)
        self._schedules: dict[object, str] = {}

    def put(self, entries: Mapping[Any, Mapping[str, Any]], *, only: bool = False) -> None:
        """Create or update a chain for each key, once all are known to be valid. With `only`, remove the others."""
        actor = self._actor
        if actor not in self._broker.actors:
            hint = opts.suggest(actor, self._broker.actors) or " Import the module that declares it."
            raise DeclarationError(f"The broker has no actor named {actor!r}.{hint}")
        specs = dict(self._spec(key, **entry) for key, entry in entries.items())
        edits = [Apply(chain_key(name), partial(_adopt, name, spec)) for name, spec in specs.items()]
        if only:
            for key, snapshot in self._store.scan(CHAIN_PREFIX + escape(actor)):
                chain = snapshot.record.chain
                if chain is not None and chain.name not in specs and self._owns(snapshot.record):
                    edits.append(Apply(key, self._drop))
        self._store.update(edits)
        for edit, name in zip(edits, specs, strict=False):
            if edit.unreadable is not None:
                raise BackendError(f"The record of {name!r} can't be read, because {edit.unreadable[1]}.")
            chain = edit.seen[0].record.chain if edit.seen else None
            if edit.seen and chain is not None and not self._owns(edit.seen[0].record):
                raise DeclarationError(
                    f"Another chain is already named {name!r}. Choose another key, or remove that one."
                )

    def remove(self, key: object) -> bool:
        name = declarations.chain_name(self._actor, key)
        self._refuse_declared(name)
        existed = False

        def rule(record: Record, now: int) -> Record:
            nonlocal existed
            existed = self._owns(record)
            return self._drop(record, now)

        self._store.update([Apply(chain_key(name), rule)])
        return existed

    def _spec(
        self, key: object, /, schedule: Any = None, args: Any = None, kwargs: Any = None, **options: Any
    ) -> tuple[str, Spec]:
        actor = self._actor
        owner = f"Actor {actor!r}" if key is None else f"Actor {actor!r}, key {str(key)[:40]!r}"
        if options.get("only_if") is not None:
            raise DeclarationError(f"{owner}: only_if can't be stored in the backend. Set it on the actor.")
        text = self._schedules.get(schedule) if isinstance(schedule, str) else None
        if text is None:
            text = opts.parse_schedule_option(owner, "schedule", schedule, self._catalog.timezone)
            self._schedules[schedule] = text
        declaration = declarations.of_actor(
            actor, text, key=key, args=args, kwargs=kwargs, options=options, owner=owner
        )
        self._refuse_declared(declaration.name)
        declarations.check_call(self._broker.get_actor(actor), declaration)
        policy = self._policies.of_chain(actor, self._policies.overridden(actor, declaration.options))
        return declaration.name, self._policies.spec(declaration, [policy], run_time=True)

    def _refuse_declared(self, name: str) -> None:
        if self._catalog.declares(name):
            raise DeclarationError(
                f"The app declares {name!r} as a chain or a step. Change it there, or pass a key for a separate chain."
            )

    def _owns(self, record: Record) -> bool:
        return _is_run_time_chain_of(record, self._actor)

    def _drop(self, record: Record, now: int) -> Record:
        return replace(record, chain=None) if self._owns(record) else record


def _is_run_time_chain_of(record: Record, actor: str) -> bool:
    return record.chain is not None and record.chain.spec.run_time and record.chain.spec.steps[0].actor == actor


def _adopt(name: str, spec: Spec, record: Record, now: int) -> Record:
    if record.chain is not None and not _is_run_time_chain_of(record, spec.steps[0].actor):
        return record
    return chains.adopt(record, name, spec, now)
