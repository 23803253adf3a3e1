"""Simulated time. Each thread is a greenlet that runs until it sleeps, so one seed gives one order of events."""

import heapq
import itertools
import random
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

SECOND = 1_000_000
START = 1_800_000_000 * SECOND


class Host:
    """What the threads of one process share. `skew` is what its monotonic clock read at the start."""

    def __init__(self, skew=0):
        self.skew = skew
        self.alive = True
        self.frozen_until = 0
        self.troubles = []


class Timeline:
    def __init__(self, seed):
        self.now = START
        self.random = random.Random(seed)
        self._order = itertools.count()
        self._sleepers = []
        self._main = getcurrent()
        self.host = Host()
        #: Ends the run. A worker would swallow it, if it were only raised on one of its threads.
        self.failure = None

    @property
    def seconds(self):
        return (self.now - START) / SECOND

    def spawn(self, host, function, after=0):
        self._wake(self.now + round(after * SECOND), host, greenlet(function, self._main))

    def sleep(self, seconds):
        self.sleeper(seconds)
        self.switch()

    def sleeper(self, seconds):
        """Have this thread woken after so long, or sooner by `rouse`. It must then `switch`."""
        return self._wake(self.now + round(max(seconds, 0) * SECOND) + 1, self.host, getcurrent())

    def switch(self):
        self._main.switch()

    def rouse(self, sleeper):
        if (thread := sleeper[3]) is not None:
            sleeper[3] = None
            self._wake(self.now, sleeper[2], thread)

    def run(self, seconds):
        end = self.now + round(seconds * SECOND)
        while self._sleepers and self._sleepers[0][0] <= end:
            sleeper = heapq.heappop(self._sleepers)
            (self.now, _, self.host, thread), sleeper[3] = sleeper, None
            if thread is None:
                continue
            if not self.host.alive:
                # Kept, because dropping a greenlet would run its `finally` blocks, which a crash doesn't.
                self._wake(float("inf"), self.host, thread)
            elif self.host.frozen_until > self.now:
                self._wake(self.host.frozen_until, self.host, thread)
            else:
                thread.switch()
                if self.failure is not None:
                    raise self.failure
        self.now = end

    def close(self):
        """Unwind every thread. One that catches that and waits again is unwound again."""
        while self._sleepers:
            _, _, self.host, thread = heapq.heappop(self._sleepers)
            if thread is not None:
                thread.throw()

    def as_time_module(self):
        """Stands in for `time`, with the skew of whichever process is running."""
        return SimpleNamespace(
            monotonic_ns=lambda: (self.now - START + self.host.skew) * 1000,
            monotonic=lambda: (self.now - START + self.host.skew) / SECOND,
            sleep=self.sleep,
        )

    def _wake(self, at, host, thread):
        sleeper = [at, next(self._order), host, thread]
        heapq.heappush(self._sleepers, sleeper)
        return sleeper
