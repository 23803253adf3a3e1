"""What every backend promises, and then what is particular to each."""

import json
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import redis
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool
from redis.sentinel import Sentinel

from dramatiq_recurring import BackendError, DeclarationError
from dramatiq_recurring.backends import backend_for_url, postgres
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.backends.postgres import PostgresBackend
from dramatiq_recurring.backends.redis import RedisBackend
from tests import servers
from tests.fleet import wait_until
from tests.proxy import Proxy

from .kit import sql, through

SECRET = "hunter2"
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


# Every backend


def test_an_empty_backend_reads_as_empty(backend):
    assert backend.read(["a"], ["partition"], NOW, 10)[1] == []
    assert list(backend.scan("")) == backend.history("a") == backend.commit("v1", [])[1] == []


def test_a_write_lands_only_on_the_version_that_it_expects(backend):
    assert not put(backend, "v0", Write("a", "v9", "never"))
    assert put(backend, "v1", Write("a", "", "first"))
    assert not put(backend, "v2", Write("a", "", "again"))
    assert put(backend, "v3", Write("a", "v1", "second"))
    assert not put(backend, "v4", Write("a", "v1", "stale"))
    assert not put(backend, "v5", Write("a", "v1", ""))
    assert rows(backend, "a", "b") == [("a", "v3", b"second")]
    assert put(backend, "v6", Write("a", "v3", ""))
    assert not put(backend, "v7", Write("a", "v3", "risen"))
    assert rows(backend, "a") == []


def test_a_change_lands_whole_or_not_at_all_and_apart_from_its_batch(backend):
    put(backend, "v1", Write("a", "", "1", "old", 1), Write("b", "", "1"), Write("c", "", "1", "old", 2, 0, "kept"))
    refused = [
        Write("a", "v1", "2", "new", 1, 0, "no"),
        Write("c", "v1", ""),
        Write("d", "", "2"),
        Write("b", "v0", "2"),
    ]
    assert backend.commit("v2", [[Write("e", "", "2")], refused, [Write("f", "", "2")]])[1] == [True, False, True]
    assert {key: version for key, version, _ in backend.scan("")} == {
        "a": "v1",
        "b": "v1",
        "c": "v1",
        "e": "v2",
        "f": "v2",
    }
    assert (due(backend, ["old"]), due(backend, ["new"])) == (["a", "c"], [])
    assert (backend.history("a"), backend.history("c")) == ([], [b"kept"])


@pytest.mark.parametrize(
    "data", ["two\nlines\n", "'\"\\ %s $1", "é☃😀\u2028", json.dumps("\0"), "x" * 1_000_000], ids=range(5)
)
def test_data_comes_back_as_it_was_written(backend, data):
    put(backend, "v1", Write("a", "", data, entry=data))
    assert rows(backend, "a") == [("a", "v1", data.encode())]
    assert backend.history("a") == [data.encode()]


def test_racing_writers_lose_no_update_and_readers_see_no_half_change(backend):
    def increment(number):
        keys, done = ["a", "b"] if number % 2 else ["b", "a"], 0
        while done < 15:
            found = rows(backend, *keys) or [("", "", b"0")] * 2
            assert len(found) == 2 and found[0][1:] == found[1][1:]
            _, version, count = found[0]
            done += put(backend, f"v{number}-{done}", *(Write(key, version, str(int(count) + 1)) for key in keys))

    put(backend, "v0", Write("other", "", "1"))
    together(increment, 6)
    assert [data for _, _, data in rows(backend, "a", "b")] == [b"90", b"90"]


def test_one_of_many_racing_creators_wins(backend):
    put(backend, "v0", Write("other", "", "1"))
    for key in "abcde":
        made = together(lambda n, key=key: put(backend, f"v{n}", Write(key, "", "1"), Write(f"{key}{n}", "", "1")), 6)
        assert sum(made) == 1
        assert sorted(row[0] for row in backend.scan(key)) == [key, f"{key}{made.index(True)}"]


