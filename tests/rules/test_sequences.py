from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from dramatiq.middleware import Shutdown

from dramatiq_recurring import DeclarationError, current_pass
from tests.world import World

MELBOURNE = ZoneInfo("Australia/Melbourne")


def ops(world, log, steps="abc", schedule="every 1h", bodies=None, actor_options=None, **options):
    """An app with a sequence of one-letter steps, each on a queue of its own."""
    app = world.app()

    def body(name):
        log.append(name)
        (bodies or {}).get(name, int)()

    for name in steps:
        app.actor(lambda name=name: body(name), actor_name=name, queue_name=name, **(actor_options or {}).get(name, {}))
    app.recurring.sequence("ops", schedule, list(steps), **options)
    return app


def fail():
    raise RuntimeError("boom")


def test_steps_run_in_order_across_workers_past_failures_and_skips(world):
    log = []

    def slow():
        world.advance("20s")
        log.append("a ended")

    for queues in ("ace", "bd"):
        app = ops(world, log, "abcde", bodies={"a": slow, "b": fail}, actor_options={"c": {"only_if": bool}})
        world.boot(app, queues=queues)
    world.advance("90m")
    assert log == ["a", "a ended", "b", "d", "e"] * 2
    assert world.outcomes("ops")[:5] == ["succeeded", "failed", "skipped", "succeeded", "succeeded"]
    assert world.outcomes("b") == ["failed"] * 2


def test_stop_on_failure_ends_the_run_but_not_the_chain(world):
    log = []
    world.boot(ops(world, log, bodies={"b": fail}, stop_on_failure=True))
    world.advance("1h")
    assert "".join(log) == "abab"


def test_a_step_is_retried_only_if_its_actor_asks(world):
    log = []
    world.boot(ops(world, log, bodies={"a": fail, "b": fail}, actor_options={"b": {"max_retries": 2}}))
    world.advance("30m")
    assert "".join(log) == "abbbc"


@pytest.mark.parametrize(
    ("deployed", "rest"), [("abcd", "bcd"), ("bad", "bd"), ("acd", "cd"), ("abxcd", "bxcd"), ("a", "")]
)
def test_a_crashed_run_resumes_at_the_step_that_was_cut_off(world, deployed, rest):
    log = []
    worker = world.boot(ops(world, log, "abcd", bodies={"b": lambda: world.kill(worker)}))
    world.advance("10s")
    world.boot(ops(world, log, deployed))
    world.advance("30m")
    assert "".join(log) == "ab" + rest
    world.advance("30m")
    assert "".join(log) == "ab" + rest + deployed


def test_one_run_never_overlaps_the_next(world):
    log = []
    for _ in range(2):
        world.boot(ops(world, log, schedule="every 10s", bodies={"b": lambda: world.advance("25s")}))
    world.advance("70s")
    assert "".join(log).startswith("abcabcab")


@pytest.mark.parametrize("how", ["trigger", "send"])
def test_a_step_run_alone_waits_for_the_run_in_progress(world, how):
    log = []

    def ask():
        world.control.trigger("c") if how == "trigger" else app.broker.get_actor("c").send()
        world.advance("5s")

    for _ in range(2):
        world.boot(app := ops(world, log, "abcd", bodies={"a": ask, "b": lambda: world.advance("5s")}))
    world.advance("5m")
    assert "".join(log) == "abcdc"
    assert world.status("ops").next_at == world.start + timedelta(hours=1)


def test_triggering_a_sequence_runs_it_from_its_first_step(world):
    log = []
    world.boot(ops(world, log, schedule="0 10 * * *"))
    world.control.trigger("ops")
    world.advance("1m")
    assert "".join(log) == "abc"
    assert world.status("ops").next_at.hour == 10


def test_each_step_has_its_own_state(world):
    seen = []

    def count(by):
        seen.append(current_pass().state)
        current_pass().save((current_pass().state or 0) + by)

    world.boot(ops(world, [], "ab", bodies={"a": lambda: count(1), "b": lambda: count(10)}))
    world.advance("2h")
    assert seen == [None, None, 1, 10, 2, 20]


