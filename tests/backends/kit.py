"""What the tests of backends share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg

from dramatiq_recurring import BackendError
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.backends.findings import findings
from dramatiq_recurring.backends.store import Store
from tests.fleet import wait_until


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def through(proxy, server):
    return server.url.replace(f":{server.port}", f":{proxy.port}")


def eventually(call):
    """Call until the backend answers, as a worker's loops do."""

    def attempt():
        with suppress(BackendError):
            return [call()]

    return wait_until(attempt, 30)[0]


def found(world):
    """What a command that has just started finds: whether each kind needs a person."""
    return {finding.kind: finding.needs_person for finding in findings(Store(world.backend, world.clock.source))}


def warnings(caplog, words):
    return [record.getMessage() for record in caplog.records if record.levelno >= 30 and words in record.getMessage()]


#: More digits than Lua prints.
NOW = 1_800_000_000_000_001


def put(backend, version, *writes):
    """Whether one change was made."""
    [made] = backend.commit(version, [writes])[1]
    return made


def rows(backend, *keys):
    return sorted(backend.read(keys)[1])


def due(backend, partitions, until=NOW, limit=100):
    return [key for key, _, _ in backend.read([], partitions, until, limit)[1]]


def together(work, count):
    barrier = threading.Barrier(count)

    def run(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def assert_works(backend):
    assert put(backend, "v1", Write("a", "", "é", "partition", 5, 0, "ü"))
    assert backend.read(["a"], ["partition"], 5, 1)[1] == [("a", "v1", "é".encode())] * 2
    assert list(backend.scan("")) == [("a", "v1", "é".encode())]
    assert backend.history("a") == ["ü".encode()]


def answers(backend):
    with suppress(BackendError):
        return backend.read([])
