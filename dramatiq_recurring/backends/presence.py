"""Presence: one connection for each process, whose end tells the others that the process is dead and not just busy.

A proxy closes a connection that carries nothing, and a process that is inside a C call can't send. So whichever process
has heard nothing for a while pings all these connections through the server.
"""

import threading

from ..rules import leases
from ..rules.records import Hold
from ..rules.units import SECOND
from .base import Backend, Beacon
from .clock import Clock

#: Pings come this often. Under an idle timeout of 20 s or more, a connection outlasts a gap of `_LONGEST_GAP`.
_PING_EVERY, _LONGEST_GAP = 6 * SECOND, 18 * SECOND
#: A process may take this long to notice that its connection has been cut, or that a ping is due.
_TO_NOTICE = 2 * SECOND
#: How often a process checks that it is still seen, or asks again where presence was refused.
_CHECK_EVERY = 30 * SECOND
#: A process that may be behind a proxy puts this at the end of its `stamp`.
_INDIRECT = "~"


class Presence:
    """The presence of this process, which one thread keeps, and what that shows about the absence of others."""

    def __init__(self, backend: Backend, clock: Clock) -> None:
        self._backend, self._clock = backend, clock
        #: What this process writes in its holds: the run of the server on which others can see it, or else empty.
        self.stamp = ""
        #: Why the server gives this process no presence, and the cure.
        self.lacking = ""
        self._beacon: Beacon | None = None
        self._lock = threading.RLock()
        self._opened_on = ""
        self._check_at = self._ping_at = 0
        #: By the server's run, when this process last lost its own connection.
        self._cut_at: dict[str, int] = {}
        #: The first and the last of the pings that have come with no long gap between them.
        self._pinged_from = self._pinged_until = 0

    def keep(self, worker: str, server: str) -> None:
        """Connect, unless the connection is open and calls still go to the same `server`, and ping if nobody has."""
        self._listen()
        now = self._clock.monotonic()
        if server != self._opened_on or now >= self._check_at:
            self._check_at = now + _CHECK_EVERY
            # A server's run can get a new name while it keeps its connections, as when its statistics are reset.
            if not (self.stamp and server == self._opened_on and self._is_seen(worker)):
                self._connect(worker)
            self._opened_on = server
        if self.stamp and now >= self._ping_at:
            self._ping_at = now + _PING_EVERY
            self._backend.ping()

    def judges(self, hold: Hold) -> str:
        """The run of the server on which the holder's absence would prove it dead. Empty if it would prove nothing."""
        self._listen()
        run, renewed = hold.presence.removesuffix(_INDIRECT), leases.renewed_at(hold)
        if renewed < self._cut_at.get(run, 0):
            # Whatever cut this process's connection may have cut the holder's too.
            return ""
        # The holder heard a ping shortly before its last renewal. After a long gap since, a proxy may have cut it.
        in_time = self._pinged_from <= renewed - _PING_EVERY - _TO_NOTICE + _LONGEST_GAP
        pinged = in_time and self._clock.now() <= self._pinged_until + _LONGEST_GAP
        return run if pinged or run == hold.presence else ""

    def drop(self) -> None:
        with self._lock:
            self._withdraw()
            beacon, self._beacon = self._beacon, None
            if beacon is not None:
                beacon.close()

    def _withdraw(self) -> None:
        if self.stamp:
            self._cut_at[self.stamp.removesuffix(_INDIRECT)] = self._clock.now() + _TO_NOTICE
        self.stamp, self._check_at = "", 0

    def _connect(self, worker: str) -> None:
        self._withdraw()
        opened = self._backend.appear(worker)
        # The old connection is closed only now, so that a process which was still present is never absent in between.
        self.drop()
        if not isinstance(opened, Beacon):
            self.lacking = opened
        else:
            self._beacon, self._ping_at = opened, 0
            self.lacking = "" if self._is_seen(worker) else self._backend.unseen
        if self.lacking:
            self.drop()
        self._check_at = self._clock.monotonic() + _CHECK_EVERY

    def _is_seen(self, worker: str) -> bool:
        """Look for this process as another would, which alone proves that it is present, and set `stamp` if it is."""
        run, present = self._backend.present([worker])
        with self._lock:
            if not run or worker not in present or self._beacon is None:
                return False
            self.stamp = run if self._beacon.direct else run + _INDIRECT
        return True

    def _listen(self) -> None:
        with self._lock:
            pings = self._beacon.pings() if self._beacon else []
            if pings is None:
                self.drop()
            for at in pings or ():
                if abs(at - self._pinged_until) > _LONGEST_GAP:
                    self._pinged_from = at
                self._pinged_until, age = at, min(max(self._clock.now() - at, 0), _PING_EVERY)
                self._ping_at = self._clock.monotonic() - age + _PING_EVERY
