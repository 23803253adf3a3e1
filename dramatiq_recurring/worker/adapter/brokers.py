"""What a worker sends to the broker: successors, and messages that it moves without the app's hooks hearing."""

import copy
import os
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from dramatiq import Broker, Message
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import AgeLimit, ShutdownNotifications, TimeLimit
from msgspec.structs import replace

from ... import telemetry
from ...backends.store import Apply
from ...errors import BackendError
from ...fanout.scope import current_scope
from ...rules.records import escape, lease_key
from ...rules.units import DAY, MILLISECOND
from ..context import Context
from ..queue.passes import QueuedPass
from ..running.passes import RunningPass
from . import enqueueing, messages, retries

#: A ticket is a lease that nobody takes, so one whose message never arrives is deleted as any idle lease is.
_TICKET, _TICKET_LASTS = lease_key("key:rejected:"), 7 * DAY
#: Seconds before a successor may be reported as skipped. Its sender's `after_enqueue` hooks could undo earlier news.
_SENDERS_TURN = 0.25


def is_a(broker: Broker, module: str, name: str) -> bool:
    """Whether the broker is of this class of Dramatiq's. Importing the module would need its client library."""
    return isinstance(broker, getattr(sys.modules.get(f"dramatiq.brokers.{module}"), name, ()))


class Brokers:
    def __init__(self, context: Context) -> None:
        self._context, self._broker = context, context.broker
        self._successors = messages.Successors(context)
        # The app's own `enqueue` has seen a message that is sent again, and might drop a second copy.
        self._stock = enqueueing.stock_class(context.broker)

    def send_successors(self, batch: Sequence[QueuedPass]) -> None:
        for local in batch:
            wait = max(local.due - self._context.clock.now(), 0)
            # The hand-off watches the delay queue, where even overdue work waits behind no backlog. But the app's own
            # delayed messages can block that, so copies take the two queues in turn.
            delay = wait // MILLISECOND + 1 if wait or (self._context.handoff and local.copy % 2) else None
            with telemetry.in_run(local.run_trace):
                self._broker.enqueue(self._successors.message(local, wait), delay=delay)
            if isinstance(inline := current_scope.get(), RunningPass) and inline.end is not None:
                # A test broker has run it inside `enqueue`, and will never acknowledge it.
                inline.end(inline)

    def note_arrival(self, successor: MessageProxy) -> None:
        if self._context.watched and not isinstance(self._broker, StubBroker):
            vars(successor)["_skip_at"] = time.monotonic() + _SENDERS_TURN

    def skip(self, copy: MessageProxy) -> None:
        """Bring a copy of a successor that will never run to an end, for middleware that saw it sent."""
        if "_skip_at" in vars(copy):
            time.sleep(max(copy._skip_at - time.monotonic(), 0))
        message = MessageProxy(messages.as_sent(copy))
        message.options["store_results"] = False
        # These would interrupt the calling thread, or fail the message.
        stack = [m for m in self._broker.middleware if not isinstance(m, AgeLimit | ShutdownNotifications | TimeLimit)]
        for hook in ("before_process_message", "after_skip_message", "before_ack", "after_ack"):
            for middleware in stack if hook.startswith("before") else reversed(stack):
                with suppress(Exception):
                    if not enqueueing.is_ours(middleware):
                        getattr(middleware, hook)(self._broker, message)

    def give_up(self, retry: QueuedPass) -> None:
        retries.give_up(self._broker, self._successors.message(retry))

    def send_quietly(self, message: Message[Any], delay: int | None = None) -> None:
        """Once this returns, the broker has the message. `delay` is in milliseconds."""
        self.quiet.declare_queue(message.queue_name)
        self._stock.enqueue(self.quiet, message, delay=delay)

    def bury(self, message: MessageProxy, stored: bytes) -> None:
        """Dead-letter a message that was in a line. A broker does that only to one that it has delivered."""
        # Its body may have changed its arguments, even to something that can't be encoded.
        plain = messages.as_sent(Message.decode(stored))
        if isinstance(self._broker, StubBroker):
            dead = MessageProxy(plain)
            dead.failed, dead._exception = True, message._exception
            return self._broker.dead_letters_by_queue[plain.queue_name].append(dead)
        ticket = _TICKET + os.urandom(12).hex()
        # With no ticket it runs once more, and is dead-lettered in the ordinary way.
        with suppress(BackendError):
            self._context.store.update([Apply(ticket, lambda record, now: replace(record, token=now + _TICKET_LASTS))])
        return self.send_quietly(plain.copy(options={messages.REJECTED: ticket}))

    def is_for_burial(self, message: MessageProxy) -> bool:
        """Use up the ticket that `bury` gave a message. It is good once, so a dead letter that is sent again runs."""
        ticket, store = _TICKET + escape(str(message.options.pop(messages.REJECTED))[-24:]), self._context.store
        try:
            return bool(found := store.read([ticket])) and store.delete(ticket, found[ticket])
        except BackendError:
            return True

    @cached_property
    def quiet(self) -> Any:
        """The broker with no middleware, and with confirmed sends. Where a message waits is no news to the app."""
        quiet: Any = copy.copy(self._broker)
        quiet.middleware = []
        if is_a(self._broker, "rabbitmq", "RabbitmqBroker"):
            quiet.confirm_delivery, quiet.state = True, threading.local()
        return quiet
