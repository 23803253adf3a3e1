"""Keeps interrupts out of the client libraries, none of which is written to be stopped between any two instructions.

`TimeLimit`, `Shutdown` and `LeaseLost` are raised in an actor's thread from outside. Inside a call such as `save`, one
could cost a pool its connection for good, or leave a reply unread for the next caller to take as its own. Python can't
mask them, so the call is made on another thread.
"""

import _thread
import functools
import threading
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import ParamSpec, TypeVar

from opentelemetry.context import Context

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: An interrupt can't land while a thread waits for a lock, so the caller wakes after this many seconds to take one.
_LOOK_UP = 0.05
#: Set where no interrupt is ever sent, which saves a thread for each call.
uninterrupted: ContextVar[bool] = ContextVar("dramatiq_recurring.uninterrupted", default=False)
#: Under this context, OpenTelemetry's instrumentations of client libraries make no spans.
UNTRACED = Context({"suppress_instrumentation": True})


def shielded(call: Callable[_P, _T]) -> Callable[_P, _T]:
    """The call runs to its end even if its caller is interrupted, so it must have a timeout."""

    @functools.wraps(call)
    def wait_for(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        # Dramatiq runs no actor on the main thread, which may also be exiting, when no thread can be started.
        if uninterrupted.get() or threading.current_thread() is threading.main_thread():
            return call(*args, **kwargs)
        results: list[_T] = []
        errors: list[BaseException] = []
        ended = _thread.allocate_lock()

        def run() -> None:
            uninterrupted.set(True)
            try:
                results.append(call(*args, **kwargs))
            except BaseException as error:
                errors.append(error)
            finally:
                ended.release()

        # Not `Thread` or an executor, whose own locks an interrupt could leave held.
        ended.acquire()
        _thread.start_new_thread(copy_context().run, (run,))
        while not ended.acquire(timeout=_LOOK_UP):
            pass
        if errors:
            raise errors.pop()
        return results[0]

    return wait_for
