"""The arguments of one call of a fan-out, checked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Tolerate = type[Exception] | tuple[type[Exception], ...]


@dataclass(frozen=True, slots=True)
class Call:
    fn: Callable[[Any], Any]
    items: Any
    limit: int | None
    tolerate: Tolerate
    rate: str | None
    #: Whether outcomes are handed over one by one, rather than kept for a list.
    streaming: bool

    def __post_init__(self) -> None:
        fn, limit, tolerate = self.fn, self.limit, self.tolerate
        if not callable(fn):
            raise TypeError(f"fn={fn!r} is not callable. The function comes first, then the items.")
        if limit is not None:
            if isinstance(limit, bool) or not isinstance(limit, int):
                raise TypeError(f"limit={limit!r} must be a whole number, or None for the actor's fan_out_limit.")
            if limit < 1:
                raise ValueError(f"limit={limit!r} must be at least 1.")
        for kind in tolerate if isinstance(tolerate, tuple) else (tolerate,):
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                raise TypeError(f"tolerate={tolerate!r} must be a subclass of Exception, or a tuple of them.")
