"""What a consumer does with its messages when it stops or loses its connection, on both routes.

Left to itself, Dramatiq forgets those that it has fetched and not looked at and, after a lost connection, its delayed
ones. Only RabbitMQ would deliver them again while this process lives.
"""

import inspect
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import dramatiq.worker
from dramatiq import Message
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import iter_queue

from ..loops import logger
from . import messages
from .brokers import is_a


def closable() -> bool:
    """Whether this Dramatiq's consumers are shaped as expected."""
    consumer = getattr(dramatiq.worker, "ConsumerThread", None)
    methods = "handle_message", "handle_delayed_messages", "post_process_message", "requeue_messages", "close"
    arguments = {"broker", "queue_name", "prefetch", "work_queue", "worker_timeout"}
    return (
        consumer is not None
        and all(hasattr(consumer, method) for method in methods)
        and set(inspect.signature(consumer).parameters) == arguments
    )


class Closer:
    """`thread` is a `ConsumerThread` that has yet to connect. `let_go` gives the messages that we kept waiting."""

    def __init__(self, thread: Any, let_go: Callable[[], Iterable[MessageProxy]] = tuple) -> None:
        self._thread, self._let_go, self._delayed = thread, let_go, thread.delay_queue
        self._tagged: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._handle, thread.close = thread.handle_message, self.close
        if is_a(thread.broker, "rabbitmq", "RabbitmqBroker"):
            thread.handle_message = self.note_tag

    def note_tag(self, message: Any) -> None:
        if hasattr(message, "_tag"):
            self._tagged[message._tag] = message
        self._handle(message)

    def close(self) -> None:
        thread = self._thread
        # The stub broker takes nothing back, so a consumer that is only pausing keeps what it has.
        if not (thread.running and isinstance(thread.broker, StubBroker)):
            delayed = [messages.unpack(item)[1] for item in iter_queue(self._delayed)]
            self._give_back([*self._let_go(), *delayed, *_fetched(thread.consumer)])
        self._delayed = thread.delay_queue
        # The next connection uses the same tags, so a late acknowledgement would be taken for another message's.
        for message in self._tagged.values():
            message._tag = None
        self._tagged.clear()
        type(thread).close(thread)

    def _give_back(self, unstarted: list[MessageProxy]) -> None:
        """Requeue messages, waiting out any outage. If the consumer fetched again first, it could get them twice."""
        while unstarted:
            try:
                self._thread.requeue_messages(_still_ours(self._thread.broker, unstarted))
                return None
            except Exception as error:
                # Each client has its own errors for an outage. A KeyError is a message with no id, which won't mend.
                if isinstance(error, KeyError) or not self._thread.running:
                    return logger.warning("%d messages could not be given back to the broker.", len(unstarted))
                time.sleep(1)
        return None


def _still_ours(broker: Any, unstarted: list[MessageProxy]) -> list[MessageProxy]:
    """`dramatiq-postgres` would also requeue a message that it has since given to another worker, to run twice."""
    if not hasattr(broker, "maintenance_ns"):
        return unstarted
    from psycopg import sql

    table = sql.Identifier(*broker.maintenance_ns.split(".", 1))
    query = sql.SQL("SELECT message_id::text FROM {} WHERE worker_id = %s AND state = 'consumed'").format(table)
    with broker.pool.connection() as connection:
        ours = {row[0] for row in connection.execute(query, [broker.worker_id])}
    return [message for message in unstarted if message.message_id in ours]


def _fetched(consumer: Any) -> list[MessageProxy]:
    """Take out what a Redis or Postgres consumer has yet to hand over."""
    cache, buffer = getattr(consumer, "message_cache", []), getattr(consumer, "buffer", [])
    fetched = buffer.copy()
    for data in cache:
        with suppress(Exception):
            fetched.append(Message.decode(data))
    cache[:] = buffer[:] = []
    return list(map(MessageProxy, fetched))
