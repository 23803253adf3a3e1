"""The options that a spec carries in its `options` text, which workers of every release keep when they rewrite it."""

from __future__ import annotations

from functools import lru_cache
from typing import Annotated

import msgspec

from .frozen import Frozen


class Terms(Frozen, frozen=True):
    starts_at: int | None = None
    ends_at: int | None = None
    max_lateness: int | None = None
    history_limit: Annotated[int, msgspec.Meta(ge=1)] = 20
    #: Whether the chain is created paused.
    paused: bool = False
    enabled: bool = True


_decoder = msgspec.json.Decoder(Terms)


@lru_cache(maxsize=4096)
def terms(options: str) -> Terms:
    try:
        return _decoder.decode(options or "{}")
    except msgspec.DecodeError as error:
        raise ValueError(f"its options are unreadable: {error}") from None
