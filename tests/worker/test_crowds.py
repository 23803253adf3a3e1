"""Hundreds of passes that fall due together."""

from collections import Counter
from types import SimpleNamespace

import pytest

from dramatiq_recurring import current_pass, get_recurring
from dramatiq_recurring.backends.store import BATCH
from dramatiq_recurring.rules.records import Outcome, chain_key
from dramatiq_recurring.rules.units import MILLISECOND, SECOND
from tests.world import World

TENANTS = 800


@pytest.fixture
def world(backend):
    with World(backend, handoff=True) as world:
        yield world


def boot_crowd(world, schedule, tenants=TENANTS, app=None, late="300ms", **options):
    """Gives the worker, and the times at which each tenant's passes were scheduled."""
    app, ran = app or world.app(), {str(tenant): [] for tenant in range(tenants)}

    @app.actor
    def poll(tenant):
        ran[tenant].append((current_pass().scheduled_at - world.start).total_seconds())

    worker = world.boot(app)
    app.recurring.schedule_many(poll, {tenant: {"schedule": schedule, "args": [tenant], **options} for tenant in ran})
    with world.frozen(worker):
        world.advance(late)
    return worker, ran


def count_writes(backend, monkeypatch):
    writes, commit = Counter(), backend.commit

    def counted(version, changes, run=""):
        writes.update(write.key for change in changes for write in change if write.key.startswith("chain:"))
        return commit(version, changes, run)

    monkeypatch.setattr(backend, "commit", counted)
    return writes


def unrecorded(world):
    return [status.name for status in world.control.status() if status.state == "running"]


def test_a_process_in_a_rush_records_passes_with_their_next_claims(world, monkeypatch):
    _, ran = boot_crowd(world, "every 1s")
    writes = count_writes(world.backend, monkeypatch)
    world.advance("200ms")
    postponed = unrecorded(world)
    world.advance("1s")
    assert len(postponed) >= TENANTS / 2 and not unrecorded(world)
    assert {writes[chain_key(name)] for name in postponed} == {max(writes.values()) - 1}
    assert all(times == [0, 1] for times in ran.values())
    assert all(world.outcomes(name) == [Outcome.SUCCEEDED] * 2 for name in postponed[::20])


def test_a_pause_stops_a_chain_whose_outcome_is_waiting_for_its_next_claim(quick_world):
    _, ran = boot_crowd(quick_world, "every 1s")
    quick_world.advance("200ms")
    name = unrecorded(quick_world)[0]
    quick_world.control.pause(name)
    quick_world.advance("1s")
    assert ran[name.removeprefix("poll:")] == [0]
    assert quick_world.outcomes(name) == [Outcome.SUCCEEDED] and quick_world.status(name).state == "paused"


def test_a_worker_that_stops_writes_the_outcomes_that_were_waiting(quick_world):
    worker, _ = boot_crowd(quick_world, "every 1s")
    quick_world.advance("200ms")
    postponed = unrecorded(quick_world)
    quick_world.stop(worker)
    assert postponed and all(quick_world.outcomes(name) == [Outcome.SUCCEEDED] for name in postponed)


def test_an_outcome_is_written_alone_if_no_thread_comes_free_for_its_claim(quick_world):
    app, waiting = quick_world.app(), []

    @app.actor
    def hog():
        for _ in range(2):
            waiting.append(len(unrecorded(quick_world)))
            quick_world.advance("1400ms")

    boot_crowd(quick_world, "every 1s", app=app)
    quick_world.advance("200ms")
    hog.send()
    quick_world.advance("1ms")
    assert waiting[0] >= TENANTS / 2 and waiting[1] == 0


def test_a_successor_that_comes_while_its_twin_is_being_refused_takes_its_place(quick_world, monkeypatch):
    worker, ran = boot_crowd(quick_world, "every 1s")
    engine, answered = worker.engine, worker.engine.dispatcher.answered
    quick_world.advance("200ms")
    with quick_world.frozen(worker):
        quick_world.advance("1400ms")
    engine.tick()

    def once_the_overdue_outcomes_have_landed(batch):
        while not engine.writer.due_in():
            engine.writer.step()
        answered(batch)

    monkeypatch.setattr(engine.dispatcher, "answered", once_the_overdue_outcomes_have_landed)
    engine.runner.work(0, SimpleNamespace(waiting=tuple))
    quick_world.advance("1200ms")
    assert all(times == [0, 1, 2, 3] for times in ran.values())


def test_a_fast_chain_misses_nothing_when_its_options_change(quick_world):
    worker, ran = boot_crowd(quick_world, "every 1s", 1)
    quick_world.advance("200ms")
    get_recurring(worker.broker).schedule("poll", "every 1s", key="0", args=["0"], max_retries=5)
    quick_world.advance("3s")
    assert ran["0"] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "crowd",
    [{"tenants": 200}, {"late": "100ms"}, {"schedule": "every 5s"}, {"max_retries": 0}],
    ids=["few", "hardly late", "slower", "never made up"],
)
def test_any_other_outcome_is_written_at_once(quick_world, crowd):
    _, ran = boot_crowd(quick_world, **{"schedule": "every 1s"} | crowd)
    quick_world.advance("200ms")
    assert all(ran.values()) and not unrecorded(quick_world)


def test_a_crowds_successors_reach_the_broker_a_few_at_a_time_and_all_in_time(quick_world, monkeypatch):
    worker, ran = boot_crowd(quick_world, "every 30s")
    sender, clock, batches = worker.engine.sender, quick_world.clock, []
    monkeypatch.setattr(sender, "hurry", lambda: None)
    monkeypatch.setattr(worker.engine.brokers, "send_successors", lambda batch: batches.append(len(batch)))
    quick_world.advance("1ms")
    assert all(ran.values())
    until = clock.source.instant + 10 * SECOND
    while clock.source.instant < until:
        clock.source.instant += SECOND // 10
        sender.step()
    assert sum(batches) == TENANTS and max(batches) <= TENANTS / 4


def test_a_second_thread_leaves_quick_passes_to_the_first_unless_that_hangs(quick_world):
    app, taken = quick_world.app(), []
    no_messages = SimpleNamespace(waiting=tuple)

    @app.actor
    def poll():
        if quick_world.seconds == 5 and not taken:
            for pause in (0, 10 * MILLISECOND):
                quick_world.clock.source.instant += pause
                taken.append(engine.dispatcher.take(0, no_messages))

    engine = quick_world.boot(app).engine
    app.recurring.schedule_many(poll, {str(tenant): {"schedule": "every 5s"} for tenant in range(3)})
    engine.dispatcher.queue.threads.free = 4
    quick_world.advance("6s")
    assert taken[0] is None and taken[1].actor == "poll"


def test_a_crowded_process_pauses_between_the_pages_of_a_large_import(quick_world, monkeypatch):
    monkeypatch.setattr("dramatiq_recurring.worker.reviver._MOST_IN_MEMORY", 2 * BATCH)
    worker, _ = boot_crowd(quick_world, "every 1s", 3 * BATCH + 1)
    first, second = worker.engine.reviver.step(), worker.engine.reviver.step()
    assert first == 0 < second < SECOND // 2
