"""Background threads, each a thin wrapper round one step, and the log of the outages that they meet."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable

from ..errors import BackendError
from ..fanout.scope import close_thread_connections

logger = logging.getLogger("dramatiq_recurring")

_RETRY_AFTER = 0.25
#: Longer than the gap between a worker's announcements, so a backend that reads but won't write isn't called well.
_RECOVERED_AFTER = 8.0


class Outage:
    """Turns a stream of failures into a few lines: the first, reminders ever further apart, and the recovery."""

    def __init__(self, what: str, consequence: str) -> None:
        self._what, self._consequence = what, consequence
        self._began: float | None = None
        self._latest = self._remind_at = 0.0

    def failed(self, error: BaseException) -> None:
        self._latest = now = time.monotonic()
        if self._began is None:
            self._began = self._remind_at = now
        if now >= self._remind_at:
            self._remind_at = now + max(60, now - self._began)
            logger.warning("The %s is failing, so %s. Still trying. %s", self._what, self._consequence, error)

    def check(self) -> None:
        began = self._began
        if began is not None and time.monotonic() - self._latest > _RECOVERED_AFTER:
            self._began = None
            logger.info("The %s is working again. It failed for %.0f s.", self._what, self._latest - began)


class Loop:
    """Calls `step` again after the seconds that it returns, or sooner if woken."""

    def __init__(self, name: str, step: Callable[[], float], outage: Outage) -> None:
        self.step = step
        self._outage = outage
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=f"recurring-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self._woken.set()

    def join(self, timeout: float) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._stopped:
                return close_thread_connections()
            try:
                self._woken.wait(self.step())
            except BackendError as error:
                self._outage.failed(error)
                time.sleep(_RETRY_AFTER)
            except Exception:
                logger.exception("Unexpected failure in %s. It goes on.", self._thread.name)
                time.sleep(1)
