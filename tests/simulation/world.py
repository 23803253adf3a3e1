"""Three workers, a backend, an unreliable broker and an operator."""

import itertools
from contextlib import ExitStack, suppress
from functools import partial
from unittest import mock

from dramatiq_recurring.backends import MemoryBackend
from dramatiq_recurring.backends.clock import Clock
from dramatiq_recurring.backends.store import Store
from dramatiq_recurring.errors import BackendError, ChainNotFound
from dramatiq_recurring.operations.control import Control

from .link import Link
from .model import Model, Violation
from .releases import RELEASES
from .threads import as_threading_module
from .timeline import SECOND, Host, Timeline
from .worker import Interrupter, Worker

SIZE = 3
#: Seconds for a lease to expire, an old release's manifest to lapse, and the slowest pass to run twice.
RECOVERY = 210


class World:
    def __init__(self, seed):
        self.timeline = Timeline(seed)
        self.backend = MemoryBackend()
        self.model = Model(self.timeline)
        self.release = 0
        self.failing = False
        #: The chance that the broker loses, repeats or delays a message.
        self.mischief = {}
        self.operator = Link(self, "operator")
        self._paused = set()
        self._numbers = itertools.count(1)
        self._patches = ExitStack()
        self.closed = False
        time, threading = self.timeline.as_time_module(), as_threading_module(self.timeline)
        stand_ins = {
            "dramatiq.common.uniform": self.timeline.random.uniform,
            "dramatiq_recurring.telemetry.watchers": [],
            "dramatiq_recurring.telemetry.stores": [],
            "dramatiq_recurring.worker.adapter.body.Interrupter": Interrupter,
            "dramatiq_recurring.worker.reviver.random": self.timeline.random,
        }
        for module in ("backends.clock", "backends.store", "worker.current", "worker.engine"):
            stand_ins[f"dramatiq_recurring.{module}.time"] = time
        for module in ("context", "dispatcher", "loops"):
            stand_ins[f"dramatiq_recurring.worker.{module}.threading"] = threading
        for name, stand_in in stand_ins.items():
            self._patches.enter_context(mock.patch(name, stand_in))
        self.workers = [self._boot() for _ in range(SIZE)]
        self._retired = []

    def close(self):
        self.closed = True
        with self._patches:
            self.timeline.close()

    def later(self, seconds):
        return self.timeline.now + seconds * SECOND

    def replace(self, slot, *, crash):
        old = self.workers[slot]
        old.crash() if crash else old.shut_down()
        self._retired.append(old)
        self.workers[slot] = self._boot()

    def await_pass(self, name):
        """Run until this chain or step is at work, and give its body. None if that takes too long."""
        for _ in range(40):
            for body in self.model.bodies[-20:]:
                if body.working and name in (body.chain, body.step):
                    return body
            self.timeline.run(0.2)
        return None

    def send(self, message):
        random = self.timeline.random
        lost, repeated, late = (random.random() < self.mischief.get(kind, 0) for kind in ("lose", "repeat", "delay"))
        for _ in range(0 if lost else 3 if repeated else 1):
            delay = random.uniform(0, 30 if late else 0.02)
            self.timeline.spawn(Host(), lambda: self._arrive(message), after=delay)

    def send_by_hand(self, slot, actor):
        worker = self.workers[slot]
        self.timeline.spawn(worker, partial(worker.receive_sent, actor, f"m{next(self._numbers)}"))

    def operate(self, command, name):
        def call():
            with suppress(BackendError, ChainNotFound):
                getattr(Control(Store(self.operator, Clock())), command)(name)

        if command == "pause":
            self._paused.add(name)
        self.timeline.spawn(Host(), call)

    def recover(self):
        """Stop all faults, finish the deploy, and require every chain to move on."""
        self.failing, self.mischief = False, {}
        for link in [self.operator, *(worker.link for worker in self.workers + self._retired)]:
            link.heal()
        for slot, worker in enumerate(self.workers):
            if not worker.alive or worker.release != self.release:
                self.replace(slot, crash=False)
        # Past any pause that is still on its way.
        self.timeline.run(1)
        for name in sorted(self._paused):
            self.operate("resume", name)
        stalled = partial(self.model.stalled, RELEASES[self.release], self.timeline.now)
        for _ in range(RECOVERY):
            self.timeline.run(1)
            if not stalled():
                return
        raise Violation(f"dead: {stalled()} had no success in the {RECOVERY} s after the last fault")

    def _boot(self):
        skew = self.timeline.random.randrange(-300 * SECOND, 300 * SECOND)
        return Worker(self, f"w{next(self._numbers)}", self.release, skew)

    def _arrive(self, message):
        worker = self.timeline.random.choice(self.workers)
        self.timeline.spawn(worker, partial(worker.receive, message))
