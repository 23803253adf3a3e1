"""Test recurring actors on a manual clock, through the real rules and the broker's real middleware.

    clock = ManualClock("2027-01-01T00:00:00Z")
    with ManualWorker(broker, clock):
        clock.advance("30d")

Nothing here starts a thread or sleeps.
"""

import contextvars
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

from dramatiq import Broker, Message, Worker
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker

from ..backends import Backend, MemoryBackend
from ..backends.clock import Clock
from ..backends.store import Store
from ..backends.writes import IDLE_LEASES
from ..declaring.options import NO_TIME_LIMIT, Duration
from ..errors import BackendError
from ..middleware import get_recurring
from ..rules import chains, leases
from ..rules.units import SECOND, from_datetime, from_timedelta, to_datetime
from ..schedules import parse_duration
from ..worker.adapter import messages
from ..worker.adapter.intake import receive_successor
from ..worker.adapter.stepped import SteppedWorker
from ..worker.chains.reviver import BETWEEN_PAGES


class _Still(Clock):
    def __init__(self, instant: int) -> None:
        self.instant = instant

    def now(self) -> int:
        return self.instant

    monotonic = latest = now

    def sleep_until(self, instant: int) -> None:
        self.instant = max(self.instant, instant)

    def observe(self, backend_time: int, sent_at: int) -> None:
        pass


class ManualClock:
    """A clock that moves only when told to, and the backend whose clock it is.

    `start` is an aware datetime or ISO text with an offset; None means the present. Workers on one clock are one fleet.
    """

    def __init__(self, start: datetime | str | None = None, *, backend: Backend | None = None) -> None:
        moment = datetime.fromisoformat(start) if isinstance(start, str) else start or datetime.now(UTC)
        if moment.utcoffset() is None:
            raise ValueError(f"The start {moment.isoformat()} has no offset. Add one, such as Z or +10:00.")
        self.backend = backend or MemoryBackend()
        self.source = _Still(from_datetime(moment))
        #: Those that `advance` moves. Take one out to freeze it.
        self.workers: list[ManualWorker] = []

    @property
    def now(self) -> datetime:
        return to_datetime(self.source.instant)

    def advance(self, duration: Duration | None = None) -> None:
        """Move on, and run everything that falls due up to and including the end. None runs only what is due now.

        Called from inside an actor, this is the time that the pass takes. Its leases are renewed meanwhile.
        """
        end = self.source.instant + (from_timedelta(parse_duration(duration)) if duration else 0)
        while self.source.instant <= end:
            # In a context of its own, like another thread: this may be running inside a pass.
            if sum(contextvars.Context().run(worker.step) for worker in tuple(self.workers)):
                continue
            if self.source.instant >= end:
                return
            events = [
                instant for worker in self.workers for instant in worker.events() if instant > self.source.instant
            ]
            self.source.instant = min([end, *events])
            # Real workers would have gone on announcing themselves, so none may take another for dead.
            for worker in self.workers:
                with suppress(BackendError):
                    worker.engine.context.store.read(())
                    worker.engine.announcer.announce(self.source.instant)
            # Those that announced first have yet to see the rest, and would take over from a later deploy.
            for worker in self.workers[:-1]:
                with suppress(BackendError):
                    worker.engine.context.store.read(())


