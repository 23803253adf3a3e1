"""What a worker thread does when Dramatiq asks it for its next message: claim and run passes, until one is due."""

from collections.abc import Callable

from ...backends.shield import uninterrupted
from ...rules.chain_records import Outcome
from ..context import Context
from ..queue.dispatcher import Dispatcher, OrdinaryMessages
from ..queue.passes import QueuedPass
from ..queue.run_queue import LEAD, PATIENCE, Ordinary
from ..queue.threads import SLICE
from .lifecycle import Lifecycle
from .passes import RunningPass


class Runner:
    """`process` runs a pass's message through the middleware and its actor."""

    def __init__(
        self, context: Context, dispatcher: Dispatcher, lifecycle: Lifecycle, process: Callable[[RunningPass], None]
    ) -> None:
        self._context, self._dispatcher, self._lifecycle, self._process = context, dispatcher, lifecycle, process
        #: Counts its claims and passes, roughly.
        self.served = 0

    def work(self, timeout: float, ordinary: OrdinaryMessages) -> Ordinary | None:
        """Gives an ordinary message once it is its turn. Otherwise None, after a slice or `timeout` seconds."""
        monotonic, until = self._context.clock.monotonic, 0
        while (work := self._dispatcher.take(0 if until else timeout, ordinary)) is not None:
            if isinstance(work, Ordinary):
                return work
            began = monotonic()
            until, self.served = until or began + SLICE, self.served + 1
            if isinstance(work, list):
                # Never the last thing that it does, since the thread is promised to what it has claimed.
                self._claim(work)
            elif self._run(work, began) > until:
                break
        return None

    def _claim(self, batch: list[QueuedPass]) -> None:
        between_messages = uninterrupted.set(True)
        try:
            # Twice the lead, since the timer gathers passes from a little further off.
            self._lifecycle.claim(batch, 2 * LEAD, PATIENCE)
        finally:
            uninterrupted.reset(between_messages)
            self._dispatcher.answered(batch)
            if self._context.stopping:
                self._lifecycle.drain()

    def _run(self, local: QueuedPass, began: int) -> int:
        running = None
        try:
            if (running := self._lifecycle.begin(local)) is not None:
                self._process(running)
        except Exception as error:
            if running is not None:
                running.outcome, running.error = running.outcome or Outcome.FAILED, error
            raise
        finally:
            if running is not None:
                self._lifecycle.end(running)
            ended = self._context.clock.monotonic()
            self._dispatcher.ended(local, ended - began if running else None)
        return ended
