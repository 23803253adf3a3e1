"""Messages that wait with the broker, because the backend may not hold them.

They rest on one queue of their own, where they hold up no delayed message, and return to their own queues for another
try. The holding queues of earlier releases are emptied the same way.
"""

import heapq
import itertools
import random
import time
from functools import partial
from queue import PriorityQueue
from typing import Any
from zlib import crc32

import dramatiq.worker
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker

from ...backends.store import Apply, Found
from ...rules.records import BACKLOG_PREFIX, BLANK, Backlog, Record, escape
from ...rules.units import DAY, MILLISECOND, MINUTE
from ..context import Context
from ..fleet import takeover
from ..waiting import sent
from . import messages
from .brokers import Brokers
from .closing import Closer, closable

#: Seconds between two returns, which keeps a large backlog from flooding the queue of ordinary messages.
_PACE = 0.004
_PREFETCH = 500


class Returns:
    def __init__(self, context: Context, brokers: Brokers) -> None:
        self._context, self._brokers = context, brokers
        # Short, and legal on every broker.
        self._name = f"recurring_waiting_{crc32(context.store.backend.namespace.encode()):08x}"
        self._threads: dict[str, _Returner] = {}
        self._possible = not isinstance(context.broker, StubBroker) and closable()

    def start(self) -> None:
        """An app with limits always consumes the resting queue, since an outage may have lost the note of its use."""
        if sent.limited(self._context.plan):
            self._listen(self._name)

    def send_again(self, message: MessageProxy) -> None:
        now, plain = time.time_ns() // 1000, messages.as_sent(message)
        rest = int(min(max((now - sent.sent_at(message)) // 10, sent.REST[0]), sent.REST[1]) * random.uniform(0.5, 1))
        if self._name in self._threads:
            resting = plain.copy(queue_name=self._name, options={messages.WAITING: [plain.queue_name, now + rest]})
            self._brokers.send_quietly(resting)
        else:
            self._brokers.send_quietly(plain, rest // MILLISECOND)

    def take_in(self, found: Found) -> None:
        """Listen on every queue that the backend has a note of, and keep the notes of those in use."""
        notes = {note.name: note for snapshot in found.values() if (note := snapshot.record.backlog)}
        for name, note in notes.items():
            if name == self._name or note.queue in self._context.plan.queues:
                self._listen(name)
        now, edits = self._context.clock.now(), []
        for name, returner in self._threads.items():
            noted, quiet = notes[name].active_at if name in notes else 0, time.monotonic() - returner.heard_at
            if returner.used and quiet < 60 and noted < now - 10 * MINUTE:
                edits.append(Apply(BACKLOG_PREFIX + escape(name), partial(_noted, name)))
            elif quiet > 600 and 0 < noted < now - DAY:
                # Not sooner, since a Redis broker is slow to bring back what a killed worker had in hand.
                edits.append(Apply(BACKLOG_PREFIX + escape(name), lambda record, now: BLANK))
        if not takeover.must_wait(self._context):
            self._context.store.update(edits)

    def stop(self) -> None:
        for returner in tuple(self._threads.values()):
            returner.thread.stop()
        for returner in tuple(self._threads.values()):
            returner.thread.join(5)
            returner.thread.close()

    def _listen(self, name: str) -> None:
        if self._possible and name not in self._threads and not self._context.stopping:
            self._threads[name] = _Returner(self._brokers, name)


def _noted(name: str, record: Record, now: int) -> Record:
    return Record(BLANK.v, backlog=Backlog(name, messages.home_queue(name), now))


class _Returner:
    """Consumes one queue, and sends each message home when its time comes."""

    def __init__(self, brokers: Brokers, name: str) -> None:
        self._brokers, self._numbers = brokers, itertools.count()
        self._resting: list[tuple[int, int, str, MessageProxy]] = []
        self.used, self.heard_at = False, time.monotonic()
        brokers.quiet.declare_queue(name)
        thread: Any = dramatiq.worker.ConsumerThread(
            broker=brokers.quiet, queue_name=name, prefetch=_PREFETCH, work_queue=PriorityQueue(), worker_timeout=250
        )
        self.thread, thread.handle_message, thread.handle_delayed_messages = thread, self._receive, self._send_home
        Closer(self.thread, self._let_go)
        self.thread.start()

    def _receive(self, message: MessageProxy) -> None:
        mark = message.options.get(messages.WAITING)
        home, due = mark if isinstance(mark, list | tuple) else (messages.home_queue(message.queue_name), 0)
        # The sender's clock may be ahead of ours.
        due = min(due, time.time_ns() // 1000 + sent.REST[1])
        heapq.heappush(self._resting, (due, next(self._numbers), home, message))
        self.used, self.heard_at = True, time.monotonic()

    def _send_home(self) -> None:
        while self._resting and self._resting[0][0] <= time.time_ns() // 1000 and self.thread.running:
            _, _, home, message = self._resting[0]
            self._brokers.send_quietly(messages.as_sent(message).copy(queue_name=home))
            heapq.heappop(self._resting)
            self.thread.post_process_message(message)
            # RabbitMQ's client sends the acknowledgement only while its connection is being served.
            getattr(self.thread.consumer, "connection", time).sleep(_PACE)

    def _let_go(self) -> list[MessageProxy]:
        resting, self._resting = self._resting, []
        return [entry[3] for entry in resting]
