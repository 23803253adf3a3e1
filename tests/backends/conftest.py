import pytest

from dramatiq_recurring.backends import backend_for_url

from .kit import sql


@pytest.fixture
def connect(namespace):
    """Gives `backend_for_url`, and closes what it made."""
    made = []

    def connect(url, namespace=namespace):
        made.append(backend_for_url(url, namespace))
        return made[-1]

    yield connect
    for backend in made:
        backend.close()


@pytest.fixture
def database(postgres_server, namespace):
    """The URL of a database with nothing in it."""
    sql(postgres_server.url, f"CREATE DATABASE {namespace}")
    return f"{postgres_server.url.rpartition('/')[0]}/{namespace}"
