"""Dramatiq's consumers and one worker thread, never started, for `ManualWorker` to step on its clock."""

import time
from functools import partial
from queue import Empty
from typing import Any

from dramatiq import Worker
from dramatiq.broker import MessageProxy
from dramatiq.common import iter_queue, q_name
from dramatiq.worker import ConsumerThread, WorkerThread

from ...rules.units import MILLISECOND
from . import handoff, messages
from .engine import Engine


class SteppedWorker:
    """Fetches and runs the messages of a `Worker` on a stub broker, one call at a time."""

    def __init__(self, worker: Worker, engine: Engine) -> None:
        self._worker, self._engine, self._clock = worker, engine, engine.context.clock
        self._broker: Any = worker.broker
        self._thread = WorkerThread(
            broker=self._broker, consumers=worker.consumers, work_queue=worker.work_queue, worker_timeout=0
        )
        #: Delayed messages, and when each is due.
        self.delayed: list[tuple[int, MessageProxy]] = []

    def fetch(self) -> bool:
        """Take in whatever the broker has, and give whether there was anything."""
        due = [entry for entry in self.delayed if entry[0] <= self._clock.now()]
        for entry in due:
            self.delayed.remove(entry)
            self._send_on(entry[1], None)
        fetched = bool(due)
        for name, queue in tuple(self._broker.queues.items()):
            if name not in self._worker.consumers and not queue.empty() and self._engine.context.consumes(q_name(name)):
                self._add_consumer(name)
            if (thread := self._worker.consumers.get(name)) is not None and thread.consumer is not None:
                while not queue.empty() and (message := next(thread.consumer)) is not None:
                    thread.handle_message(message)
                    thread.handle_delayed_messages()
                    fetched = True
                thread.handle_delayed_messages()
        return fetched

    def work(self) -> bool:
        """Run what is next, and give whether there was anything."""
        before = self._engine.runner.served
        try:
            self._thread.process_message(messages.unpack(self._worker.work_queue.get(timeout=0))[1])
        except Empty:
            return self._engine.runner.served > before
        return True

    def close(self) -> None:
        for due, message in self.delayed:
            self._send_on(message, max((due - self._clock.now()) // MILLISECOND, 1))
        for _, message in map(messages.unpack, iter_queue(self._worker.work_queue)):
            self._requeue(self._worker.consumers[message.queue_name], [message])
        for thread in self._worker.consumers.values():
            thread.close()

    def _add_consumer(self, name: str) -> None:
        thread: Any = ConsumerThread(
            broker=self._broker, queue_name=name, prefetch=2**31, work_queue=self._worker.work_queue, worker_timeout=0
        )
        thread.handle_message = partial(self._receive, thread.handle_message)
        thread.requeue_messages = partial(self._requeue, thread)
        handoff.adopt(thread)
        thread.consumer = self._broker.consume(name, prefetch=thread.prefetch, timeout=0)
        self._worker.consumers[name] = thread

    def _receive(self, handle: Any, message: MessageProxy) -> None:
        if (eta := message.options.get("eta")) is None:
            return handle(message)  # type: ignore[no-any-return]
        wakeup = messages.read_wakeup(message) if messages.OPTION in message.options else None
        delay = max(int(eta - time.time() * 1000), 1) * MILLISECOND
        return self.delayed.append((wakeup.due if wakeup else self._clock.now() + delay, message))

    def _send_on(self, message: MessageProxy, delay: int | None) -> None:
        plain = message.copy(queue_name=q_name(message.queue_name))
        del plain.options["eta"]
        if delay is None:
            self._broker.queues[plain.queue_name].put(plain.encode())
        else:
            self._broker.enqueue(plain, delay=delay)
        thread: Any = self._worker.consumers[message.queue_name]
        thread.consumer.ack(message)

    def _requeue(self, thread: Any, unwanted: Any) -> None:
        """Put messages back on their queue, which the stub broker's own consumers can't do."""
        for message in unwanted:
            self._broker.queues[thread.queue_name].put(message.encode())
            thread.consumer.ack(message)