def test_ripe_keys_come_lane_by_lane_earliest_first_up_to_the_limit(backend):
    places = [("x", NOW), ("x", 9), ("x", 10), ("x", NOW + 1), ("xy", 0), ("z", 1), ("", 0)]
    put(backend, "v1", *(Write(key, "", "1", *place) for key, place in zip("abcdefg", places, strict=True)))
    assert due(backend, ["x"]) == ["b", "c", "a"]
    assert due(backend, ["x"], until=NOW - 1) == ["b", "c"]
    assert due(backend, ["z", "none", "x", "xy"]) == ["f", "b", "c", "a", "e"]
    assert due(backend, ["z", "x", "xy"], limit=3) == ["f", "b", "c"]
    assert due(backend, ["x"], limit=0) == []
    assert [row[0] for row in backend.read(["g", "missing"], ["x"], NOW, 1)[1]] == ["g", "b"]


def test_the_index_follows_each_write(backend):
    put(backend, "v1", *(Write(key, "", "1", "x", at) for at, key in enumerate("abcde")))
    moves = [Write("a", "v1", "2", "x", 9), Write("b", "v1", "2", "y", 1), Write("c", "v1", "2"), Write("d", "v1", "")]
    put(backend, "v2", *moves, Write("e", "v1", "2", "x", 4))
    assert (due(backend, ["x"], limit=2), due(backend, ["y"])) == (["e", "a"], ["b"])


def test_scan_gives_every_key_with_the_prefix_across_pages(backend):
    keys = {f"c:{n}" for n in range(postgres._PAGE + 50)} | {"c:", "c:~", "c:%25_"}
    listed = [*keys, "c", "c;", "b:1", "C:1"]
    for first in range(0, len(listed), 1000):
        put(backend, "v1", *(Write(key, "", "1") for key in listed[first : first + 1000]))
    assert {row[0] for row in backend.scan("c:")} == keys
    assert {row[0] for row in backend.scan("c:%")} == {"c:%25_"}


def test_history_keeps_one_entry_a_slot_and_goes_with_its_key(backend):
    put(backend, "v0", Write("a", "", "1"), Write("b", "", "1", entry="other"))
    for n, (slot, entry) in enumerate([(0, "first"), (1, "second"), (0, "third"), (1, "")]):
        assert put(backend, f"v{n + 1}", Write("a", f"v{n}", "1", slot=slot, entry=entry))
    assert sorted(backend.history("a")) == [b"second", b"third"]
    put(backend, "v5", Write("a", "v4", ""))
    assert (backend.history("a"), backend.history("b")) == ([], [b"other"])


def test_a_batch_may_be_bigger_than_luas_stack(backend):
    keys = [f"k{n:04}" for n in range(4500)]
    assert all(backend.commit("v1", [[Write(key, "", key, "x", n)] for n, key in enumerate(keys)])[1])
    assert rows(backend, *keys, *(key + "-" for key in keys)) == [(key, "v1", key.encode()) for key in keys]
    assert due(backend, ["x"], limit=9000) == keys
    made = backend.commit("v2", [[Write(key, "v1" if n % 50 else "v0", "")] for n, key in enumerate(keys)])[1]
    assert made == [n % 50 > 0 for n in range(4500)]
    assert due(backend, ["x"]) == keys[::50]


def test_a_closed_backend_can_be_used_again(backend):
    backend.read([])
    backend.close()
    backend.close()
    assert_works(backend)


def test_calls_give_the_time_in_microseconds(backend):
    before = time.time_ns() // 1000
    times = [backend.read([])[0], backend.commit("v1", [[Write("a", "", "1")]])[0], backend.read(["a"])[0]]
    assert before - 1 <= times[0] <= times[1] <= times[2] <= time.time_ns() // 1000 + 1


# Every server


def test_the_time_is_the_servers(backend_server, connect, monkeypatch):
    backend, before = connect(backend_server.url), int(time.time()) * 10**6
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.0)
        patch.setattr(time, "time_ns", lambda: 10**9)
        assert min(backend.read([])[0], backend.commit("v1", [])[0]) >= before


