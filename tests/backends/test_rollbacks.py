"""A backend that goes back in time repeats nothing and forgets nothing, while a worker that knew better lives."""

import shutil
from contextlib import closing

import pytest
import redis
from msgspec.structs import replace

from dramatiq_recurring import current_pass
from dramatiq_recurring.backends import backend_for_url, continuity
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.backends.clock import Clock
from dramatiq_recurring.backends.store import Apply, Store
from dramatiq_recurring.backends.writes import PAUSES
from dramatiq_recurring.operations.control import Control
from dramatiq_recurring.rules import chains, outcomes
from dramatiq_recurring.rules.chain_records import Outcome
from dramatiq_recurring.rules.outcomes import Ending
from dramatiq_recurring.rules.records import lease_key
from tests import servers
from tests.restartable import RestartableBackend
from tests.world import World

from .kit import eventually, found, warnings


class InMemory:
    def __init__(self):
        self.backend = RestartableBackend()

    def save(self):
        self._saved = self.backend.snapshot()

    def crash(self):
        self.backend.restart(self._saved)


class OnRedis:
    def __init__(self, server):
        self.server, self.backend = server, backend_for_url(server.url)

    def save(self):
        with redis.Redis.from_url(self.server.url) as client:
            client.save()

    def crash(self):
        self.server.kill()
        self.server.start()
        eventually(lambda: self.backend.read(()))


class OnPostgres(OnRedis):
    """Restores a copy of its files, taken while it ran."""

    def save(self):
        shutil.copytree(self.server.folder / "data", self.server.folder / "saved")

    def crash(self):
        self.server.stop()
        data, saved = self.server.folder / "data", self.server.folder / "saved"
        owner = data.stat()
        shutil.rmtree(data)
        saved.rename(data)
        (data / "postmaster.pid").unlink()
        for path in (data, *data.rglob("*")):
            shutil.chown(path, owner.st_uid, owner.st_gid)
        self.server.start()
        eventually(lambda: self.backend.read(()))


@pytest.fixture
def site(request):
    kind = getattr(request, "param", "memory")
    if kind == "memory":
        yield InMemory()
        return
    with servers.Redis() if kind == "redis" else servers.Postgres() as server:
        site = (OnRedis if kind == "redis" else OnPostgres)(server)
        with closing(site.backend):
            yield site


@pytest.fixture
def world(site):
    with World(site.backend, handoff=True) as world:
        yield world


def shop(world, ran, padding=""):
    app = world.app()

    @app.actor(recurring="0 1 * * *")
    def daily():
        ran.append(world.seconds)
        current_pass().save([len(ran), padding])

    app.actor(lambda: None, actor_name="other", recurring="0 9 * * *")
    app.actor(lambda: ran.append("tenant"), actor_name="sync")
    return app


def operator(world):
    """A process that has seen nothing yet, as each command is."""
    return Control(Store(world.backend, world.clock.source))


def state(world, name):
    key = f"chain:{name}"
    return operator(world).store.read([key])[key].record.chain.marks[name].state


@pytest.mark.parametrize("site", ["memory", "redis", "postgres"], indirect=True)
def test_a_crash_back_to_a_snapshot_repeats_no_pass_and_keeps_pauses_and_state(site, world, caplog):
    ran = []
    app = shop(world, ran)
    world.boot(app)
    app.recurring.schedule("sync", "0 2 * * *", key="acme")
    world.advance("30m")
    site.save()
    world.advance("1h")
    for name in ("other", "sync:acme"):
        operator(world).pause(name, "unpaid")
    world.advance("5s")
    site.crash()
    world.advance("40m")
    assert ran == [3600]
    assert [world.status(name).reason for name in ("other", "sync:acme")] == ["unpaid"] * 2
    assert state(world, "daily") == '[1,""]'
    assert world.outcomes("daily") == ["succeeded"]
    assert len(warnings(caplog, "")) == len(warnings(caplog, "went back in time")) == 1
    assert found(world) == {"rollback": True}
    world.advance("23h")
    assert ran == [3600, 90000] and found(world) == {}


def test_a_worker_that_boots_first_waits_for_one_that_knows_better(site, world):
    ran = []
    witness = world.boot(shop(world, ran))
    site.save()
    world.advance("90m")
    site.crash()
    with world.frozen(witness):
        world.boot(shop(world, ran))
        world.advance("100s")
    world.advance("10m")
    assert ran == [3600]


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_a_worker_that_is_stopping_still_puts_back_what_it_knows(site, world, end):
    ran = []
    witness = world.boot(shop(world, ran))
    site.save()
    world.advance("90m")
    witness.engine.drain()
    site.crash()
    for _ in range(3 if end == "kill" else 0):
        witness.step()
    getattr(world, end)(witness)
    world.boot(shop(world, ran))
    world.advance("10m")
    assert ran == [3600]


def test_what_an_operator_does_after_the_crash_is_kept_too(site, world):
    ran = []
    witness = world.boot(shop(world, ran))
    site.save()
    world.advance("90m")
    site.crash()
    with world.frozen(witness):
        world.advance("1s")
        operator(world).pause("daily", "just now")
        operator(world).trigger("daily")
    world.advance("1s")
    assert world.status("daily").paused == "just now" and state(world, "daily") == '[1,""]'
    world.advance("10m")
    assert len(ran) == 2 and state(world, "daily") == '[2,""]'


