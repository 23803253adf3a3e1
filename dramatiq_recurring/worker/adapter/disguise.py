"""Shows the app's middleware a message from a holding queue as though it came from its own.

Results are stored by queue name, and metrics are labelled with it. Dramatiq needs the true name only to acknowledge
the message, so one middleware at each end of the list changes it on the way in and on the way out.
"""

from __future__ import annotations

from typing import Any

from dramatiq import Broker, Middleware
from dramatiq.broker import MessageProxy

from .messages import home_queue


def true_queue(message: MessageProxy) -> str:
    return str(vars(message).get("_true_queue", message.queue_name))


def install(broker: Broker) -> None:
    if not any(isinstance(middleware, _First) for middleware in broker.middleware):
        # A new list, since other threads are going through the old one.
        broker.middleware = [_First(), *broker.middleware, _Last()]


def _disguise(_: Middleware, broker: Broker, message: MessageProxy) -> None:
    if (queue := home_queue(message.queue_name)) != message.queue_name:
        vars(message).update(_true_queue=message.queue_name, queue_name=queue)


def _reveal(_: Middleware, broker: Broker, message: MessageProxy, **outcome: Any) -> None:
    if "queue_name" in vars(message):
        del message.queue_name


class _First(Middleware):
    before_process_message = _disguise
    after_process_message = after_skip_message = _reveal


class _Last(Middleware):
    after_nack = _disguise
