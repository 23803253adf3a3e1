"""What the app does to each message that it sends, and how a pass gets the same without crossing the broker."""

from typing import Any

from dramatiq import Broker, Message, Middleware

from ...telemetry import Observer
from . import messages


def _enqueuers(broker: Broker) -> list[Any]:
    return [kind for kind in type(broker).__mro__ if "enqueue" in vars(kind) and kind is not Broker]


def stock_class(broker: Broker) -> Any:
    """The class whose `enqueue` does the sending, under any of the app's own."""
    return _enqueuers(broker)[-1]


def overridden(broker: Broker) -> bool:
    return len(_enqueuers(broker)) > 1 or "enqueue" in vars(broker)


def hooked(broker: Broker, event: str = "enqueue") -> bool:
    """Whether any of the app's middleware has a hook for this event."""
    return any(
        getattr(getattr(middleware, hook), "__func__", None) is not getattr(Middleware, hook)
        for middleware in broker.middleware
        for hook in (f"before_{event}", f"after_{event}")
        if not is_ours(middleware) and not (event == "enqueue" and isinstance(middleware, Observer))
    )


def is_ours(middleware: Middleware) -> bool:
    return messages.SCHEDULE_OPTION in middleware.actor_options


def through_hooks(broker: Broker, message: Message[Any]) -> Message[Any]:
    """The message as it would arrive if it were sent now."""
    broker.emit_before("enqueue", message, None)
    data = message.encode()
    broker.emit_after("enqueue", message, None)
    return Message.decode(data)
