"""Three workers, a backend, an unreliable broker and an operator."""

import itertools
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

from dramatiq import Message

from dramatiq_recurring.rules.units import from_datetime
from dramatiq_recurring.worker.waiting.sent import SENT
from tests.restartable import RestartableBackend

from .excuses import TO_VOUCH, Excuses, Kind, Rollback, Trouble
from .model import Model, Violation
from .on_call import Operator
from .threads import as_threading_module
from .timeline import SECOND, START, Host, Timeline
from .worker import Interrupter, Worker

SIZE = 3
#: Seconds for a lease to expire, an old release's manifest to lapse, and the slowest chain to run twice.
RECOVERY = 210
#: Without the hand-off, a successor that is lost time after time is sent again only after up to this many seconds.
LONGEST_RESEND = 300


class World:
    def __init__(self, seed, app, size=SIZE):
        self.app, self.release = app, app.releases[0]
        self.timeline = Timeline(seed)
        self.backend = RestartableBackend()
        self.excuses = Excuses(self.timeline)
        self.model = Model(self.timeline, app, self.excuses)
        self.operator = Operator(self)
        self.failing = self.recovering = self.closed = False
        #: The chance that a body is one long call, and that it saves state; and its least share of its longest time.
        self.blocking, self.saving, self.shortest = 0.3, 0.5, 0
        #: The chance that the broker loses, repeats or delays a successor.
        self.mischief = {}
        #: When a successor that was lost will have been sent again, if there is no hand-off.
        self._resent_by = 0
        #: The actor of each message that has been sent and has not succeeded, by its id.
        self.unfinished = {}
        self.down_until = self.clock_step = 0
        self._numbers = itertools.count(1)
        self._patches = ExitStack()
        time, threading = self.timeline.as_time_module(), as_threading_module(self.timeline)
        stand_ins = {
            "dramatiq.common.uniform": self.timeline.random.uniform,
            "dramatiq_recurring.gauges.stores": [],
            "dramatiq_recurring.worker.adapter.body.Interrupter": Interrupter,
            "dramatiq_recurring.worker.chains.reviver.random": self.timeline.random,
            "dramatiq_recurring.worker.waiting.serving.random": self.timeline.random,
            "dramatiq_recurring.worker.adapter.returns.random": self.timeline.random,
            "dramatiq_recurring.worker.adapter.returns.time": SimpleNamespace(time_ns=lambda: self.timeline.now * 1000),
        }
        for module in ("backends.clock", "backends.store", "worker.running.current", "worker.adapter.engine"):
            stand_ins[f"dramatiq_recurring.{module}.time"] = time
        for module in ("context", "queue.dispatcher", "loops"):
            stand_ins[f"dramatiq_recurring.worker.{module}.threading"] = threading
        for name, stand_in in stand_ins.items():
            self._patches.enter_context(mock.patch(name, stand_in))
        self._everyone = []
        self.workers = [self.boot() for _ in range(size)]
        self.take_snapshot()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.closed = True
        with self._patches:
            self.timeline.close()

    def run(self, seconds):
        self.timeline.run(seconds)

    def later(self, seconds):
        return self.timeline.now + round(seconds * SECOND)

    # Workers

    def boot(self, *, has_presence=True):
        for rollback in self.excuses.rollbacks:
            just_back = rollback.back - 0.01 * SECOND <= self.timeline.now <= rollback.back + TO_VOUCH
            rollback.unnoticed |= just_back and rollback.to < START + SECOND
        skew = self.timeline.random.randrange(600 * SECOND)
        self._everyone.append(Worker(self, f"w{next(self._numbers)}", self.release, skew, has_presence=has_presence))
        return self._everyone[-1]

    def replace(self, slot, *, crash, has_presence=True):
        old = self.workers[slot]
        old.crash() if crash else old.shut_down()
        self.workers[slot] = self.boot(has_presence=has_presence)

    def await_pass(self, name, patience=8):
        """Run until this chain or step is at work, and give its body. None if that takes too long."""
        for _ in range(5 * patience):
            for body in self.model.bodies[-40:]:
                if body.working and name in (body.chain, body.step):
                    return body
            self.run(0.2)
        return None

    # The backend

    def written(self, host, asked_at, write):
        forked = write.key.removeprefix("chain:") in self.app.renames
        self.model.require(not forked, f"fork: {write.key} exists beside its old name")
        self.model.written(host, asked_at, write)

    def take_snapshot(self):
        if self.timeline.now >= self.down_until:
            self._snapshot = self.timeline.now, self.backend.snapshot()

    def restart_backend(self, seconds, *, roll_back=False, new_lineage=False):
        """With a `new_lineage` it has lost nothing, but can't show that."""
        now = self.timeline.now
        self._take_backend_away(seconds)
        if roll_back or new_lineage:
            self.excuses.doubts.append(now)
        if roll_back:
            seen = {worker: self._restorable(worker) for worker in self._everyone if worker.alive}
            self.excuses.rollbacks.append(Rollback(self._snapshot[0], now, self.down_until, seen))
        self.backend.restart(self._snapshot[1] if roll_back else self.backend.snapshot() if new_lineage else None)

    def isolate_backend(self, seconds):
        """The server runs on, and closes every connection."""
        self._take_backend_away(seconds)
        for worker in self._everyone:
            worker.link.disconnect()

    def _restorable(self, worker):
        """A chain that is missing may have been removed on purpose, so only a worker that declares it puts it back."""
        kept = {row[0] for row in self._snapshot[1].scan("")} | {
            f"chain:{self.app.first_name(name)}" for name in worker.release.chains
        }
        return {key: at for key, at in worker.link.seen.items() if key in kept or not key.startswith("chain:")}

    def _take_backend_away(self, seconds):
        self.down_until = max(self.down_until, self.later(seconds))
        self.excuses.outages.append(Trouble(Kind.OUTAGE, self.timeline.now, self.down_until))

    # The broker

    def send_successor(self, message, after):
        random = self.timeline.random
        lost, repeated, late = (random.random() < self.mischief.get(kind, 0) for kind in ("lose", "repeat", "delay"))
        if lost:
            self.lose_successor(after)
        for _ in range(0 if lost else 3 if repeated else 1):
            delay = random.uniform(0, 30 if late else 0.02) + (0 if self.app.handoff else after)
            self.timeline.spawn(Host(), partial(self._successor_arrives, message), after=delay)

    def lose_successor(self, due_in=0):
        if not self.app.handoff:
            self._resent_by = max(self._resent_by, self.later(due_in + LONGEST_RESEND))

    def send(self, actor, shop=0, worker=None):
        number, job = next(self._numbers), self.release.jobs.get(actor)
        options = {"sent_at": self.timeline.now, SENT: self.timeline.now + number}
        message = Message("default", actor, (), {"shop": shop}, options, f"m{number}", 0)
        by_shop = job is not None and job.singleton == "shop:{shop}" and not job.concurrency
        self.model.messages.sent(
            message.message_id, (actor, shop) if by_shop and actor not in self.app.chains else None
        )
        self.unfinished[message.message_id] = actor
        worker.receive(message) if worker else self.deliver(message)

    def deliver(self, message, after=0):
        """The broker never loses a sent message. It keeps one until a worker that knows its actor takes it."""

        def arrive():
            able = [each for each in self.workers if each.stopped is None and message.actor_name in each.release.jobs]
            self.timeline.random.choice(able).receive(message) if able else self.deliver(message, after=5)

        self.timeline.spawn(Host(), arrive, after=after)

    def _successor_arrives(self, message):
        worker = self.timeline.random.choice(self.workers)
        if not worker.alive:
            self.lose_successor()
        self.timeline.spawn(worker, partial(worker.receive_successor, message))

    # The end

    def recover(self):
        """Stop all faults, finish the deploy, and require every chain to move on and every promised pass to run."""
        self.failing, self.mischief = False, {}
        for worker in self._everyone:
            worker.link.heal()
        for slot, worker in enumerate(self.workers):
            if not worker.alive or worker.release is not self.release:
                self.replace(slot, crash=False)
        # Past any pause that is still on its way, or has yet to be put back.
        quiet_at = max(self.down_until, *(worker.frozen_until for worker in self._everyone), self.timeline.now)
        self.run((quiet_at - self.timeline.now) / SECOND + 5)
        self.recovering, since = True, self.timeline.now
        patience = RECOVERY + max(self._resent_by - since, 0) // SECOND
        for elapsed in range(patience):
            for name in self.app.chains if self.operator.paused and not elapsed % 30 else ():
                self.operator.resume(name)
            self.run(1)
            if not (owed := self._owed(since)):
                return
        raise Violation(f"{owed}, {patience} s after the last fault")

    def _excused(self, message_id):
        messages = self.model.messages
        buried = (dead.message_id for worker in self._everyone if worker.engine for dead in worker.dead_letters())
        return messages.may_be_dropped(message_id) or (
            messages.may_be_dead_lettered(message_id) and message_id in buried
        )

    def _owed(self, since):
        model, release, first_name = self.model, self.release, self.app.first_name
        frequent = [name for name, chain in release.chains.items() if chain.lease < 120]
        steps = {(first_name(name), first_name(step)) for name in frequent for step in release.steps(name)}
        if stalled := model.stalled(steps, since):
            return f"dead: {stalled} had no success"
        if lost := [
            (key, actor) for key, actor in self.unfinished.items() if actor in release.jobs and not self._excused(key)
        ]:
            return f"dropped: the messages {lost} have not succeeded"
        asked = [promise for promise, excused in self.operator.promised.items() if not excused()]
        promised = []
        for name, chain in release.chains.items():
            if not isinstance(chain.schedule, str):
                promised.append((name, name, from_datetime(chain.schedule), "schedule"))
        # A rollback to before a chain was made starts it afresh, from its next occurrence.
        for name, period in self.app.complete.items():
            times = [body.occurrence for body in model.bodies if (body.chain, body.cause) == (name, "schedule")]
            period *= SECOND
            if not any(self.excuses.forgotten(f"chain:{name}", body.claim.at) for body in model.bodies[:1]):
                promised += [
                    (name, name, at, "schedule") for at in range(-(-times[0] // period) * period, since, period)
                ]
        asked += [(slot, 0) for slot in promised]
        missing = [slot for slot, since in asked if not model.had_its_turn(slot, since)]
        return missing and f"left out: {missing} had no pass"
