"""The hand-off: the one module that leans on Dramatiq's internals.

Dramatiq moves a delayed message through two polling loops and the back of the main queue, so a backlog stops every
chain. Here a consumer gives each successor straight to the dispatcher, and worker threads run passes between ordinary
messages. A successor is acknowledged on arrival, since the backend can always produce another. That is why neither a
long pass nor a reconnect troubles the broker.

Consumers are adopted as Dramatiq starts them, so `--queues`, late queues, pausing and reconnects work as ever.
"""

from __future__ import annotations

import inspect
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from queue import Empty
from typing import Any

import dramatiq.worker
from dramatiq import Broker, Worker
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import q_name

from ..rules.units import MILLISECOND, MINUTE, SECOND
from . import turns
from .context import Context
from .courier import Courier
from .dispatcher import Dispatcher
from .loop import logger
from .turns import OPTION, Parked

#: Marks a message that was moved to the delay queue only to wait for a lease.
_WAITING = "dramatiq_recurring_waiting"
#: On a queue with other work, a waiting message would use up the prefetch, so it soon moves to the delay queue.
_BRIEF_STAY = 100 * MILLISECOND
#: Well inside the half hour after which RabbitMQ closes a channel with an unacknowledged message.
_LONG_STAY = 10 * MINUTE
#: Past this many, waiting messages are sent round with a real delay, leaving the delay queue's prefetch for others.
_MOST_PARKED = 2000
_OVERFLOW_DELAY_MS = 30_000
#: After running passes, a thread gives waiting ordinary messages as long again, up to this many seconds.
_LONGEST_DEBT = 1.0
_STUCK_AFTER = 0.5


def queues(worker: Worker) -> frozenset[str]:
    return frozenset(getattr(worker, "consumer_whitelist", None) or ())


def obstacle(worker: Worker) -> str | None:
    """Why the hand-off can't be used with this worker, if it can't."""
    consumer, thread = (getattr(dramatiq.worker, name, None) for name in ("ConsumerThread", "WorkerThread"))
    needs = {
        "Worker.work_queue": hasattr(getattr(worker, "work_queue", None), "queue"),
        "WorkerThread.process_message": hasattr(thread, "process_message"),
        "the arguments of WorkerThread": thread is not None
        and set(inspect.signature(thread).parameters) == {"broker", "consumers", "work_queue", "worker_timeout"},
    }
    for method in ("handle_message", "post_process_message", "requeue_messages", "close"):
        needs[f"ConsumerThread.{method}"] = hasattr(consumer, method)
    return next((f"{what} is not as expected" for what, present in needs.items() if not present), None)


def adopt(consumer: Any) -> None:
    if isinstance(queue := getattr(consumer, "work_queue", None), SharedQueue):
        queue.adopt(consumer)


class Processor:
    """Runs a message on the calling thread exactly as a worker would, with every middleware hook."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        stand_in: Any = self
        self._thread = dramatiq.worker.WorkerThread(
            broker=broker, consumers=stand_in, work_queue=stand_in, worker_timeout=0
        )

    def __call__(self, message: MessageProxy, parked: Parked | None) -> None:
        vars(message)["_parked"] = parked
        self._thread.process_message(message)

    def __getitem__(self, queue_name: str) -> Processor:
        return self

    def post_process_message(self, message: MessageProxy) -> None:
        if parked := vars(message).pop("_parked"):
            parked.settle()
        else:
            self._broker.emit_before("ack", message)
            self._broker.emit_after("ack", message)

    def task_done(self) -> None:
        pass


class SharedQueue:
    """Stands in for the worker's queue of messages, and lends the threads that wait on it to the dispatcher."""

    def __init__(self, inner: Any, dispatcher: Dispatcher, adopt: Callable[[Any], None]) -> None:
        self._inner = inner
        self._dispatcher = dispatcher
        self._changed = dispatcher.changed
        self._debts: dict[int, float] = {}
        self._visited = time.monotonic()
        self.adopt = adopt
        self.task_done = inner.task_done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def stuck(self) -> bool:
        """Whether no thread has been free for a while."""
        return not self._dispatcher.idle and time.monotonic() - self._visited > _STUCK_AFTER

    def put(self, item: Any) -> None:
        self._inner.put(item)
        if self._dispatcher.idle:
            with self._changed:
                self._changed.notify()

    def get(self, timeout: float) -> Any:
        dispatcher, inner = self._dispatcher, self._inner
        if not inner.queue:
            with self._changed:
                # Counted before looking, since `put` looks at the count without the lock.
                dispatcher.idle += 1
                try:
                    if not inner.queue and dispatcher.priority() is None:
                        dispatcher.wait(timeout)
                finally:
                    dispatcher.idle -= 1
        self._visited = began = time.monotonic()
        priority = dispatcher.priority()
        if priority is None or self._ordinary_first(priority, began):
            return inner.get_nowait()
        try:
            dispatcher.work()
        except (Exception, dramatiq.middleware.Interrupt):
            # Anything but Empty would end this worker thread.
            logger.exception("Unexpected failure while running passes.")
        ended = time.monotonic()
        self._debts[threading.get_ident()] = ended + min(ended - began, _LONGEST_DEBT)
        raise Empty

    def _ordinary_first(self, priority: int, now: float) -> bool:
        try:
            item = self._inner.queue[0]
        except IndexError:
            return False
        theirs = item[0] if isinstance(item, tuple) else item.priority
        return bool(theirs < priority or now < self._debts.get(threading.get_ident(), 0))


