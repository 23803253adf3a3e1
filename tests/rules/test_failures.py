"""A failure never ends, forks or dead-letters a chain."""

import dramatiq
import pytest
from dramatiq.middleware import Retries, TimeLimit

from dramatiq_recurring import current_pass


def failing(world, schedule, *, error=RuntimeError("boom"), app=None, **options):  # noqa: B008
    """Gives the time and attempt of each pass of an actor that always raises."""
    app, ran = app or world.app(), []

    @app.actor(recurring=schedule, **options)
    def job():
        ran.append((world.seconds, current_pass().attempt))
        raise error

    world.boot(app)
    return ran


def dead_letters(world):
    return [message for messages in world.dead_letters.values() for message in messages]


def test_a_failing_sweep_has_one_pass_a_period(world):
    ran = failing(world, "every 5s")
    world.advance("2m")
    assert ran == [(5 * n, 1) for n in range(25)]
    assert not dead_letters(world)
    assert world.status("job").last.error == "RuntimeError: boom"


def test_a_failing_daily_job_retries_until_its_next_day(world):
    ran = failing(world, "every 24h")
    world.advance("24h")
    *first_day, second_day = ran
    assert [attempt for _, attempt in first_day] == list(range(1, len(first_day) + 1))
    assert 12 <= len(first_day) <= 13
    assert 15 <= first_day[1][0] <= 30
    assert second_day == (86400, 1)
    assert not dead_letters(world)


@pytest.mark.parametrize("place", ["before", "after"])
def test_retries_stay_in_the_chain_wherever_the_middleware_is(world, place):
    app = world.app()
    app.broker.middleware.remove(app.recurring)
    app.broker.add_middleware(app.recurring, **{place: Retries})
    ran = failing(world, "every 1h", app=app, max_retries=2, min_backoff=1000)
    world.advance("90m")
    assert [attempt for _, attempt in ran] == [1, 2, 3, 1, 2, 3]
    assert not dead_letters(world)


def test_on_retry_exhausted_fires_once_for_the_occurrence(world):
    app, told = world.app(), []
    app.actor(lambda message, info: told.append((message["actor_name"], info)), actor_name="give_up")
    failing(world, "every 1h", app=app, max_retries=1, on_retry_exhausted="give_up")
    world.advance("30m")
    assert told == [("job", {"retries": 1, "max_retries": 1})]


@pytest.mark.parametrize(
    "options", [{"throws": RuntimeError}, {"retry_when": lambda retries, error: False}, {"max_retries": 0}]
)
def test_an_actor_that_asks_for_no_retry_gets_none(world, options):
    ran = failing(world, "every 1h", **options)
    world.advance("1h")
    assert ran == [(0, 1), (3600, 1)]
    assert not dead_letters(world)


def test_retry_with_a_delay_is_honoured(world):
    ran = failing(world, "every 1m", error=dramatiq.Retry(delay=25_000))
    world.advance("1m")
    assert ran == [(0, 1), (25, 2), (50, 3), (60, 1)]


@pytest.mark.parametrize(
    ("app_options", "attempts"),
    [({"max_retries": 1}, 2), ({"middleware": [Retries(max_retries=3)]}, 4), ({"middleware": []}, 1)],
)
def test_the_fleets_retry_policy_applies(quick_world, app_options, attempts):
    ran = failing(quick_world, "every 24h", app=quick_world.app(**app_options))
    quick_world.advance("23h")
    assert len(ran) == attempts


def test_a_retry_overtaken_during_downtime_is_dropped(quick_world):
    world = quick_world
    failing(world, "every 1h")
    world.advance("1s")
    world.stop(world.clock.workers[0])
    world.advance("150m")
    ran = failing(world, "every 1h", max_retries=0)
    world.advance("10m")
    assert ran == [(9001, 1)]
    assert world.status("job").last.occurrence.hour == 2


def dying(world, schedule, **options):
    """Each pass kills its worker, and a new one boots."""
    ran = []

    def boot():
        app = world.app()

        @app.actor(recurring=schedule, **options)
        def job():
            ran.append((world.seconds, current_pass().attempt))
            world.kill(worker)
            boot()

        worker = world.boot(app)

    boot()
    return ran


def test_a_lost_pass_is_made_up_three_times_at_most(world):
    ran = dying(world, "every 1h")
    world.advance("1h")
    assert ran == [(0, 1), (120, 2), (240, 3), (360, 4), (3600, 1)]
    assert world.outcomes("job") == ["lost"] * 4


def test_a_lost_pass_is_not_made_up_without_retries(world):
    ran = dying(world, "every 1h", max_retries=0)
    world.advance("1h")
    assert ran == [(0, 1), (3600, 1)]


class Limits(TimeLimit):
    """Notes the limit, in seconds, that is in force."""

    def before_process_message(self, broker, message):
        super().before_process_message(broker, message)
        actor = broker.get_actor(message.actor_name)
        self.seconds = (message.options.get("time_limit") or actor.options.get("time_limit", self.time_limit)) / 1000


@pytest.mark.parametrize(
    ("on_middleware", "fleet", "on_actor", "seconds"),
    [
        ({}, {}, {}, pytest.approx(10 * 365 * 86400)),
        ({"time_limit": 90_000}, {}, {}, 90),
        ({"time_limit": 90_000}, {"time_limit": "1m"}, {}, 60),
        ({}, {"time_limit": "1m"}, {"time_limit": 600_000}, 600),
    ],
)
def test_only_the_stock_time_limit_is_lifted(world, on_middleware, fleet, on_actor, seconds):
    limits, seen = Limits(**on_middleware), []
    app = world.app([limits], **fleet)
    app.actor(lambda: seen.append(limits.seconds), actor_name="job", recurring="every 1h", **on_actor)
    world.boot(app)
    world.advance("1s")
    assert seen == [seconds]


def test_a_step_keeps_the_stock_time_limit(world):
    limits, seen = Limits(), []
    app = world.app([limits])
    app.recurring.sequence("ops", "every 1h", [app.actor(lambda: seen.append(limits.seconds), actor_name="step")])
    world.boot(app)
    world.advance("1s")
    assert seen == [600]
