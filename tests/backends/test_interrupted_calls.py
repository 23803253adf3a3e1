"""An interrupt can land anywhere in a call that a body makes, such as `save`."""

import threading
from contextlib import closing, suppress

from dramatiq.threading import raise_thread_exception

from dramatiq_recurring import BackendError, LeaseLost
from dramatiq_recurring.backends.postgres import PostgresBackend
from tests.fleet import wait_until
from tests.proxy import Proxy


def test_calls_interrupted_while_they_wait_for_a_connection_dont_use_up_the_pool(postgres_server, namespace):
    def call():
        with suppress(LeaseLost, BackendError):
            backend.read(["key"])

    def answers():
        with suppress(BackendError):
            return backend.read(["key"])

    with Proxy(postgres_server.port) as proxy:
        url = postgres_server.url.replace(f":{postgres_server.port}", f":{proxy.port}")
        with closing(PostgresBackend(url, namespace=namespace)) as backend:
            proxy.hang()
            threads = [threading.Thread(target=call) for _ in range(12)]
            for thread in threads:
                thread.start()
            pool = backend._link._pool()
            wait_until(lambda: pool.get_stats().get("requests_num") == len(threads))
            for thread in threads:
                raise_thread_exception(thread.ident, LeaseLost)
            for thread in threads:
                thread.join()
            proxy.heal()
            wait_until(answers, timeout=20)
