"""What a consumer does with its messages when it stops or loses its connection, on both routes.

Left to itself, Dramatiq forgets those that it has fetched and not looked at and, after a lost connection, its delayed
ones. Only RabbitMQ would deliver them again while this process lives.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from dramatiq import Message
from dramatiq.broker import MessageProxy
from dramatiq.common import iter_queue

from . import messages
from .brokers import is_a


class Closer:
    """`thread` is a `ConsumerThread` that has yet to connect. `let_go` gives the messages that we kept waiting."""

    def __init__(self, thread: Any, let_go: Callable[[], Iterable[MessageProxy]] = tuple) -> None:
        self._thread, self._let_go, self._delayed = thread, let_go, thread.delay_queue
        #: Messages that the broker has yet to take back, because it was down.
        self._owed: list[MessageProxy] = []
        self._tagged: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._handle, self._idle = thread.handle_message, thread.handle_delayed_messages
        thread.close, thread.handle_delayed_messages = self.close, self.step
        if is_a(thread.broker, "rabbitmq", "RabbitmqBroker"):
            thread.handle_message = self.note_tag

    def note_tag(self, message: Any) -> None:
        self._tagged[message._tag] = message
        self._handle(message)

    def step(self) -> None:
        if self._owed:
            self._give_back()
        self._idle()

    def close(self) -> None:
        thread = self._thread
        self._owed += self._let_go()
        self._owed += [messages.unpack(item)[1] for item in iter_queue(self._delayed)]
        self._owed += _fetched(thread.consumer)
        self._delayed = thread.delay_queue
        # The next connection uses the same tags, so a late acknowledgement would be taken for another message's.
        for message in self._tagged.values():
            message._tag = None
        self._tagged.clear()
        # An error here would end the consumer's thread for good.
        with suppress(Exception):
            self._give_back()
        type(thread).close(thread)

    def _give_back(self) -> None:
        self._thread.requeue_messages(self._owed)
        self._owed = []


def _fetched(consumer: Any) -> list[MessageProxy]:
    """Take out what a Redis or Postgres consumer has yet to hand over."""
    cache, buffer = getattr(consumer, "message_cache", []), getattr(consumer, "buffer", [])
    fetched = buffer.copy()
    for data in cache:
        with suppress(Exception):
            fetched.append(Message.decode(data))
    cache[:] = buffer[:] = []
    return list(map(MessageProxy, fetched))
