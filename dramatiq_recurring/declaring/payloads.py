"""Users' arguments and state, as JSON of bounded size."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

#: Bytes of JSON. Both are rewritten with every pass, so they are for ids and cursors.
STATE_LIMIT = 64 * 1024
ARGUMENTS_LIMIT = 16 * 1024

_decoder = json.JSONDecoder()
_encoder = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


def dump(value: object, limit: int) -> str:
    """Raises `ValueError` with the rest of a sentence about the value, such as "is not JSON: ..."."""
    try:
        small = _measure(value, limit) >= 0
        text = _encoder.encode(value) if small else ""
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"is not JSON: {error}") from None
    if not small or len(text) > limit:
        raise ValueError(f"is over the limit of {limit:,} bytes of JSON")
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


def dump_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return dump([args, dict(sorted(kwargs.items()))], ARGUMENTS_LIMIT) if args or kwargs else ""


def load_arguments(text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if not text:
        return (), {}
    args, kwargs = _decoder.raw_decode(text)[0]
    return tuple(args), kwargs


def shown(text: str) -> str | None:
    return text or None
