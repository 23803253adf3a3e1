"""Samples worker memory, backend size, recorded successes and unrenewed leases while a run goes on."""

import json
import threading
import time
from contextlib import suppress
from urllib.parse import unquote

import psycopg
import redis

from dramatiq_recurring import BackendError, ChainNotFound, Recurring
from dramatiq_recurring.backends import backend_for_url
from tests import servers

from .evidence import Hold, Success
from .outages import SLACK
from .rig import Rig
from .workload import CHAINS, LONGEST_LEASE

#: Seconds. History keeps 20 passes a step, which is over a minute of the fastest chain.
_PERIOD = 15
_HOLDS_PERIOD = 1
_TABLES = """
    SELECT coalesce(sum(pg_total_relation_size(oid)), 0) FROM pg_class
    WHERE relkind = 'r' AND relname LIKE 'dramatiq_recurring%'
"""


class HoldWatcher(threading.Thread):
    """Actors can't note a claim that came to nothing, or one that a rollback brought back, so this looks for them."""

    def __init__(self, rig: Rig) -> None:
        super().__init__(daemon=True)
        self._rig = rig
        self._backend = backend_for_url(rig.backend.url)
        self._finished = threading.Event()
        #: When each was last seen, by its key, worker, start and last renewal.
        self._seen: dict[tuple[str, str, float, float], float] = {}

    def run(self) -> None:
        while not self._finished.wait(_HOLDS_PERIOD):
            with suppress(BackendError):
                for key, _, data in [*self._backend.scan("chain:"), *self._backend.scan("lease:group")]:
                    if hold := json.loads(data).get("hold"):
                        start = hold["started"] / 1e6
                        renewed = hold["expires"] / 1e6 - LONGEST_LEASE
                        if time.time() - renewed > SLACK:
                            self._seen[key, hold["worker"], start, renewed] = time.time()

    def finish(self) -> list[Hold]:
        self._finished.set()
        self.join()
        self._backend.close()
        holds = []
        for (key, worker, start, renewed), seen in self._seen.items():
            lease = unquote(key).removeprefix("chain:").removeprefix("lease:group:")
            holds.append(Hold(lease, self._rig.process_of(worker.split(":")[-2], start), start, renewed, seen))
        return holds


class Watcher(threading.Thread):
    def __init__(self, rig: Rig) -> None:
        super().__init__(daemon=True)
        self._rig = rig
        self._backend = backend_for_url(rig.backend.url)
        self._recurring = Recurring(self._backend)
        self._finished = threading.Event()
        self.successes: set[Success] = set()
        #: The time, the process's age and its resident bytes.
        self.memory: list[tuple[float, float, int]] = []
        #: The time and the bytes.
        self.sizes: list[tuple[float, int]] = []

    def run(self) -> None:
        while not self._finished.wait(_PERIOD):
            for worker in self._rig.workers:
                if worker.ready and (resident := worker.memory()):
                    self.memory.append((time.time(), time.time() - worker.born, resident))
            with suppress(BackendError, redis.RedisError, psycopg.Error, ValueError):  # The server may be down.
                self.sizes.append((time.time(), self._size()))
                self.read_history()

    def finish(self) -> None:
        self._finished.set()
        self.join()
        self.read_history()
        self._backend.close()

    def read_history(self) -> None:
        for name in CHAINS:
            with suppress(ChainNotFound):  # A backend that has just lost its data.
                for past in self._recurring.history(name):
                    if past.outcome == "succeeded":
                        key = name, past.actor, round(past.occurrence.timestamp() * 1e6), past.attempt
                        self.successes.add((key, past.started_at.timestamp()))

    def _size(self) -> int:
        url = self._rig.holder.url
        if isinstance(self._rig.backend, servers.Postgres):
            with psycopg.connect(url, connect_timeout=5) as connection:
                return int(connection.execute(_TABLES).fetchone()[0])
        with redis.Redis.from_url(url, socket_timeout=5) as client:
            return sum(client.memory_usage(key, samples=0) or 0 for key in client.scan_iter(count=1000))
