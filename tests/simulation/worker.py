"""A worker process: the real engine, with the simulation's own threads, timers and actor bodies."""

from contextlib import suppress
from functools import partial

from dramatiq.broker import MessageProxy

from dramatiq_recurring.backends.clock import Clock
from dramatiq_recurring.backends.store import Store
from dramatiq_recurring.errors import BackendError, LeaseLost
from dramatiq_recurring.rules import chains
from dramatiq_recurring.rules.records import Outcome
from dramatiq_recurring.worker import turns
from dramatiq_recurring.worker.claims import Claim, Verdict
from dramatiq_recurring.worker.context import Context
from dramatiq_recurring.worker.current import Pass
from dramatiq_recurring.worker.engine import Engine

from . import releases
from .link import Link
from .model import Body
from .timeline import SECOND, Host

LEAD = SECOND // 20
PATIENCE = 2 * SECOND
POLL = 0.25


class Worker(Host):
    def __init__(self, world, name, release, skew):
        super().__init__(skew)
        self.name, self.release = name, release
        self._world, self._timeline = world, world.timeline
        self.link = Link(world, name)
        broker, recurring = releases.build(release)
        self.context = Context(broker, Store(self.link, Clock()), recurring.catalog.plan(broker), (), enabled=True)
        self.context.worker, self.context.pace = name, chains.DIRECT
        self.engine = Engine(self.context)
        self.engine.courier.deliver = self._deliver
        self._bodies = {}
        self._waiting = []
        for step in (self.engine.reviver.step, self._renew, self._guard, self._write):
            self._timeline.spawn(self, partial(self._loop, step))

    def crash(self):
        self.alive = False
        for body in self._bodies.values():
            body.working = False

    def freeze(self, seconds):
        self.frozen_until = max(self.frozen_until, self._timeline.now + round(seconds * SECOND))

    def shut_down(self):
        self.engine.drain()

    def receive(self, wakeup, actor):
        if turn := turns.of_wakeup(self.context, wakeup, actor):
            self._offer(turn)
        else:
            self.engine.writer.hand_back(wakeup)

    def receive_sent(self, actor, message_id):
        """A message that someone sent by hand. It is lost if this worker goes, which no promise here depends on."""
        if actor in self.context.plan.gated:
            message = self.context.broker.get_actor(actor).message().copy(message_id=message_id)
            self._offer(turns.of_message(self.context.plan, MessageProxy(message), self.context.clock.now()))

    def _deliver(self, turn, after=None):
        # A turn that stays keeps the records that it last saw, so claims on stale knowledge are tried too.
        if self._timeline.random.random() < 0.3:
            self._offer(turn)
        else:
            self._world.send(turn.wakeup, turn.policy.actor.actor_name)

    def _offer(self, turn):
        # Two copies may race in one process. More would add only to the cost.
        if self._waiting.count((turn.name, turn.due)) < 2:
            self._waiting.append((turn.name, turn.due))
            self._timeline.spawn(self, partial(self._take, turn))

    def _loop(self, step):
        while True:
            pause = POLL
            with suppress(BackendError):
                pause = step()
            self._timeline.sleep(pause)

    def _renew(self):
        self.engine.keeper.renew()
        return POLL

    def _guard(self):
        self.engine.keeper.guard()
        for active, body in self._bodies.items():
            body.working &= active.interrupt is None
        return POLL

    def _write(self):
        if not self.engine.writer.idle:
            self.engine.writer.step()
        elif self.context.stopping and not self.engine.keeper.passes and not self._waiting:
            self.alive = False
        return POLL / 2

    def _take(self, turn):
        active = self._claim(turn)
        self._waiting.remove((turn.name, turn.due))
        if active is None:
            return
        self.context.clock.sleep_until(active.hold.started)
        gate = self.engine.gate
        if self.context.stopping:
            return gate.release(active)
        gate.enter(active, MessageProxy(turns.to_message(self.context, turn)))
        active.outcome = Outcome.FAILED if active.interrupt else self._run(active)
        gate.leave(active)

    def _claim(self, turn):
        while not self.context.stopping:
            if self._timeline.random.random() < 0.9:  # The rest ask early.
                self._timeline.sleep(min(max(turn.due - LEAD - self.context.clock.now(), 0) / SECOND, 10))
            claim = Claim(self.context, turn, LEAD, PATIENCE)
            [active] = self.engine.gate.claim([claim])
            if active is not None or claim.verdict is Verdict.DROP:
                return active
            self._timeline.sleep(POLL)
        if turn.wakeup is not None:
            self.engine.writer.hand_back(turn.wakeup)
        return None

    def _run(self, active):
        hold = active.hold
        chain = releases.chain_of(hold.step)
        body = Body(self, self.name, chain, hold.step, hold.occurrence, hold.cause, active.token, active.started)
        state = self._world.model.start(body)
        self._bodies[active] = body
        try:
            return self._work(active, body, state)
        except (LeaseLost, BackendError):
            return Outcome.FAILED
        finally:
            body.working = False
            del self._bodies[active]

    def _work(self, active, body, state):
        timeline, random = self._timeline, self._timeline.random
        end = timeline.now + random.uniform(0, releases.DURATIONS[body.step]) * SECOND
        while body.working and timeline.now < end:
            timeline.sleep(POLL)
        if random.random() < 0.5:
            Pass(active).save(state)
        if self._world.failing and random.random() < 0.5:
            active.retry_in = SECOND // 2 if active.turn.policy.retried else None
            return Outcome.FAILED
        # An interrupted body may still return as if all were well.
        body.succeeded = True
        return Outcome.SUCCEEDED