def test_namespaces_are_kept_apart(backend_server, connect, namespace):
    ours, theirs = connect(backend_server.url), connect(backend_server.url, namespace + ":é *")
    assert_works(ours)
    assert_works(theirs)
    put(theirs, "v2", Write("a", "v1", ""), Write("b", "", "1", "partition", 1))
    assert [row[0] for row in ours.scan("")] == due(ours, ["partition"]) == ["a"]
    assert ours.history("a")


def test_making_a_backend_opens_no_connection_and_starts_no_thread(backend_server, connect):
    with socket.create_server((servers.HOST, 0)) as listener:
        threads = set(threading.enumerate())
        connect(backend_server.url.replace(f":{backend_server.port}", f":{listener.getsockname()[1]}"))
        assert set(threading.enumerate()) <= threads
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def answers(backend):
    with suppress(BackendError):
        return backend.read([])


def failure(call, argument):
    with pytest.raises(BackendError) as caught:
        call(argument)
    return caught.value


def test_every_call_times_out_on_a_hung_server_and_works_when_it_is_back(backend_server, connect):
    calls = [
        lambda backend: backend.read(["a"]),
        lambda backend: put(backend, "v2", Write("b", "", "x" * 5_000_000)),
        lambda backend: list(backend.scan("")),
        lambda backend: backend.history("a"),
    ] * 2
    with Proxy(backend_server.port) as proxy:
        backends = [connect(through(proxy, backend_server)) for _ in calls]
        assert_works(backends[0])
        # The other half meet the hang while they connect.
        assert all(map(answers, backends[:4]))
        proxy.hang()
        together(lambda n: failure(calls[n], backends[n]), len(calls))
        proxy.heal()
        for backend in backends:
            wait_until(lambda backend=backend: answers(backend))
            assert rows(backend, "a") == [("a", "v1", "é".encode())]


def test_a_connection_that_was_dropped_while_idle_costs_no_call(backend_server, connect):
    with Proxy(backend_server.port) as proxy:
        backend = connect(through(proxy, backend_server))
        backend.read([])
        proxy.cut()
        proxy.heal()
        assert_works(backend)


def test_no_error_or_log_shows_the_password(backend_server, connect, caplog):
    caplog.set_level("DEBUG")
    with Proxy(backend_server.port) as down, Proxy(backend_server.port) as hung:
        down.cut()
        hung.hang()
        scheme, _, _ = backend_server.url.partition(":")
        urls = [f"{scheme}://nobody:{SECRET}@{servers.HOST}:{end.port}/0" for end in (backend_server, down, hung)]
        backends = list(map(connect, urls))
        errors = together(lambda n: failure(backends[n].read, []), len(urls))
    assert "nobody" in str(errors[0]) or "password" in str(errors[0])
    assert "refused" in str(errors[1])
    shown = [caplog.text, repr(backends), *("".join(traceback.format_exception(error)) for error in errors)]
    assert SECRET not in "".join(shown)


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
@pytest.mark.parametrize(
    "url",
    [
        "{scheme}://app:{secret}/x@127.0.0.1:1/0",
        "{scheme}://127.0.0.1:1/{secret}@127.0.0.1:1/0",
        "{scheme}://app:{secret}/0",
        "{scheme}://app:[{secret}@[127.0.0.1:1/0",
        "{scheme}://app:{secret}@127.0.0.1:port/0",
        "{scheme}://app:{secret}@127.0.0.1:1/0?no_such_option={secret}",
        "{scheme}:/app:{secret}@127.0.0.1:1/0",
        "{scheme}x://app:{secret}@127.0.0.1:1/0",
        "app:{secret}@127.0.0.1:1/{scheme}://",
    ],
)
def test_a_malformed_url_is_refused_at_once_without_showing_its_password(scheme, url):
    with pytest.raises(DeclarationError, match="Write ") as caught:
        backend_for_url(url.format(scheme=scheme, secret=SECRET))
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_sentinel_url_is_not_taken_for_a_plain_redis():
    with pytest.raises(DeclarationError, match=r"redis\+sentinel://"):
        backend_for_url("redis+sentinel://127.0.0.1:1/main")


