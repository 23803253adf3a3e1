"""Running past occurrences again: one with `trigger`, or many with `backfill`."""

from datetime import datetime, timedelta

import pytest

from dramatiq_recurring import current_pass
from dramatiq_recurring.operations import control

from .jobs import NIGHTLY, Job, night


def test_rerunning_the_failed_night_makes_the_chain_healthy_and_an_older_one_does_not(world):
    job = Job(world).boot()
    job.broken = {night(0), night(1)}
    world.advance("2d")
    job.broken.clear()
    for number, problems in ((0, ("stale",)), (1, ())):
        triggered = world.control.trigger("job", at=night(number))
        world.advance("1s")
        result = world.control.wait(triggered)
        assert (result.outcome, [past.occurrence for past in result.passes]) == ("succeeded", [night(number)])
        assert world.status("job").problems == problems
    assert world.status("job").next_at == night(2)


def test_a_rerun_that_succeeds_takes_the_place_of_the_pending_retry(quick_world):
    job = Job(quick_world, max_retries=5, min_backoff="4h").boot()
    job.broken = {night(0)}
    quick_world.advance("3h")
    job.broken.clear()
    quick_world.control.trigger("job", at=night(0))
    quick_world.advance("1d")
    assert job.ran == [night(0), night(0), night(1)]


@pytest.mark.parametrize(
    ("at", "complaint"),
    [
        (night(-3) + timedelta(hours=1), r"The nearest are 2027-01-01T02:00:00\+00:00 and 2027-01-02T02:00:00\+00:00"),
        (night(-1) + timedelta(hours=1), r"The nearest is 2027-01-03T02:00:00\+00:00"),
        (night(0), "in the future"),
        (datetime(2027, 1, 1, 2), "has no time zone"),
        ("yesterday", "is not a datetime"),
    ],
)
def test_a_time_that_is_no_past_occurrence_is_refused(quick_world, at, complaint):
    Job(quick_world).boot()
    with pytest.raises(ValueError, match=complaint):
        quick_world.control.trigger("job", at=at)
    assert quick_world.control.detail("job").triggers == ()


@pytest.mark.parametrize("schedule", [NIGHTLY, "every 1d", "after 1d"])
def test_a_time_copied_from_history_means_that_occurrence(quick_world, schedule):
    job = Job(quick_world, schedule, jitter="10m").boot()
    quick_world.advance("2d")
    first = job.ran[0]
    quick_world.control.trigger("job", at=first.replace(microsecond=0))
    quick_world.advance()
    assert first.microsecond and job.ran[-1] == first and len(job.ran) == 3


def test_the_written_time_means_the_jittered_occurrence(quick_world):
    job = Job(quick_world, jitter="10m").boot()
    quick_world.advance("1d")
    assert quick_world.control.trigger("job", at=night(-5)).occurrence == job.ran[0] - timedelta(days=5) != night(-5)


def test_wait_gives_a_sequences_worst_outcome_or_times_out(quick_world, monkeypatch):
    app = quick_world.app()
    app.actor(lambda: 1 / 0, actor_name="first")
    app.actor(lambda: None, actor_name="second")
    app.recurring.sequence("ops", NIGHTLY, ["first", "second"])
    quick_world.boot(app)
    whole, step = quick_world.control.trigger("ops"), quick_world.control.trigger("second")
    with pytest.raises(TimeoutError):
        quick_world.control.wait(whole, "1ms")
    monkeypatch.setattr(control.time, "sleep", lambda seconds: quick_world.advance("1s"))
    assert quick_world.control.wait(whole).outcome == "failed"
    assert quick_world.control.wait(step).outcome == "succeeded"


def test_a_backfill_runs_in_order_while_the_schedule_goes_on(world):
    job = Job(world, takes="5s").boot()
    world.advance("1h 59m 48s")
    job.broken = {night(-4)}
    plan = world.control.backfill("job", night(-6), night(-1), dry_run=True)
    assert (plan.passes, world.status("job").backfill) == (5, None)
    assert world.control.backfill("job", night(-6), night(-1), by="ops") == plan
    world.advance("1m")
    assert job.ran == [night(n) for n in (-6, -5, -4, 0, -3, -2)]
    status = world.status("job")
    progress = status.backfill
    assert (progress.state, progress.done, progress.failures, progress.by) == ("finished", 5, (night(-4),), "ops")
    assert status.last_success_at == night(0) + timedelta(seconds=3)
    assert [past.cause for past in world.control.history("job")].count("backfill") == 5


