"""The four forms of a fan-out."""

from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterable
from typing import TypeVar

from .outcomes import ItemOutcome
from .run import Tolerate
from .tasks import TaskFanOut
from .threads import Stream, ThreadFanOut

T = TypeVar("T")
R = TypeVar("R")


def fan_out(
    fn: Callable[[T], R],
    items: Iterable[T],
    limit: int | None = None,
    tolerate: Tolerate = (),
    *,
    rate: str | None = None,
) -> list[ItemOutcome[T, R]]:
    """Call `fn` for every item, on threads, and return the outcomes in input order.

    Parameters:
      items: Read lazily, on the calling thread.
      limit: This call's items in flight, never above a `fan_out_limit` that the actor set.
        `None` means the actor's `fan_out_limit`, or 8.
      tolerate: An exception class, or a tuple of them, that doesn't fail the call.
      rate: This call's items start no faster than this, evenly spaced: "10/s", "600/minute" or "100/15m".

    Raises:
      FanOutError: Once every item has been tried, if any raised an error that isn't tolerated.
    """
    return list(ThreadFanOut(fn, items, limit, tolerate, rate, streaming=False).outcomes())


def iter_fan_out(
    fn: Callable[[T], R],
    items: Iterable[T],
    limit: int | None = None,
    tolerate: Tolerate = (),
    *,
    rate: str | None = None,
) -> Stream[ItemOutcome[T, R]]:
    """Like `fan_out`, but yield each outcome, in input order, and hold at most 16 items for each slot.

    Failed outcomes are yielded too. `FanOutError` comes after the last outcome.
    """
    return Stream(ThreadFanOut(fn, items, limit, tolerate, rate, streaming=True))


async def async_fan_out(
    fn: Callable[[T], Awaitable[R]],
    items: Iterable[T] | AsyncIterable[T],
    limit: int | None = None,
    tolerate: Tolerate = (),
    *,
    rate: str | None = None,
) -> list[ItemOutcome[T, R]]:
    """Like `fan_out`, with a task on the running event loop for each item."""
    run = TaskFanOut(fn, items, limit, tolerate, rate, streaming=False)
    return [outcome async for outcome in run.outcomes()]


def aiter_fan_out(
    fn: Callable[[T], Awaitable[R]],
    items: Iterable[T] | AsyncIterable[T],
    limit: int | None = None,
    tolerate: Tolerate = (),
    *,
    rate: str | None = None,
) -> AsyncGenerator[ItemOutcome[T, R], None]:
    """Like `iter_fan_out`, with a task on the running event loop for each item."""
    return TaskFanOut(fn, items, limit, tolerate, rate, streaming=True).outcomes()
