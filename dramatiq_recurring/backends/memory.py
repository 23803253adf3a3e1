"""A backend inside one process, for tests and demos."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dramatiq import Broker
from dramatiq.brokers.stub import StubBroker

from .base import BATCH_BYTES, Backend, Beacon, Identity, Row, Write


class MemoryBackend(Backend):
    """Keeps everything in this process, so its leases bind no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[str, Row] = {}
        self._index: dict[str, tuple[str, int]] = {}
        self._history: defaultdict[str, dict[int, bytes]] = defaultdict(dict)
        self._beacons: dict[Beacon, str] = {}
        self._run = "1"

    def read(
        self, keys: Sequence[str], partitions: Sequence[str] = (), until: int = 0, limit: int = 0
    ) -> tuple[int, list[Row], str]:
        with self._lock:
            rows = [self._rows[key] for key in keys if key in self._rows]
            due = self._due(partitions, -1, until)
            rows += [self._rows[key] for found in due.values() for _, key in found][:limit]
            size = 0
            for count, row in enumerate(rows, 1):
                if (size := size + len(row[2])) >= BATCH_BYTES:
                    del rows[count:]
            return time.time_ns() // 1000, rows, self._run

    def commit(self, version: str, changes: Sequence[Sequence[Write]], run: str = "") -> tuple[int, list[bool]]:
        with self._lock:
            same_run = run in ("", self._run)
            return time.time_ns() // 1000, [same_run and self._change(version, writes) for writes in changes]

    def _change(self, version: str, writes: Sequence[Write]) -> bool:
        if any((self._rows[w.key][1] if w.key in self._rows else "") != w.expect for w in writes):
            return False
        for write in writes:
            self._index.pop(write.key, None)
            if not write.data:
                self._rows.pop(write.key, None)
                self._history.pop(write.key, None)
                continue
            self._rows[write.key] = (write.key, version, write.data.encode())
            if write.partition:
                self._index[write.key] = (write.partition, write.attend_at)
            if write.entry:
                self._history[write.key][write.slot] = write.entry.encode()
        return True

    def scan(self, prefix: str) -> Iterator[Row]:
        with self._lock:
            return iter([row for key, row in self._rows.items() if key.startswith(prefix)])

    def count(self, bounds: Sequence[int], partitions: Sequence[str] | None = None) -> dict[str, list[int]]:
        if partitions is None:
            partitions = sorted({partition for partition, _ in self._index.copy().values()})
        found = self._due(partitions, -1, 2**63).items()
        return {name: [sum(at <= bound for at, _ in due) for bound in bounds] for name, due in found if due}

    def indexed(
        self, partitions: Sequence[str], after: int, until: int, limit: int, every: int = 1
    ) -> list[tuple[int, str]]:
        return sorted(each for found in self._due(partitions, after, until).values() for each in found[::every])[:limit]

    def _due(self, partitions: Sequence[str], after: int, until: int) -> dict[str, list[tuple[int, str]]]:
        """Each partition's times in that range, earliest first, with their keys."""
        due: dict[str, list[tuple[int, str]]] = {partition: [] for partition in partitions}
        for key, (partition, at) in self._index.copy().items() if partitions else ():
            if after < at <= until and partition in due:
                due[partition].append((at, key))
        return {partition: sorted(found) for partition, found in due.items()}

    def names(self, prefix: str, limit: int, start: str = "") -> list[str]:
        return sorted(key for key, _, _ in self.scan(prefix) if key >= start)[:limit]

    def shares_server(self, broker: Broker) -> bool:
        return isinstance(broker, StubBroker)

    def history(self, key: str) -> list[bytes]:
        with self._lock:
            return list(self._history.get(key, {}).values())

    def identity(self) -> Identity:
        return Identity(self._run, self._run)

    def appear(self, worker: str) -> Beacon:
        with self._lock:
            self._beacons[beacon := _Beacon(self._beacons)] = worker
        return beacon

    def present(self, workers: Sequence[str]) -> tuple[str, set[str]]:
        with self._lock:
            return self._run, set(self._beacons.values()).intersection(workers)

    def close(self) -> None:
        pass


class _Beacon(Beacon):
    def __init__(self, open_ones: dict[Beacon, str]) -> None:
        self._open = open_ones

    def pings(self) -> list[int] | None:
        return [] if self in self._open else None

    def close(self) -> None:
        self._open.pop(self, None)
