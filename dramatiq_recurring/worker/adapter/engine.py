"""Puts the parts of one worker together, gives each its thread, and stops them."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ... import gauges, telemetry
from ...rules.leases import SHORTEST
from ...rules.units import SECOND
from ..chains.reviver import Reviver
from ..chains.sender import Sender
from ..context import Context
from ..fleet.announcer import Announcer
from ..loops import Alarm, Loop
from ..queue.dispatcher import Dispatcher
from ..running.deadlines import Deadlines
from ..running.lifecycle import Lifecycle
from ..running.runner import Runner
from ..waiting.serving import Watcher
from ..waiting.storing import Storer
from ..writer import Writer
from . import body, retries
from .brokers import Brokers
from .hooks import Hooks
from .processing import Processor
from .returns import Returns


class Engine:
    """All that one worker runs. Making one starts no thread, so that tests can step its parts by hand."""

    def __init__(self, context: Context) -> None:
        self.context = context
        # Divided by what may block them: nothing; renewals; other calls to the backend; everything else.
        self._loops = [Loop(name, context.clock, context.outage) for name in ("timer", "renewer", "backend", "sender")]
        timer, renewer, backend, sender = self._loops
        tick, guard, renew = timer.alarm(), timer.alarm(), renewer.alarm()
        write, revive, send, warn = backend.alarm(), backend.alarm(), sender.alarm(), sender.alarm()
        watch, store, leave = backend.alarm(), backend.alarm(), sender.alarm()

        self.brokers = Brokers(context)
        self.returns = Returns(context, self.brokers)
        self.dispatcher = Dispatcher(context, tick, lambda local: self.sender.skip(local.message))
        self.deadlines = Deadlines(context, renew, guard, warn)
        self.writer = Writer(context.store, write)
        self.sender: Sender = Sender(context, self.dispatcher, self.writer, self.brokers, send)
        self.watcher = Watcher(context, self.dispatcher, watch, self.returns.take_in)
        self.storer = Storer(context, self.watcher, self.returns.send_again, store, leave)
        self.lifecycle = Lifecycle(context, self.dispatcher, self.deadlines, self.writer, self.sender, self.watcher)
        self.announcer = Announcer(context, self.dispatcher)
        self.reviver = Reviver(context, self.announcer, self.dispatcher, self.sender)
        self.processor = Processor(context)
        self.runner = Runner(context, self.dispatcher, self.lifecycle, self.processor.run)
        self.hooks = Hooks(context, self.lifecycle, self.writer, self.returns, self.brokers)

        self._steps: list[dict[Alarm, Callable[[], int]]] = [
            {guard: self.guard, tick: self.tick},
            {renew: self.deadlines.renew},
            {write: self.writer.step, store: self.storer.store, revive: self._revive, watch: self.watcher.step},
            {warn: self.deadlines.warn, send: self.sender.step, leave: self.storer.leave},
        ]
        self._threads: list[threading.Thread] = []
        self._closing = False
        telemetry.look_for_providers()
        retries.divert(context.broker)
        # Any actor may be given a chain at run time, or be called directly from another's pass.
        for actor in context.plan.actors.values():
            body.guard(actor)

    def tick(self) -> int:
        for local, need in self.dispatcher.overflow(self.storer.obstacle):
            # In a worker that is stopping, the message's consumer gives it back to the broker instead.
            if not self.context.stopping:
                self.storer.take(local, need)
        wait, stale = self.dispatcher.tick()
        for local in stale:
            self.lifecycle.give_back(local)
        return wait

    def guard(self) -> int:
        wait, dead = self.deadlines.guard()
        for running in dead:
            self.lifecycle.abandon(running)
        return wait

    def start(self) -> None:
        self.context.started_at = self.context.clock.monotonic()
        gauges.stores.append(self.context.store)
        self.returns.start()
        self._threads = [loop.start(steps) for loop, steps in zip(self._loops, self._steps, strict=True)]

    def drain(self) -> None:
        """Start nothing more, and pass on what is waiting. Running passes keep their leases."""
        self.context.stopping = True
        self.lifecycle.drain()

    def flush(self) -> None:
        """Wait for outcomes to be written, for as long as a lease could outlast this process."""
        deadline = time.monotonic() + SHORTEST / SECOND
        while (not self.writer.idle or self.sender.backlog) and time.monotonic() < deadline:
            time.sleep(0.005)

    def stop(self) -> None:
        self.returns.stop()
        self.flush()
        telemetry.flush(self.context.broker)
        # A body can outlive the worker's shutdown timeout, and needs its lease until the process ends.
        self._closing = bool(self.deadlines.passes)
        if not self._closing:
            self._close()
            for thread in self._threads:
                thread.join(0.5)

    def _revive(self) -> int:
        if self._closing and not self.context.running:
            self._close()
            return SECOND
        return self.reviver.step()

    def _close(self) -> None:
        for loop in self._loops:
            loop.stop()
        with suppress(ValueError):
            gauges.stores.remove(self.context.store)
        self.leave()

    def leave(self) -> None:
        self.watcher.close()
        if self.context.enabled:
            self.announcer.leave()
        self.context.store.drop_presence()
