"""A backend inside one process, for tests and demos."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .base import Backend, Row, Write


class MemoryBackend(Backend):
    """Keeps everything in this process, so its leases bind no other."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[str, Row] = {}
        self._index: dict[str, tuple[str, int]] = {}
        self._history: defaultdict[str, dict[int, bytes]] = defaultdict(dict)

    def read(
        self, keys: Sequence[str], partitions: Sequence[str] = (), until: int = 0, limit: int = 0
    ) -> tuple[int, list[Row]]:
        with self._lock:
            rows = [self._rows[key] for key in keys if key in self._rows]
            if partitions:
                order = {partition: position for position, partition in enumerate(partitions)}
                index = self._index.items()
                due = sorted(
                    (order[partition], at, key) for key, (partition, at) in index if at <= until and partition in order
                )
                rows += [self._rows[key] for _, _, key in due[:limit]]
            return time.time_ns() // 1000, rows

    def commit(self, version: str, changes: Sequence[Sequence[Write]]) -> tuple[int, list[bool]]:
        with self._lock:
            return time.time_ns() // 1000, [self._change(version, writes) for writes in changes]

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

    def history(self, key: str) -> list[bytes]:
        with self._lock:
            return list(self._history.get(key, {}).values())

    def close(self) -> None:
        pass
