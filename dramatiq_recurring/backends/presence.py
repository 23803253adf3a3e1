"""Presence: one connection for each process, whose end tells the others that the process is dead and not just busy."""

from __future__ import annotations

from .base import Backend, Beacon
from .clock import Clock

#: Microseconds before asking again where presence was refused.
_ASK_AGAIN = 30_000_000


class Presence:
    """The presence of this process. One thread keeps it."""

    def __init__(self, backend: Backend, clock: Clock) -> None:
        self._backend, self._clock = backend, clock
        #: The run of the server on which others can see this process, or empty.
        self.run = ""
        self._beacon: Beacon | None = None
        self._opened_on = ""
        self._ask_at: int | None = None

    def keep(self, worker: str, server: str) -> None:
        """Connect, unless the connection is open and calls still go to the same `server`."""
        old = self._beacon
        if server == self._opened_on:
            if old is not None and old.is_open():
                return
            if self._ask_at is not None and self._clock.monotonic() < self._ask_at:
                return
        self.run, self._ask_at = "", None
        beacon = self._backend.appear(worker)
        try:
            # Only being seen, as another process would look, proves that the connection counts.
            run, present = self._backend.present([worker]) if beacon else ("", set())
        except BaseException:
            if beacon is not None:
                beacon.close()
            raise
        # Closed only now, so that a process which was still present is never absent in between.
        self.drop()
        self._beacon, self._opened_on = beacon, server
        if run and worker in present:
            self.run = run
        else:
            self.drop()
            self._ask_at = self._clock.monotonic() + _ASK_AGAIN

    def drop(self) -> None:
        beacon, self._beacon, self.run = self._beacon, None, ""
        if beacon is not None:
            beacon.close()
