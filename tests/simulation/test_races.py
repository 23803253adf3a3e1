"""Coincidences that random faults seldom reach, each set up on purpose and judged by the same model."""

import json

import pytest

from dramatiq_recurring.worker.chains.reviver import Reviver

from . import apps
from .timeline import SECOND
from .world import World

seeds = pytest.mark.parametrize("seed", range(3))


@seeds
def test_a_claim_that_lands_after_its_key_was_used_and_deleted_starts_nothing_with_its_old_token(seed):
    with World(seed, apps.LIMITS) as world:
        world.run(1)
        slow, other = world.workers[:2]
        slow.link.before_commit(lambda write: "%7B1" in write.key, lambda: slow.freeze(20))
        world.send("sync", shop=1, worker=slow)
        world.run(1)
        world.send("sync", shop=1, worker=other)
        world.run(25)
        assert not world.unfinished


@seeds
def test_a_worker_that_boots_as_an_outage_ends_leaves_time_to_record_what_ended(seed):
    with World(seed, apps.alone(3), size=1) as world:
        world.shortest, world.saving = 0.9, 0
        world.await_pass("job")
        world.restart_backend(130)
        world.run(130)
        world.workers.append(world.boot())
        world.run(10)
        assert world.model.bodies[0].recorded


def test_a_new_schedule_between_an_early_claim_and_its_time_repeats_nothing():
    # The operator's write must be decided in the 30 ms between them.
    for lead in range(30, 90, 3):
        with World(lead, apps.alone(0.1, "*/10 * * * * *"), size=1) as world:
            world.run(10 - lead / 1000)
            world.operator.override("job", 5)
            world.run(6)
            assert len(world.model.bodies) == 2


def beside_the_new_name(seed):
    """One worker of the release that has the old name, and one of the release that renames it."""
    world = World(seed, apps.EDITS, size=1)
    world.shortest, world.saving = 0.9, 1
    world.release = world.app.releases[1]
    return world


@seeds
def test_an_old_worker_that_wakes_after_a_rename_does_not_start_the_old_name_afresh(seed):
    with beside_the_new_name(seed) as world:
        world.run(5)
        world.workers.append(world.boot())
        world.workers[0].freeze(30)
        world.run(50)
        world.restart_backend(1, new_lineage=True)
        world.run(30)
        assert world.await_pass("report", patience=11)
        # The deploy is undone.
        world.workers[1].crash()
        world.run(20)
        assert world.await_pass("report", patience=11).host is world.workers[0]


@seeds
def test_a_rename_after_an_outage_leaves_time_to_record_what_ended(seed):
    with beside_the_new_name(seed) as world:
        world.saving = 0
        world.run(5)
        world.workers += [world.boot() for _ in range(3)]
        body = world.await_pass("report")
        world.isolate_backend(20)
        world.run(50)
        assert body.recorded


@seeds
def test_a_worker_that_booted_during_an_outage_does_not_take_an_emptied_backend_for_a_new_one(seed):
    with World(seed, apps.alone(1, "every 24h", lease=120), size=1) as world:
        world.run(5)
        world.restart_backend(10, roll_back=True)
        world.workers += [world.boot() for _ in range(4)]
        world.run(140)
        assert len(world.model.bodies) == 1


def test_an_old_worker_does_not_put_back_a_name_that_was_changed_while_it_was_away():
    for seed in range(8):
        with beside_the_new_name(seed) as world:
            world.run(5)
            world.workers.append(world.boot())
            world.await_pass("report", patience=11)
            world.run(4.5 * (seed % 2))
            world.workers[0].link.cut(45)
            world.run(40)
            world.restart_backend(5, new_lineage=True)
            world.run(30)
            assert world.await_pass("report", patience=11)


@seeds
def test_withdrawing_a_claim_from_before_a_rollback_takes_no_lease_from_its_holder(seed):
    release = apps.Release({"sync": apps.Job(15, singleton="shop:{shop}")}, {})
    with World(seed, apps.App([release]), size=2) as world:
        world.shortest = 0.9
        world.run(1)
        holder, other = world.workers
        # One claim is decided on a free lease, and is still on its way when another has taken that.
        other.link.before_commit(lambda write: "%7B1" in write.key, lambda: other.freeze(1))
        world.send("sync", shop=1, worker=other)
        world.run(0.3)
        world.send("sync", shop=1, worker=holder)
        world.run(0.3)
        world.restart_backend(1, roll_back=True)
        holder.freeze(5)
        world.run(20)
        assert world.model.bodies[0].host is holder
        assert not world.model.bodies[0].interrupted


@seeds
def test_a_replaced_holder_records_no_success_on_a_rolled_back_copy(seed):
    with World(seed, apps.alone(6, "every 10s"), size=2) as world:
        world.shortest, world.saving = 0.9, 0
        world.run(5)
        while not (first := world.await_pass("job")) or world.timeline.now > first.claim.at + 500_000:
            world.run(0.2)
        world.take_snapshot()
        first.host.link.cut(14)
        world.run(13.5)
        second = world.model.bodies[-1]
        assert first.succeeded and second.slot == first.slot and second.working
        world.restart_backend(1, roll_back=True)
        second.host.freeze(3.4)
        world.run(8)
        entries = [json.loads(entry) for entry in world.backend.history("chain:job")]
        successes = [e["worker"] for e in entries if (e["occurrence"], e["outcome"]) == (first.occurrence, "succeeded")]
        assert successes == [second.host.name]


