"""Simulated time. Each thread is a greenlet that runs until it sleeps, so one seed gives one order of events."""

import heapq
import itertools
import random
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

SECOND = 1_000_000
START = 1_800_000_000 * SECOND


class Host:
    """What the threads of one process share. `skew` is how far its own clock is from the truth."""

    def __init__(self, skew=0):
        self.skew = skew
        self.alive = True
        self.frozen_until = 0


class Timeline:
    def __init__(self, seed):
        self.now = START
        self.random = random.Random(seed)
        self._order = itertools.count()
        self._sleepers = []
        self._main = getcurrent()
        self._host = Host()

    def spawn(self, host, function, after=0):
        self._wake(self.now + round(after * SECOND), host, greenlet(function, self._main))

    def sleep(self, seconds):
        self._wake(self.now + round(seconds * SECOND) + 1, self._host, getcurrent())
        self._main.switch()

    def run(self, seconds):
        end = self.now + round(seconds * SECOND)
        while self._sleepers and self._sleepers[0][0] <= end:
            self.now, _, self._host, thread = heapq.heappop(self._sleepers)
            if not self._host.alive:
                # Kept, because dropping a greenlet would run its `finally` blocks, which a crash doesn't.
                self._wake(float("inf"), self._host, thread)
            elif self._host.frozen_until > self.now:
                self._wake(self._host.frozen_until, self._host, thread)
            else:
                thread.switch()
        self.now = end

    def close(self):
        while self._sleepers:
            heapq.heappop(self._sleepers)[3].throw()

    def as_time_module(self):
        """Stands in for `time`, with the skew of whichever process is running."""
        return SimpleNamespace(
            monotonic_ns=lambda: (self.now - START + self._host.skew) * 1000,
            monotonic=lambda: (self.now - START + self._host.skew) / SECOND,
            sleep=self.sleep,
        )

    def _wake(self, at, host, thread):
        heapq.heappush(self._sleepers, (at, next(self._order), host, thread))
