"""Moving a chain, pausing many, and seeing what is to come."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from dramatiq_recurring import ChainNotFound, at, current_pass
from dramatiq_recurring.operations import previews
from dramatiq_recurring.rules import health
from dramatiq_recurring.rules.records import Hold
from dramatiq_recurring.rules.units import SECOND, from_datetime

from .jobs import NIGHTLY, Job, night

HOUR = timedelta(hours=1)


def test_an_override_outlasts_deploys_and_ends_on_the_latest_declaration(world):
    job = Job(world).boot()
    status = world.control.reschedule("job", "0 5 * * *", by="ops")
    assert (status.next_at, status.override.declared, status.override.by) == (
        night(0) + 3 * HOUR,
        f"{NIGHTLY} UTC",
        "ops",
    )
    world.stop(job.worker)
    job = Job(world, "0 3 * * *").boot()
    world.advance("1d")
    assert world.control.reschedule("job", None).override is None
    world.advance("1d")
    assert job.ran == [night(0) + 3 * HOUR, night(1) + HOUR]


def test_an_override_outlasts_scheduling_a_run_time_chain_again(quick_world):
    job = Job(quick_world, None).boot()
    job.recurring.schedule("job", "0 2 * * * Asia/Tokyo")
    job.recurring.reschedule("job", "0 11 * * *")
    job.recurring.schedule("job", "0 2 * * * Asia/Tokyo", warn_after="1m")
    quick_world.advance("1d")
    assert job.ran == [night(0)]


def test_staleness_follows_an_override(quick_world):
    job = Job(quick_world, stale_after="26h").boot()
    quick_world.control.reschedule("job", "Sun 02:00")
    quick_world.advance("5d")
    assert quick_world.status("job").problems == ()
    job.broken = {night(6)}
    quick_world.advance("2d")
    assert quick_world.status("job").problems == ("stale",)


def test_moving_one_run_gives_way_to_the_schedule_afterwards(quick_world):
    job = Job(quick_world).boot()
    quick_world.control.reschedule("job", night(0) + 4 * HOUR)
    quick_world.advance("3d")
    assert job.ran == [night(0) + 4 * HOUR, night(1), night(2)]
    assert quick_world.status("job").override is None


def test_a_moved_one_off_runs_once(quick_world):
    job = Job(quick_world, at(night(2))).boot()
    quick_world.control.reschedule("job", night(0))
    quick_world.advance("1d")
    quick_world.control.reschedule("job", None)
    quick_world.advance("3d")
    assert job.ran == [night(0)]


@pytest.mark.parametrize("schedule", ["2020-01-01 02:00", night(-1), "every 5", "0 25 * * *"])
def test_a_bad_override_changes_nothing(quick_world, schedule):
    Job(quick_world).boot()
    before = quick_world.status("job")
    with pytest.raises(ValueError):
        quick_world.control.reschedule("job", schedule)
    assert quick_world.status("job") == before


def test_pause_and_resume_by_pattern_say_what_they_matched(world):
    recurring = Job(world).boot().recurring
    recurring.schedule_many("job", dict.fromkeys(["eu-1", "eu-2", "us-1", "a.c", "*"], NIGHTLY))
    assert recurring.pause("job:eu-*", "region down") == ["job:eu-1", "job:eu-2"]
    assert recurring.pause("job:*") == ["job:*"]
    assert recurring.resume("*-1") == ["job:eu-1", "job:us-1"]
    assert [status.name for status in recurring.status() if status.state == "paused"] == ["job:*", "job:eu-2"]
    with pytest.raises(ChainNotFound, match="matches"):
        recurring.pause("job:...*")


def test_upcoming_lists_what_then_runs(world):
    job = Job(world, None).boot()
    schedules = {"cron": "0 */5 * * *", "rate": "every 7h", "delay": "after 9h", "once": night(0), "off": "@hourly"}
    job.recurring.schedule_many("job", {key: {"schedule": each, "jitter": "9m"} for key, each in schedules.items()})
    job.recurring.schedule("job", "@hourly", key="bounded", starts_at=night(0), ends_at=night(0) + 2 * HOUR)
    world.control.pause("job:off")
    coming = world.control.upcoming("1d")
    window = world.control.upcoming("6h", "job:*", start=night(0) + 6 * HOUR)
    assert world.control.upcoming("1d", limit=3) == coming[:3]
    assert len(world.control.upcoming("1d", per_chain=1)) == 5
    world.advance("1d")
    assert [each.at for each in coming] == job.ran
    assert window == [each for each in coming if 6 * HOUR <= each.at - night(0) <= 12 * HOUR] != []


def test_upcoming_works_with_every_worker_dead_and_shows_an_overdue_pass_once(quick_world):
    quick_world.kill(Job(quick_world).boot().worker)
    quick_world.advance("3d")
    quick_world.control.trigger("job")
    now = quick_world.clock.now
    coming = [(each.at, each.cause) for each in quick_world.control.upcoming("1d")]
    assert coming == [(now, "trigger"), (now, "schedule"), (night(3), "schedule")]


def test_a_holder_that_stops_renewing_is_shown_as_running_and_silent(quick_world):
    world = quick_world
    world.kill(Job(world).boot().worker)
    now = from_datetime(world.clock.now)
    hold = Hold(
        "w", 1, "job", now, now, 10 * SECOND, now + 120 * SECOND, now + 300 * SECOND, silent_at=now + 10 * SECOND
    )
    world.control._edit(["job"], lambda name, record, now: replace(record, hold=hold))
    seen = []
    for _ in range(2):
        world.advance("12s")
        status = world.status("job")
        seen.append((status.state, status.running.silent, health.Problem.SILENT_HOLDER in status.problems))
    assert seen == [("running", False, False), ("running", True, True)]


def test_workers_are_listed_until_they_fall_silent(quick_world):
    dead, _ = Job(quick_world).boot(), Job(quick_world).boot()
    quick_world.advance("1m")
    assert [worker.silent for worker in quick_world.control.workers()] == [False, False]
    quick_world.kill(dead.worker)
    quick_world.advance("1m")
    assert sorted(worker.silent for worker in quick_world.control.workers()) == [False, True]
    assert quick_world.control.findings() == []


def test_retries_of_a_moved_run_give_way_to_the_schedule_too(quick_world):
    job = Job(quick_world, max_retries=20, min_backoff="3h").boot()
    job.broken = {moved := night(0) + 4 * HOUR}
    quick_world.control.reschedule("job", moved)
    assert [each.at for each in quick_world.control.upcoming("3d")] == [moved, night(1), night(2)]
    quick_world.advance("3d")
    assert job.ran.count(moved) > 1 and job.ran[-2:] == [night(1), night(2)]


@pytest.mark.parametrize("override", [night(1) + 6 * HOUR, "every 5h"], ids=["runs out", "is ended"])
@pytest.mark.parametrize("jitter", [None, "1h"])
def test_an_interval_goes_back_to_its_own_time_of_day_after_an_override(quick_world, override, jitter):
    job = Job(quick_world, "every 1d", starts_at=night(0)).boot()
    quick_world.advance("1d")
    for schedule in ("every 7h", override):
        quick_world.control.reschedule("job", schedule)
    quick_world.stop(job.worker)
    job = Job(quick_world, "every 1d", starts_at=night(0), **({"jitter": jitter} if jitter else {})).boot()
    quick_world.advance("1d")
    quick_world.control.reschedule("job", None)
    quick_world.advance("1d")
    late = job.ran[-1] - night(2)
    assert timedelta(0) < late < HOUR if jitter else not late


def test_ending_an_override_does_not_repeat_a_one_off_that_has_run(quick_world):
    job = Job(quick_world, at(night(0))).boot()
    quick_world.advance("1d")
    quick_world.control.reschedule("job", night(3))
    quick_world.control.reschedule("job", None)
    quick_world.advance("5d")
    assert job.ran == [night(0)]


def test_an_occurrence_that_falls_during_a_moved_run_follows_it(quick_world):
    job = Job(quick_world, takes="20m").boot()
    quick_world.control.reschedule("job", moved := night(0) - HOUR / 6)
    quick_world.advance("3h")
    assert job.ran == [moved, night(0)]


def test_an_override_that_new_bounds_shut_out_gives_way_to_the_schedule(quick_world):
    before = Job(quick_world).boot()
    quick_world.control.reschedule("job", night(0) + HOUR)
    quick_world.stop(before.worker)
    job = Job(quick_world, starts_at=night(1)).boot()
    quick_world.advance("3d")
    assert job.ran == [night(1), night(2)]


def test_ending_an_override_during_its_pass_does_not_repeat_a_one_off(quick_world):
    job = Job(quick_world, at(night(2)))
    job.body = lambda body=job.body: body() or quick_world.control.reschedule("job", None)
    job.boot().recurring.reschedule("job", night(0))
    quick_world.advance("5d")
    assert job.ran == [night(0)]


def test_an_interval_goes_back_to_its_own_time_after_an_override_with_the_same_text(quick_world):
    Job(quick_world, "every 1d", starts_at=night(0)).boot()
    for schedule in ("every 1h", "every 1d", None):
        quick_world.advance("7h")
        quick_world.control.reschedule("job", schedule)
    assert quick_world.status("job").next_at == night(1)


def test_moving_the_next_run_leaves_past_nights_to_be_run_again(quick_world):
    job = Job(quick_world).boot()
    quick_world.control.reschedule("job", night(0) + HOUR)
    quick_world.control.trigger("job", at=night(-3))
    quick_world.control.backfill("job", night(-2), quick_world.start)
    quick_world.advance("1m")
    assert job.ran == [night(-3), night(-2), night(-1)]


def test_an_override_that_runs_out_in_an_outage_leaves_one_pass_to_catch_up(quick_world):
    world, job = quick_world, Job(quick_world).boot()
    world.advance("3h")
    world.control.reschedule("job", "DTSTART:20270104T050000Z RRULE:FREQ=DAILY;COUNT=2")
    world.stop(job.worker)
    world.advance("5d")
    job = Job(world).boot()
    world.advance("1m")
    assert job.ran == [night(5)] and not world.status("job").problems


def test_a_move_does_not_stand_in_for_a_later_time_that_the_app_gives_afterwards(quick_world):
    world, job = quick_world, Job(quick_world, None).boot()
    job.recurring.schedule("job", night(0), key=1)
    world.control.reschedule("job:1", night(1))
    job.recurring.schedule("job", night(3), key=1)
    world.advance("5d")
    assert job.ran == [night(1), night(3)]


@pytest.mark.parametrize("declared", [0, 3], ids=["postponed", "brought forward"])
@pytest.mark.parametrize("lasts", ["5m", "2d"], ids=["before its pass", "after its pass"])
def test_a_move_still_stands_in_for_its_one_off_after_a_deploy_is_rolled_back(quick_world, declared, lasts):
    world, job, ran = quick_world, Job(quick_world, night(declared)).boot(), []
    world.advance("1m")
    world.control.reschedule("job", night(1))
    for when, duration in ((night(4), lasts), (night(declared), "6d")):
        world.stop(job.worker)
        job = Job(world, when).boot()
        world.advance(duration)
        ran += job.ran
    assert ran == [night(1)]


@pytest.mark.parametrize("deployed", ["1m", "5h"], ids=["before its pass", "after its pass"])
def test_a_move_takes_no_night_from_a_recurring_schedule_that_comes_later(quick_world, deployed):
    world, job = quick_world, Job(quick_world, night(3)).boot()
    world.control.reschedule("job", night(0) + timedelta(hours=1))
    world.advance(deployed)
    world.stop(job.worker)
    job = Job(world).boot()
    world.advance("3d12h")
    assert job.ran[-3:] == [night(1), night(2), night(3)]


def test_a_moved_time_is_remembered_through_any_number_of_passes_before_it(quick_world):
    world, job = quick_world, Job(quick_world, night(3))
    asked = [night(0) + timedelta(hours=hours) for hours in range(1, 21)]

    def body(own=job.body):
        own()
        if len(job.ran) <= len(asked):
            current_pass().next_at(asked[len(job.ran) - 1])

    job.body = body
    job.boot()
    world.control.reschedule("job", night(0))
    world.advance("5d")
    assert job.ran == [night(0), *asked] and not world.status("job").problems


@pytest.mark.parametrize("catch_up, ran", [("once", [night(1) + timedelta(hours=3)]), ("skip", [])])
def test_catch_up_decides_about_an_overrides_last_pass_before_the_chain_ends(quick_world, catch_up, ran):
    world, options = quick_world, {"ends_at": night(1) + timedelta(hours=12), "catch_up": catch_up}
    job = Job(world, **options).boot()
    world.advance("3h")
    world.control.reschedule("job", "DTSTART:20270104T050000Z RRULE:FREQ=DAILY;COUNT=2")
    world.advance("3h")
    world.stop(job.worker)
    world.advance("5d")
    job = Job(world, **options).boot()
    world.advance("1m")
    assert job.ran == ran


@pytest.mark.parametrize("key", [None, 1])
def test_an_override_takes_the_chains_timezone_though_its_schedule_has_none(quick_world, key):
    job, name = Job(quick_world, "every 24h", timezone="Asia/Tokyo").boot(), "job:1" if key else "job"
    job.recurring.schedule("job", "every 24h", key=1)
    typed = previews.typed_schedule(quick_world.control, quick_world.status(name), "0 9 * * *", None)
    assert quick_world.control.reschedule(name, "0 9 * * *").schedule == str(typed) == "0 9 * * * Asia/Tokyo"
