"""Test recurring actors on a manual clock, through the real rules and the broker's real middleware.

    clock = ManualClock("2027-01-01T00:00:00Z")
    with ManualWorker(broker, clock):
        clock.advance("30d")

Nothing here starts a thread or sleeps.
"""

from __future__ import annotations

import contextvars
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self

from dramatiq import Broker, Consumer, Message, Worker
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import q_name

from .backends import Backend, MemoryBackend
from .backends.clock import Clock
from .backends.store import Store
from .declaring.options import NO_TIME_LIMIT, Duration
from .errors import BackendError
from .middleware import get_recurring
from .rules import chains, leases
from .rules.units import MILLISECOND, from_datetime, from_timedelta, to_datetime
from .schedules import parse_duration
from .worker import turns
from .worker.handoff import Processor

__all__ = ["ManualClock", "ManualWorker", "disable_chains"]


def disable_chains(broker: Broker | None = None) -> None:
    """Have workers that start from now on run no chain, so that `broker.join()` returns. Sent messages still run."""
    get_recurring(broker).enabled = False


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


class ManualWorker:
    """A worker with one thread, for a `StubBroker`. It runs within a `with` block, which is one boot and shutdown.

    Meanwhile the broker's `Recurring` uses the clock's backend, so `status()`, `schedule()` and the rest work too.
    Time limits are real time, and don't fire.
    """

    def __init__(self, broker: Broker, clock: ManualClock, *, queues: Iterable[str] = ()) -> None:
        if not isinstance(broker, StubBroker):
            raise TypeError(f"ManualWorker needs a StubBroker, not a {type(broker).__name__}.")
        self.broker, self.clock = broker, clock
        self._queues = frozenset(queues)
        self._recurring = get_recurring(broker)
        self._worker = Worker(broker)
        self._process = Processor(broker)
        self._consumers: dict[str, Consumer] = {}
        self._delayed: list[tuple[int, _Delivery]] = []
        self._busy = False

    def __enter__(self) -> Self:
        store = Store(self.clock.backend, self.clock.source)
        self.engine = self._recurring.make_engine(self, store, self._queues, enabled=True)
        self._own_store = self._recurring.swap_store(Store(self.clock.backend, self.clock.source))
        if self._recurring.handoff:
            self.engine.dispatch_locally(lead=0)
        self._emit("before_worker_boot")
        self.clock.workers.append(self)
        self.engine.announcer.step()
        return self

    def __exit__(self, *_: object) -> None:
        if self in self.clock.workers:
            self.clock.workers.remove(self)
            self.engine.drain()
            for _due, delivery in self._delayed:
                delivery.put_back()
            self._flush()
        self._recurring.drop_engine(self)
        self._recurring.swap_store(self._own_store)
        self._emit("after_worker_shutdown")

    def step(self) -> bool:
        """Do what is due, and give whether there was anything."""
        engine, dispatcher = self.engine, self.engine.dispatcher
        if self._busy:
            with suppress(BackendError):
                engine.keeper.renew()
            engine.keeper.warn()
            engine.keeper.guard()
            return False
        with suppress(BackendError):
            engine.reviver.step()
        acted = self._flush() | self._fetch()
        if dispatcher is not None:
            dispatcher.tick()
        due = [entry for entry in self._delayed if entry[0] <= self.clock.source.instant]
        self._busy = True
        try:
            if due:
                self._delayed.remove(due[0])
                self._process(due[0][1].message, due[0][1])
            elif dispatcher is not None and dispatcher.priority() is not None:
                dispatcher.work()
            else:
                return acted
        finally:
            self._busy = False
        if self in self.clock.workers:
            self._flush()
        return True

    def process(self, message: Message[Any]) -> None:
        """Deliver a message this instant, whatever delay it was sent with."""
        proxy = MessageProxy(message)
        if turns.OPTION in proxy.options and self.engine.dispatcher is not None:
            self.engine.dispatcher.receive(proxy)
        else:
            contextvars.Context().run(self._process, proxy, None)

    def events(self) -> list[int]:
        """The times at which `step` may next have something to do."""
        engine, now = self.engine, self.clock.source.instant
        if self._busy:
            holds = [active.hold for active in engine.keeper.passes]
            return [at for hold in holds for at in (now + leases.renewal_gap(hold.ttl), hold.warn_at)]
        indexed = engine.context.store.read((), engine.announcer.partitions, 1_000_000, -NO_TIME_LIMIT).values()
        events = [attention[0] for snapshot in indexed if (attention := chains.attention(snapshot.record))]
        if engine.dispatcher is not None and (at := engine.dispatcher.next_at()) is not None:
            events.append(at)
        return events + [due for due, _ in self._delayed]

    def _flush(self) -> bool:
        writer, courier = self.engine.writer, self.engine.courier
        acted = False
        with suppress(BackendError):
            while not writer.idle:
                writer.step()
                acted = True
        if courier.backlog:
            courier.step()
            acted = True
        return acted

    def _fetch(self) -> bool:
        fetched = False
        for name, queue in tuple(self.broker.queues.items()):
            while self.engine.context.consumes(q_name(name)) and not queue.empty():
                if name not in self._consumers:
                    self._consumers[name] = self.broker.consume(name, prefetch=2**31, timeout=0)
                if (message := next(self._consumers[name])) is not None:
                    self._receive(_Delivery(self.broker, self._consumers[name], message))
                    fetched = True
        return fetched

    def _receive(self, delivery: _Delivery) -> None:
        engine, message, now = self.engine, delivery.message, self.clock.source.instant
        wakeup = turns.read_wakeup(message) if turns.OPTION in message.options else None
        if wakeup is not None and engine.dispatcher is not None:
            engine.dispatcher.receive(message)
            delivery.consumer.ack(message)
        else:
            self._delayed.append((wakeup.due if wakeup else now + delivery.delay, delivery))

    def _emit(self, hook: str) -> None:
        for middleware in self.broker.middleware:
            if middleware is not self._recurring:
                getattr(middleware, hook)(self.broker, self._worker)


class _Delivery:
    """A message from the stub broker, as it would be after Dramatiq had moved it from the delay queue."""

    def __init__(self, broker: Broker, consumer: Consumer, delivered: MessageProxy) -> None:
        self._broker, self.consumer, self.message = broker, consumer, delivered
        eta = delivered.options.pop("eta", None)
        self.delay = 0 if eta is None else max(int(eta - time.time() * 1000), 1) * MILLISECOND
        delivered.queue_name = q_name(delivered.queue_name)

    def overstayed(self, at_least: int = 0) -> bool:
        return False

    def settle(self) -> None:
        verb = "nack" if self.message.failed else "ack"
        self._broker.emit_before(verb, self.message)
        getattr(self.consumer, verb)(self.message)
        self._broker.emit_after(verb, self.message)

    def put_back(self) -> None:
        self._broker.enqueue(
            self.message.copy(queue_name=self.message.queue_name), delay=self.delay // MILLISECOND or None
        )
        self.consumer.ack(self.message)
