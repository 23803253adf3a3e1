"""What the fan-outs of one message share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from dramatiq.middleware import Interrupt

DEFAULT_FAN_OUT_LIMIT = 8


class Scope:
    """The run of one message. The middleware opens it before the actor's body and closes it afterwards."""

    def __init__(self, fan_out_limit: int | None = None) -> None:
        #: None unless the actor or the fleet sets one.
        self.fan_out_limit = fan_out_limit
        #: The interrupt sent to the body, once the lease is lost or the pass is cancelled.
        self.interrupt: type[BaseException] | None = None
        #: Items done, and their total if it is known. A pass carries this to the backend about once a second.
        self.progress: tuple[int, int | None] | None = None
        #: Made by the first fan-out, so that a message with none pays nothing.
        self.shared: dict[str, Any] = {}
        #: Each stops one unfinished fan-out, waits for its items in flight, and may be called twice.
        self.closers: list[Callable[[], None]] = []

    def close(self) -> None:
        """Return only when no item of any fan-out is running."""
        for closer in tuple(self.closers):
            while True:
                # The body is over, so an interrupt has nothing left to stop.
                with suppress(Interrupt):
                    closer()
                    break


current_scope: ContextVar[Scope | None] = ContextVar("dramatiq_recurring.scope", default=None)


def close_thread_connections() -> None:
    """Close the database connections that Django opened for this thread, which it does only for requests."""
    if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
        sys.modules["django.db"].connections.close_all()
