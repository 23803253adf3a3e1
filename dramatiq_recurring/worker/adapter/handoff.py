"""The hand-off: worker threads run passes between ordinary messages, and consumers feed the run queue directly.

Dramatiq moves a delayed message through two polling loops and the back of the main queue, so a backlog would stop
every chain. Consumers are adopted as Dramatiq starts them, so `--queues`, late queues, pausing and reconnects work.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from heapq import heappop
from queue import Empty
from typing import Any

import dramatiq.worker
from dramatiq import Worker
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import Interrupt

from ..loops import logger
from ..queue.run_queue import Ordinary
from . import messages
from .closing import Closer, closable
from .engine import Engine
from .intake import Intake


def usable(worker: Worker) -> bool:
    """Whether this Dramatiq is shaped as the hand-off expects. If not, one line in the log says why."""
    thread = getattr(dramatiq.worker, "WorkerThread", None)
    needs = {
        "Worker.work_queue": hasattr(getattr(worker, "work_queue", None), "queue"),
        "ConsumerThread": closable(),
        "WorkerThread.process_message": hasattr(thread, "process_message"),
        "the arguments of WorkerThread": thread is not None
        and set(inspect.signature(thread).parameters) == {"broker", "consumers", "work_queue", "worker_timeout"},
    }
    obstacle = next((what for what, present in needs.items() if not present), None)
    if obstacle is not None:
        logger.warning(
            "Chains will run, but up to 2 s late and behind any backlog: in this Dramatiq, %s is not as expected.",
            obstacle,
        )
    return obstacle is None


def adopt(thread: Any) -> None:
    """Take over one of Dramatiq's consumers. It is called on that consumer's thread, before it connects."""
    if isinstance(queue := getattr(thread, "work_queue", None), SharedQueue):
        Closer(thread, Intake(queue.engine, thread, queue).close)
    elif closable() and hasattr(thread, "delay_queue"):
        thread.post_process_message = partial(_never_dead_letter_a_successor, thread, thread.post_process_message)
        Closer(thread)


def _never_dead_letter_a_successor(thread: Any, plainly: Callable[[MessageProxy], None], message: MessageProxy) -> None:
    """Tell the hooks that a failed successor is rejected, but acknowledge it: as a dead letter it could never run."""
    if not (message.failed and messages.OPTION in message.options):
        return plainly(message)
    thread.broker.emit_before("nack", message)
    # One that is delivered again is harmless.
    with suppress(Exception):
        thread.consumer.ack(message)
    return thread.broker.emit_after("nack", message)  # type: ignore[no-any-return]


class SharedQueue:
    """Stands in for the worker's queue of messages, and lends the threads that wait on it to the run queue."""

    def __init__(self, engine: Engine, inner: Any) -> None:
        self.engine, self._inner = engine, inner
        self._clock, self._dispatcher = engine.context.clock, engine.dispatcher
        #: For each thread that is running an ordinary message: its actor, and when it began.
        self._running: dict[int, tuple[str, int]] = {}
        self._in_lines: set[str] = set()
        engine.watcher.unfinished = self._count_lines

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def put(self, item: Any) -> None:
        self._inner.put(item)
        self._dispatcher.notify()

    def waiting(self) -> Iterable[Ordinary]:
        return self._in_order() if self._inner.queue else ()

    def _in_order(self) -> Iterator[Ordinary]:
        with self._inner.mutex:
            items = self._inner.queue[:]
        while items:
            item = heappop(items)
            priority, message = messages.unpack(item)
            yield Ordinary(message.actor_name, priority, item)

    def remove(self, item: object) -> None:
        with self._inner.mutex:
            heap = self._inner.queue
            if heap[0] is item:
                heappop(heap)
            else:
                heap[:] = sorted(other for other in heap if other is not item)

    def get(self, timeout: float) -> Any:
        try:
            work = self.engine.runner.work(timeout, self)
        except (Exception, Interrupt):
            # Anything but Empty would end this worker thread.
            logger.exception("Unexpected failure while running passes.")
            raise Empty from None
        if work is None:
            raise Empty
        self._running[threading.get_ident()] = work.actor, self._clock.monotonic()
        return work.item

    def task_done(self) -> None:
        if (running := self._running.pop(threading.get_ident(), None)) is not None:
            self._dispatcher.ended(running[0], self._clock.monotonic() - running[1])
        self._inner.task_done()

    def add(self) -> None:
        """Count a message that waits in the run queue, so that `Worker.join` waits for it."""
        _add_task(self._inner)

    def done(self) -> None:
        self._inner.task_done()

    def _count_lines(self, queues: set[str]) -> None:
        """Each queue with messages in lines is one unfinished task, for `Worker.join` and a stub broker's `join`."""
        broker = self.engine.context.broker
        for name in queues ^ self._in_lines:
            for queue in (self._inner, *([broker.queues[name]] if isinstance(broker, StubBroker) else [])):
                _add_task(queue) if name in queues else queue.task_done()
        self._in_lines = set(queues)


def _add_task(queue: Any) -> None:
    with queue.mutex:
        queue.unfinished_tasks += 1
