"""What was asked is what runs: a trigger, a backfill, an override or a one-off, whatever else is going on."""

from contextlib import suppress
from datetime import timedelta

import pytest
from dramatiq.middleware import Shutdown

from dramatiq_recurring import PassCancelled, current_pass

from .jobs import NIGHTLY, Job, night

HOUR = timedelta(hours=1)


def during(job, actions):
    """Has the job's passes, which count from 1, do these things before their own work."""

    def body(own=job.body):
        actions.get(len(job.ran) + 1, bool)()
        own()

    job.body = body
    return job


def test_a_cancelled_backfills_pass_is_not_counted_for_the_next_backfill(quick_world):
    world, app, ran = quick_world, quick_world.app(), []

    @app.actor
    def extract():
        world.control.cancel_backfill("extract")
        world.control.backfill("load", night(-4), night(-1))

    app.actor(lambda: ran.append(current_pass().scheduled_at), actor_name="load")
    app.recurring.sequence("ops", NIGHTLY, ["extract", "load"])
    world.boot(app)
    world.control.backfill("extract", night(-4), night(-1))
    world.advance("1m")
    assert ran == [night(-4), night(-3), night(-2)]
    assert (world.status("ops").backfill.done, world.status("ops").backfill.total) == (3, 3)


def test_a_cancelled_backfills_pass_is_not_counted_for_a_trigger(quick_world):
    world, asked = quick_world, []

    def change_plans():
        world.control.cancel_backfill("job")
        asked.append(world.control.trigger("job", at=night(-4)))

    job = during(Job(world), {1: change_plans}).boot()
    world.control.backfill("job", night(-4), night(-1))
    world.advance("1m")
    assert job.ran == [night(-4), night(-4)]
    assert [(past.number, past.cause) for past in world.control.wait(asked[0]).passes] == [(2, "trigger")]


def test_switching_a_chain_off_stops_what_was_asked_for_in_an_earlier_pause(quick_world, tmp_path):
    world, ran = quick_world, []
    world.stop(Job(world).boot().worker)
    world.advance("1m")
    world.control.pause("job")
    world.control.backfill("job", night(-4), night(-1))
    world.control.resume("job")
    (tmp_path / "jobs.toml").write_text("[actors.job]\nenabled = false")
    app = world.app(config=tmp_path / "jobs.toml")
    app.actor(lambda: ran.append(current_pass().scheduled_at), actor_name="job", recurring=NIGHTLY)
    world.boot(app)
    world.advance("2d")
    assert ran == []


def test_a_one_off_that_is_moved_while_its_retry_waits_runs_once_at_the_new_time(quick_world):
    world, app, ran = quick_world, quick_world.app(), []

    @app.actor(min_backoff=600_000)
    def remind(text):
        ran.append((text, world.clock.now))
        assert text != "first"

    world.boot(app)
    app.recurring.schedule(remind, night(0), args=["first"])
    world.advance("2h 1m")
    app.recurring.schedule(remind, night(14), args=["second"])
    world.advance("20d")
    assert ran == [("first", night(0)), ("second", night(14))]


def test_a_one_off_that_is_skipped_in_a_pause_is_missed_and_stale(quick_world):
    world, job = quick_world, Job(quick_world, None).boot()
    job.recurring.schedule("job", night(0), catch_up="skip")
    world.control.pause("job")
    world.advance("3h")
    world.control.resume("job")
    world.advance("30d")
    assert (job.ran, world.status("job").missed, world.status("job").problems) == ([], 1, ("stale",))


def test_a_graceful_stop_uses_up_no_make_up(quick_world):
    def interrupt():
        if len(job.ran) <= 6:
            raise Shutdown

    job = Job(quick_world, night(0), max_retries=1)
    job.body = lambda own=job.body: own() or interrupt()
    job.boot()
    quick_world.advance("3h")
    assert job.ran == [night(0)] * 7
    assert quick_world.status("job").last.outcome == "succeeded"


@pytest.mark.parametrize(("options", "runs"), [({}, True), ({"max_lateness": "10s"}, False)])
def test_catch_up_decides_about_an_occurrence_that_an_ended_override_passed_over(quick_world, options, runs):
    world, job = quick_world, Job(quick_world, "48 11 * * *", **options).boot()
    world.control.reschedule("job", "0 23 * * *")
    world.advance("11h 49m")
    world.control.reschedule("job", None)
    world.advance("20h")
    assert job.ran == [world.start + timedelta(hours=11, minutes=48)] * runs
    assert world.status("job").missed == (not runs)


