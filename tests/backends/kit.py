"""What the tests of backends share."""

from contextlib import suppress

import psycopg

from dramatiq_recurring import BackendError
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
