"""Gives each of Dramatiq's workers an engine, and carries Dramatiq's hooks to it."""

from dramatiq import Broker, Worker
from dramatiq.broker import MessageProxy
from dramatiq.middleware import SkipMessage

from ...backends.store import Store
from ...declaring.catalog import Catalog
from ...declaring.options import suggest
from ...errors import LeaseLost
from ...fanout.scope import Scope, current_scope
from ...rules.chain_records import Outcome
from ..context import Context
from ..loops import logger
from ..running.passes import RunningPass
from . import enqueueing, handoff, retries
from .engine import Engine
from .messages import OPTION


class Workers:
    """The workers of one broker in this process: one in production, and any number in tests."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.engines: dict[object, Engine] = {}
        #: A message's hooks don't say which worker has it, so the latest engine takes them all.
        self._latest: Engine | None = None

    # A worker's life

    def boot(self, worker: Worker, store: Store, *, enabled: bool, hands_off: bool) -> Engine:
        """Make the worker's engine, and install the hand-off if it can be. No thread starts yet."""
        broker, plan = worker.broker, self._catalog.plan(worker.broker)
        for name, former in plan.renamed_actors.items():
            # Messages may still be queued for the old name.
            broker.actors.setdefault(former, plan.actors[name])
        context = Context(
            broker,
            store,
            plan,
            frozenset(getattr(worker, "consumer_whitelist", None) or ()),
            threads=worker.worker_threads,
            enabled=enabled,
            handoff=hands_off and handoff.usable(worker),
            hooked=enqueueing.hooked(broker),
            overridden=enqueueing.overridden(broker),
        )
        engine = self.add(worker, Engine(context))
        if context.handoff:
            worker.work_queue = handoff.SharedQueue(engine, worker.work_queue)  # type: ignore[assignment]
            worker.worker_threads += context.has_spare_thread
        declared = broker.get_declared_queues()
        for queue in self._catalog.singleton_queues - declared:
            logger.warning("No actor here uses the singleton queue %r.%s", queue, suggest(queue, declared))
        return engine

    def replan(self) -> None:
        """Tests often start a worker first, and declare actors afterwards."""
        for engine in tuple(self.engines.values()):
            engine.context.plan = self._catalog.plan(engine.context.broker)

    def add(self, worker: object, engine: Engine) -> Engine:
        self._latest = self.engines[worker] = engine
        return engine

    def drop(self, worker: object) -> Engine:
        engine = self.engines.pop(worker)
        # The last one stays: a thread that outlives its worker must still take its leases.
        self._latest = next(reversed(self.engines.values()), engine)
        return engine

    # A message's life

    def admit(self, message: MessageProxy) -> None:
        """Return once the message has any leases that it needs, or raise `SkipMessage`."""
        scope = current_scope.get()
        engine, actor = self._latest, message.actor_name
        if isinstance(scope, RunningPass) and scope.message is message:
            if message.failed and scope.claim.stored is message and engine is not None:
                # Dramatiq would leave out the body, and then tell the hooks of a success.
                engine.hooks.admit(message)
            return
        if engine is None:
            if OPTION in message.options:
                raise SkipMessage("No worker is running chains")
        elif OPTION in message.options or actor in engine.context.plan.gated:
            engine.hooks.admit(message)
        else:
            current_scope.set(Scope(engine.context.plan.fan_out_limits.get(actor)))

    def processed(self, broker: Broker, message: MessageProxy, exception: BaseException | None) -> None:
        scope = current_scope.get()
        if isinstance(scope, RunningPass):
            if scope.outcome is None:
                # The body never ran, or some wrapper of the app's has bypassed ours.
                failed = exception is not None or message.failed
                scope.outcome, scope.error = Outcome.FAILED if failed else Outcome.SUCCEEDED, exception
            if scope.claim.run is None and isinstance(exception, LeaseLost) and not retries.installed(broker):
                # We cut it short, so it must not be acknowledged as though it had been done.
                message.fail()
        elif scope is not None and scope.shared:
            scope.close()

    def skipped(self, message: MessageProxy) -> None:
        if OPTION in message.options and self._latest is not None and not isinstance(current_scope.get(), RunningPass):
            self._latest.hooks.skipped(message)

    def settle(self, message: MessageProxy) -> None:
        """Send what the message has left to send, and only then end its pass and free its leases."""
        scope = current_scope.get()
        running = scope if isinstance(scope, RunningPass) and scope.end is not None else None
        if self._latest is not None:
            self._latest.hooks.before_ack(message, running)
        if running is not None and running.end is not None:
            running.settled = True
            running.end(running)
