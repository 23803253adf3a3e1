"""The hand-off's part in each of the worker's consumers.

A successor is acknowledged on arrival, since the backend can always produce another. That is why neither a long pass
nor a reconnect troubles the broker. A message that needs a lease stays unacknowledged until it has run, or is safely
elsewhere.
"""

import time
from typing import Any

from dramatiq.broker import MessageProxy
from dramatiq.common import q_name

from ..chains import successors
from ..queue.passes import QueuedPass
from . import messages
from .engine import Engine

#: Seconds that a consumer which is stopping waits to learn whether the backend has stored its messages.
_LAST_WAIT = 10


def receive_successor(engine: Engine, message: MessageProxy) -> None:
    """Offer a successor to the run queue. If this worker can't run it, a reviver that can will send another."""
    if (wakeup := messages.read_wakeup(message)) is not None:
        local = messages.of_successor(engine.context, wakeup, message)
        if local is not None and engine.context.consumes(local.policy.queue_name):
            return engine.lifecycle.offer(local)
        engine.writer.submit(successors.give_up(wakeup))
    return engine.sender.skip(message)


def receive_sent(engine: Engine, local: QueuedPass) -> None:
    """Behind a line, or while the backend is down, a message needn't wait for a thread to be told that it must wait."""
    if (need := engine.storer.obstacle(local)) is None or engine.context.stopping:
        return engine.lifecycle.offer(local)
    return engine.storer.take(local, need)


class Intake:
    """`thread` is a `ConsumerThread` that has yet to connect. `unfinished` counts what `Worker.join` must wait for."""

    def __init__(self, engine: Engine, thread: Any, unfinished: Any) -> None:
        self._engine, self._context, self._thread, self._unfinished = engine, engine.context, thread, unfinished
        #: Each message that needs a lease, by its proxy's id, from its arrival until the broker is told of it.
        self._in_hand: dict[int, QueuedPass] = {}
        self._handle, thread.handle_message = thread.handle_message, self.receive

    def receive(self, message: MessageProxy) -> None:
        options = message.options
        if messages.OPTION in options:
            self._engine.brokers.note_arrival(message)
            receive_successor(self._engine, message)
            self._engine.sender.heard[q_name(self._thread.queue_name)] = self._context.clock.now()
            return self._thread.consumer.ack(message)  # type: ignore[no-any-return]
        if messages.REJECTED in options and self._engine.brokers.is_for_burial(message):
            message.fail()
            return self._thread.consumer.nack(message)  # type: ignore[no-any-return]
        if message.actor_name not in self._context.plan.gated or options.get("eta") is not None:
            return self._handle(message)  # type: ignore[no-any-return]
        try:
            local = messages.of_sent(self._context, message, self)
        except ValueError:
            # Its lease has no name. The middleware deals with it on a worker thread.
            return self._handle(message)  # type: ignore[no-any-return]
        self._unfinished.add()
        self._in_hand[id(message)] = local
        return receive_sent(self._engine, local)

    def has(self, message: MessageProxy) -> bool:
        return id(message) in self._in_hand

    def settle(self, message: MessageProxy) -> None:
        try:
            self._thread.post_process_message(message)
        finally:
            self._let_go(message)

    def acknowledge(self, message: MessageProxy) -> None:
        if self.has(message):
            self._thread.consumer.ack(message)
            self._let_go(message)

    def skip(self, message: MessageProxy) -> None:
        if self.has(message):
            vars(message)[messages.BUSY] = True
            self._handle(message)
            self._let_go(message)

    def _let_go(self, message: MessageProxy) -> None:
        if self._in_hand.pop(id(message), None) is not None:
            self._unfinished.done()

    def close(self) -> list[MessageProxy]:
        """The consumer is stopping, or has lost its connection. Gives the messages that are to go back."""
        unstarted = self._engine.dispatcher.remove(lambda local: bool(local.delivery and local.delivery.source is self))
        if self._context.stopping:
            # One that went back and was also stored would run twice.
            deadline = time.monotonic() + _LAST_WAIT
            while self._in_hand and not self._engine.storer.idle and time.monotonic() < deadline:
                time.sleep(0.005)
            # None will begin now, not even one that is being claimed, or whose claim is being given back.
            unstarted = [local for local in tuple(self._in_hand.values()) if not local.begun]
        going_back = [local.delivery.message for local in unstarted if local.delivery]
        for message in going_back:
            self._let_go(message)
        return going_back
