"""Keeps a chain's retries inside the chain, and a leased message's retry safe. The app's `Retries` still decides."""

from __future__ import annotations

from typing import Any

from dramatiq import Broker, Message, Retry
from dramatiq.broker import MessageProxy
from dramatiq.middleware import Retries, Shutdown

from ...errors import LeaseLost, PassCancelled
from ...fanout.scope import current_scope
from ...rules.units import MILLISECOND
from ..passes import LocalPass
from . import messages

_UNSENT = "_dramatiq_recurring_retry"


class _Listener:
    """Stands in for the broker, and notes the retry that it is asked to enqueue."""

    delay: int | None = None

    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def enqueue(self, message: Any, *, delay: int | None = None) -> Any:
        self.delay = delay or 0
        return message

    def __getattr__(self, name: str) -> Any:
        return getattr(self._broker, name)


class _Keeping(_Listener):
    """Sends the retry to the message's own queue, and keeps it if that fails. Dramatiq would acknowledge it away."""

    def enqueue(self, message: Any, *, delay: int | None = None) -> Any:
        retry = messages.as_sent(message)
        try:
            return self._broker.enqueue(retry, delay=delay)
        except (TypeError, ValueError):
            # It can't be encoded, and never will be.
            message.fail()
            raise
        except Exception:
            vars(message)[_UNSENT] = retry, delay
            return retry


def unsent(message: MessageProxy) -> tuple[Message[Any], int | None] | None:
    """The retry that could not be sent, and its delay. It must be, before the message is acknowledged."""
    return vars(message).pop(_UNSENT, None)  # type: ignore[no-any-return]


def installed(broker: Broker) -> bool:
    return any(isinstance(middleware, Retries) for middleware in broker.middleware)


def divert(broker: Broker) -> None:
    """Wrap the hook of each `Retries`. Its place in the middleware then doesn't matter."""
    for middleware in broker.middleware:
        if isinstance(middleware, Retries) and "after_process_message" not in vars(middleware):
            middleware.after_process_message = _diverted(middleware.after_process_message)  # type: ignore[method-assign]


def _diverted(hook: Any) -> Any:
    def after_process_message(
        broker: Broker, message: MessageProxy, *, result: object = None, exception: BaseException | None = None
    ) -> None:
        local = current_scope.get()
        if exception is None:
            hook(broker, message, result=result, exception=exception)
        elif messages.OPTION in message.options:
            if isinstance(local, LocalPass) and not isinstance(exception, LeaseLost | PassCancelled | Shutdown):
                _advise(hook, broker, message, local, exception)
        elif isinstance(exception, PassCancelled):
            message.fail()
        else:
            ours = isinstance(local, LocalPass) or messages.WAITING in message.options
            hook(_Keeping(broker) if ours else broker, message, result=result, exception=exception)

    return after_process_message


def _advise(hook: Any, broker: Broker, message: MessageProxy, local: LocalPass, exception: BaseException) -> None:
    """Have the hook say whether and when to retry a pass, rather than send anything."""
    if local.run is None:
        return
    retried = local.policy.retried or isinstance(exception, Retry)
    options = {"retries": local.run.attempts - local.run.losses} | ({} if retried else {"max_retries": 0})
    # On a copy, because the hook marks a message as failed when it gives up, which would dead-letter it.
    listener, copy = _Listener(broker), MessageProxy(message.copy(options=options))
    hook(listener, copy, result=None, exception=exception)
    if retried and listener.delay is not None:
        local.retry_in = int(listener.delay * MILLISECOND)
