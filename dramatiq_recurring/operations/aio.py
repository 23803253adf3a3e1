"""The methods that do I/O, awaitable."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from .control import Control

_P = ParamSpec("_P")
_T = TypeVar("_T")


def threaded(method: Callable[_P, _T]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    @functools.wraps(method)
    async def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.to_thread(method, *args, **kwargs)

    return call


class AsyncControl:
    """Each method of `Control`, run on a thread. Cancelling the task that awaits one doesn't stop it."""

    def __init__(self, control: Control) -> None:
        self.now = threaded(control.now)
        self.status = threaded(control.status)
        self.detail = threaded(control.detail)
        self.history = threaded(control.history)
        self.activity = threaded(control.activity)
        self.matching = threaded(control.matching)
        self.upcoming = threaded(control.upcoming)
        self.findings = threaded(control.findings)
        self.workers = threaded(control.workers)
        self.leases = threaded(control.leases)
        self.pause = threaded(control.pause)
        self.resume = threaded(control.resume)
        self.trigger = threaded(control.trigger)
        self.wait = threaded(control.wait)
        self.backfill = threaded(control.backfill)
        self.cancel_backfill = threaded(control.cancel_backfill)
        self.reschedule = threaded(control.reschedule)
        self.cancel = threaded(control.cancel)
        self.remove = threaded(control.remove)
