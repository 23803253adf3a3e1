"""One process's connection to the shared backend, and what can go wrong on it."""

from dramatiq_recurring.backends import Backend
from dramatiq_recurring.backends.base import TIMEOUT
from dramatiq_recurring.errors import BackendError

from .timeline import SECOND, Host


class Link(Backend):
    """Other threads run before each call reaches the backend, and again before its reply arrives."""

    def __init__(self, world, name):
        self._world, self._timeline, self._name = world, world.timeline, name
        self._fuses, self._beacons, self._cut_ended = [], [], 0
        self.heal()

    def heal(self):
        self.cut_until = self.slow_until = 0
        #: How many of the next commits land and then raise, and how many raise and land later.
        self.lost_replies = self.stragglers = 0
        self._fuses.clear()

    def cut(self, until):
        self.cut_until = self._cut_ended = until
        self.disconnect()

    def disconnect(self):
        for beacon in self._beacons:
            beacon.close()

    def was_cut_since(self, instant):
        return self._cut_ended >= instant

    def after_steps(self, steps, fault):
        """Call `fault` once this many more requests and replies have set off."""
        self._fuses.append([steps, fault])

    def read(self, keys, partitions=(), until=0, limit=0):
        now, (_, rows, run) = self._call(lambda: self._world.backend.read(keys, partitions, until, limit))
        return now, rows, run

    def commit(self, version, changes, run=""):
        asked_at = self._timeline.now

        def land():
            made = self._world.backend.commit(version, changes, run)[1]
            for writes, landed in zip(changes, made, strict=True):
                for write in writes if landed else ():
                    self._world.model.written(self._name, asked_at, write)
            return made

        if self.stragglers:
            self.stragglers -= 1
            self._timeline.spawn(Host(), land, after=self._timeline.random.uniform(0, 15))
            self._time_out()
        reply = self._call(land)
        if self.lost_replies:
            self.lost_replies -= 1
            self._time_out()
        return reply

    def scan(self, prefix):
        return self._call(lambda: self._world.backend.scan(prefix))[1]

    def history(self, key):
        return self._call(lambda: self._world.backend.history(key))[1]

    def identity(self):
        return self._call(self._world.backend.identity)[1]

    def appear(self, worker):
        def connect():
            self._beacons.append(self._world.backend.appear(worker))
            return self._beacons[-1]

        return self._call(connect)[1]

    def present(self, workers):
        return self._call(lambda: self._world.backend.present(workers))[1]

    def close(self):
        pass

    def _call(self, operation):
        self._travel()
        reply = self._timeline.now, operation()
        self._travel()
        return reply

    def _travel(self):
        timeline = self._timeline
        for fuse in tuple(self._fuses):
            fuse[0] -= 1
            if fuse[0] < 0:
                self._fuses.remove(fuse)
                fuse[1]()
        timeline.sleep(timeline.random.uniform(0, TIMEOUT / 2 if timeline.now < self.slow_until else 0.01))
        if timeline.now < self.cut_until:
            self._time_out()

    def _time_out(self):
        self._timeline.sleep(self._timeline.random.choice([1 / SECOND, TIMEOUT]))
        raise BackendError("The link is down")
