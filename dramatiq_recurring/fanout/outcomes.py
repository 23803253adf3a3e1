"""What a fan-out gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, slots=True)
class ItemOutcome(Generic[T, R]):
    """One item, and what the function returned or raised for it. `value` is `None` if it raised."""

    item: T
    value: R | None
    error: Exception | None


class FanOutError(ExceptionGroup[Exception]):
    """Every item was tried, and some raised errors that weren't tolerated. `exceptions` has those, in input order."""

    #: Every item's outcome, in input order. Empty for a stream, which has yielded them already.
    outcomes: Sequence[ItemOutcome[Any, Any]] = ()

    def derive(self, excs: Sequence[Exception], /) -> FanOutError:  # type: ignore[override]
        # Without this, `except*` would hand over a plain ExceptionGroup.
        part = FanOutError(self.message, excs)
        part.outcomes = self.outcomes
        return part
