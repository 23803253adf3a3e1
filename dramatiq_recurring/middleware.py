"""The middleware. Its methods for apps and operators are in `operations/`, and its hooks lead to `worker/`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Unpack

import dramatiq
from dramatiq import Actor, Broker, Message, Middleware, Worker
from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker

from .backends import Backend, MemoryBackend, backend_for_broker, backend_for_url
from .backends.clock import Clock
from .backends.lines import read_lines
from .backends.store import Store
from .declaring import django_settings, environment, jobs_file
from .declaring.catalog import Catalog
from .declaring.options import OWN_OPTIONS, Options, parse_options
from .errors import DeclarationError
from .operations import leases
from .operations.aio import AsyncRecurring
from .operations.scheduling import Scheduling
from .rules.fleet_records import Manifest
from .schedules import ScheduleError, parse_zone
from .worker.adapter import apps, handoff
from .worker.adapter.messages import OPTION, SCHEDULE_OPTION
from .worker.adapter.workers import Workers
from .worker.waiting import sent

_LEASES = {"singleton", "concurrency", "max_lateness", SCHEDULE_OPTION}


class Recurring(Scheduling, Middleware):
    """Runs recurring actors and enforces singleton leases. Making one opens no connection and starts no thread.

    `DRAMATIQ_RECURRING_BACKEND`, `_NAMESPACE`, `_CONFIG` and `_ENABLED` supply what the call leaves out.

    Parameters:
      backend: A Redis or Postgres URL, or a backend object. None means the Redis of a `RedisBroker`, or memory for a
        `StubBroker`.
      namespace: Keeps apps that share a server apart. None means a `RedisBroker`'s when its Redis is the backend, and
        otherwise "dramatiq".
      timezone: The zone of cron and calendar schedules that name none.
      singleton_queues: Queues of which one message at a time runs, across the fleet.
      config: The path of a jobs file.
      enabled: False makes workers in this process run no chain. Singleton leases still hold.
      handoff: False runs passes from Dramatiq's middleware hooks, which is less punctual.
      defaults: Options for every chain.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Recurring:
        # Django makes middleware from a dotted path, so this is the only chance to apply its settings.
        return object.__new__(DjangoRecurring if cls is Recurring and django_settings.lists_plain_middleware() else cls)

    def __init__(
        self,
        backend: str | Backend | None = None,
        *,
        namespace: str | None = None,
        timezone: str = "UTC",
        singleton_queues: Iterable[str] = (),
        config: str | os.PathLike[str] | None = None,
        enabled: bool | None = None,
        handoff: bool = True,
        **defaults: Unpack[Options],
    ) -> None:
        super().__init__()
        try:
            timezone = parse_zone(str(timezone)).key
        except ScheduleError as error:
            raise DeclarationError(f"Recurring, option timezone: {error}") from None
        config = config or environment.setting("CONFIG")
        self.catalog = Catalog(
            timezone,
            parse_options("Recurring", defaults),
            frozenset([singleton_queues] if isinstance(singleton_queues, str) else singleton_queues),
            jobs_file.load(config, timezone) if config else [],
        )
        #: Read as each worker boots.
        self.enabled = environment.enabled() if enabled is None else enabled
        self.handoff = handoff
        self._namespace = namespace or environment.setting("NAMESPACE")
        self._broker: Broker | None = None
        #: The actors whose messages may have to wait in line, and whether that is all of them.
        self._leased: set[str] = set()
        self._all_leased = bool(defaults.keys() & _LEASES or config)
        self._workers = Workers(self.catalog)
        chosen = _choose_backend(backend or environment.setting("BACKEND"), self._namespace, insist=bool(namespace))
        self._store = Store(chosen, Clock()) if chosen else None

    @property
    def broker(self) -> Broker:
        if self._broker is None:
            broker = apps.global_broker()
            if broker is None or self not in broker.middleware:
                raise DeclarationError(
                    "This Recurring is on no broker that it can find."
                    " Call broker.add_middleware(recurring) and dramatiq.set_broker(broker) first."
                )
            self._attach(broker)
            return broker
        return self._broker

    @property
    def store(self) -> Store:
        if self._store is None:
            self._attach(self.broker)
        super().store.app = self._manifest
        return super().store

    @cached_property
    def aio(self) -> AsyncRecurring:
        """Every method that does I/O, awaitable."""
        return AsyncRecurring(self)

    # Dramatiq's hooks: declaration

    @property
    def actor_options(self) -> set[str]:
        return {SCHEDULE_OPTION, *OWN_OPTIONS}

    def before_declare_actor(self, broker: Broker, actor: Actor[Any, Any]) -> None:
        self._attach(broker)
        if (declaration := self.catalog.of_decorator(actor)) is not None:
            self.catalog.add(declaration)

    def after_declare_actor(self, broker: Broker, actor: Actor[Any, Any]) -> None:
        self._attach(broker)
        if self._all_leased or actor.options.keys() & _LEASES or actor.queue_name in self.catalog.singleton_queues:
            self._leased.add(actor.actor_name)
        self._replan()

    # Dramatiq's hooks: the worker

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        try:
            self._attach(broker)
            self._workers.boot(worker, Store(self.store.backend, Clock()), enabled=self.enabled, hands_off=self.handoff)
        except DeclarationError:
            raise
        except Exception as error:
            # Dramatiq would swallow it, and run singletons with no lease.
            raise DeclarationError(f"Recurring can't start: {error}") from error

    def after_consumer_thread_boot(self, broker: Broker, thread: Any) -> None:
        handoff.adopt(thread)

    def after_worker_boot(self, broker: Broker, worker: Worker) -> None:
        self._workers.engines[worker].start()

    def before_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        if worker in self._workers.engines:
            self._workers.engines[worker].drain()

    def after_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        if worker in self._workers.engines:
            self._workers.drop(worker).stop()

    # Dramatiq's hooks: each message

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        if OPTION in message.options:
            # Sentry has stamped it with the sending thread's trace, which would put every pass in that one trace.
            message.options.pop("_sentry_headers", None)
        elif message.actor_name in self._leased:
            sent.stamp(message)

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        self._workers.admit(message)

    def after_process_message(
        self, broker: Broker, message: MessageProxy, *, result: object = None, exception: BaseException | None = None
    ) -> None:
        self._workers.processed(broker, message, exception)

    def after_skip_message(self, broker: Broker, message: MessageProxy) -> None:
        self._workers.skipped(message)

    def before_ack(self, broker: Broker, message: MessageProxy) -> None:
        """The first hook that runs once, whatever happened, and after any time limit has been switched off."""
        self._workers.settle(message)

    before_nack = before_ack

    # Wiring

    def _attach(self, broker: Broker) -> None:
        self._broker = broker
        if self._store is None:
            self._store = Store(backend_for_broker(broker, self._namespace), Clock())
        if isinstance(broker, StubBroker) and "flush" not in vars(broker):
            vars(broker)["flush"] = self._flush_stub

    def _flush_stub(self, queue: str) -> None:
        """Tests flush a stub broker so that nothing runs in the next one, and that goes for lines too."""
        broker = self.broker
        type(broker).flush(broker, queue)
        if isinstance(self.store.backend, MemoryBackend):
            for key, (line, _) in read_lines(self.store).items():
                if line.actor in broker.actors and broker.actors[line.actor].queue_name == queue:
                    leases.drop_line(self.store, key, line)

    def _manifest(self) -> Manifest | None:
        """None if this process lacks some of the app, as one that only makes run-time chains may."""
        try:
            plan = self.catalog.plan(self.broker)
        except DeclarationError:
            return None
        return Manifest(dict.fromkeys(plan.specs, ""), tuple(plan.actors))

    def _replan(self) -> None:
        self._workers.replan()


