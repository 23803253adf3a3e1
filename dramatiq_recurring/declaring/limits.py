"""The leases that `singleton` and `concurrency` declare, and which of them a message with given arguments needs."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Mapping, Sequence
from hashlib import blake2b
from string import Formatter
from typing import Any

from dramatiq import Actor

from ..errors import DeclarationError
from ..rules.leases import Need
from ..rules.records import lease_key
from .options import NAME_LIMIT, Parsed, suggest

_ESCAPES = str.maketrans({"\\": "\\\\", "{": "\\{", "}": "\\}"})


class Limit:
    """At most `count` at once, for each value of the parameters that `template` names in braces."""

    def __init__(self, kind: str, template: str, count: int = 1) -> None:
        self._parts = [(text, field) for text, field, _, _ in Formatter().parse(template)]
        self.fields = [field for _, field in self._parts if field is not None]
        self._prefix = "key:" if kind == "group:" and self.fields else kind
        #: As `status` and metrics show it.
        self.name = self._prefix + (template if self.fields else template.format())
        self.count = count

    def need(self, values: Mapping[str, Any]) -> Need:
        if not self.fields:
            return Need(lease_key(self.name), self.count, self.name)
        # Each value is in braces, and any brace inside is escaped, so that no two fillings read the same.
        filled = "".join(
            text.translate(_ESCAPES) + ("" if field is None else f"{{{_text(field, values[field])}}}")
            for text, field in self._parts
        )
        return Need(lease_key(self._prefix + filled), self.count, self.name)


class Limits:
    """All the limits on one actor's passes, in the order in which every pass waits for them: narrowest first."""

    def __init__(self, actor: Actor[Any, Any], limits: Iterable[Limit]) -> None:
        by_name = {limit.name: limit for limit in limits}
        self._limits = sorted(
            by_name.values(), key=lambda one: (one.name.startswith("limit:"), not one.fields, one.name)
        )
        self.names = tuple(sorted(by_name))
        #: What every pass needs, whatever its arguments.
        self.fixed = tuple(limit.need({}) for limit in self._limits if not limit.fields)
        self.keyed = len(self.fixed) < len(self._limits)
        if self.keyed:
            self._signature = inspect.signature(actor.fn)
            self._check(actor.actor_name)

    def needs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Need, ...]:
        """Raises `ValueError` if the arguments can't fill a template."""
        if not self.keyed:
            return self.fixed
        try:
            bound = self._signature.bind_partial(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"The arguments don't fit the actor, so its lease has no name: {error}.") from None
        bound.apply_defaults()
        try:
            return tuple([limit.need(bound.arguments) for limit in self._limits])
        except KeyError as error:
            raise ValueError(f"Its lease has no name, since it is missing a required argument: {error}.") from None

    def _check(self, actor: str) -> None:
        named = [p.name for p in self._signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        for limit in self._limits:
            for field in limit.fields:
                if field not in named:
                    raise DeclarationError(
                        f"Actor {actor!r} has no parameter {field!r}, which its lease names in braces."
                        f"{suggest(field, named)} For a brace that is only text, write it twice."
                    )


def of_options(actor: Actor[Any, Any], layers: Sequence[Parsed], singleton_queues: Collection[str]) -> Limits:
    """Each layer's `singleton` adds a lease. The last layer's `concurrency` counts."""
    name, options = _literal(actor.actor_name), layers[-1]
    limits = [Limit("queue:", _literal(actor.queue_name))] if actor.queue_name in singleton_queues else []
    for singleton in filter(None, (layer.get("singleton") for layer in layers)):
        limits.append(Limit("actor:", name) if singleton is True else Limit("group:", singleton))
    count, key = options.get("concurrency"), options.get("concurrency_key")
    if count is not None:
        limits.append(Limit("limit:actor:", name, count) if key is None else Limit("limit:key:", key, count))
    elif key is not None:
        raise DeclarationError(f"Actor {actor.actor_name!r} has a concurrency_key but no limit. Add concurrency=N.")
    return Limits(actor, limits)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _text(field: str, value: object) -> str:
    """5 and "5" are the same shop. Anything whose text could differ between two equal values is refused."""
    if (isinstance(value, Collection) and not isinstance(value, str)) or type(value).__repr__ is object.__repr__:
        raise ValueError(
            f"The argument {field!r} names a lease, and is a {type(value).__name__}. Pass text or a number."
        )
    text = str(value)
    if len(text) > NAME_LIMIT:
        return "\\#" + blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    return text.translate(_ESCAPES)
