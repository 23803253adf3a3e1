"""What a broker needs before a worker can use it."""

import psycopg
from dramatiq_postgres.schema import generate_init_sql


def postgres_broker_url(server, database):
    """Make a database with the tables of `dramatiq-postgres`."""
    url = f"{server.url.rpartition('/')[0]}/{database}"
    for where, statement in ((server.url, f"CREATE DATABASE {database}"), (url, generate_init_sql())):
        with psycopg.connect(where, autocommit=True) as connection:
            connection.execute(statement)
    return url