def test_a_resume_is_put_back_and_a_missing_run_time_chain_is_not(site, world):
    ran = []
    app = shop(world, ran)
    world.boot(app)
    app.recurring.schedule("sync", "0 9 * * *", key="old")
    operator(world).pause("sync:old")
    world.advance("5s")
    site.save()
    operator(world).resume("sync:old")
    app.recurring.schedule("sync", "every 1m", key="new")
    world.advance("2m")
    assert "tenant" in ran
    site.crash()
    world.advance("5m")
    assert [status.name for status in operator(world).status("sync")] == ["sync:old"]
    assert world.status("sync:old").state == world.status("other").state


def test_an_old_copy_does_not_replace_a_chain_that_was_removed_and_made_again(site, world):
    app = shop(world, [])
    worker = world.boot(app)
    app.recurring.schedule("sync", "every 1m", key="acme")
    world.advance("2m")
    operator(world).pause("sync:acme", "the old one")
    world.advance("5s")
    with world.frozen(worker):
        operator(world).remove("sync:acme")
        world.advance("1s")
        app.recurring.schedule("sync", "0 9 * * *", key="acme")
        before = world.status("sync:acme")
        site.save()
        site.crash()
    world.advance("1s")
    after = world.status("sync:acme")
    assert (after.state, after.schedule, after.next_at) == (before.state, before.schedule, before.next_at)
    assert found(world) == {"server_change": False}


def test_a_position_is_put_back_though_its_state_was_too_big_to_keep(site, world, monkeypatch):
    monkeypatch.setattr(continuity, "_MOST_HEAVY", 0)
    monkeypatch.setattr("dramatiq_recurring.backends.cache.MOST_BYTES", 5000)
    ran = []
    world.boot(shop(world, ran, padding="x" * 6000))
    world.advance("2h")
    site.save()
    world.advance("1d")
    site.crash()
    world.advance("1h")
    assert ran == [3600, 90000] and state(world, "daily").startswith("[1,")


@pytest.mark.parametrize("site", ["redis", "postgres"], indirect=True)
def test_another_run_of_the_server_refuses_what_was_decided_on_the_last(site):
    backend = site.backend
    run = backend.read(())[2]
    assert backend.commit("v1", [[Write("a", "", "1")]], run)[1] == [True]
    site.save()
    site.crash()
    assert backend.commit("v2", [[Write("a", "v1", "2")]], run)[1] == [False]
    _, rows, new_run = backend.read(["a"])
    assert rows == [("a", "v1", b"1")] and new_run == backend.identity().run != run


@pytest.mark.parametrize("site", ["postgres"], indirect=True)
def test_a_clean_restart_of_postgres_delays_nothing(site, world, caplog):
    ran = []
    world.boot(shop(world, ran))
    world.advance("3599s")
    site.server.restart()
    eventually(lambda: site.backend.read(()))
    world.advance("1s")
    assert ran == [3600] and found(world) == {} and not warnings(caplog, "")


@pytest.mark.parametrize("site", ["redis"], indirect=True)
@pytest.mark.parametrize("lost", [0.5, 1800])
def test_a_rollback_is_noticed_without_the_servers_run_and_with_no_reconnection(site, lost):
    with redis.Redis.from_url(site.server.url) as client:
        client.execute_command("ACL", "SETUSER", "app", "on", ">secret", "~*", "&*", "+@all", "-@dangerous")
        backend, ran = backend_for_url(site.server.url.replace("//", "//app:secret@")), []
        with closing(backend), World(backend, handoff=True) as world:
            world.boot(shop(world, ran))
            world.advance("3599500ms")
            saved = {key: client.dump(key) for key in client.scan_iter()}
            world.advance(f"{lost}s")
            assert ran == [3600] and found(world).keys() <= {"no_presence"}
            client.flushall()
            for key, value in saved.items():
                client.restore(key, 0, value)
            world.advance("10m")
            assert ran == [3600] and found(world)["rollback"]


def test_roles_with_and_without_the_servers_run_agree_that_nothing_was_lost(redis_server, connect, namespace):
    with redis.Redis.from_url(redis_server.url) as client:
        client.execute_command("ACL", "SETUSER", namespace, "on", ">secret", "~*", "&*", "+@all", "-info")
    with World(connect(redis_server.url), handoff=True) as world:
        world.boot(shop(world, []))
        world.advance("1m")
        store = Store(connect(redis_server.url.replace("//", f"//{namespace}:secret@")), world.clock.source)
        store.read(())
        assert (
            not store.emptied_at
            and store.continuity.to_record(store.server.record.server) == store.server.record.server
        )


