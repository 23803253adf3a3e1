"""One chain, which never drifts: when its passes fall due."""

from datetime import timedelta

import pytest

from dramatiq_recurring import current_pass, every
from tests.rules.kit import ticking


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
