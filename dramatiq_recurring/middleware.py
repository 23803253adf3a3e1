"""The middleware: how an app declares chains, and where Dramatiq's hooks meet the worker."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Unpack

import dramatiq
from dramatiq import Actor, Broker, Message, Middleware, Worker
from dramatiq.broker import MessageProxy
from dramatiq.middleware import SkipMessage

from .backends import Backend, backend_for_broker, backend_for_url
from .backends.clock import Clock
from .backends.store import Store
from .declaring import declarations, django_settings, environment, jobs_file
from .declaring import options as opts
from .declaring.catalog import Catalog
from .declaring.declarations import ActorLike
from .declaring.options import Options, ScheduleLike
from .errors import DeclarationError, LeaseLost
from .fanout.scope import Scope, current_scope
from .operations.aio import AsyncControl, threaded
from .operations.control import Control
from .operations.tenants import Tenants
from .rules.records import Outcome
from .schedules import ScheduleError, parse_zone
from .worker.adapter import apps, enqueueing, handoff, retries
from .worker.adapter.messages import OPTION, SCHEDULE_OPTION
from .worker.context import Context
from .worker.engine import Engine
from .worker.loops import logger
from .worker.passes import LocalPass


class Recurring(Control, Middleware):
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
            opts.parse_options("Recurring", defaults),
            frozenset([singleton_queues] if isinstance(singleton_queues, str) else singleton_queues),
            jobs_file.load(config, timezone) if config else [],
        )
        #: Read as each worker boots.
        self.enabled = environment.enabled() if enabled is None else enabled
        self.handoff = handoff
        self._namespace = namespace or environment.setting("NAMESPACE")
        self._broker: Broker | None = None
        self._engines: dict[object, Engine] = {}
        self._engine: Engine | None = None
        backend = backend or environment.setting("BACKEND")
        if isinstance(backend, str):
            backend = backend_for_url(backend, self._namespace)
        elif backend is not None and not isinstance(backend, Backend):
            kind = type(backend).__name__
            raise DeclarationError(
                f"A {kind} is not a backend. Pass a URL, RedisBackend(client) or PostgresBackend(pool)."
            )
        elif backend is not None and self._namespace and (namespace or not backend.names_namespace):
            backend.namespace = self._namespace
        self._store = Store(backend, Clock()) if backend else None

    @property
    def broker(self) -> Broker:
        if self._broker is None:
            broker = apps.global_broker()
            if broker is None or self not in broker.middleware:
                raise DeclarationError("This Recurring is on no broker. Call broker.add_middleware(recurring) first.")
            self._attach(broker)
            return broker
        return self._broker

    @property
    def store(self) -> Store:
        if self._store is None:
            self._attach(self.broker)
        return super().store

    @cached_property
    def aio(self) -> AsyncRecurring:
        """Every method that does I/O, awaitable."""
        return AsyncRecurring(self)

    @property
    def _timezone(self) -> str:
        return self.catalog.timezone

    # Declaring

    def declare(
        self,
        actor: ActorLike,
        schedule: ScheduleLike,
        *,
        key: str | int | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Make an actor recurring, as its decorator would. With a `key`, the chain is named `actor:key`."""
        name = declarations.actor_name(actor)
        owner = f"Actor {name!r}"
        text = opts.parse_schedule_option(owner, "schedule", schedule, self.catalog.timezone)
        declaration = declarations.of_actor(name, text, key=key, args=args, kwargs=kwargs, options=options, owner=owner)
        if isinstance(actor, Actor):
            self.catalog.check_call(actor, declaration)
        self.catalog.add(declaration)
        self._replan()

    def sequence(
        self,
        name: str,
        schedule: ScheduleLike,
        steps: Sequence[ActorLike],
        *,
        stop_on_failure: bool = False,
        **options: Unpack[Options],
    ) -> None:
        """Run `steps` one after another at each occurrence. A failed step doesn't stop the rest, unless asked."""
        owner = f"Sequence {name!r}"
        text = opts.parse_schedule_option(owner, "schedule", schedule, self.catalog.timezone)
        self.catalog.add(
            declarations.of_sequence(name, text, steps or [], {**options, "stop_on_failure": stop_on_failure}, owner)
        )
        self._replan()

    def schedule(
        self,
        actor: ActorLike,
        schedule: ScheduleLike,
        *,
        key: str | int | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Create or update a chain in the backend, from any process. Only a new schedule moves its due time."""
        self._tenants(actor).put({key: {"schedule": schedule, "args": args, "kwargs": kwargs, **options}})

    def schedule_many(
        self, actor: ActorLike, chains: Mapping[Any, Mapping[str, Any] | ScheduleLike], *, keep_others: bool = False
    ) -> None:
        """Create or update many chains. Each key has a schedule, or a dict of `schedule`'s arguments.

        The actor's other run-time chains are removed, unless `keep_others`.
        """
        entries = {key: entry if isinstance(entry, Mapping) else {"schedule": entry} for key, entry in chains.items()}
        self._tenants(actor).put(entries, only=not keep_others)

    def unschedule(self, actor: ActorLike, *, key: str | int | None = None) -> bool:
        """Delete a run-time chain, and give whether there was one. A running pass finishes."""
        return self._tenants(actor).remove(key)

    # Dramatiq's hooks: declaration

    @property
    def actor_options(self) -> set[str]:
        return {SCHEDULE_OPTION, *opts.OWN_OPTIONS}

    def before_declare_actor(self, broker: Broker, actor: Actor[Any, Any]) -> None:
        self._attach(broker)
        if (declaration := self.catalog.of_decorator(actor)) is not None:
            self.catalog.add(declaration)

    def after_declare_actor(self, broker: Broker, actor: Actor[Any, Any]) -> None:
        self._attach(broker)
        self._replan()

    # Dramatiq's hooks: the worker

    def before_worker_boot(self, broker: Broker, worker: Worker) -> None:
        try:
            self._attach(broker)
            context = self.make_context(worker, Store(self.store.backend, Clock()), self.enabled)
            engine = self.add_engine(worker, Engine(context, handoff.holding_queue_consumer(worker)))
            if context.handoff:
                handoff.install(engine, worker)
        except DeclarationError:
            raise
        except Exception as error:
            # Dramatiq would swallow it, and run singletons with no lease.
            raise DeclarationError(f"Recurring can't start: {error}") from error
        for queue in self.catalog.singleton_queues - broker.get_declared_queues():
            hint = opts.suggest(queue, broker.get_declared_queues())
            logger.warning("No actor here uses the singleton queue %r.%s", queue, hint)

    def after_consumer_thread_boot(self, broker: Broker, thread: Any) -> None:
        handoff.adopt(self._engine, thread)

    def after_worker_boot(self, broker: Broker, worker: Worker) -> None:
        self._engines[worker].start()

    def before_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        if worker in self._engines:
            self._engines[worker].drain()

    def after_worker_shutdown(self, broker: Broker, worker: Worker) -> None:
        if worker in self._engines:
            self.drop_engine(worker).stop()

    # Dramatiq's hooks: each message

    def before_enqueue(self, broker: Broker, message: Message[Any], delay: int) -> None:
        if OPTION in message.options:
            # Sentry has stamped it with the sending thread's trace, which would put every pass in that one trace.
            message.options.pop("_sentry_headers", None)

    def before_process_message(self, broker: Broker, message: MessageProxy) -> None:
        scope = current_scope.get()
        if isinstance(scope, LocalPass) and scope.message is message:
            return
        engine, actor = self._engine, message.actor_name
        if engine is None:
            if OPTION in message.options:
                raise SkipMessage("No worker is running chains")
        elif OPTION in message.options or actor in engine.context.plan.gated:
            engine.hooks.admit(message)
        else:
            current_scope.set(Scope(engine.context.plan.fan_out_limits.get(actor)))

    def after_process_message(
        self, broker: Broker, message: MessageProxy, *, result: object = None, exception: BaseException | None = None
    ) -> None:
        scope = current_scope.get()
        if isinstance(scope, LocalPass):
            if scope.outcome is None:
                # The body never ran, or some wrapper of the app's has bypassed ours.
                failed = exception is not None or message.failed
                scope.outcome, scope.error = Outcome.FAILED if failed else Outcome.SUCCEEDED, exception
            if scope.run is None and isinstance(exception, LeaseLost) and not retries.installed(broker):
                # We cut it short, so it must not be acknowledged as though it had been done.
                message.fail()
        elif scope is not None and scope.closers:
            scope.close()

    def after_skip_message(self, broker: Broker, message: MessageProxy) -> None:
        if OPTION in message.options and self._engine is not None and not isinstance(current_scope.get(), LocalPass):
            self._engine.hooks.skipped(message)

    def before_ack(self, broker: Broker, message: MessageProxy) -> None:
        """The first hook that runs once, whatever happened, and after any time limit has been switched off."""
        scope = current_scope.get()
        if isinstance(scope, LocalPass) and scope.end is not None:
            scope.end(scope)
        if self._engine is not None:
            self._engine.hooks.before_ack(message)

    before_nack = before_ack

    # Wiring

    def make_context(self, worker: Worker, store: Store, enabled: bool) -> Context:
        plan, hands_off = self.catalog.plan(self.broker), self.handoff and handoff.usable(worker)
        queues, threads = handoff.queues(worker), worker.worker_threads
        app = {"hooked": enqueueing.hooked(self.broker), "overridden": enqueueing.overridden(self.broker)}
        return Context(self.broker, store, plan, queues, threads=threads, enabled=enabled, handoff=hands_off, **app)

    def add_engine(self, worker: object, engine: Engine) -> Engine:
        self._engine = self._engines[worker] = engine
        return engine

    def drop_engine(self, worker: object) -> Engine:
        engine = self._engines.pop(worker)
        # The last one stays: a thread that outlives its worker must still take its leases.
        self._engine = next(reversed(self._engines.values()), engine)
        return engine

    def swap_store(self, store: Store) -> Store:
        previous, self._store = self.store, store
        return previous

    def _attach(self, broker: Broker) -> None:
        self._broker = broker
        if self._store is None:
            self._store = Store(backend_for_broker(broker, self._namespace), Clock())

    def _replan(self) -> None:
        """Tests often start a worker first, and declare actors afterwards."""
        for engine in tuple(self._engines.values()):
            engine.context.plan = self.catalog.plan(self.broker)

    def _tenants(self, actor: ActorLike) -> Tenants:
        return Tenants(self.broker, self.catalog, self.store, actor)


class AsyncRecurring(AsyncControl):
    def __init__(self, recurring: Recurring) -> None:
        super().__init__(recurring)
        self.schedule = threaded(recurring.schedule)
        self.schedule_many = threaded(recurring.schedule_many)
        self.unschedule = threaded(recurring.unschedule)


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
