"""The options that the rules go by."""

import json
from functools import lru_cache
from hashlib import blake2b
from typing import Annotated, Any, Literal

import msgspec

from .chain_records import Chain
from .frozen import Frozen
from .units import NEVER

CatchUp = Literal["once", "skip", "all"]


class Terms(Frozen, frozen=True, forbid_unknown_fields=False):
    catch_up: CatchUp = "once"
    jitter: int = 0
    stale_after: int | None = None
    stop_on_failure: bool = False
    starts_at: int = 0
    ends_at: int = NEVER
    max_lateness: int | None = None
    history_limit: Annotated[int, msgspec.Meta(ge=1)] = 20
    #: Whether the chain is created paused.
    paused: bool = False
    enabled: bool = True
    #: The zone of an override that names none, if the declared schedule has none either.
    timezone: str = ""


def layered(own: str, inherited: str) -> dict[str, Any]:
    """A spec's options, between any that it inherits from its actor and from the jobs file."""
    under, over = json.loads(inherited) if inherited else ({}, {})
    return {**under, **json.loads(own or "{}"), **over}


def terms(chain: Chain) -> Terms:
    intent = chain.intent
    return read(intent.spec.options, intent.inherited)


@lru_cache(maxsize=4096)
def read(own: str, inherited: str) -> Terms:
    try:
        return msgspec.convert(layered(own, inherited), Terms)
    except msgspec.ValidationError as error:
        raise ValueError(f"its options are unreadable: {error}") from None


def jitter(chain: Chain, limits: Terms) -> int:
    """How long after each of its occurrences the chain's pass is due."""
    return limits.jitter and int.from_bytes(blake2b(chain.id.encode(), digest_size=8).digest()) % limits.jitter
