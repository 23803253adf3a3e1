"""Puts the parts of one worker together, starts them and stops them."""

from __future__ import annotations

import threading
import time

from dramatiq import Worker

from .. import telemetry
from ..rules import chains
from . import body, handoff, retries
from .admission import Admission
from .announcer import Announcer
from .context import Context
from .courier import Courier
from .dispatcher import LEAD, Dispatcher
from .gate import Gate
from .keeper import Keeper
from .loop import Loop, logger
from .reviver import Reviver
from .writer import Writer

#: Seconds that shutdown waits for outcomes to be written. Any that are not become lost passes.
_FLUSH_TIMEOUT = 10.0


class Engine:
    """Making one starts no thread, so that tests can step its parts by hand."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.keeper = Keeper(context)
        self.writer = Writer(context)
        self.courier = Courier(context, self.writer)
        self.gate = Gate(context, self.keeper, self.writer, self.courier)
        self.admission = Admission(context, self.gate, self.writer, self.courier)
        self.announcer = Announcer(context)
        self.reviver = Reviver(context, self.announcer, self.courier)
        self.dispatcher: Dispatcher | None = None
        steps = {"renewer": self.keeper.renew, "guard": self.keeper.guard, "warner": self.keeper.warn}
        if context.enabled:
            steps["reviver"] = self.reviver.step
        self._loops = [self.writer.loop, self.courier.loop]
        self._loops += [Loop(name, step, context.outage) for name, step in steps.items()]
        retries.divert(context.broker)
        # Any actor may be given a chain at run time, or be called directly from another's pass.
        for actor in context.plan.actors.values():
            body.guard(actor)

    def dispatch_locally(self, lead: int = LEAD) -> Dispatcher:
        context = self.context
        dispatcher = Dispatcher(context, self.gate, self.writer, self.courier, handoff.Processor(context.broker), lead)
        self.dispatcher = self.courier.local = dispatcher
        self.reviver.holding = dispatcher.holding
        context.pace = chains.DIRECT
        self._loops.append(dispatcher.loop)
        return dispatcher

    def hand_off(self, worker: Worker) -> None:
        if obstacle := handoff.obstacle(worker):
            logger.warning(
                "Chains will run, but up to 2 s late and behind any backlog: in this Dramatiq, %s.", obstacle
            )
            return
        dispatcher = self.dispatch_locally()
        queue = handoff.HandOff(self.context, worker, dispatcher, self.courier).queue
        self.reviver.strained = lambda: queue.stuck() or dispatcher.strained()

    def start(self) -> None:
        telemetry.watchers.append(self.announcer.watched)
        for loop in self._loops:
            loop.start()

    def drain(self) -> None:
        """Start nothing more, and pass on what is waiting. Running passes keep their leases."""
        self.context.stopping = True
        if self.dispatcher is not None:
            self.dispatcher.drain()

    def stop(self) -> None:
        if not self.keeper.passes:
            return self._stop()
        # A body can outlive the worker's shutdown timeout, and needs its lease until the process ends.
        threading.Thread(target=self._stop, name="recurring-stop", daemon=True).start()
        self._flush()

    def _stop(self) -> None:
        while self.keeper.passes:
            time.sleep(0.05)
        self._flush()
        for loop in self._loops:
            loop.stop()
        for loop in self._loops:
            loop.join(0.5)
        if self.announcer.watched in telemetry.watchers:
            telemetry.watchers.remove(self.announcer.watched)

    def _flush(self) -> None:
        deadline = time.monotonic() + _FLUSH_TIMEOUT
        while (not self.writer.idle or self.courier.backlog) and time.monotonic() < deadline:
            time.sleep(0.005)
        telemetry.flush()
