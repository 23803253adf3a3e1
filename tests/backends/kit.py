"""What the tests of backends share."""

from contextlib import suppress

import psycopg

from dramatiq_recurring import BackendError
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
