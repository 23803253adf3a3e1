"""Hundreds of passes that fall due together."""

import pytest

from dramatiq_recurring import current_pass, get_recurring
from dramatiq_recurring.backends.store import BATCH
from dramatiq_recurring.rules.units import SECOND

TENANTS = 800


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


def test_a_fast_chain_misses_nothing_when_its_options_change(quick_world):
    worker, ran = boot_crowd(quick_world, "every 1s", 1)
    quick_world.advance("200ms")
    get_recurring(worker.broker).schedule("poll", "every 1s", key="0", args=["0"], max_retries=5)
    quick_world.advance("3s")
    assert ran["0"] == [0, 1, 2, 3]


def test_a_process_that_is_behind_writes_every_outcome_at_once(quick_world):
    _, ran = boot_crowd(quick_world, "every 1s")
    quick_world.advance("200ms")
    assert all(ran.values()) and not [status for status in quick_world.control.status() if status.state == "running"]


def test_a_crowd_sends_some_successors_and_keeps_the_rest(quick_world, monkeypatch):
    worker, ran = boot_crowd(quick_world, "every 5s")
    send, sent = worker.engine.brokers.send_successors, []
    monkeypatch.setattr(worker.engine.brokers, "send_successors", lambda batch: sent.extend(batch) or send(batch))
    quick_world.advance("1ms")
    assert 0 < len(sent) < TENANTS / 2
    quick_world.advance("10s")
    assert all(times == [0, 5, 10] for times in ran.values())


@pytest.mark.parametrize("period", [30, 120])
def test_a_slow_crowd_rests_in_the_backend_where_any_process_may_take_it(quick_world, period):
    first, ran = boot_crowd(quick_world, f"every {period}s", 2 * BATCH)
    quick_world.advance("1ms")
    assert len(first.engine.dispatcher.queue.waiting) <= BATCH
    quick_world.advance(f"{2 * period}s")
    assert all(times == [0, period, 2 * period] for times in ran.values())
    assert not any(status.last.lateness for status in quick_world.control.status())


def test_a_process_that_is_behind_reads_nothing_more_until_the_moment_it_has_caught_up(quick_world, monkeypatch):
    worker, _ = boot_crowd(quick_world, "every 1h", 1)
    quick_world.advance("5s")
    engine, read, reads = worker.engine, quick_world.backend.read, []
    monkeypatch.setattr(engine.dispatcher, "behind", lambda: {"poll"})
    engine.reviver.step()
    monkeypatch.setattr(quick_world.backend, "read", lambda *args: reads.append(args) or read(*args))
    assert engine.reviver.step() < SECOND // 10 and not reads
    monkeypatch.setattr(engine.dispatcher, "behind", set)
    assert engine.reviver.step() > SECOND // 2 and reads