def test_a_backfill_survives_a_crash_and_a_new_schedule(world):
    job = Job(world, max_retries=1)

    def crash():
        job.ran.append(current_pass().scheduled_at)
        if len(job.ran) == 2:
            assert world.status("job").running.cause == "backfill"
            world.kill(job.worker)

    job.body = crash
    job.boot().recurring.backfill("job", night(-4), night(-1))
    world.advance("1s")
    after = Job(world, "0 9 * * *").boot()
    world.advance("10m")
    assert (job.ran, after.ran) == ([night(-4), night(-3)], [night(-3), night(-2)])


def test_a_backfill_can_be_cancelled_or_paused(quick_world):
    world, job = quick_world, Job(quick_world)
    acts = {2: lambda: world.control.pause("job"), 4: lambda: world.control.cancel_backfill("job")}
    job.body = lambda: job.ran.append(current_pass().scheduled_at) or acts.get(len(job.ran), bool)()
    job.boot().recurring.backfill("job", night(-9), night(-1))
    world.advance("10m")
    assert (len(job.ran), world.status("job").backfill.state) == (2, "paused")
    with pytest.raises(ValueError, match="in progress"):
        world.control.backfill("job", night(-9), night(-1))
    world.control.resume("job")
    world.advance("1d")
    assert job.ran == [night(n) for n in (-9, -8, -7, -6, 0)]
    assert world.status("job").backfill.state == "cancelled"
    assert [past.cause for past in world.control.history("job")] == ["schedule"] + ["backfill"] * 4
    assert not world.control.cancel_backfill("job")


def test_backfilling_a_pause_leaves_nothing_to_run_twice_on_resume(quick_world):
    job = Job(quick_world).boot()
    quick_world.control.pause("job")
    quick_world.advance("3d")
    quick_world.control.backfill("job", quick_world.start, quick_world.clock.now)
    quick_world.advance("1m")
    quick_world.control.resume("job")
    quick_world.advance("1d")
    assert job.ran == [night(n) for n in range(4)]


def test_a_chain_that_is_always_behind_shares_with_its_backfill(quick_world):
    job = Job(quick_world, "every 1s", takes="3s")
    job.body = lambda body=job.body: body() if len(job.ran) < 12 else quick_world.control.pause("job")
    job.boot().recurring.backfill("job", quick_world.start - timedelta(seconds=5), quick_world.start)
    quick_world.advance("1m")
    assert [at < quick_world.start for at in job.ran[:10]].count(True) >= 4
    assert [at < quick_world.start for at in job.ran[:10]].count(False) >= 4


@pytest.mark.parametrize(("name", "steps"), [("ops", "ab"), ("b", "b")])
def test_a_backfill_runs_a_whole_sequence_or_one_step(quick_world, name, steps):
    app, ran = quick_world.app(), []
    for step in "ab":
        app.actor(lambda step=step: ran.append((current_pass().scheduled_at, step)), actor_name=step)
    app.recurring.sequence("ops", NIGHTLY, ["a", "b"])
    quick_world.boot(app)
    assert quick_world.control.backfill(name, night(-3), night(-1)).passes == 2 * len(steps)
    quick_world.advance("1m")
    assert ran == [(night(number), step) for number in (-3, -2) for step in steps]


@pytest.mark.parametrize(
    ("schedule", "start", "end", "complaint"),
    [
        (NIGHTLY, -3, 1, "in the future"),
        (NIGHTLY, -2, -3, "not before the end"),
        ("@yearly", -2, -1, "has no occurrence"),
        ("after 1h", -2, -1, "no fixed occurrences"),
        ("every 1s", -9000, -1, "limit of 10,000"),
    ],
)
def test_a_backfill_that_makes_no_sense_is_refused(quick_world, schedule, start, end, complaint):
    Job(quick_world, schedule).boot()
    with pytest.raises(ValueError, match=complaint):
        quick_world.control.backfill("job", night(start), night(end))
    assert quick_world.status("job").backfill is None


