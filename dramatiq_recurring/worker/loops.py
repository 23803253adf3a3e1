"""Background threads, each a thin wrapper round a few steps, and the log of the outages that they meet."""

import logging
import threading
from collections.abc import Callable, Mapping

from opentelemetry.context import attach

from ..backends.clock import Clock
from ..backends.shield import UNTRACED, uninterrupted
from ..errors import BackendError
from ..fanout.scope import close_thread_connections
from ..rules.fleet import LIVE_FOR
from ..rules.units import MINUTE, SECOND

logger = logging.getLogger("dramatiq_recurring")

#: What a step returns when it has nothing to do until its alarm is set.
IDLE = 60 * MINUTE
#: Short beside any lease, and long enough not to hammer a server that is starting.
RETRY = SECOND // 4
#: Longer than one call takes to time out.
_LASTING = 5 * SECOND // 2


class Outage:
    """Turns a stream of failures into a few lines: the first, reminders ever further apart, and the recovery."""

    def __init__(self, what: str, consequence: str, clock: Clock) -> None:
        self._what, self._consequence, self._clock = what, consequence, clock
        self._began: int | None = None
        self._latest = self._remind_at = 0

    def failed(self, error: BaseException) -> None:
        self._latest = now = self._clock.monotonic()
        if self._began is None:
            self._began = self._remind_at = now
        if now >= self._remind_at:
            self._remind_at = now + max(MINUTE, now - self._began)
            logger.warning("The %s is failing, so %s. Still trying. %s", self._what, self._consequence, error)

    def within(self, duration: int) -> bool:
        return self._began is not None and self._clock.monotonic() - self._latest < duration

    def lasting(self) -> bool:
        """Whether it is failing now, and has been for more than a moment."""
        return self._began is not None and self._latest - self._began >= _LASTING and self.within(_LASTING)

    def check(self) -> None:
        # Longer than the gap between a worker's announcements, so a backend that reads but won't write isn't well.
        if (began := self._began) is not None and not self.within(LIVE_FOR // 2):
            self._began = None
            logger.info("The %s is working again. It failed for %.0f s.", self._what, (self._latest - began) / SECOND)


class Alarm:
    """When one step is next due, on the monotonic clock. Any thread may bring it forward."""

    def __init__(self, clock: Clock, woken: threading.Event) -> None:
        self._clock, self._woken, self._lock = clock, woken, threading.Lock()
        self.at = clock.monotonic()

    def set(self, after: int = 0, *, wake: bool = True) -> None:
        at = self._clock.monotonic() + after
        if at < self.at:
            with self._lock:
                self.at = min(self.at, at)
            if wake:
                self._woken.set()


class Loop:
    """A thread that sleeps until one of its steps is due. A step returns the microseconds until it next is."""

    def __init__(self, name: str, clock: Clock, outage: Outage) -> None:
        self._name, self._clock, self._outage = f"recurring-{name}", clock, outage
        self._woken = threading.Event()
        self._stopped = False

    def alarm(self) -> Alarm:
        return Alarm(self._clock, self._woken)

    def start(self, steps: Mapping[Alarm, Callable[[], int]]) -> threading.Thread:
        thread = threading.Thread(target=self._run, args=(steps,), name=self._name, daemon=True)
        thread.start()
        return thread

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def _run(self, steps: Mapping[Alarm, Callable[[], int]]) -> None:
        uninterrupted.set(True)
        attach(UNTRACED)
        monotonic = self._clock.monotonic
        while True:
            self._woken.clear()
            if self._stopped:
                return close_thread_connections()
            for alarm, step in steps.items():
                if alarm.at <= (now := monotonic()):
                    # Reset first, so that whatever sets it during the step isn't forgotten.
                    alarm.at = now + IDLE
                    alarm.set(self._call(step), wake=False)
            if (wait := min([alarm.at for alarm in steps]) - monotonic()) > 0:
                self._woken.wait(wait / SECOND)

    def _call(self, step: Callable[[], int]) -> int:
        try:
            return step()
        except BackendError as error:
            self._outage.failed(error)
            return RETRY
        except Exception:
            logger.exception("Unexpected failure in %s. It goes on.", self._name)
            return SECOND
