"""Real `dramatiq` commands, while the backend loses its data, hangs, refuses writes or moves."""

import re
import time
from contextlib import contextmanager, suppress
from itertools import pairwise

import psycopg
import pytest
import redis

from dramatiq_recurring import BackendError
from tests import servers
from tests.fleet import assert_no_overlap, wait_until
from tests.proxy import Proxy

CHAINS = """
    @dramatiq.actor(recurring="every 200ms", lease_ttl="2s")
    def tick():
        note("tick")

    @dramatiq.actor(recurring="every 24h", lease_ttl="2s")
    def daily():
        note("daily")
"""

LONG = """
    @dramatiq.actor(recurring="every 200ms", lease_ttl="2s")
    def long():
        note("start")
        try:
            wait_for("release")
            time.sleep(0.1)
        finally:
            note("end")
"""

#: Slow enough that its successors go through the broker.
BROKERED = """
    dramatiq.actor(lambda: note("brokered"), actor_name="brokered", recurring="every 1600ms", lease_ttl="2s")
"""

#: An ordinary actor that keeps sending itself, ten times a second at most.
PULSE = """
    @dramatiq.actor
    def pulse():
        note("pulse")
        pulse.send()
        time.sleep(0.1)

    class FirstPulse(dramatiq.Middleware):
        def after_worker_boot(self, broker, worker):
            pulse.send()

    dramatiq.get_broker().add_middleware(FirstPulse())
"""


def app(*parts):
    return "\n    set_up()\n" + "".join(parts)


def wait_for_more(fleet, event, count=1):
    fleet.wait_for(event, len(fleet.events(event)) + count)


def wait_for_pulses(fleet, seconds):
    """Until ordinary messages have been served for this long."""
    until = time.time() + seconds
    fleet.wait_until(lambda: any(event.at > until for event in fleet.events("pulse")))


def wait_for_success(fleet, name):
    def succeeded():
        with suppress(BackendError):
            return fleet.control.status(name) and "succeeded" in fleet.outcomes(name)

    fleet.wait_until(succeeded)


def assert_tokens_rise(events):
    assert all(a.token < b.token for a, b in pairwise(events))


def assert_daily_keeps_its_day(fleet):
    assert len(fleet.events("daily", attempt=1)) == 1
    [status] = fleet.wait_until(lambda: fleet.control.status("daily"))
    assert status.next_at.timestamp() == pytest.approx(fleet.events("daily")[0].occurrence + 86400, abs=0.001)


@pytest.fixture
def own_redis():
    with servers.Redis() as server, redis.Redis.from_url(server.url) as server.client:
        yield server


@pytest.fixture(scope="module", params=["redis", "postgres"])
def durable_server(request):
    with servers.Redis(persist=True) if request.param == "redis" else servers.Postgres() as server:
        yield server


@pytest.mark.parametrize("loss", ["flush", "restart"])
def test_chains_resume_when_redis_loses_its_data_during_a_pass(make_fleet, own_redis, loss):
    fleet = make_fleet(own_redis.url)
    fleet.write(app(CHAINS, LONG))
    command = fleet.start(processes=2)

    def reporters():
        return re.findall(r"PID (\d+).*lost its data", command.log)

    fleet.wait_for("start")
    fleet.wait_for("tick", 3)
    wait_for_success(fleet, "daily")
    own_redis.client.flushall() if loss == "flush" else own_redis.restart()
    fleet.wait_until(lambda: len(set(reporters())) == 2)
    # Longer than a lease, so that a second pass of either chain would have begun.
    wait_for_more(fleet, "tick", 11)
    fleet.set("release")
    wait_for_more(fleet, "start", 2)
    assert_no_overlap(fleet.events(chain="long"))
    assert_tokens_rise(fleet.events("start"))
    assert_tokens_rise(fleet.events("tick"))
    assert_daily_keeps_its_day(fleet)
    assert len(reporters()) == 2


def test_chains_heal_after_any_one_key_is_evicted(make_fleet, own_redis):
    fleet = make_fleet(own_redis.url)
    fleet.write(app(CHAINS, BROKERED))
    fleet.start(dramatiq_worker_timeout="100")
    wait_for_success(fleet, "daily")
    client, evicted = own_redis.client, set()

    def evict_another():
        # The broker's keys come and go with its messages.
        for key in set(client.keys()) - evicted:
            if client.delete(key):
                evicted.add(key)
                return True

    while evict_another():
        wait_for_more(fleet, "tick", 2)
    wait_for_more(fleet, "brokered")
    assert {b"records", b"index", b"history"} <= {key.split(b":")[2] for key in evicted if b":recurring:" in key}
    assert_tokens_rise(fleet.events("tick"))
    assert_daily_keeps_its_day(fleet)


