"""The methods that do I/O, awaitable."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from .scheduling import Scheduling

_P = ParamSpec("_P")
_T = TypeVar("_T")


def threaded(method: Callable[_P, _T]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.to_thread(method, *args, **kwargs)

    return call


class AsyncRecurring:
    """Each method of `Recurring` that does I/O, run on a thread, which goes on if the awaiting task is cancelled."""

    def __init__(self, recurring: Scheduling) -> None:
        self.schedule = threaded(recurring.schedule)
        self.schedule_many = threaded(recurring.schedule_many)
        self.unschedule = threaded(recurring.unschedule)
        self.now = threaded(recurring.now)
        self.status = threaded(recurring.status)
        self.detail = threaded(recurring.detail)
        self.history = threaded(recurring.history)
        self.activity = threaded(recurring.activity)
        self.matching = threaded(recurring.matching)
        self.upcoming = threaded(recurring.upcoming)
        self.findings = threaded(recurring.findings)
        self.workers = threaded(recurring.workers)
        self.leases = threaded(recurring.leases)
        self.waiting = threaded(recurring.waiting)
        self.drop_waiting = threaded(recurring.drop_waiting)
        self.pause = threaded(recurring.pause)
        self.resume = threaded(recurring.resume)
        self.trigger = threaded(recurring.trigger)
        self.wait = threaded(recurring.wait)
        self.backfill = threaded(recurring.backfill)
        self.cancel_backfill = threaded(recurring.cancel_backfill)
        self.reschedule = threaded(recurring.reschedule)
        self.cancel = threaded(recurring.cancel)
        self.remove = threaded(recurring.remove)
        self.release = threaded(recurring.release)