def test_an_override_that_is_ended_just_after_the_backend_went_back_stays_ended(quick_world):
    world, job = quick_world, Job(quick_world).boot()
    world.control.reschedule("job", "@hourly")
    world.advance("10m")
    saved = world.backend.snapshot()
    world.advance("1h")
    with world.frozen(job.worker):
        world.backend.restart(saved)
        world.advance("1s")
        world.control.reschedule("job", None)
        world.advance("1s")
        world.control.trigger("job")
    for _ in range(20):
        world.advance("10s")
    assert (world.status("job").override, world.status("job").next_at) == (None, night(0))


def test_requests_never_push_the_schedules_passes_out_of_history(quick_world):
    world, job = quick_world, Job(quick_world).boot()
    job.broken = {night(1)}
    world.advance("3d")
    world.control.backfill("job", night(-40), night(-10))
    world.advance("1m")
    scheduled = [past for past in world.control.history("job") if past.cause == "schedule"]
    assert len(job.ran) == 33
    assert [past.occurrence for past in scheduled] == [night(2), night(1), night(0)]
    assert scheduled[1].traceback.endswith("RuntimeError: the export failed")


@pytest.mark.parametrize("tonight_fails", [True, False])
def test_health_follows_the_latest_occurrence_and_not_the_latest_pass(quick_world, tonight_fails):
    world, job = quick_world, Job(quick_world).boot()
    job.broken = {night(0) if tonight_fails else night(-3)}
    world.advance("3h")
    world.control.trigger("job", at=night(-3))
    world.advance("1m")
    status = world.status("job")
    assert (status.failing, status.problems) == (tonight_fails, ("stale",) * tonight_fails)


def test_a_failed_night_that_is_run_again_shows_as_mended(quick_world):
    world, job = quick_world, Job(quick_world).boot()
    job.broken = {night(0), night(1)}
    world.advance("2d")
    job.broken.clear()
    world.control.trigger("job", at=night(0))
    world.advance("1m")
    failures = world.control.history("job", failures=True)
    assert [(past.occurrence, past.mended) for past in failures] == [(night(1), False), (night(0), True)]
    assert world.status("job").failing


def test_a_pass_that_is_cancelled_on_purpose_is_no_failure(quick_world):
    world = quick_world
    job = during(Job(world, takes="1m", max_retries=3), {1: lambda: world.control.cancel("job")}).boot()
    world.advance("12h")
    status = world.status("job")
    assert (job.ran, world.outcomes("job")) == ([night(0)], ["cancelled"])
    assert (status.failing, status.problems) == (False, ())


def test_a_cancellation_that_names_an_earlier_pass_leaves_the_running_one_alone(quick_world):
    world, app, tokens, answers = quick_world, quick_world.app(), [], []

    @app.actor(recurring="every 1h")
    def job():
        tokens.append(world.status("job").running.token)
        if len(tokens) > 1:
            answers.append(world.control.cancel("job", token=tokens[0 if len(tokens) == 2 else -1]))
        world.advance("10s")

    world.boot(app)
    with suppress(PassCancelled):
        world.advance("150m")
    assert (answers, world.outcomes("job")) == ([False, True], ["succeeded", "succeeded", "cancelled"])


def test_a_backfill_that_is_cancelled_counts_the_pass_that_was_running(quick_world):
    world = quick_world
    job = during(Job(world), {5: lambda: world.control.cancel_backfill("job")}).boot()
    world.control.backfill("job", night(-9), night(-1))
    world.advance("1m")
    backfill = world.status("job").backfill
    assert (len(job.ran), backfill.state, backfill.done) == (5, "cancelled", 5)


def test_an_interval_keeps_the_time_of_day_of_a_past_starts_at(quick_world):
    quick_world.advance("14h 37m")
    job = Job(quick_world, "every 24h", starts_at=night(-7) + HOUR).boot()
    quick_world.advance("2d")
    assert job.ran == [night(1) + HOUR, night(2) + HOUR]


def test_an_interval_that_exists_keeps_its_phase_when_it_gets_a_past_starts_at(quick_world):
    world, before = quick_world, Job(quick_world, "every 24h").boot()
    world.advance("1h")
    world.stop(before.worker)
    job = Job(world, "every 24h", starts_at=night(-7)).boot()
    world.advance("2d")
    assert job.ran == [world.start + 24 * HOUR, world.start + 48 * HOUR]


