"""Interrupts an actor's body from another thread, and nothing but the body."""

import threading
from typing import Any

from dramatiq.threading import is_gevent_active, raise_thread_exception

# Asked once: without gevent installed, each call would attempt an import.
_GEVENT = is_gevent_active()


class Interrupter:
    """An interrupt outside Dramatiq's `try` would kill the worker thread, so one is sent only while this is armed."""

    __slots__ = ("_armed", "_lock", "sent")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._armed: Any = None
        #: The latest kind of interrupt, which isn't sent again: a second would land in the body's own clean-up.
        self.sent: type[BaseException] | None = None

    def arm(self) -> None:
        if _GEVENT:
            from greenlet import getcurrent

            self._armed = getcurrent()
        else:
            self._armed = threading.get_ident()

    def disarm(self) -> None:
        with self._lock:
            self._armed = None
        _deliver_pending()

    def interrupt(self, exception: type[BaseException]) -> None:
        if self._armed is None or self.sent is exception:
            return
        self.sent = exception
        if _GEVENT:
            from gevent import get_hub

            # Only the hub may switch to a greenlet, and by then the body may have ended.
            get_hub().loop.run_callback(self._throw, exception)
            return
        with self._lock:
            if self._armed is not None:
                raise_thread_exception(self._armed, exception)

    def _throw(self, exception: type[BaseException]) -> None:
        if self._armed is not None:
            self._armed.throw(exception)


def _deliver_pending() -> None:
    """CPython raises a pending interrupt on entering a function, so one sent just before `disarm` lands here."""
