"""The leases that `singleton` and `concurrency` declare, and which of them a message with given arguments needs."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from string import Formatter
from typing import Any

from dramatiq import Actor

from ..errors import DeclarationError
from ..rules.leases import Need
from ..rules.records import lease_key
from .declarations import passes_through
from .options import NAME_LIMIT, Parsed, suggest

_ESCAPES = str.maketrans({"\\": "\\\\", "{": "\\{", "}": "\\}"})
#: A parameter or a position, and then any number of `[key]` and `.attribute`.
_FIELD, _PART = re.compile(r"([^.\[]*)((?:\.[^.\[]+|\[[^\]]+\])*)"), re.compile(r"\.([^.\[]+)|\[([^\]]+)\]")
_lease_key = lru_cache(maxsize=4096)(lease_key)


class Limit:
    """At most `count` at once, for each value of the arguments that `template` names in braces."""

    def __init__(self, kind: str, template: str, count: int = 1) -> None:
        self._parts = [(text.translate(_ESCAPES), field) for text, field, _, _ in Formatter().parse(template)]
        #: For each field in braces, the parameter or position that it starts from, and the steps from there.
        self.fields = {field: _path(field) for _, field in self._parts if field is not None}
        self._prefix = "key:" if kind == "group:" and self.fields else kind
        #: As `status` and metrics show it.
        self.name = self._prefix + (template if self.fields else template.format())
        self.count = count

    def need(self, values: Mapping[str | int, Any]) -> Need:
        if not self.fields:
            return Need(lease_key(self.name), self.count, self.name)
        # Each value is in braces, and any brace inside is escaped, so that no two fillings read the same.
        filled = "".join(
            text if field is None else f"{text}{{{_text(field, _look_up(values, field, *self.fields[field]))}}}"
            for text, field in self._parts
        )
        return Need(_lease_key(self._prefix + filled), self.count, self.name)


class Limits:
    """All the limits on one actor's passes, in the order in which every pass waits for them: narrowest first."""

    def __init__(self, actor: Actor[Any, Any], limits: Iterable[Limit]) -> None:
        by_name = {limit.name: limit for limit in limits}
        self._limits = sorted(
            by_name.values(), key=lambda one: (not one.fields, one.name.startswith("limit:"), one.name)
        )
        self.names = tuple(sorted(by_name))
        #: What every pass needs, whatever its arguments.
        self.fixed = tuple(limit.need({}) for limit in self._limits if not limit.fields)
        self.keyed = len(self.fixed) < len(self._limits)
        if self.keyed:
            roots = {root for limit in self._limits for root, _ in limit.fields.values()}
            signature, wrapped = _signature(actor.fn, {root for root in roots if isinstance(root, str)})
            self._readers = {root: _reader(actor.actor_name, signature, wrapped, root) for root in roots}

    def needs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Need, ...]:
        """Raises `ValueError` if the arguments can't fill a template."""
        if not self.keyed:
            return self.fixed
        values = {root: read(args, kwargs) for root, read in self._readers.items()}
        return tuple([limit.need(values) for limit in self._limits])


def _reader(actor: str, signature: inspect.Signature, wrapped: bool, root: str | int) -> Callable[..., object]:
    """A function that finds, in a message's `args` and `kwargs`, the parameter or position that a template names."""
    parameters = signature.parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    if isinstance(root, str):
        if root not in defaults:
            raise DeclarationError(
                f"Actor {actor!r} has no parameter {root!r}, which its lease names in braces."
                f"{suggest(root, defaults)} For a brace that is only text, write it twice."
            )
        name, position = root, positional.index(root) if root in positional else sys.maxsize
    elif root < len(positional) and not wrapped:
        name, position = positional[root], root
    elif wrapped or any(p.kind is p.VAR_POSITIONAL for p in parameters):
        # It has no name to go by. Behind a decorator, a position in the message may be another in the function.
        name, position = None, root
    else:
        raise DeclarationError(f"Actor {actor!r} has no argument at position {root}. The first is {{0}}.")
    default = signature.empty if name is None else defaults[name]

    def read(args: Sequence[Any], kwargs: Mapping[str | None, Any]) -> object:
        if position < len(args):
            if name not in kwargs:
                return args[position]
            problem = f"the arguments don't fit the actor, which gets {name!r} twice"
        elif (value := kwargs.get(name, default)) is not signature.empty:
            return value
        else:
            problem = f"it is missing a required argument: {root!r}"
        hint = " If a decorator supplies a parameter, name the lease by a position in the message, as in {0}."
        raise ValueError(f"Its lease has no name, since {problem}.{hint if wrapped else ''}")

    return read


def _signature(fn: Any, names: set[str]) -> tuple[inspect.Signature, bool]:
    """The outermost signature that has these parameters and no `*args`, and whether an app's decorator wraps that."""
    wrapped = False
    while hasattr(fn, "__wrapped__"):
        own = inspect.signature(fn, follow_wrapped=False)
        if names <= own.parameters.keys() and not any(p.kind is p.VAR_POSITIONAL for p in own.parameters.values()):
            return own, wrapped
        wrapped |= not passes_through(fn)
        fn = fn.__wrapped__
    return inspect.signature(fn), wrapped


def _path(field: str) -> tuple[str | int, list[tuple[str, str]]]:
    parsed = _FIELD.fullmatch(field)
    root, rest = parsed.groups() if parsed else (field, "")
    return int(root) if root.isdecimal() else root, _PART.findall(rest)


def _look_up(values: Mapping[str | int, Any], field: str, root: str | int, parts: list[tuple[str, str]]) -> object:
    """A message's objects usually arrive as dicts, so `.id` finds a key too. A key may be in quotes."""
    value = values[root]
    try:
        for attribute, key in parts:
            key = key.strip("'\"")
            if isinstance(value, Mapping):
                name = attribute or key
                value = value[int(name) if name not in value and name.isdecimal() else name]
            else:
                value = getattr(value, attribute) if attribute else value[int(key)]
    except (LookupError, AttributeError, TypeError, ValueError):
        raise ValueError(f"Its lease has no name, since its arguments have no {field!r}.") from None
    return value


def of_options(actor: Actor[Any, Any], layers: Sequence[Parsed], singleton_queues: Collection[str]) -> Limits:
    """The limits of some layers of options. Every layer's `singleton` applies, and only the last's `concurrency`."""
    name, options = _literal(actor.actor_name), layers[-1]
    queue = options.get("queue_name", actor.queue_name)
    limits = [Limit("queue:", _literal(queue))] if queue in singleton_queues else []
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
