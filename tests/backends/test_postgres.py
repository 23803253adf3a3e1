"""What is particular to Postgres."""

from contextlib import closing, suppress

import pytest
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from dramatiq_recurring import BackendError
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.backends.postgres import PostgresBackend
from tests.fleet import wait_until

from .kit import NOW, answers, assert_works, put, rows, sql, together


def test_postgres_uses_the_users_pool_and_leaves_it_as_it_was(postgres_server, namespace):
    options = {"row_factory": dict_row, "options": "-c default_transaction_isolation=serializable"}
    with ConnectionPool(postgres_server.url, min_size=1, kwargs=options, open=True) as pool:
        pool.wait()
        with closing(PostgresBackend(pool, namespace=namespace)) as backend:
            assert_works(backend)
        with pool.connection() as connection:
            assert not connection.autocommit
            assert connection.execute("SHOW enable_seqscan").fetchone() == {"enable_seqscan": "on"}
    with pytest.raises(BackendError, match="closed"):
        backend.read([])


def test_a_sqlalchemy_url_is_read_as_meant(postgres_server, connect):
    assert_works(connect(postgres_server.url.replace("postgresql:", "postgresql+psycopg:")))


def test_reading_postgres_creates_nothing(database, connect):
    backend = connect(database)
    assert backend.read(["a"], ["x"], NOW, 1)[1] == list(backend.scan("")) == backend.history("a") == []
    assert sql(database, "SELECT relname FROM pg_class WHERE relname LIKE 'dramatiq%'") == []
    assert sql(database, "SELECT proname FROM pg_proc WHERE proname LIKE 'dramatiq%'") == []


def test_simultaneous_boots_create_the_tables(database, connect):
    backends = [connect(database) for _ in range(8)]
    assert all(map(answers, backends))
    assert all(together(lambda n: put(backends[n], "v1", Write(f"k{n}", "", "1")), 8))
    assert len(list(backends[0].scan(""))) == 8


def test_a_role_that_may_not_create_tables_is_told_what_to_do(database, connect, namespace):
    sql(database, f"CREATE ROLE {namespace} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    backend = connect(database.replace("postgres@", f"{namespace}@"))
    with pytest.raises(BackendError, match=r"permission denied.*creating the tables.*schema"):
        assert_works(backend)
    sql(database, PostgresBackend.schema())
    with pytest.raises(BackendError, match="permission denied for table dramatiq_recurring_"):
        backend.read(["a"])
    tables = "dramatiq_recurring_records, dramatiq_recurring_history"
    sql(database, f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {namespace}")
    assert_works(backend)


def test_dropped_tables_are_created_again(database, connect):
    backend = connect(database)
    assert_works(backend)
    sql(database, "DROP TABLE dramatiq_recurring_records, dramatiq_recurring_history")
    assert rows(backend, "a") == []
    assert_works(backend)


def test_a_connection_to_a_server_that_turned_read_only_is_not_kept(database, connect, postgres_server, namespace):
    """After a failover the same address leads to the new primary, but only for new connections."""
    sql(postgres_server.url, f"ALTER DATABASE {namespace} SET default_transaction_read_only = on")
    backend = connect(database)
    backend.read([])
    sql(postgres_server.url, f"ALTER DATABASE {namespace} RESET default_transaction_read_only")

    def writes():
        with suppress(BackendError):
            return put(backend, "v1", Write("a", "", "1"))

    wait_until(writes, 20)