class ManualWorker:
    """A worker with one thread, for a `StubBroker`. It runs within a `with` block, which is one boot and shutdown.

    Meanwhile the broker's `Recurring` uses the clock's backend, so `status()`, `schedule()` and the rest work too.
    Time limits are real time, and don't fire.
    """

    def __init__(self, broker: Broker, clock: ManualClock, *, queues: Iterable[str] = ()) -> None:
        if not isinstance(broker, StubBroker):
            raise TypeError(f"ManualWorker needs a StubBroker, not a {type(broker).__name__}.")
        self.broker, self.clock = broker, clock
        self._queues = set(queues)
        self._recurring = get_recurring(broker)
        self._busy = False
        self._watch_at = 0

    def __enter__(self) -> Self:
        recurring, clock = self._recurring, self.clock
        self._worker = Worker(self.broker, queues=self._queues, worker_threads=1)
        store = Store(clock.backend, clock.source)
        self.engine = recurring._workers.boot(self._worker, store, enabled=True, hands_off=recurring.handoff)
        self._own_store, recurring._store = recurring.store, Store(clock.backend, clock.source)
        self._dramatiq = SteppedWorker(self._worker, self.engine)
        self._emit("before_worker_boot")
        clock.workers.append(self)
        self.engine.announcer.step()
        return self

    def __exit__(self, *_: object) -> None:
        if self in self.clock.workers:
            self.clock.workers.remove(self)
            self.engine.drain()
            self._flush()
            self._dramatiq.close()
            self._flush()
        self.engine.leave()
        self._recurring._workers.drop(self._worker)
        self._recurring._store = self._own_store
        self._emit("after_worker_shutdown")

    def step(self) -> bool:
        """Do what is due, and give whether there was anything."""
        engine = self.engine
        self._attempt(engine.deadlines.renew)
        if self._busy:
            engine.deadlines.warn()
            engine.guard()
            engine.tick()
            return self._flush()
        self._attempt(self._revive)
        if self.clock.source.instant >= self._watch_at:
            self._watch_at = self.clock.source.instant + SECOND
            self._attempt(engine.watcher.step)
            self._attempt(engine.storer.store)
        acted = self._flush() | self._dramatiq.fetch()
        engine.tick()
        self._busy = True
        try:
            acted |= self._dramatiq.work()
        finally:
            self._busy = False
        return (self in self.clock.workers and self._flush()) or acted

    def process(self, message: Message[Any]) -> None:
        """Deliver a message this instant, whatever delay it was sent with."""
        proxy, engine = MessageProxy(message), self.engine
        if messages.OPTION in proxy.options and engine.context.handoff:
            receive_successor(engine, proxy)
        else:
            contextvars.Context().run(engine.processor.process, proxy, None)

    def events(self) -> list[int]:
        """The times at which `step` may next have something to do."""
        engine, now = self.engine, self.clock.source.instant
        events = [now + engine.tick()] if engine.dispatcher.queue.waiting or engine.deadlines.passes else []
        if not engine.writer.idle and (wait := engine.writer.due_in()):
            events.append(now + wait)
        if not engine.storer.idle or any(worker.engine.watcher.known for worker in self.clock.workers):
            events.append(max(self._watch_at, now + SECOND // 4))
        if self._busy:
            holds = [local.hold for local in engine.deadlines.passes.values()]
            events += [at for hold in holds for at in (now + leases.renewal_gap(hold), hold.warn_at)]
            return [*events, now + engine.guard()] if engine.context.outage.within(SECOND) else events
        if engine.context.outage.within(SECOND):
            return [*events, now + SECOND]
        partitions = [*engine.announcer.partitions, IDLE_LEASES]
        for key, snapshot in engine.context.store.read((), partitions, 1_000_000, -NO_TIME_LIMIT).items():
            record = snapshot.record
            at = attention[0] if (attention := chains.attention(record)) else leases.disposal_at(key, record)
            # A holder that has gone silent may yet be proved dead, and a successor that is on offer may yet be lost.
            pending = record.hold or (record.chain and record.chain.reminder and record.chain.reminder.offered)
            events += [] if at is None else [now + SECOND if pending and at <= now else at]
        return events + [due for due, _ in self._dramatiq.delayed]

    def _revive(self) -> None:
        """Step the reviver again while it has more pages to read, but not for ever, since some may never clear."""
        for _ in range(1000):
            if self.engine.reviver.step() > BETWEEN_PAGES:
                break

    def _attempt(self, step: Callable[[], object]) -> bool:
        try:
            step()
        except BackendError as error:
            self.engine.context.outage.failed(error)
            return False
        return True

    def _flush(self) -> bool:
        writer, sender = self.engine.writer, self.engine.sender
        acted = False
        while not writer.due_in() and self._attempt(writer.step):
            acted = True
        if not (storer := self.engine.storer).idle:
            self._attempt(storer.store)
            storer.leave()
            acted |= storer.idle
        while sender.backlog:
            sender.step()
            acted = True
        return acted

    def _emit(self, hook: str) -> None:
        for middleware in self.broker.middleware:
            if middleware is not self._recurring:
                getattr(middleware, hook)(self.broker, self._worker)
