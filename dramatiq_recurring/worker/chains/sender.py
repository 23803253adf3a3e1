"""Gets successors to a worker. One thread calls the broker, the app's hooks and exporters, any of which may hang."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from dramatiq.broker import MessageProxy

from ...backends.store import BATCH
from ...fanout.scope import close_thread_connections
from ...rules.leases import SHORTEST
from ...rules.units import MILLISECOND, SECOND
from ..context import Context
from ..loops import IDLE, Alarm
from ..queue.dispatcher import Dispatcher
from ..queue.passes import QueuedPass
from ..writer import Writer
from . import successors

#: A Redis broker's consumers poll as seldom as once a second, so work due sooner than this may not arrive in time.
NEAR = 1500 * MILLISECOND
#: Calls that share a step, and so a connection to the app's database.
_CALLS = 20
#: Crossing the broker costs more than the rest of a pass. So a process sends no more successors than this in a second,
#: which is enough to spread the load, and keeps the others.
_MOST_SENT = 100
#: This many that it keeps count as one sent, so the busier a process is the less it spends on the broker.
_KEPT_FOR_ONE = 10


class Brokers(Protocol):
    def send_successors(self, batch: Sequence[QueuedPass]) -> None: ...

    def skip(self, copy: MessageProxy) -> None: ...

    def give_up(self, retry: QueuedPass) -> None: ...


class Sender:
    def __init__(
        self, context: Context, dispatcher: Dispatcher, writer: Writer, brokers: Brokers, alarm: Alarm
    ) -> None:
        self._context, self._dispatcher, self._writer = context, dispatcher, writer
        self._brokers, self._alarm = brokers, alarm
        #: Whether a successor may stay in this process. An app's own `enqueue` must see every one.
        self.keeps = context.handoff and not context.overridden
        self._successors: deque[QueuedPass] = deque()
        #: When the successors sent so far would all have gone, at `_MOST_SENT` a second.
        self._sent_by = 0
        self._calls: deque[Callable[[], None]] = deque()
        self._sending = False
        #: When each queue last brought a successor.
        self.heard: dict[str, int] = {}

    @property
    def backlog(self) -> int:
        return len(self._successors) + len(self._calls) + self._sending

    def deliver(self, local: QueuedPass, *, revived: bool = False, shared: bool = False) -> None:
        """Keep a successor in this process, or queue it for the broker.

        `revived` means that the chain's last successor had to be sent twice. A `shared` one is on offer to others too.
        """
        if self._runs_here(local) and (shared or self._stays(local, revived)):
            self._keep(local, hold_back=shared)
        else:
            self._successors.append(local)
            self._alarm.set()

    def skip(self, copy: MessageProxy | None) -> None:
        """A successor has been dropped. If it came from the broker, the app may be waiting to hear of it."""
        if copy is not None and self._context.watched:
            self.later(partial(self._brokers.skip, copy))

    def give_up(self, retry: QueuedPass) -> None:
        self.later(partial(self._brokers.give_up, retry))

    def later(self, call: Callable[[], None]) -> None:
        self._calls.append(call)
        self._alarm.set()

    def step(self) -> int:
        self._sending = True
        batch = [self._successors.popleft() for _ in range(min(len(self._successors), BATCH))]
        try:
            if batch:
                self._brokers.send_successors(batch)
        except Exception as error:
            self._context.broker_outage.failed(error)
            for local in batch:
                self._keep(local)
            return SECOND
        finally:
            try:
                for _ in range(min(len(self._calls), _CALLS)):
                    self._calls.popleft()()
            finally:
                self._sending = False
                # The app's enqueue hooks have run on this thread.
                close_thread_connections()
        return 0 if self._successors or self._calls else IDLE

    def _runs_here(self, local: QueuedPass) -> bool:
        return self.keeps and self._context.consumes(local.policy.queue_name)

    def _stays(self, local: QueuedPass, revived: bool) -> bool:
        now = self._context.clock.now()
        if local.due - now <= NEAR:
            return True
        # The app's own delayed messages can fill the prefetch. Then every successor would wait for a reviver.
        if revived and now - self.heard.get(local.policy.queue_name, 0) > SHORTEST:
            return True
        return self._has_a_crowd()

    def _has_a_crowd(self) -> bool:
        """Whether this process has sent as many successors as it may for now. Either way, one more is counted."""
        now, gap = self._context.clock.monotonic(), SECOND // _MOST_SENT
        if crowded := self._sent_by >= now + SECOND:
            self._context.crowded_until, gap = now + SECOND, gap // _KEPT_FOR_ONE
        self._sent_by = min(max(self._sent_by, now) + gap, now + 2 * SECOND)
        return crowded

    def _keep(self, local: QueuedPass, *, hold_back: bool = False) -> None:
        if not (self._runs_here(local) and self._dispatcher.offer(local, hold_back=hold_back)):
            assert local.wakeup is not None
            # Not at once if the broker is failing, or a broker that fails fast would be asked without a pause.
            until = 0 if self._runs_here(local) else self._context.clock.now() + SECOND
            self._writer.submit(successors.give_up(local.wakeup, until))
