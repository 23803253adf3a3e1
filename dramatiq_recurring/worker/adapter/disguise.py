"""Shows the app's middleware a message as any other would look, where the broker has to see something else.

A message from a holding queue looks as it was sent, since results are stored by queue name and metrics labelled with
it. A pass that has been given up looks rejected, though a successor is never dead-lettered.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dramatiq import Broker, Middleware
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker
from opentelemetry import trace

from . import messages


def put_on(message: MessageProxy) -> None:
    if "_moved" not in vars(message):
        vars(message)["_moved"] = message.queue_name, str(message.options.get(messages.WAITING, ""))
        message._message = messages.as_sent(message)


def moved(message: MessageProxy) -> tuple[str, str]:
    """The queue that a message in disguise came from, and the lease that it waited for. Both empty for any other."""
    return vars(message).get("_moved", ("", ""))  # type: ignore[no-any-return]


def install(broker: Broker) -> None:
    if not any(isinstance(middleware, _First) for middleware in broker.middleware):
        # A new list, since other threads are going through the old one.
        broker.middleware = [_First(), *broker.middleware]


class _First(Middleware):
    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        # Any span that is current later is one that the app opened for this message.
        vars(message)["_outer_span"] = trace.get_current_span()
        if messages.home_queue(message.queue_name) != message.queue_name:
            put_on(message)

    def after_process_message(self, broker: Broker, message: MessageProxy, **outcome: Any) -> None:
        # The last hook. Dramatiq then finds the message's consumer by this name.
        if queue := moved(message)[0]:
            message.queue_name = queue

    after_skip_message = after_process_message


def settle(thread: Any, plainly: Callable[[MessageProxy], None], message: MessageProxy) -> None:
    """Stands in for a consumer thread's `post_process_message`."""
    if "_moved" in vars(message) or (message.failed and messages.OPTION in message.options):
        settle_as(thread, message, message)
    else:
        plainly(message)


def settle_as(thread: Any, message: MessageProxy, received: MessageProxy) -> None:
    """Acknowledge or reject what was `received`, while the hooks see `message`."""
    vars(message).pop("queue_name", None)
    if isinstance(thread.broker, StubBroker):
        # Its `join` looks for failures only among the main queue's dead letters.
        thread.consumer.dead_letters = thread.broker.dead_letters_by_queue[messages.home_queue(message.queue_name)]
    type(thread).post_process_message(_Thread(thread, received), message)


class _Thread:
    """Stands in for a consumer's thread, and for its consumer."""

    def __init__(self, thread: Any, received: MessageProxy) -> None:
        self._thread, self._received = thread, received
        self.broker, self.logger, self.consumer = thread.broker, thread.logger, self

    def ack(self, message: MessageProxy) -> None:
        self._tell(self._thread.consumer.ack, message)

    def nack(self, message: MessageProxy) -> None:
        consumer = self._thread.consumer
        self._tell(consumer.ack if messages.OPTION in message.options else consumer.nack, message)

    def _tell(self, call: Callable[[MessageProxy], None], message: MessageProxy) -> None:
        received = self._received
        received._message, received._exception, received.failed = message._message, message._exception, message.failed
        received.queue_name = self._thread.queue_name
        try:
            call(received)
        finally:
            del received.queue_name
