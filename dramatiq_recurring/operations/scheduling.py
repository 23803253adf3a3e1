"""How an app declares chains in its code, and makes them at run time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

import dramatiq
from dramatiq import Actor, Broker
from dramatiq.actor import ActorDecorator

from ..declaring import declarations
from ..declaring import options as opts
from ..declaring.catalog import Catalog
from ..declaring.declarations import ActorLike
from ..declaring.options import ActorOptions, ChainOptions, Key, ScheduleEntry, ScheduleLike
from ..errors import DeclarationError
from ..rules.units import MILLISECOND
from .control import Control
from .tenants import K, Tenants


class Scheduling(Control, ABC):
    """Adds to `Control` the methods that need the app's actors as well as its backend."""

    catalog: Catalog

    @property
    @abstractmethod
    def broker(self) -> Broker:
        """The broker that has the app's actors."""

    def actor(self, schedule: ScheduleLike | None = None, **options: Unpack[ActorOptions]) -> ActorDecorator:
        """`dramatiq.actor`, on this middleware's broker and with every option typed. With no schedule, no chain."""
        if callable(schedule):
            raise DeclarationError('recurring.actor needs parentheses. Write @recurring.actor("every 5m").')
        given: dict[str, Any] = {**options, "broker": options.get("broker") or self.broker}
        # Dramatiq reads these itself when a message is sent to the actor, and knows only milliseconds.
        durations = {name: given[name] for name in given.keys() & opts.DRAMATIQ_DURATIONS}
        given |= {name: value // MILLISECOND for name, value in opts.parse_options("Actor", durations).items()}
        known = given["broker"].actor_options | ActorOptions.__annotations__.keys()
        for name in sorted(given.keys() - known):
            raise DeclarationError(f"An actor has no option {name!r}.{opts.suggest(name, known)}")
        decorator: ActorDecorator = dramatiq.actor(**given if schedule is None else given | {"recurring": schedule})
        return decorator

    def declare(
        self,
        actor: ActorLike,
        schedule: ScheduleLike,
        *,
        key: Key | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChainOptions],
    ) -> None:
        """Make an actor recurring, as its decorator would. With a `key`, the chain is named `actor:key`."""
        name = declarations.actor_name(actor)
        owner = f"Actor {name!r}"
        opts.parse_schedule_option(owner, "schedule", schedule, self.catalog.timezone)
        declaration = declarations.of_actor(
            name, schedule, key=key, args=args, kwargs=kwargs, options=options, owner=owner
        )
        if isinstance(actor, Actor):
            self.catalog.check_call(actor, declaration)
        self.catalog.add(declaration)
        self._replan()

    def sequence(
        self,
        name: str,
        schedule: ScheduleLike,
        steps: Sequence[ActorLike],
        *,
        stop_on_failure: bool = False,
        **options: Unpack[ChainOptions],
    ) -> None:
        """Run `steps` one after another at each occurrence. A failed step doesn't stop the rest, unless asked."""
        owner = f"Sequence {name!r}"
        opts.parse_schedule_option(owner, "schedule", schedule, self.catalog.timezone)
        given = {**options, "stop_on_failure": None if stop_on_failure is False else stop_on_failure}
        self.catalog.add(declarations.of_sequence(name, schedule, steps or [], given, owner))
        self._replan()

    def schedule(
        self,
        actor: ActorLike,
        schedule: ScheduleLike,
        *,
        key: Key | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChainOptions],
    ) -> None:
        """Create or update a chain in the backend, from any process. Only a new schedule moves its due time."""
        self._tenants(actor).put(key, {"schedule": schedule, "args": args, "kwargs": kwargs, **options})

    def schedule_many(
        self,
        actor: ActorLike,
        chains: Mapping[K, ScheduleEntry | ScheduleLike],
        *,
        keep_others: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
    ) -> dict[K, Exception]:
        """Create or update many chains. Each key has a schedule, or a dict of `schedule`'s arguments.

        The actor's other run-time chains are removed, unless `keep_others`. Bad entries raise one error that names
        them all, before any write. With `on_error="skip"` their chains stay as they are, and the errors are returned.
        """
        if on_error not in ("raise", "skip"):
            raise DeclarationError(f'on_error={on_error!r} is not a choice. Write "raise" or "skip".')
        entries = {key: entry if isinstance(entry, Mapping) else {"schedule": entry} for key, entry in chains.items()}
        errors = self._tenants(actor).put_many(entries, only=not keep_others, skip=on_error == "skip")
        if errors and on_error == "raise":
            raise type(next(iter(errors.values())))("\n".join(map(str, errors.values())))
        return errors

    def unschedule(self, actor: ActorLike, *, key: Key | None = None) -> bool:
        """Delete a run-time chain, and give whether there was one. A running pass finishes."""
        return self._tenants(actor).remove(key)

    @abstractmethod
    def _replan(self) -> None:
        """Tell any worker in this process that the catalog has changed."""

    @property
    def timezone(self) -> str:
        return self.catalog.timezone

    def _tenants(self, actor: ActorLike) -> Tenants:
        return Tenants(self.broker, self.catalog, self.store, actor)