@seeds
def test_a_worker_that_is_stopping_records_a_success_as_soon_as_a_new_server_answers(seed):
    with World(seed, apps.alone(3), size=1) as world:
        world.shortest, world.saving = 0.9, 0
        body = world.await_pass("job")
        world.restart_backend(20, new_lineage=True)
        world.run(13)
        world.replace(0, crash=False)
        world.run(15)
        assert body.recorded


def test_a_line_fills_every_slot_of_its_limit_at_once():
    with World(1, apps.LIMITS, 1) as world:
        world.shortest, world.blocking = 1, 0
        world.run(5)
        for _ in range(6):
            world.send("call")
        world.run(0.5)
        world.workers[0].shut_down()
        world.run(10)
        world.replace(0, crash=True)
        world.recover()
        first, second = [body.started for body in world.model.bodies if body.step == "call"][2:4]
        assert second - first < SECOND // 2


@seeds
@pytest.mark.parametrize("seconds", [1.5, 8], ids=["ends before a renewal", "is renewed"])
@pytest.mark.parametrize("away", [3, 20], ids=["put back meanwhile", "put back afterwards"])
def test_a_rollback_that_erases_a_running_message_from_its_line_leaves_it_alone(seed, seconds, away):
    release = apps.Release({"job": apps.Job(seconds)}, {"job": apps.Chain("every 24h", lease=120)})
    with World(seed, apps.App([release]), size=2) as world:
        world.shortest, world.blocking, world.saving = 1, 0, 0
        storer, runner = world.workers
        world.run(12)
        world.take_snapshot()
        world.send("job", worker=runner)
        world.run(0.2)
        world.send("job", worker=storer)
        world.run(seconds - 0.3)
        storer.freeze(away)
        world.run(0.3)
        body = world.model.bodies[-1]
        assert body.host is runner and body.slots[-1].startswith("waiting:")
        world.restart_backend(0.5, roll_back=True)
        world.run(10)
        assert body.recorded and not body.interrupted


@seeds
def test_a_trigger_is_put_back_onto_a_copy_that_has_come_further(seed):
    with World(seed, apps.alone(0.1, "every 4s"), size=1) as world:
        world.run(1)
        world.take_snapshot()
        world.run(9)
        # Only a frozen worker knows how far the chain has come, so the trigger is written on an older copy.
        world.workers[0].freeze(8)
        world.restart_backend(0.5, roll_back=True)
        world.workers.append(witness := world.boot())
        world.run(4)
        world.operator.trigger("job")
        world.run(2)
        world.restart_backend(2, roll_back=True)
        witness.freeze(3)
        world.run(30)
        assert [body.cause for body in world.model.bodies].count("trigger") == 1


@seeds
def test_a_worker_puts_back_a_chain_that_it_saw_before_it_had_announced_itself(seed, monkeypatch):
    with World(seed, apps.alone(0.1, "every 24h", lease=120), size=1) as world:
        world.saving = 1
        world.run(2)
        with monkeypatch.context() as patch:
            # Its reviver is still resting after an outage, and its threads are not.
            patch.setattr(Reviver, "step", lambda reviver: SECOND)
            world.replace(0, crash=True)
            world.run(0.1)
            world.send("job")
            world.run(0.5)
            world.restart_backend(0.5, roll_back=True)
            world.run(3)
        world.run(130)
        assert [body.cause for body in world.model.bodies].count("schedule") == 1


@seeds
@pytest.mark.parametrize("then", ["push", "pull"], ids=["the line it moved to", "the line it left"])
@pytest.mark.parametrize("stored", [False, True], ids=["before it was stored", "before it was moved"])
def test_a_rollback_under_a_message_that_has_changed_lines_leaves_both_lines_right(seed, stored, then):
    api, shop = {"concurrency": 1, "concurrency_key": "api"}, {"singleton": "shop:{shop}"}
    jobs = {"push": apps.Job(50, **shop, **api), "pull": apps.Job(6, **api), "sync": apps.Job(2, **shop)}
    with World(seed, apps.App([apps.Release(jobs, {})])) as world:
        world.shortest, world.blocking, world.saving = 1, 0, 0
        world.run(12)
        world.take_snapshot()
        world.send("pull")
        world.run(0.2)
        world.send("push")
        world.run(1)
        if stored:
            world.take_snapshot()
        world.send("sync")
        world.run(6)
        [(line, *_)] = world.backend.scan("line:")
        assert world.model.bodies[-1].step == "push" and "shop" in line
        world.restart_backend(0.5, roll_back=True)
        world.run(6 if then == "push" else 120)
        world.send(then)
        world.recover()
        world.run(120)
        assert not world.unfinished and not [*world.backend.scan("line:"), *world.backend.scan("waiting:")]


@seeds
def test_a_dead_workers_message_goes_before_another_actors_however_long_it_had_run(seed):
    jobs = {"export": apps.Job(60, "ledger"), "refund": apps.Job(3, "ledger")}
    with World(seed, apps.App([apps.Release(jobs, {})])) as world:
        world.shortest, world.blocking, world.saving = 1, 0, 0
        world.run(12)
        for actor in ("refund", "export", "refund"):
            world.send(actor)
            world.run(0.5)
        world.run(45)
        world.replace(world.workers.index(world.model.bodies[-1].host), crash=True)
        world.run(200)
        assert [body.step for body in world.model.bodies] == ["refund", "export", "export", "refund"]