class DjangoRecurring(Recurring):
    """Takes its arguments from the `DRAMATIQ_RECURRING` setting, in capitals, and its zone from `TIME_ZONE`.

    Arguments given to the call come first, and the `DRAMATIQ_RECURRING_*` variables last.
    """

    def __init__(self, backend: str | Backend | None = None, **arguments: Any) -> None:
        if backend is not None:
            arguments["backend"] = backend
        with django_settings.arguments(("backend", *(Recurring.__init__.__kwdefaults__ or ()))) as settings:
            super().__init__(**settings | arguments)


def get_recurring(broker: Broker | None = None) -> Recurring:
    """The `Recurring` middleware of a broker, or of the global broker."""
    broker = broker or dramatiq.get_broker()
    for middleware in broker.middleware:
        if isinstance(middleware, Recurring):
            middleware._attach(broker)
            return middleware
    raise DeclarationError("The broker has no Recurring middleware. Call broker.add_middleware(Recurring()).")


def _choose_backend(backend: str | Backend | None, namespace: str | None, *, insist: bool) -> Backend | None:
    """A backend object that names a namespace keeps it, unless `insist`. None leaves the choice to the broker."""
    if isinstance(backend, str):
        return backend_for_url(backend, namespace)
    if backend is None:
        return None
    if not isinstance(backend, Backend):
        kind = type(backend).__name__
        raise DeclarationError(f"A {kind} is not a backend. Pass a URL, RedisBackend(client) or PostgresBackend(pool).")
    if namespace and (insist or not backend.names_namespace):
        backend.namespace = namespace
    return backend