@pytest.mark.parametrize("kind", [RedisBackend, PostgresBackend])
def test_a_client_of_the_wrong_kind_is_refused_at_once(kind):
    with pytest.raises(DeclarationError, match="not a dict"):
        kind({"password": SECRET})


# Redis


@pytest.mark.parametrize("options", [{}, {"decode_responses": True}, {"protocol": 2}, {"protocol": 3}], ids=str)
@pytest.mark.parametrize("pool", [False, True], ids=["client", "pool"])
def test_redis_takes_its_settings_from_the_users_client(redis_server, namespace, options, pool):
    with redis.Redis(servers.HOST, redis_server.port, db=3, **options) as client:
        settings = dict(client.connection_pool.connection_kwargs)
        with closing(RedisBackend(client.connection_pool if pool else client, namespace=namespace)) as backend:
            assert_works(backend)
        assert client.exists(f"{namespace}:recurring:records")
        assert client.connection_pool.connection_kwargs == settings


def test_an_app_that_exhausts_its_redis_pool_holds_up_no_call(redis_server, namespace):
    pool = redis.BlockingConnectionPool.from_url(redis_server.url, max_connections=1, timeout=1)
    with redis.Redis(connection_pool=pool, single_connection_client=True) as client:
        client.ping()
        with closing(RedisBackend(client, namespace=namespace)) as backend:
            assert_works(backend)
    pool.disconnect()


def test_a_hung_sentinel_is_passed_over_whatever_the_users_timeouts(redis_server, namespace):
    with servers.Sentinel(redis_server) as sentinel, Proxy(sentinel.port) as hung:
        hung.hang()
        addresses = [(servers.HOST, hung.port), (servers.HOST, sentinel.port)]
        client = Sentinel(addresses, socket_timeout=None, decode_responses=True).master_for(sentinel.service)
        with closing(RedisBackend(client, namespace=namespace)) as backend:
            thread = threading.Thread(target=answers, args=[backend], daemon=True)
            thread.start()
            wait_until(lambda: not thread.is_alive(), 20)
            wait_until(lambda: answers(backend))
            assert_works(backend)


@pytest.mark.parametrize("write_first", [False, True])
def test_redis_rebuilds_an_evicted_index(redis_server, connect, namespace, write_first):
    backend, keys = connect(redis_server.url), [f"k{n}" for n in range(2500)]
    put(backend, "v1", *(Write(key, "", "1", "x", n) for n, key in enumerate(keys)))
    with redis.Redis.from_url(redis_server.url) as client:
        assert client.delete(f"{namespace}:recurring:index")
    if write_first:
        put(backend, "v2", Write("k0", "v1", "2", "x", 0))
    assert due(backend, ["x"], limit=9000) == keys


def test_a_redis_that_is_out_of_memory_makes_no_part_of_a_change(connect):
    with servers.Redis() as server, redis.Redis.from_url(server.url) as client:
        backend = connect(server.url)
        assert_works(backend)
        client.config_set("maxmemory", 1)
        with pytest.raises(BackendError, match="memory"):
            put(backend, "v2", Write("a", "v1", ""), Write("b", "", "1", "partition", 1))
        assert due(backend, ["partition"]) == ["a"]


def test_a_connection_to_a_redis_that_turned_replica_is_not_kept(redis_server, connect):
    with servers.Redis(replica_of=redis_server) as replica, redis.Redis.from_url(replica.url) as client:
        backend = connect(replica.url)
        backend.read([])
        with pytest.raises(BackendError, match="read only"):
            put(backend, "v1", Write("a", "", "1"))
        wait_until(lambda: client.info()["connected_clients"] == 2, 20)  # This client, and the primary.


# Postgres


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
