"""What the fan-outs of one message share, and what their items must not."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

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

    def close(self) -> None:
        """Return only when no item of any fan-out is running."""
        if (group := self.shared.get("fan_out")) is not None:
            group.close()


current_scope: ContextVar[Scope | None] = ContextVar("dramatiq_recurring.scope", default=None)


def app_contexts() -> Callable[[], AbstractContextManager[object]]:
    """A maker of new Flask app contexts, if the caller is in one.

    Flask-SQLAlchemy keeps a session for each app context. If items shared the caller's, one item's rollback would
    discard the rows of the others.
    """
    app = getattr(sys.modules.get("flask"), "current_app", None)
    return app.app_context if app else nullcontext


def close_thread_connections() -> None:
    """Close the database connections that Django opened for this thread, which it does only for requests."""
    if "django.db" in sys.modules and sys.modules["django.conf"].settings.configured:
        sys.modules["django.db"].connections.close_all()