@contextmanager
def refusing_writes(server):
    if isinstance(server, servers.Redis):
        with redis.Redis.from_url(server.url) as client:
            client.config_set("min-replicas-to-write", 1)
            try:
                yield
            finally:
                client.config_set("min-replicas-to-write", 0)
        return
    with psycopg.connect(server.url, autocommit=True) as connection:

        def switch(value):
            connection.execute(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            connection.execute("SELECT pg_reload_conf()")
            wait_until(lambda: connection.execute("SHOW transaction_read_only").fetchone() == (value,))

        switch("on")
        try:
            yield
        finally:
            switch("off")


def test_no_pass_runs_while_the_backend_is_down_hung_or_read_only(make_fleet, redis_server, durable_server):
    def assert_only_ordinary_actors_run(seconds):
        # A token is the time of its claim, and a pass claimed just before the fault may still start.
        began = (time.time() + 0.2) * 10**6
        wait_for_pulses(fleet, seconds)
        assert not [tick for tick in fleet.events("tick") if tick.token > began]

    fleet = make_fleet(redis_server.url, durable_server.url)
    fleet.write(app(CHAINS, PULSE))
    with Proxy(durable_server.port) as proxy:
        proxy.cut()
        url = durable_server.url.replace(f":{durable_server.port}", f":{proxy.port}")
        command = fleet.start(DRAMATIQ_RECURRING_BACKEND=url)
        fleet.wait_until(lambda: "backend is failing" in command.log)
        assert_only_ordinary_actors_run(0.5)
        assert not fleet.events("tick")
        proxy.heal()
        wait_for_success(fleet, "daily")

        proxy.hang()
        assert_only_ordinary_actors_run(2.5)
        proxy.heal()
        wait_for_more(fleet, "tick", 2)

        with refusing_writes(durable_server):
            assert_only_ordinary_actors_run(1.5)
        wait_for_more(fleet, "tick", 2)
        log = command.log
    complaints = [line for line in log.splitlines() if "[INFO]" not in line]
    assert "refused" in complaints[0]
    assert len(complaints) <= 6, log
    assert_tokens_rise(fleet.events("tick"))


def test_a_pass_that_ends_during_a_short_outage_is_recorded_and_not_repeated(make_fleet, redis_server, durable_server):
    fleet = make_fleet(redis_server.url, durable_server.url)
    fleet.write(app(LONG.replace("200ms", "1h").replace('"2s"', '"2m"'), PULSE))
    fleet.start()
    fleet.wait_for("start")
    durable_server.stop()
    try:
        fleet.set("release")
        fleet.wait_for("end")
        wait_for_pulses(fleet, 3)
    finally:
        durable_server.start()
    wait_for_success(fleet, "long")
    assert fleet.outcomes("long") == ["succeeded"]
    assert fleet.control.status("long")[0].state == "scheduled"
    assert len(fleet.events("start")) == 1


class ForgetfulBouncer(servers.PgBouncer):
    """Resets the session after each transaction, so whatever relies on one fails at once, and not only by chance."""

    def _prepare(self):
        super()._prepare()
        with open(self.folder / "pgbouncer.ini", "a") as settings:
            settings.write("server_reset_query_always = 1\n")


def test_everything_works_behind_pgbouncer_in_transaction_mode(make_fleet, redis_server):
    with servers.Postgres() as postgres, ForgetfulBouncer(postgres) as bouncer:
        fleet = make_fleet(redis_server.url, bouncer.url)
        fleet.write(app(CHAINS, LONG))
        fleet.set("release")
        command = fleet.start(processes=2)
        wait_for_success(fleet, "daily")
        fleet.wait_for("end", 8)
        fleet.control.trigger("daily")
        fleet.wait_until(lambda: fleet.outcomes("daily").count("succeeded") == 2)
        assert_no_overlap(fleet.events(chain="long"))
        # A busy machine may cause a timeout, but nothing may be refused.
        assert all("within" in line for line in command.log.splitlines() if "Postgres:" in line)
        assert "Traceback" not in command.log
        fleet.close()


def test_each_forked_process_has_its_own_connections_and_identity(fleet):
    fleet.write("""
        import sys
        broker, recurring = set_up()
        ran = threading.Event()

        for name in ("left", "right"):
            dramatiq.actor(ran.set, actor_name=name, queue_name=name)

        def chatter(name):
            # On a shared socket, replies would reach the wrong process.
            for n in range(1, 25):
                recurring.schedule("left", "0 0 1 1 *", key=f"{name}-{n}")
                assert len(recurring.status(f"left:{name}-")) == n

        def child(name):
            chatter(name)
            recurring.schedule(name, "every 1h", key="own")
            worker = dramatiq.Worker(broker, queues={name}, worker_timeout=100)
            worker.start()
            assert ran.wait(60)
            worker.stop()
            sys.exit()
    """)
    printed = fleet.run("""
        chatter("before")
        children = [os.fork() or child(name) for name in ("left", "right")]
        chatter("during")
        assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0]
        chatter("after")
        print(*children)
    """)
    for name, pid in zip(("left", "right"), printed.split(), strict=True):
        assert f":{pid}:" in fleet.control.history(f"{name}:own")[0].worker


def test_chains_go_on_through_a_sentinel_failover(make_fleet, own_redis):
    with servers.Redis(replica_of=own_redis) as replica, servers.Sentinel(own_redis) as sentinel:
        fleet = make_fleet(replica.url)
        fleet.write(f"""
    from dramatiq.brokers.redis import RedisBroker
    from redis.sentinel import Sentinel

    client = Sentinel([("{servers.HOST}", {sentinel.port})]).master_for("{sentinel.service}")
    set_up(RedisBroker(client=client, namespace=NAMESPACE))
    {CHAINS}{LONG}""")
        fleet.set("release")
        fleet.start(processes=2)
        wait_for_success(fleet, "daily")
        with redis.Redis.from_url(sentinel.url) as client:
            wait_until(lambda: any(r.get("master-link-status") == "ok" for r in client.sentinel_slaves("main")))
        own_redis.kill()
        killed = time.time()
        for name in ("tick", "long"):
            fleet.wait_until(lambda name=name: promoted_pass(fleet, name, killed))
        assert_no_overlap(fleet.events(chain="long"))
        assert_tokens_rise(fleet.events("tick"))
        assert_daily_keeps_its_day(fleet)


def promoted_pass(fleet, name, since):
    # Sentinel drops the replica's clients as it promotes it.
    with suppress(BackendError):
        return any(
            p.outcome == "succeeded" and p.started_at.timestamp() > since + 1 for p in fleet.control.history(name)
        )
