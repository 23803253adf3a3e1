"""One chain, which never forks or dies, whatever becomes of its successors."""

from datetime import timedelta

import dramatiq
import pytest

from tests.rules.kit import ticking


class Recorder(dramatiq.Middleware):
    def __init__(self):
        self.sent = []

    def after_enqueue(self, broker, message, delay):
        self.sent.append((message, delay))


def recording(app):
    app.broker.add_middleware(recorder := Recorder())
    return recorder.sent


def test_completion_enqueues_the_successor_with_a_delay(world):
    app = ticking(world, "every 30s", [])
    sent = recording(app)
    world.boot(app)
    world.advance("1s")
    message, delay = sent[-1]
    assert (message.actor_name, message.queue_name) == ("tick", "default.DQ")
    assert 30_000 <= delay <= 30_001


def test_no_message_waits_longer_than_the_horizon(world):
    ran = []
    app = ticking(world, "every 2w", ran)
    sent = recording(app)
    world.boot(app)
    world.advance("29d")
    assert [timedelta(seconds=at).days for at in ran] == [0, 14, 28]
    assert 0 < max(delay or 0 for _, delay in sent) <= 60_001


@pytest.mark.parametrize("later", [None, "1h"])
def test_a_duplicate_successor_makes_one_pass_and_one_successor(world, later):
    ran = []
    app = ticking(world, "every 50s", ran)
    sent = recording(app)
    world.boot(app)
    world.advance("1s")
    successor = sent[-1][0].copy(queue_name="default")
    world.advance(later)
    before = len(ran)
    for _ in range(3):
        app.broker.enqueue(successor)
    world.advance("100s")
    del sent[:]
    world.advance("100s")
    assert ran == [50 * n for n in range(before + 4)]
    assert len(sent) == 2


def test_a_failing_enqueue_leaves_the_chain_on_its_grid(world, monkeypatch):
    ran = []
    app = ticking(world, "every 10s", ran)
    world.boot(app)
    world.advance("5s")
    with monkeypatch.context() as patch:
        patch.setattr(app.broker, "enqueue", _refuse_once(app.broker.enqueue))
        world.advance("10s")
    world.advance("16s")
    assert ran == [0, 10, 20, 30]


def _refuse_once(enqueue):
    refusals = [ConnectionError("the broker is down")]

    def refusing(message, *, delay=None):
        if refusals:
            raise refusals.pop()
        return enqueue(message, delay=delay)

    return refusing


def test_a_successor_that_dies_with_its_worker_is_revived_within_seconds(world):
    ran = []
    first = world.boot(ticking(world, "every 20s", ran))
    world.advance("5s")
    world.kill(first)
    world.boot(ticking(world, "every 20s", ran))
    world.advance("60s")
    assert 20 < ran[1] <= 24
    assert ran[2:] == [40, 60]


def test_an_early_message_does_not_run_early(world):
    ran = []
    app = ticking(world, "every 30s", ran)
    sent = recording(app)
    worker = world.boot(app)
    world.advance("1s")
    successor = sent[-1][0].copy(queue_name="default")
    for wait in ("20s", "8987ms"):
        world.advance(wait)
        worker.process(successor)
    world.advance("31s")
    assert ran == [0, 30, 60]


def test_workers_that_boot_together_make_one_chain(world):
    ran = []
    for _ in range(10):
        world.boot(ticking(world, "every 1m", ran))
    world.advance("30s")
    due = world.status("tick").next_at
    world.boot(ticking(world, "every 1m", ran))
    assert world.status("tick").next_at == due
    world.advance("100s")
    assert ran == [0, 60, 120]


def test_a_crowd_that_falls_due_while_it_is_being_claimed_early_runs_once(quick_world, monkeypatch):
    ran, app, source = [], quick_world.app(), quick_world.clock.source
    for number in range(50):
        app.actor(lambda number=number: ran.append(number), actor_name=f"job{number}", recurring="0 1 * * *")
    quick_world.boot(app)
    quick_world.advance("59m 59s")
    readings = iter(range(20_000))

    def creep():
        assert next(readings, None) is not None, "The worker is spinning."
        source.instant += 1000
        return source.instant

    monkeypatch.setattr(source, "now", creep)
    quick_world.advance("1m")
    assert sorted(ran) == list(range(50))


def test_busy_threads_get_a_handful_of_copies_and_then_one_pass(world):
    ran = []
    app = ticking(world, "every 5s", ran)
    sent = recording(app)
    worker = world.boot(app)

    @app.actor
    def hog():
        for _ in range(600):
            world.advance("1s")
            worker.engine.reviver.step()
            worker.engine.sender.step()

    world.advance("1s")
    del sent[:]
    hog.send()
    world.advance("1s")
    world.advance("2s")
    assert ran == [0, 601]
    assert len(sent) <= 8


def test_a_manual_send_runs_once_under_the_lease_and_leaves_the_schedule(world):
    log = []

    def boot():
        app = world.app()

        @app.actor(recurring="every 1m")
        def report(manual=False):
            log.append(("start", manual))
            if len(log) == 1:
                report.send(manual=True)
            world.advance("10s")
            log.append(("end", manual))

        world.boot(app)
        return report

    boot()
    report = boot()
    world.advance("30s")
    report.send(manual=True)
    world.advance("20s")
    assert log == [("start", False), ("end", False), *[("start", True), ("end", True)] * 2]
    assert world.status("report").next_at == world.start + timedelta(minutes=1)
    assert world.status("report").last_success_at == world.start
