"""Users' arguments and state, as JSON of bounded size."""

import inspect
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import dramatiq
from dramatiq import Actor, Message

#: Bytes of JSON. Both are rewritten with every pass, so they are for ids and cursors.
STATE_LIMIT = 64 * 1024
ARGUMENTS_LIMIT = 16 * 1024

SECRET_NAME = re.compile(r"pass(word|wd|phrase)|secret|(api|private).?key|(access|auth|refresh).?token", re.IGNORECASE)

_decoder = json.JSONDecoder()
_encoder = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


class _TooLarge(ValueError):
    pass


def dump(value: object, limit: int) -> str:
    """Raises `ValueError` with the rest of a sentence about the value, such as "is not JSON: ..."."""
    try:
        small = _measure(value, limit) >= 0
        text = _encoder.encode(value) if small else ""
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not small or len(text) > limit:
        raise _TooLarge(f"is over the limit of {limit:,} bytes of JSON")
    return text


def _measure(value: object, room: int) -> int:
    """The room left, at most. Stops once there is none, so that a huge value is refused without being encoded."""
    if isinstance(value, str):
        return room - len(value) - 1
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} would come back as text")
            if (room := _measure(item, room - len(key))) < 0:
                break
    elif isinstance(value, list | tuple):
        for item in value:
            if (room := _measure(item, room)) < 0:
                break
    return room - 1


def dump_arguments(args: Sequence[Any], kwargs: Mapping[str, Any], actor: str) -> str:
    """Plain JSON if that loses nothing. Otherwise a second line has what the app's encoder makes of them."""
    if not args and not kwargs:
        return ""
    value, encoder = [list(args), dict(sorted(kwargs.items()))], dramatiq.get_encoder()
    # What is read from the backend is never unpickled.
    if type(encoder) is dramatiq.JSONEncoder or isinstance(encoder, dramatiq.PickleEncoder):
        return dump(value, ARGUMENTS_LIMIT)
    try:
        plain = dump(value, ARGUMENTS_LIMIT)
    except _TooLarge:
        raise
    except ValueError:
        plain = ""
    if plain and _is_plain(value):
        return plain
    try:
        data = _message(args, value[1], actor, "default").encode()
    except Exception as error:
        raise ValueError(f"can't be encoded by {type(encoder).__name__}: {error}") from None
    if len(data) > ARGUMENTS_LIMIT:
        raise _TooLarge(f"is over the limit of {ARGUMENTS_LIMIT:,} bytes when encoded")
    return f"{plain}\n{b64encode(data).decode()}"


def load_arguments(text: str, actor: Actor[Any, Any] | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments as a message that was sent to `actor` would deliver them."""
    if not text:
        return (), {}
    plain, _, encoded = text.partition("\n")
    encoder = dramatiq.get_encoder()
    if encoded and not isinstance(encoder, dramatiq.PickleEncoder):
        data = b64decode(encoded)
    else:
        args, kwargs = _decoder.raw_decode(plain)[0]
        if type(encoder) is dramatiq.JSONEncoder:
            return tuple(args), kwargs
        data = _message(args, kwargs, *((actor.actor_name, actor.queue_name) if actor else ("", ""))).encode()
    message: Message[Any] = Message.decode(data)
    return message.args, message.kwargs


def shown(text: str) -> str | None:
    """Stored arguments, for a reader who may not have the app's encoder."""
    plain, _, encoded = text.partition("\n")
    return plain or (f"({len(b64decode(encoded)):,} bytes from the app's encoder)" if encoded else None)


@lru_cache(maxsize=1024)
def secret_positions(fn: Callable[..., Any]) -> tuple[int, ...]:
    """Where a function takes positional arguments that are named like secrets."""
    return tuple(
        position
        for position, parameter in enumerate(inspect.signature(fn).parameters.values())
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD and SECRET_NAME.search(parameter.name)
    )


def _message(args: Sequence[Any], kwargs: Any, actor: str, queue: str) -> Message[Any]:
    # With no id or time of its own, so that the same arguments are always stored the same.
    return Message(queue, actor, tuple(args), kwargs, {}, "00000000-0000-0000-0000-000000000000", 0)


def _is_plain(value: object) -> bool:
    """Whether JSON gives it back with the same types."""
    if type(value) is list:
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(map(_is_plain, (*value, *value.values())))
    return type(value) in (str, int, float, bool, type(None))
