"""Gets successors to a worker. One thread makes all calls to the broker, so one that hangs delays nothing else."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from ..backends.store import BATCH
from ..fanout.scope import close_thread_connections, current_scope
from ..rules.units import MILLISECOND, SECOND
from . import turns
from .context import Context
from .loop import Loop, Outage
from .passes import ActivePass
from .turns import Parked, Turn
from .writer import Writer

#: A Redis broker's consumers poll as seldom as once a second, so work due sooner than this may not arrive in time.
NEAR = 1500 * MILLISECOND
#: How long a delay queue may deliver no successor before a revival is put down to it.
_SILENCE = 10 * SECOND
#: A worker whose passes wait this long for a thread sends on a share of its fast chains. Sending costs it time too.
_SHED_AFTER = 100 * MILLISECOND
_MOST_SHED = 1 / 8


class Local(Protocol):
    """This worker's own threads."""

    def offer(self, turn: Turn) -> None: ...


class Courier:
    def __init__(self, context: Context, writer: Writer) -> None:
        self._context = context
        self._writer = writer
        self._successors: deque[Turn] = deque()
        self._parked: deque[Parked] = deque()
        self._sending = False
        self.outage = Outage("broker", "successors stay in this process or wait in the backend")
        self.loop = Loop("courier", self.step, context.outage)
        #: Both are set by the hand-off. The second groups calls to the broker.
        self.local: Local | None = None
        self.batch: Callable[[], AbstractContextManager[object]] = nullcontext
        #: When each queue last brought a successor.
        self.heard: dict[str, int] = {}

    @property
    def backlog(self) -> int:
        return len(self._successors) + len(self._parked) + self._sending

    def deliver(self, turn: Turn, after: ActivePass | None = None) -> None:
        """`after` is the pass before, if it ran here."""
        if self.local is not None and self._stays(turn, after):
            self.local.offer(turn)
        else:
            turn.seen = None
            self._successors.append(turn)
            self.loop.wake()

    def put_back(self, parked: Parked) -> None:
        self._parked.append(parked)
        self.loop.wake()

    def _stays(self, turn: Turn, after: ActivePass | None) -> bool:
        queue, now = turn.policy.actor.queue_name, self._context.clock.now()
        if not self._context.consumes(queue):
            return False
        if turn.due - now > NEAR:
            # The app's own delayed messages can fill the prefetch. Then every successor would wait for a reviver.
            revived = after is not None and after.chain is not None and after.chain.copies > 1
            return revived and now - self.heard.get(queue, 0) > _SILENCE
        # Fast chains would otherwise stay for good with whichever process had them first, however busy it is.
        waited = after.started - after.turn.ready_at if after is not None and not turn.line else 0
        return waited < _SHED_AFTER or random.random() > min(waited / (4 * SECOND), _MOST_SHED)

    def step(self) -> float:
        self._sending = True
        try:
            self._send([self._successors.popleft() for _ in range(min(len(self._successors), BATCH))])
            while self._parked:
                self._parked[0].put_back()
                self._parked.popleft()
        except Exception as error:
            self.outage.failed(error)
            return 1
        finally:
            self._sending = False
            # The app's enqueue hooks have run on this thread.
            close_thread_connections()
        return 0 if self._successors else 60

    def _send(self, successors: list[Turn]) -> None:
        context = self._context
        try:
            with self.batch():
                for turn in successors:
                    wait = max(turn.due - context.clock.now(), 0)
                    # The hand-off watches the delay queue, where even overdue work waits behind no backlog.
                    delay = wait // MILLISECOND + 1 if wait or self.local is not None else None
                    context.broker.enqueue(turns.to_message(context, turn, wait), delay=delay)
                    if isinstance(inline := current_scope.get(), ActivePass) and inline.leave is not None:
                        # A test broker has run it inside `enqueue`, and will never acknowledge it.
                        inline.leave(inline)
        except Exception:
            for turn in successors:
                if self.local is not None and context.consumes(turn.policy.actor.queue_name):
                    self.local.offer(turn)
                elif turn.wakeup is not None:
                    self._writer.hand_back(turn.wakeup)
            raise
