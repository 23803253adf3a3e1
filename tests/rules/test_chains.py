"""One chain, which never drifts or dies."""

from datetime import timedelta

import dramatiq
import pytest

from dramatiq_recurring import current_pass, every


def ticking(world, schedule, ran, **options):
    """An app with one chain, which appends the time of each pass to `ran`."""
    app = world.app()
    app.tick = app.actor(lambda: ran.append(world.seconds), actor_name="tick", recurring=schedule, **options)
    return app


class Recorder(dramatiq.Middleware):
    def __init__(self):
        self.sent = []

    def after_enqueue(self, broker, message, delay):
        self.sent.append((message, delay))


def recording(app):
    app.broker.add_middleware(recorder := Recorder())
    return recorder.sent


def test_fixed_rate_is_computed_from_the_occurrence(world):
    app, ran = world.app(), []

    @app.actor(recurring="every 5s")
    def sweep():
        ran.append(world.seconds)
        world.advance("1700ms")

    world.boot(app)
    world.advance("21s")
    assert ran == [0, 5, 10, 15, 20]


def test_fixed_delay_counts_from_the_end_of_the_pass(world):
    app, ran = world.app(), []

    @app.actor(recurring="after 5s")
    def sweep():
        ran.append(world.seconds)
        world.advance("2s")

    world.boot(app)
    world.advance("22s")
    assert ran == [0, 7, 14, 21]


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


def test_a_weekly_job_runs_weekly_through_daily_deploys(world):
    ran = []
    for _ in range(22):
        worker = world.boot(ticking(world, "every 7d", ran))
        world.advance("23h 59m")
        world.stop(worker)
        world.advance("1m")
    assert [at / 86400 for at in ran] == [0, 7, 14, 21]


@pytest.mark.parametrize(
    ("schedule", "down_for", "expected", "missed"),
    [("0 * * * *", "17s", [3616, 7200], 0), ("* * * * *", "8h 17s", [32416, 32460, 32520], 480)],
)
def test_downtime_makes_one_catch_up_pass(world, schedule, down_for, expected, missed):
    ran = []
    worker = world.boot(ticking(world, schedule, ran))
    world.advance("59m 59s")
    world.stop(worker)
    world.advance(down_for)
    del ran[:]
    world.boot(ticking(world, schedule, ran))
    world.advance("1h" if len(expected) == 2 else "2m")
    assert ran == expected
    assert world.status("tick").missed == missed


@pytest.mark.parametrize("schedule", ["every 1h", "0 * * * *"])
@pytest.mark.parametrize(
    ("catch_up", "hours", "missed"), [("once", [4, 5], 3), ("skip", [5], 4), ("all", [1, 2, 3, 4, 5], 0)]
)
def test_catch_up_chooses_the_occurrences(quick_world, schedule, catch_up, hours, missed):
    world, seen = quick_world, []

    def boot():
        app = world.app()
        app.actor(
            lambda: seen.append(current_pass().scheduled_at.hour), actor_name="a", recurring=schedule, catch_up=catch_up
        )
        return world.boot(app)

    worker = boot()
    world.advance("10m")
    world.stop(worker)
    world.advance("4h 20m")
    del seen[:]
    boot()
    world.advance("1h")
    assert seen == hours
    assert world.status("a").missed == missed


@pytest.mark.parametrize("schedule", ["every 1m", "* * * * *"])
def test_catching_up_on_all_is_bounded(quick_world, schedule):
    world, ran = quick_world, []
    world.stop(world.boot(ticking(world, schedule, ran, catch_up="all")))
    world.advance("30d 30s")
    world.boot(ticking(world, schedule, ran, catch_up="all"))
    world.advance()
    assert len(ran) == 100
    assert world.status("tick").last.occurrence == world.clock.now - timedelta(seconds=30)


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


def test_first_pass_of_an_interval_is_at_its_start(world):
    ran = []
    world.boot(ticking(world, every("1h", start=world.start + timedelta(minutes=90)), ran))
    world.advance("3h")
    assert ran == [5400, 9000]


def test_a_start_in_the_past_only_places_the_grid(quick_world):
    ran = []
    quick_world.boot(ticking(quick_world, every("1h", start="2020-01-01T00:20:00Z"), ran))
    quick_world.advance("2h")
    assert ran == [1200, 4800]


@pytest.mark.parametrize("schedule", ["every 1h", "@hourly", "after 1h"])
def test_jitter_spreads_chains_and_keeps_periods_exact(quick_world, schedule):
    world, ran = quick_world, {}
    app = world.app()
    sync = app.actor(lambda n: ran.setdefault(n, []).append(world.seconds), actor_name="sync")
    for n in range(10):
        app.recurring.declare(sync, schedule, key=n, args=[n], jitter="10m")
    world.boot(app)
    world.advance("3h 30m")
    assert len({times[0] for times in ran.values()}) == 10
    for times in ran.values():
        assert times[0] % 3600 < 600
        assert [later - times[0] for later in times[1:3]] == pytest.approx([3600, 7200])


def test_next_in_moves_one_pass_and_then_the_grid_resumes(world):
    app, ran = world.app(), []

    @app.actor(recurring="every 1m")
    def drain():
        ran.append(world.seconds)
        if len(ran) < 3:
            current_pass().next_in("5s")

    world.boot(app)
    world.advance("2m")
    assert ran == [0, 5, 10, 60, 120]


def test_a_dated_schedule_ends_and_the_next_boot_is_no_error(world, caplog):
    ran = []
    worker = world.boot(ticking(world, "2027-01-04 06,07:00", ran))
    world.advance("2d")
    world.stop(worker)
    world.boot(ticking(world, "2027-01-04 06,07:00", ran))
    world.advance("2d")
    assert ran == [6 * 3600, 7 * 3600]
    assert (world.status("tick").state, world.status("tick").problems) == ("ended", ())
    assert not caplog.records


def test_only_if_false_is_a_healthy_skip_and_raising_is_a_failure(world, caplog):
    answers, ran, called_back = [False, True, None], [], []

    def condition():
        if (answer := answers.pop(0)) is None:
            raise LookupError("no settings")
        return answer

    app = ticking(world, "every 10s", ran, only_if=condition, on_success="done")
    app.actor(lambda *_: called_back.append(world.seconds), actor_name="done")
    world.boot(app)
    world.advance("15s")
    assert not caplog.records
    world.advance("5s")
    assert ran == called_back == [10]
    assert world.outcomes("tick") == ["skipped", "succeeded", "failed"]


def test_a_year_of_daily_passes_keeps_its_grid(quick_world):
    world, occurrences = quick_world, []

    def boot():
        app = world.app()

        @app.actor(recurring="every 24h")
        def digest():
            occurrences.append(current_pass().scheduled_at)
            world.advance(timedelta(seconds=1 + len(occurrences) * 7 % 40))

        return world.boot(app)

    for day in range(365):
        worker = boot()
        # Until the successor is in its hands, and then lose it one day in three.
        world.advance(world.start + timedelta(days=day + 1, seconds=-30) - world.clock.now)
        (world.stop if day % 3 else world.kill)(worker)
    assert occurrences == [world.start + timedelta(days=day) for day in range(365)]


def test_a_healthy_chain_logs_nothing_above_debug(world, caplog):
    caplog.set_level("INFO")
    ran = []
    world.boot(ticking(world, "every 5s", ran))
    world.advance("1m")
    assert len(ran) == 13
    assert not caplog.records