def test_a_pause_holds_a_run_between_steps(world):
    log = []
    world.boot(ops(world, log, bodies={"a": lambda: world.control.pause("ops")}))
    world.advance("10m")
    assert log == ["a"]
    world.control.resume("ops")
    world.advance("1s")
    assert "".join(log) == "abc"


def weekday_queue(world, log, **bodies):
    return ops(world, log, "abcde", "Mon..Fri 10:00 Australia/Melbourne", bodies)


def test_the_weekday_queue_starts_at_ten_on_every_weekday_of_a_year(quick_world):
    first_day = datetime(2027, 1, 1, tzinfo=MELBOURNE)
    log, started = [], []

    with World(quick_world.backend, handoff=True, start=first_day) as world:

        def first():
            started.append((current_pass().scheduled_at, world.clock.now))
            world.advance(timedelta(seconds=1 + len(started) * 7 % 20))

        for day in range(365):
            morning = (first_day + timedelta(days=day)).replace(hour=9, minute=59, second=30)
            worker = world.boot(weekday_queue(world, log, a=first))
            world.advance(morning - world.clock.now)
            (world.stop if day % 3 else world.kill)(worker)
            worker = world.boot(weekday_queue(world, log, a=first))
            world.advance("10m")
            world.stop(worker)
    days = (first_day + timedelta(days=day, hours=10) for day in range(365))
    assert [occurrence for occurrence, _ in started] == [day for day in days if day.weekday() < 5]
    assert all(timedelta(0) <= at - occurrence <= timedelta(seconds=2) for occurrence, at in started)
    assert "".join(log) == "abcde" * 261


def test_a_weekend_raises_no_alarm_and_a_missed_tuesday_raises_one_on_tuesday(quick_world):
    with World(quick_world.backend, handoff=True, start=datetime(2027, 1, 8, tzinfo=MELBOURNE)) as world:
        worker = world.boot(weekday_queue(world, []))
        for _ in range(4 * 24):
            world.advance("1h")
            assert world.status("ops").problems == ()
        world.stop(worker)
        world.advance("10h 11m")
        assert "stale" not in world.status("ops").problems
        world.advance("2m")
        assert "stale" in world.status("ops").problems
        assert world.clock.now.astimezone(MELBOURNE).strftime("%a %H:%M") == "Tue 10:13"


def test_a_failed_step_turns_stale_once_it_and_the_steps_ahead_have_had_their_time(quick_world):
    world = quick_world
    world.boot(ops(world, [], schedule="every 24h", bodies={"c": fail}, actor_options={"a": {"time_limit": 3_600_000}}))
    world.advance("1m")
    status = world.status("ops")
    assert (status.stale_step, status.stale_at) == ("c", world.start + timedelta(minutes=82))


def test_a_step_interrupted_by_shutdown_resumes(world):
    log = []

    def interrupted():
        if current_pass().attempt == 1:
            raise Shutdown

    world.boot(ops(world, log, bodies={"b": interrupted}))
    world.advance("1s")
    assert "".join(log) == "abbc"


def test_a_message_sent_to_a_step_keeps_its_retries(quick_world):
    log = []
    quick_world.boot(app := ops(quick_world, log, schedule="0 10 * * *", bodies={"a": fail}))
    app.broker.get_actor("a").send()
    quick_world.advance("40s")
    assert log == ["a", "a"]
    with pytest.raises(DeclarationError, match="as a chain or a step"):
        app.recurring.schedule("a", "every 1m")


def test_a_step_that_is_added_is_not_stale_before_it_could_have_run(quick_world):
    def deploy(steps, **options):
        return quick_world.boot(ops(quick_world, [], steps, "0 2 * * *", stale_after="25h", **options))

    before = deploy("ab")
    quick_world.advance("3d 3h")
    quick_world.stop(before)
    deploy("abc", bodies={"c": fail})
    quick_world.advance("24h")
    assert quick_world.status("ops").problems == ()
    quick_world.advance("2h")
    assert quick_world.status("ops").problems == ("stale",)