def test_real_workers_repeat_nothing_after_redis_crashes_back_to_a_snapshot(make_fleet, redis_server):
    with servers.Redis() as server, redis.Redis.from_url(server.url) as client:
        fleet = make_fleet(redis_server.url, server.url)
        fleet.write("""
            set_up()

            @dramatiq.actor(recurring="every 1d", lease_ttl="2s")
            def daily():
                note("start", state=current_pass().state)
                wait_for("saved")
                current_pass().save("cursor")

            @dramatiq.actor(recurring="every 1d", lease_ttl="2s")
            def other(): ...
        """)
        commands = [fleet.start(), fleet.start()]
        fleet.wait_for("start")
        client.save()
        fleet.set("saved")
        fleet.wait_until(lambda: fleet.outcomes("daily") == ["succeeded"])
        Control(Store(fleet.control.store.backend, Clock())).pause("other", "unpaid")
        # A worker takes a pause out of this index once it has read it.
        fleet.wait_until(lambda: not fleet.control.store.backend.read((), [PAUSES], 10**17, 1)[1])
        server.kill()
        server.start()
        fleet.wait_until(lambda: all("went back in time" in command.log for command in commands))
        fleet.wait_until(lambda: [status.reason for status in fleet.control.status("other")] == ["unpaid"])
        fleet.wait_until(lambda: fleet.outcomes("daily") == ["succeeded"])
        fleet.control.trigger("daily")
        assert [event.state for event in fleet.wait_for("start", 2)] == [None, "cursor"]


def test_a_pass_that_was_given_up_on_a_rolled_back_copy_keeps_its_lease(site, world):
    app, store, key = world.app(), Store(world.backend, world.clock.source), "chain:long"

    @app.actor(recurring="every 1d", time_limit=float("inf"))
    def long():
        site.save()
        world.advance("10m")
        site.crash()
        store.update([Apply(key, give_up)])
        world.advance("10m")

    def give_up(record, now):
        ending = Ending(Outcome.LOST, record.hold.started, now)
        return replace(record, hold=None, chain=outcomes.settle(record.chain, record.hold, ending))

    world.boot(app)
    world.advance("1s")
    assert world.outcomes("long") == ["succeeded"]


def test_a_second_rollback_keeps_what_was_written_while_the_first_was_settling(site, world):
    def edit(store, change):
        store.update([Apply("chain:daily", lambda record, now: replace(record, chain=change(record.chain, now)))])

    worker = world.boot(shop(world, []))
    site.save()
    site.crash()
    world.advance("20s")
    with world.frozen(worker):
        site.save()
        witness, other = operator(world).store, operator(world).store
        other.read(["chain:daily"])
        edit(witness, lambda chain, now: replace(chain, marks={"daily": replace(chains.NO_STATE, state="1")}))
        site.crash()
        for _ in range(3):
            edit(other, chains.remind)
        edit(witness, chains.remind)
        assert state(world, "daily") == "1"


def test_a_long_pass_that_ends_as_the_server_returns_is_recorded_a_few_seconds_later(site, world):
    app = world.app()

    @app.actor(recurring="every 10s")
    def long():
        world.advance("30s")
        site.save()
        site.crash()

    world.boot(app)
    world.advance("1s")
    assert world.outcomes("long") == []
    world.advance("4s")
    assert world.outcomes("long") == ["succeeded"]


def test_a_resume_on_a_rolled_back_copy_leaves_a_later_override_standing(site, world):
    worker = world.boot(shop(world, []))
    operator(world).pause("other")
    world.advance("5s")
    site.save()
    operator(world).resume("other")
    operator(world).reschedule("other", "0 5 * * *")
    world.advance("40s")
    site.crash()
    with world.frozen(worker):
        world.advance("1s")
        operator(world).resume("other")
    world.advance("20s")
    assert world.status("other").schedule.startswith("0 5 ")


def test_a_stale_copy_does_not_bring_back_a_shared_lease_that_a_live_worker_saw_freed(site, world):
    def app():
        app = world.app()

        @app.actor(recurring="every 15s", singleton="ledger")
        def post():
            ran.append(world.seconds)
            if len(ran) == 2:
                bystander.read([key])

        return app

    ran, bystander, key = [], operator(world).store, lease_key("group:ledger")
    holder = world.boot(app())
    world.advance("1s")
    site.save()
    world.advance("15s")
    site.crash()
    world.advance("2s")
    world.kill(holder)
    bystander.update([Apply(key, lambda record, now: record, reread=True)])
    world.boot(app())
    world.advance("20s")
    assert len(ran) == 3


@pytest.mark.parametrize("stalls", ["before its reply", "beside another read"])
def test_a_process_that_wakes_after_a_rollback_does_not_start_the_wait_again(site, world, monkeypatch, stalls):
    def stalling(*args):
        monkeypatch.undo()
        if stalls == "before its reply":
            reply = world.backend.read(*args)
            crash()
            return reply
        crash()
        sleeper.read(())
        return world.backend.read(*args)

    def crash():
        site.crash()
        world.advance("20s")

    worker, sleeper = world.boot(shop(world, [])), operator(world).store
    site.save()
    world.advance("5m")
    sleeper.read(())
    monkeypatch.setattr(world.backend, "read", stalling)
    sleeper.read(())
    sleeper.read(())
    assert sleeper.emptied_at == worker.engine.context.store.emptied_at > 0
