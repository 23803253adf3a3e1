"""Keeps a chain's retries inside the chain, and a leased message's retry safe. The app's `Retries` still decides."""

import logging
from functools import partial
from typing import Any

from dramatiq import Broker, Message, Retry
from dramatiq.broker import MessageProxy
from dramatiq.middleware import Retries, Shutdown

from ...errors import LeaseLost, PassCancelled
from ...fanout.scope import current_scope
from ...rules import outcomes
from ...rules.chain_records import Cause, Outcome
from ...rules.units import MILLISECOND
from ..loops import logger
from ..running.passes import RunningPass
from . import messages

_OVERTAKEN = "its next occurrence comes first"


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
            vars(message)[messages.UNSENT] = partial(self._broker.enqueue, retry, delay=delay)
            return retry


def installed(broker: Broker) -> bool:
    return any(isinstance(middleware, Retries) for middleware in broker.middleware)


def divert(broker: Broker) -> None:
    """Wrap the hook of each `Retries`. Its place in the middleware then doesn't matter."""
    for middleware in broker.middleware:
        if isinstance(middleware, Retries) and "after_process_message" not in vars(middleware):
            middleware.after_process_message = _diverted(middleware)  # type: ignore[method-assign]
            middleware.logger.addFilter(_is_decided)


def _is_decided(record: logging.LogRecord) -> bool:
    """Drops the "Retrying" line that `Retries` logs for a chain's pass, since the chain may decide otherwise."""
    local = current_scope.get()
    return not (
        isinstance(local, RunningPass) and local.claim.run is not None and str(record.msg).startswith("Retrying")
    )


def _diverted(middleware: Retries) -> Any:
    hook: Any = middleware.after_process_message

    def after_process_message(
        broker: Broker, message: MessageProxy, *, result: object = None, exception: BaseException | None = None
    ) -> None:
        local = current_scope.get()
        if exception is None:
            hook(broker, message, result=result, exception=exception)
        elif messages.OPTION in message.options:
            if isinstance(local, RunningPass) and not isinstance(exception, LeaseLost | PassCancelled | Shutdown):
                _advise(hook, broker, message, local, exception)
        elif isinstance(exception, PassCancelled):
            message.fail()
        else:
            ours = isinstance(local, RunningPass)
            hook(_Keeping(broker) if ours else broker, message, result=result, exception=exception)

    return after_process_message


def _advise(hook: Any, broker: Broker, message: MessageProxy, running: RunningPass, exception: BaseException) -> None:
    """Have the hook say whether and when to retry a pass, rather than send anything."""
    local = running.claim
    if local.run is None or local.chain is None:
        return
    retried, listener = local.policy.retried or isinstance(exception, Retry), _Listener(broker)
    # An interrupt in another hook brings this one round a second time.
    if "retries" in message.options:
        message.options["retries"] = local.run.failures
    if not retried:
        message.options["max_retries"] = 0
    hook(listener, message, result=None, exception=exception)
    if listener.delay is None:
        return
    now, delay = local.context.clock.now(), int(listener.delay * MILLISECOND)
    ending = outcomes.Ending(Outcome.FAILED, running.started, now, retry_in=delay)
    if retried and (entry := outcomes.settle(local.chain, local.hold, ending).last) is not None and entry.again:
        running.retry_at = now + delay
        logger.info("Retrying %r in %d milliseconds.", local.title, listener.delay)
    else:
        scheduled = retried and local.hold.cause is Cause.SCHEDULE
        message.fail()
        give_up(broker, message, _OVERTAKEN if scheduled else "this pass has no retries")


def give_up(broker: Broker, message: MessageProxy | Message[Any], reason: str = _OVERTAKEN) -> None:
    """Do as `Retries` does when they run out, for a pass that it would have retried."""
    logger.info("A failed pass of %r is not retried: %s.", message.options[messages.OPTION]["chain"], reason)
    options = broker.get_actor(message.actor_name).options | message.options
    if target := options.get("on_retry_exhausted"):
        default = next((each.max_retries for each in broker.middleware if isinstance(each, Retries)), None)
        counts = {"retries": options["retries"] - 1, "max_retries": options.get("max_retries", default)}
        broker.get_actor(target).send(message.asdict(), counts)
