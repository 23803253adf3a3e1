"""A worker process: the real engine, its four threads and the app's middleware, on simulated threads."""

from dramatiq.broker import MessageProxy
from dramatiq.brokers.stub import StubBroker
from dramatiq.middleware import Retries

from dramatiq_recurring import current_pass
from dramatiq_recurring.backends.clock import Clock
from dramatiq_recurring.backends.store import Store
from dramatiq_recurring.fanout.scope import current_scope
from dramatiq_recurring.worker.adapter import messages
from dramatiq_recurring.worker.adapter.intake import receive_successor
from dramatiq_recurring.worker.context import Context
from dramatiq_recurring.worker.engine import Engine
from dramatiq_recurring.worker.passes import Delivery

from . import releases
from .link import Link
from .model import Body
from .timeline import SECOND, Host

THREADS = 3
POLL = 0.25


class Interrupter:
    """Stands in for the one that raises in a thread. The body stops its work at once, and raises when it next wakes."""

    sent = body = None

    def arm(self):
        pass

    disarm = arm

    def interrupt(self, exception):
        self.sent = exception
        if self.body is not None:
            self.body.working = False


class Broker(StubBroker):
    def __init__(self, world):
        super().__init__([Retries(min_backoff=500, max_backoff=500)])
        self._world = world

    def enqueue(self, message, *, delay=None):
        """The retry of a message that was sent by hand is dropped, since no promise here depends on it."""
        if messages.OPTION in message.options:
            self._world.send(message)
        return message


class Worker(Host):
    def __init__(self, world, name, release, skew):
        super().__init__(skew)
        self.name, self.release = name, release
        self._world, self._timeline = world, world.timeline
        self.link = Link(world, name)
        self.engine = None
        self._bodies = []
        self._timeline.spawn(self, self._boot)

    def crash(self):
        self.alive = False
        self.link.disconnect()
        for body in self._bodies:
            body.working = False

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self._timeline.now + round(seconds * SECOND))

    def shut_down(self):
        self._timeline.spawn(self, self._shut_down)

    def receive(self, message):
        receive_successor(self.engine, MessageProxy(message.copy()))

    def receive_sent(self, actor, message_id):
        """A message that someone sent by hand. It is lost if this worker goes, which no promise here depends on."""
        context = self.engine.context
        if actor in context.plan.gated:
            message = MessageProxy(context.broker.get_actor(actor).message().copy(message_id=message_id))
            local = messages.of_sent(context, message)
            local.delivery = Delivery(self, message, message)
            self.engine.lifecycle.offer(local)

    def settle(self, delivery):
        self.engine.context.broker.emit_before("ack", delivery.message)

    def waiting(self):
        """There are no ordinary messages."""
        return ()

    def _boot(self):
        broker = Broker(self._world)
        recurring = releases.build(self.release, broker, self._body)
        store, plan = Store(self.link, Clock()), recurring.catalog.plan(broker)
        context = Context(broker, store, plan, (), threads=THREADS, enabled=True, handoff=True)
        context.worker = self.name
        self.engine = recurring.add_engine(self, Engine(context, None))
        self.engine.start()
        for _ in range(THREADS):
            self._timeline.spawn(self, self._serve)

    def _serve(self):
        while not self.engine.context.stopping and not self._world.closed:
            self.engine.runner.work(1, self)

    def _shut_down(self):
        self.engine.drain()
        while self.engine.deadlines.passes:
            self._timeline.sleep(POLL)
        self.engine.flush()
        self.engine.leave()
        self.crash()

    def _body(self):
        local = current_scope.get()
        hold = local.hold
        chain = releases.chain_of(hold.step)
        body = Body(self, self.name, chain, hold.step, hold.occurrence, hold.cause, local.token, local.started)
        local.body.body = body
        state = self._world.model.start(body)
        self._bodies.append(body)
        try:
            self._work(body, local.body, state)
        finally:
            body.working = False
            self._bodies.remove(body)

    def _work(self, body, interrupter, state):
        timeline, random = self._timeline, self._timeline.random
        end = timeline.now + random.uniform(0, releases.DURATIONS[body.step]) * SECOND
        while body.working and timeline.now < end:
            timeline.sleep(min(POLL, (end - timeline.now) / SECOND))
        # An interrupted body may still return as if all were well.
        if interrupter.sent and random.random() < 0.5:
            raise interrupter.sent
        if random.random() < 0.5:
            current_pass().save(state)
        if self._world.failing and random.random() < 0.5:
            raise RuntimeError("It fails")
        body.succeeded = True
