"""What a fan-out gives back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .call import Call

#: Errors that a stream keeps for its `FanOutError`, so that a million failures don't fill memory.
MAX_STREAM_ERRORS = 100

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


class Results:
    """What one call has come to so far. Items are counted as they end, and kept as the caller takes them."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._outcomes: list[ItemOutcome[Any, Any]] = []
        self._errors: list[Exception] = []
        self.done = self._tolerated = self._failed = 0

    def count(self, error: BaseException | None, tolerated: bool) -> None:
        self.done += 1
        if tolerated:
            self._tolerated += 1
        elif error is not None:
            self._failed += 1

    def counts(self) -> dict[str, int]:
        succeeded = self.done - self._tolerated - self._failed
        return {"items": self.done, "succeeded": succeeded, "tolerated": self._tolerated, "failed": self._failed}

    def keep(self, outcome: ItemOutcome[Any, Any]) -> None:
        if not self._call.streaming:
            self._outcomes.append(outcome)
        elif len(self._errors) >= MAX_STREAM_ERRORS:
            return
        if outcome.error is not None and not isinstance(outcome.error, self._call.tolerate):
            self._errors.append(outcome.error)

    def raise_if_failed(self) -> None:
        if self._errors:
            message = f"{self._failed} of {self.done} items failed, the first with {self._errors[0]!r}"
            error = FanOutError(message, self._errors)
            error.outcomes = self._outcomes
            raise error