class _Parked:
    def __init__(self, consumer: Any, delivered: MessageProxy, patience: int, crowded: Callable[[], bool]) -> None:
        self.consumer, self.delivered, self._patience, self._crowded = consumer, delivered, patience, crowded
        # Not the backend's time, which a worker that has just booted doesn't know yet.
        self._arrived = time.monotonic()
        self.message = delivered
        if _WAITING in delivered.options:
            # The actor and other middleware see it as it was first sent.
            self.message = MessageProxy(_plain(delivered))

    def overstayed(self, at_least: int = 0) -> bool:
        return (time.monotonic() - self._arrived) * SECOND > max(self._patience, at_least)

    def settle(self) -> None:
        self.delivered.failed = self.message.failed
        self.delivered._exception = self.message._exception
        if isinstance(broker := self.consumer.broker, StubBroker):
            # Its `join` looks for failures only among the main queue's dead letters.
            self.consumer.consumer.dead_letters = broker.dead_letters_by_queue[self.message.queue_name]
        self.consumer.post_process_message(self.delivered)

    def put_back(self) -> None:
        plain, broker = _plain(self.delivered), self.consumer.broker
        if self._crowded():
            broker.enqueue(plain, delay=_OVERFLOW_DELAY_MS)
        else:
            broker.enqueue(plain.copy(options={_WAITING: True}), delay=1)
        self.consumer.post_process_message(self.delivered)


def _plain(message: MessageProxy) -> Any:
    plain = message.copy(queue_name=q_name(message.queue_name))
    for name in ("eta", _WAITING):
        plain.options.pop(name, None)
    return plain


class HandOff:
    def __init__(self, context: Context, worker: Worker, dispatcher: Dispatcher, courier: Courier) -> None:
        self._context, self._dispatcher, self._courier = context, dispatcher, courier
        self.queue = SharedQueue(worker.work_queue, dispatcher, self._adopt)
        worker.work_queue = self.queue  # type: ignore[assignment]
        self._batch = courier.batch = _pipelining(context.broker)

    def _adopt(self, consumer: Any) -> None:
        context, handle, close = self._context, consumer.handle_message, consumer.close
        delay_queue = q_name(consumer.queue_name) != consumer.queue_name
        arrived: list[MessageProxy] = []

        def handle_message(message: MessageProxy) -> None:
            options = message.options
            if OPTION in options:
                arrived.append(message)
            elif message.actor_name in context.plan.gated and ("eta" not in options or _WAITING in options):
                self._park(consumer, message, delay_queue)
            else:
                handle(message)
            # A Redis consumer fetches many at once, and their acknowledgements go together.
            if arrived and (len(arrived) >= 500 or not getattr(consumer.consumer, "message_cache", None)):
                acknowledge()

        def acknowledge() -> None:
            messages, arrived[:] = arrived[:], []
            for message in messages:
                self._dispatcher.receive(message)
            self._courier.heard[q_name(consumer.queue_name)] = context.clock.now()
            with self._batch():
                for message in messages:
                    consumer.consumer.ack(message)

        def close_consumer() -> None:
            with suppress(Exception):
                acknowledge()
            parked = self._dispatcher.unpark(lambda parked: isinstance(parked, _Parked) and parked.consumer is consumer)
            try:
                if parked:
                    consumer.requeue_messages(
                        [turn.parked.delivered for turn in parked if isinstance(turn.parked, _Parked)]
                    )
            except Exception:
                # Redis is down, and won't deliver them again while this worker lives.
                for turn in parked:
                    self._dispatcher.offer(turn)
            close()

        consumer.handle_message, consumer.close = handle_message, close_consumer

    def _park(self, consumer: Any, message: MessageProxy, delay_queue: bool) -> None:
        context = self._context
        turn = turns.of_message(context.plan, message, context.clock.now())
        holds_up_nothing = delay_queue or f"queue:{consumer.queue_name}" in turn.policy.leases
        turn.parked = _Parked(consumer, message, _LONG_STAY if holds_up_nothing else _BRIEF_STAY, self._crowded)
        if delay_queue and self._crowded():
            self._courier.put_back(turn.parked)
        else:
            self._dispatcher.offer(turn)

    def _crowded(self) -> bool:
        return self._dispatcher.in_line() > _MOST_PARKED


class _Pipelined:
    """Stands in for a Redis broker's script. Within `batch`, our sends and acknowledgements share a round trip."""

    def __init__(self, broker: Any) -> None:
        self._client, self._script = broker.client, broker.scripts["dispatch"]
        self._pipelines: dict[int, Any] = {}

    def __call__(self, keys: Any, args: Any) -> Any:
        pipeline = self._pipelines.get(threading.get_ident()) if self._pipelines else None
        # What the app's own hooks send meanwhile goes at once, so that they see any error.
        ours = pipeline is not None and (args[0] == "ack" or (args[0] == "enqueue" and OPTION.encode() in args[-1]))
        return self._script(keys, args, pipeline if ours else None)

    @contextmanager
    def batch(self) -> Iterator[None]:
        pipeline = self._pipelines[threading.get_ident()] = self._client.pipeline(transaction=False)
        try:
            yield
        finally:
            del self._pipelines[threading.get_ident()]
        pipeline.execute()


def _pipelining(broker: Broker) -> Callable[[], Any]:
    scripts = vars(broker).get("scripts")
    if not isinstance(scripts, dict) or "dispatch" not in scripts:
        return nullcontext
    if not isinstance(scripts["dispatch"], _Pipelined):
        scripts["dispatch"] = _Pipelined(broker)
    batch: Callable[[], Any] = scripts["dispatch"].batch
    return batch