def test_rerunning_the_last_night_of_a_pause_leaves_nothing_to_run_on_resume(quick_world):
    job = Job(quick_world).boot()
    quick_world.control.pause("job")
    quick_world.advance("3d")
    quick_world.control.trigger("job", at=night(2))
    quick_world.advance("1m")
    quick_world.control.resume("job")
    quick_world.advance("1d")
    assert job.ran == [night(2), night(3)] and quick_world.status("job").missed == 2


def test_a_sequences_rerun_with_a_failed_step_does_not_take_the_place_of_its_run(quick_world):
    app, ran = quick_world.app(), []
    app.actor(lambda: ran.append("a") or 1 / (len(ran) - 1), actor_name="a")
    app.actor(lambda: ran.append("b"), actor_name="b")
    app.recurring.sequence("ops", NIGHTLY, ["a", "b"])
    quick_world.boot(app)
    quick_world.control.pause("ops")
    quick_world.advance("3h")
    quick_world.control.trigger("ops", at=night(0))
    quick_world.advance("1m")
    quick_world.control.resume("ops")
    quick_world.advance("1m")
    assert "".join(ran) == "abab"


def test_rerunning_a_one_off_that_was_missed_in_a_pause_makes_it_healthy(quick_world):
    Job(quick_world, None).boot().recurring.schedule("job", night(0), max_lateness="10m")
    quick_world.control.pause("job")
    quick_world.advance("3h")
    quick_world.control.resume("job")
    quick_world.advance("1h")
    assert quick_world.status("job").problems == ("stale",)
    quick_world.control.trigger("job", at=night(0))
    quick_world.advance("1m")
    assert quick_world.status("job").problems == ()


def test_a_rerun_takes_the_place_of_a_run_that_was_paused_part_way(quick_world):
    app, ran = quick_world.app(), []
    app.actor(lambda: ran.append("a") or quick_world.control.pause("ops"), actor_name="a")
    app.actor(lambda: ran.append("b"), actor_name="b")
    app.recurring.sequence("ops", NIGHTLY, ["a", "b"])
    quick_world.boot(app)
    quick_world.advance("3h")
    quick_world.control.trigger("ops", at=night(0))
    quick_world.advance("1m")
    quick_world.control.resume("ops")
    quick_world.advance("1m")
    assert "".join(ran) == "aab"


def test_cancelling_one_steps_backfill_leaves_anothers_alone(quick_world):
    app = quick_world.app()
    for step in "ab":
        app.actor(lambda: None, actor_name=step)
    app.recurring.sequence("ops", NIGHTLY, ["a", "b"])
    quick_world.boot(app)
    quick_world.control.backfill("a", night(-3), night(-1))
    assert [quick_world.control.cancel_backfill(step) for step in "ba"] == [False, True]


@pytest.mark.parametrize("between", ["override", "pause"])
def test_rerunning_a_failed_trigger_mends_a_chain_that_has_had_no_scheduled_pass(quick_world, between):
    world, job = quick_world, Job(quick_world).boot()
    world.advance("1m")
    job.broken = {world.control.trigger("job").occurrence}
    world.advance("1m")
    assert world.status("job").failing
    if between == "override":
        world.control.reschedule("job", "05:00")
    else:
        world.control.pause("job")
        world.control.resume("job")
    world.control.trigger("job", at=job.broken.pop())
    world.advance("1m")
    assert not world.status("job").failing


@pytest.mark.parametrize("override", [False, True])
def test_a_fixed_delay_goes_on_after_a_rerun_has_taken_the_place_of_its_next_pass(quick_world, override):
    world, job = quick_world, Job(quick_world, "0 20 * * *" if override else "after 1h").boot()
    world.control.reschedule("job", "after 1h" if override else None)
    world.advance("10m")
    due = world.status("job").next_at
    world.control.pause("job")
    world.advance("1h")
    world.control.trigger("job", at=due)
    world.advance("1m")
    world.control.resume("job")
    world.advance("2h")
    assert job.ran[1:] == [due + timedelta(hours=hours) for hours in range(3)]
