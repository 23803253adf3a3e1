"""What the fan-outs of one message share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from dramatiq.middleware import Interrupt
from msgspec import Struct, field

DEFAULT_FAN_OUT_LIMIT = 8


class Scope(Struct, eq=False):
    """The run of one message. The middleware opens it before the actor's body and closes it afterwards."""

    #: None unless the actor or the fleet sets one.
    fan_out_limit: int | None = None
    #: The interrupt sent to the body, once the lease is lost or the pass is cancelled.
    interrupt: type[BaseException] | None = None
    #: Items done, and their total if it is known. A pass carries this to the backend about once a second.
    progress: tuple[int, int | None] | None = None
    #: Filled by the first fan-out, so that a message with none pays nothing.
    shared: dict[str, Any] = field(default_factory=dict)

    @property
    def closers(self) -> list[Callable[[], None]]:
        """Each stops one unfinished fan-out, waits for its items in flight, and may be called twice."""
        closers: list[Callable[[], None]] = self.shared.setdefault("closers", [])
        return closers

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
