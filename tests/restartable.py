"""The memory backend, as a server that can restart and lose data."""

from copy import deepcopy

from dramatiq_recurring.backends import MemoryBackend


class RestartableBackend(MemoryBackend):
    _lineage = 1

    def snapshot(self):
        """A copy of the data, for `restart`."""
        saved = RestartableBackend()
        with self._lock:
            saved._load(self)
        return saved

    def restart(self, snapshot=None):
        """Drop every presence, as a server would. With a snapshot, go back to it, as after a crash."""
        with self._lock:
            self._run = str(int(self._run) + 1)
            self._beacons.clear()
            if snapshot is not None:
                self._lineage += 1
                self._load(snapshot)

    def identity(self):
        return super().identity()._replace(lineage=str(self._lineage))

    def _load(self, other):
        self._rows, self._index, self._history = dict(other._rows), dict(other._index), deepcopy(other._history)
