"""Keeps retries inside the chain, while the app's own `Retries` middleware still decides on them."""

from __future__ import annotations

from typing import Any

from dramatiq import Broker, Message, Retry
from dramatiq.broker import MessageProxy
from dramatiq.middleware import Retries, Shutdown

from ..errors import LeaseLost, PassCancelled
from ..fanout.scope import current_scope
from ..rules.units import MILLISECOND
from .passes import ActivePass
from .turns import OPTION


class _Listener:
    """Stands in for the broker, and notes the retry that it is asked to enqueue."""

    delay: int | None = None

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def enqueue(self, message: Message[Any], *, delay: int | None = None) -> Message[Any]:
        self.delay = delay or 0
        return message

    def __getattr__(self, name: str) -> Any:
        return getattr(self._broker, name)


def divert(broker: Broker) -> None:
    """For successors, have each `Retries` advise rather than act. Its place in the middleware then doesn't matter."""
    for middleware in broker.middleware:
        if isinstance(middleware, Retries) and "after_process_message" not in vars(middleware):
            middleware.after_process_message = _diverted(middleware.after_process_message)  # type: ignore[method-assign]


def _diverted(hook: Any) -> Any:
    def after_process_message(
        broker: Broker, message: MessageProxy, *, result: object = None, exception: BaseException | None = None
    ) -> None:
        if exception is None or OPTION not in message.options:
            if isinstance(exception, PassCancelled):
                message.fail()
            else:
                hook(broker, message, result=result, exception=exception)
            return
        active = current_scope.get()
        if (
            not isinstance(active, ActivePass)
            or active.run is None
            or isinstance(exception, LeaseLost | PassCancelled | Shutdown)
        ):
            return
        retried = active.turn.policy.retried or isinstance(exception, Retry)
        options = {"retries": active.run.attempts - active.run.losses} | ({} if retried else {"max_retries": 0})
        # On a copy, because the hook marks a message as failed when it gives up, which would dead-letter it.
        listener, copy = _Listener(broker), MessageProxy(message.copy(options=options))
        hook(listener, copy, result=result, exception=exception)
        if retried and listener.delay is not None:
            active.retry_in = int(listener.delay * MILLISECOND)

    return after_process_message