def test_the_last_occurrence_is_retried_until_the_next_would_have_been_due(quick_world):
    options = {"max_retries": 100, "min_backoff": "1h", "max_backoff": "2h"}
    job = Job(quick_world, ends_at=night(0) + HOUR, **options).boot()
    job.broken = {night(0)}
    quick_world.advance("5d")
    assert night(1) - 2 * HOUR <= quick_world.status("job").last.started_at < night(1)


def test_an_occurrence_that_jitter_puts_after_ends_at_still_runs(quick_world):
    ends_at = night(1) + timedelta(seconds=1)
    job = Job(quick_world, jitter="1h", ends_at=ends_at).boot()
    quick_world.advance("4d")
    assert len(job.ran) == 2 and job.ran[-1] > ends_at


def test_a_one_off_whose_recurring_override_keeps_failing_is_stale(quick_world):
    job = Job(quick_world, night(9)).boot()
    job.broken = {night(0), night(1)}
    quick_world.control.reschedule("job", NIGHTLY)
    quick_world.advance("36h")
    assert quick_world.status("job").problems == ("stale",)


def test_waiting_for_a_trigger_is_not_held_up_by_the_pass_that_it_asks_for(quick_world):
    job = during(Job(quick_world), {1: lambda: current_pass().next_in("1h")}).boot()
    triggered = job.recurring.trigger("job")
    quick_world.advance()
    assert job.recurring.wait(triggered, "1ms").outcome == "succeeded"


def test_a_one_off_that_was_moved_leaves_a_later_schedule_nothing_to_catch_up(quick_world):
    world, before = quick_world, Job(quick_world, night(0)).boot()
    world.control.reschedule("job", night(0) - HOUR)
    world.advance("3d")
    world.stop(before.worker)
    job = Job(world, catch_up="all").boot()
    world.advance("1d")
    assert job.ran == [night(3)]


def test_skip_runs_nothing_that_fell_while_a_sequence_was_paused_between_steps(quick_world):
    world, app, ran = quick_world, quick_world.app(), []
    app.actor(lambda: world.control.pause("ops"), actor_name="first")
    app.actor(lambda: ran.append(current_pass().scheduled_at), actor_name="second")
    app.recurring.sequence("ops", NIGHTLY, ["first", "second"], catch_up="skip")
    world.boot(app)
    world.advance("30h")
    world.control.resume("ops")
    world.advance("1h")
    assert (ran, world.status("ops").next_at, world.status("ops").missed) == ([night(0)], night(2), 1)


def test_a_second_override_does_not_bring_back_a_one_off_that_the_first_ran(quick_world):
    job = Job(quick_world, night(0)).boot()
    for schedule in (NIGHTLY, "0 9 * * *", None):
        job.recurring.reschedule("job", schedule)
        quick_world.advance("3h")
    assert job.ran == [night(0)]


def test_running_a_stopped_step_again_finishes_that_nights_run(quick_world):
    world, app, ran, broken = quick_world, quick_world.app(), [], {"b"}

    def work(step):
        ran.append(step)
        assert step not in broken

    steps = [app.actor(lambda step=step: work(step), actor_name=step) for step in "abc"]
    app.recurring.sequence("ops", NIGHTLY, steps, stop_on_failure=True)
    world.boot(app)
    world.advance("3h")
    broken.clear()
    for step in "ba":
        world.control.trigger(step, at=night(0))
        world.advance("1m")
    assert "".join(ran) == "ab" + "bc" + "a"


def test_the_pass_that_a_trigger_asks_for_does_not_wait_for_a_later_retry(quick_world):
    job, given_up = Job(quick_world, max_retries=2, min_backoff=3_600_000, on_retry_exhausted="alarm"), []
    job.app.actor(lambda message, retries: given_up.append(message["actor_name"]), actor_name="alarm")
    during(job, {2: lambda: current_pass().next_in("1m")}).boot().broken.add(night(0))
    quick_world.advance("2h5m")
    quick_world.control.trigger("job")
    quick_world.advance("2m")
    assert len(job.ran) == 3 and job.ran[2] - job.ran[1] < timedelta(seconds=62)
    assert given_up == ["job"]


def test_a_missed_pass_that_next_in_asked_for_does_not_put_off_a_fixed_delay(quick_world):
    job = during(Job(quick_world, "after 11h", catch_up="skip"), {1: lambda: current_pass().next_in("1h")}).boot()
    quick_world.advance("1m")
    quick_world.control.pause("job")
    quick_world.advance("10h")
    quick_world.control.resume("job")
    quick_world.advance("1h")
    assert len(job.ran) == 2 and job.ran[1] - job.ran[0] < timedelta(hours=11, seconds=2)
