"""Chains as an app declares them, checked as far as they can be without the rest of the app."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from uuid import UUID

from dramatiq import Actor

from ..errors import DeclarationError
from . import options as opts
from . import payloads

#: An actor, or its name.
ActorLike = Actor[Any, Any] | str


@dataclass(frozen=True)
class Declaration:
    #: Starts any error about it: "Actor 'digest'", or the file and table.
    owner: str
    name: str
    steps: tuple[str, ...]
    #: As it was given, since its zone may come from elsewhere. None when a jobs file only adjusts a chain.
    schedule: object
    #: JSON, empty for no arguments. None when a jobs file leaves them as the code has them.
    arguments: str | None = ""
    options: opts.Parsed = field(default_factory=dict)
    sequence: bool = False

    @property
    def keyed(self) -> bool:
        return not self.sequence and self.name != self.steps[0]


def actor_name(actor: ActorLike) -> str:
    name = actor if isinstance(actor, str) else getattr(actor, "actor_name", None)
    if not isinstance(name, str):
        raise DeclarationError(f"{actor!r} is not an actor. Pass what `dramatiq.actor` returned, or the actor's name.")
    return name


def chain_name(actor: str, key: object, owner: str | None = None) -> str:
    if key is None:
        return actor
    try:
        # Keys are often primary keys.
        return f"{actor}:{opts.check_name(str(key) if type(key) is int or isinstance(key, UUID) else key)}"
    except ValueError as error:
        raise DeclarationError(f"{owner or f'Actor {actor!r}'}, key: {error}") from None


def of_actor(
    actor: str,
    schedule: object,
    *,
    key: object = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    options: Mapping[str, object],
    owner: str,
) -> Declaration:
    if not isinstance(args, list | tuple | None):
        raise DeclarationError(f"{owner}: args={args!r} is not a list. Write args=[{args!r}].")
    if not isinstance(kwargs, Mapping | None):
        raise DeclarationError(f"{owner}: kwargs={kwargs!r} is not a mapping of names to values.")
    try:
        arguments = (
            None if args is None and kwargs is None else payloads.dump_arguments(args or (), kwargs or {}, actor)
        )
    except (ValueError, TypeError) as error:
        raise DeclarationError(f"{owner}: the list of arguments {error}.") from None
    name = chain_name(actor, key, owner)
    if key is not None:
        opts.refuse(owner, options, ["when_busy"], "is for sent messages, which have no key. Set it on the actor.")
    return Declaration(owner, name, (actor,), schedule, arguments, opts.parse_options(owner, options))


def of_sequence(
    name: str,
    schedule: object,
    steps: Sequence[ActorLike] | None,
    options: Mapping[str, object],
    owner: str,
) -> Declaration:
    try:
        opts.check_name(name)
    except ValueError as error:
        raise DeclarationError(f"{owner}: {error}") from None
    if not isinstance(steps, list | tuple | None):
        raise DeclarationError(f"{owner}: steps={steps!r} is not a list. List the actors in the order that they run.")
    if steps is not None and not steps:
        raise DeclarationError(f"{owner} has no steps. List at least one actor.")
    names = tuple(map(actor_name, steps or ()))
    for step, count in Counter(names).items():
        if count > 1:
            raise DeclarationError(f"{owner} lists the step {step!r} more than once. List each step once.")
    return Declaration(
        owner, name, names, schedule, "", opts.parse_options(owner, options, opts.SEQUENCE_OPTIONS), True
    )


def passes_through(wrapper: object) -> bool:
    """Whether a wrapper is Dramatiq's or ours. These pass an actor's arguments straight on, where an app's may not."""
    module = getattr(wrapper, "__globals__", {}).get("__name__", "")
    return module.partition(".")[0] in ("dramatiq", "dramatiq_recurring")


@lru_cache(maxsize=1024)
def _bind(fn: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> None:
    while hasattr(fn, "__wrapped__") and passes_through(fn):
        fn = fn.__wrapped__
    inspect.signature(fn, follow_wrapped=False).bind(*range(positional), **dict.fromkeys(keywords))


def check_call(actor: Actor[Any, Any], declaration: Declaration) -> None:
    """Refuse a chain whose every pass would fail for want of the right arguments."""
    args, kwargs = payloads.load_arguments(declaration.arguments or "", actor)
    try:
        _bind(actor.fn, len(args), tuple(kwargs))
    except TypeError as error:
        fix = "Give its parameters defaults"
        if not declaration.sequence:
            fix += ", or pass matching args= and kwargs= to declare() or schedule()"
        raise DeclarationError(
            f"{declaration.owner}: a pass can't call {actor.actor_name!r}: {error}. {fix}."
        ) from None
