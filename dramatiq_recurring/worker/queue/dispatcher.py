"""The run queue as threads use it: behind a lock, with the clock, and waking whoever has something to do."""

import threading
from collections.abc import Callable, Iterable
from typing import Protocol

from ...rules.leases import Need
from ...rules.units import MILLISECOND, SECOND
from ..context import Context
from ..loops import IDLE, Alarm
from .passes import QueuedPass
from .run_queue import GRACE, Ordinary, RunQueue
from .sharing import Sharing
from .threads import SLOW, Threads

#: More early claims than this are too close together to wake a thread for each, so they go in groups, a tick apart.
_STREAM, _TICK = 25, 4 * MILLISECOND


class OrdinaryMessages(Protocol):
    """Dramatiq's own queue of messages that wait for a thread."""

    def waiting(self) -> Iterable[Ordinary]:
        """In order. It is false if there are none."""

    def remove(self, item: object) -> None: ...


class Dispatcher:
    """`dropped` hears of each successor that leaves unclaimed. It is called under the lock."""

    def __init__(self, context: Context, alarm: Alarm, dropped: Callable[[QueuedPass], None]) -> None:
        self._context, self._clock, self._alarm = context, context.clock, alarm
        self.sharing = Sharing()
        self.queue = RunQueue(Threads(context.threads, context.broker.actors), self.sharing, dropped)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._idle = 0
        self._asked_at = self._clock.monotonic()

    def offer(self, local: QueuedPass, *, hold_back: bool = False) -> bool:
        """False for a successor that comes too late, because the worker is stopping."""
        with self._lock:
            if local.wakeup is not None and self._context.stopping:
                self.queue.dropped(local)
                return False
            now, had_work = self._clock.now(), self._idle and self.queue.has_work()
            # Only a process that is running something else can be the cause of this chain's lateness.
            if not self.queue.offer(local, now, hold_back=hold_back and self._idle < self._context.threads - 1):
                self._wake()
            elif local.line is not None and local.delivery is not None:
                self._alarm.set(GRACE)
            elif local.timer is not None:
                if self.queue.is_next_timer(local):
                    self._alarm.set(local.timer - now)
            elif self._idle and local.ready and (not had_work or self.queue.threads.free <= 1):
                self._changed.notify()
            return True

    def take(self, timeout: float, ordinary: OrdinaryMessages) -> QueuedPass | list[QueuedPass] | Ordinary | None:
        """A pass to run, a batch to claim, or an ordinary message. Waits up to `timeout` seconds."""
        queue = self.queue
        with self._lock:
            now = self._clock.now()
            # Counted before looking, since `notify` reads the count without the lock.
            self._idle += 1
            try:
                work = self._next(now, ordinary)
                if work is None and timeout:
                    count, first = queue.early()
                    if first is not None and count <= _STREAM:
                        # It wakes for an early claim by itself, sooner than if it were told.
                        timeout = min(timeout, (first - now) / SECOND)
                    self._changed.wait(timeout)
                    work = self._next(now := self._clock.now(), ordinary)
            finally:
                self._idle -= 1
            self._asked_at = self._clock.monotonic()
            if work is None or isinstance(work, list):
                return work
            if isinstance(work, Ordinary):
                ordinary.remove(work.item)
            if self._idle and (queue.has_work() or ordinary.waiting()):
                self._changed.notify()
            return work

    def notify(self) -> None:
        """An ordinary message has arrived."""
        if self._idle:
            with self._lock:
                self._changed.notify()

    def answered(self, batch: list[QueuedPass]) -> None:
        with self._lock:
            now = self._clock.now()
            self.queue.answered(batch, now)
            self._alarm.set(self._until_tick(now))

    def ended(self, work: QueuedPass | str, took: int | None) -> None:
        """The thread is back from a pass, or from an ordinary message of this actor."""
        with self._lock:
            if isinstance(work, str):
                self.queue.threads.release(work, took)
            else:
                self.queue.ended(work, took)

    def recorded(self, local: QueuedPass, *, again: bool) -> None:
        with self._lock:
            now = self._clock.now()
            if again:
                self.queue.offer(local, now)
                self._alarm.set(GRACE)
            self.queue.recorded(local, now)
            self._wake()

    def tick(self) -> tuple[int, list[QueuedPass]]:
        """How long until the next tick, and the claims to give back."""
        with self._lock:
            now = self._clock.now()
            stale = self.queue.tick(now)
            self._wake()
            return self._until_tick(now), stale

    def behind(self) -> set[str] | None:
        """Actors whose due work this process should leave to others. None for all, if no thread is coming free."""
        with self._lock:
            if self.queue.threads.free < 1 and self._clock.monotonic() - self._asked_at > SLOW:
                return None
            return self.queue.behind(self._clock.now())

    def chains_behind(self) -> dict[str, list[str]]:
        with self._lock:
            return self.queue.lines.chains_behind()

    def overflow(self, elsewhere: Callable[[QueuedPass], Need | None]) -> list[tuple[QueuedPass, Need]]:
        with self._lock:
            return self.queue.overflow(self._clock.now(), elsewhere)

    def remove(self, unwanted: Callable[[QueuedPass], bool]) -> list[QueuedPass]:
        with self._lock:
            removed = self.queue.remove(unwanted, self._clock.now())
            self._wake()
            return removed

    def drain(self) -> tuple[list[QueuedPass], list[QueuedPass]]:
        """Take out the waiting successors, and the claims that haven't begun."""
        with self._lock:
            waiting = self.queue.remove(lambda local: local.wakeup is not None, self._clock.now())
            return waiting, self.queue.unclaim_all()

    def _next(self, now: int, ordinary: OrdinaryMessages) -> QueuedPass | list[QueuedPass] | Ordinary | None:
        self.queue.threads.spare = self._context.has_spare_thread and self._idle == 1
        return None if self._context.stopping else self.queue.next(now, ordinary.waiting())

    def _wake(self) -> None:
        if self._idle and self.queue.has_work():
            self._changed.notify()

    def _until_tick(self, now: int) -> int:
        count, first = self.queue.early()
        at = self.queue.wake_at(now)
        wait = IDLE if at is None else at - now
        return wait if first is None else min(wait, max(first - now, _TICK if count > _STREAM else 0))
