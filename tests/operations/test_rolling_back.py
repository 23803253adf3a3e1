"""A deploy reaches every chain, destroys nothing, and can be rolled back."""

from datetime import timedelta

import pytest

from dramatiq_recurring import current_pass

from .jobs import NIGHTLY, Job, night

HOUR = timedelta(hours=1)


def deploy(world, app, down_for="2m"):
    """Replaces every worker with one of this app."""
    for worker in list(world.clock.workers):
        world.stop(worker)
    world.advance(down_for)
    world.boot(app)
    for _ in range(3):
        world.advance("10s")
    return app


def counting(world, log, *names, **options):
    """An app whose actors note each pass's key or actor, its occurrence, and a count that they keep as their state."""
    app = world.app()

    def count(name):
        this = current_pass()
        this.save((this.state or 0) + 1)
        log.append((this.chain.partition(":")[2] or name, this.scheduled_at, this.state))

    for name in names:
        app.actor(lambda name=name: count(name), actor_name=name, **options)
    return app


def web_process(world, app):
    """The app's middleware on the fleet's backend, with no worker."""
    app.recurring._store = world.control.store
    return app.recurring


@pytest.mark.parametrize(
    ("option", "actors", "own", "followed", "kept"),
    [
        ("catch_up", "all", "once", [0, 1, 2, 3], [2, 3]),
        ("max_lateness", "1h", "2d", [3], [2, 3]),
        ("ends_at", night(3), night(9), [2], [2, 3]),
    ],
)
def test_run_time_chains_follow_their_actors_options_unless_they_have_their_own(
    quick_world, option, actors, own, followed, kept
):
    world, log = quick_world, []
    recurring = deploy(world, counting(world, log, "job")).recurring
    recurring.schedule_many("job", {"plain": NIGHTLY, "own": {"schedule": NIGHTLY, option: own}})
    deploy(world, counting(world, log, "job", **{option: actors}))
    deploy(world, counting(world, log, "job", **{option: actors}), down_for="3d")
    world.advance("1d")
    assert [at for key, at, _ in log if key == "plain"] == list(map(night, followed))
    assert [at for key, at, _ in log if key == "own"] == list(map(night, kept))


def test_run_time_chains_follow_their_actors_jitter(quick_world):
    world, log = quick_world, []
    deploy(world, counting(world, log, "job")).recurring.schedule("job", NIGHTLY, key="acme")
    deploy(world, counting(world, log, "job", jitter="1h"))
    world.advance("1d")
    [(_, at, _)] = log
    assert night(0) < at < night(0) + HOUR


def test_a_run_time_chain_that_had_ended_goes_on_when_its_actors_end_is_lifted(quick_world):
    world, log = quick_world, []
    deploy(world, counting(world, log, "job", ends_at=night(1))).recurring.schedule("job", NIGHTLY, key="acme")
    world.advance("3d")
    deploy(world, counting(world, log, "job"))
    world.advance("1d")
    assert [at for _, at, _ in log] == [night(0), night(3)]


def test_the_same_chains_go_on_through_a_rename_its_rollback_and_its_return(world):
    log = []

    def release(name, **options):
        app = deploy(world, counting(world, log, name, recurring=NIGHTLY, **options))
        assert [status.name for status in world.control.status()][:1] == [name]
        return app

    release("old").recurring.schedule_many("old", dict.fromkeys(["tenant", "held"], NIGHTLY))
    world.control.pause("old:held", "unpaid")
    for name in ("new", "old", "new"):
        world.advance("1d")
        release(name, **{"renamed_from": "old"} if name == "new" else {})
        assert world.status(f"{name}:held").reason == "unpaid"
    world.advance("1d")
    expected = [(night(number), number + 1) for number in range(4)]
    assert [(at, count) for key, at, count in log if key == "tenant"] == expected
    assert [(at, count) for key, at, count in log if key != "tenant"] == expected
    assert [status.name for status in world.control.status()] == ["new", "new:held", "new:tenant"]
    assert len(world.control.history("old")) == len(world.control.history("new")) == 4


def test_a_web_process_with_the_old_name_still_cancels_moves_and_makes_one_offs(quick_world):
    world, log = quick_world, []
    deploy(world, counting(world, log, "old")).recurring.schedule_many("old", {"gone": night(0), "moved": night(0)})
    deploy(world, counting(world, log, "new", renamed_from="old"))
    web = web_process(world, counting(world, log, "old"))
    assert web.unschedule("old", key="gone")
    web.schedule("old", night(2), key="moved")
    web.schedule("old", night(1), key="made")
    world.advance("3d")
    assert log == [("made", night(1), 1), ("moved", night(2), 1)]


def test_a_message_for_the_old_name_runs_as_the_renamed_actor(world):
    ran = []
    old, new = world.app(), world.app()
    old.actor(lambda text: None, actor_name="old").send("queued")
    new.actor(lambda text: ran.append(text), actor_name="new", renamed_from="old")
    world.boot(new)
    world.advance("1m")
    assert ran == ["queued"]
    assert not any(world.dead_letters.values())


def test_a_step_that_is_absent_for_one_deploy_keeps_its_state(quick_world):
    world, log = quick_world, []
    for steps in ("ab", "a", "ab"):
        app = counting(world, log, *steps)
        app.recurring.sequence("ops", NIGHTLY, list(steps))
        deploy(world, app)
        world.advance("1d")
    assert [(at, count) for step, at, count in log if step == "b"] == [(night(0), 1), (night(2), 2)]


def test_a_declared_one_off_that_is_changed_and_rolled_back_runs_once_at_each_time(quick_world):
    world, log = quick_world, []
    for number in (0, 1, 0, 1):
        deploy(world, counting(world, log, "job", recurring=night(number)))
        world.advance("1d")
    assert [at for _, at, _ in log] == [night(0), night(1)]


def test_a_one_off_does_not_repeat_a_night_of_the_schedule_that_it_replaces(quick_world):
    world, log = quick_world, []
    for schedule in (NIGHTLY, night(0)):
        deploy(world, counting(world, log, "job", recurring=schedule))
        world.advance("2d")
    assert [at for _, at, _ in log] == [night(0), night(1)]


@pytest.mark.parametrize("nights", [1, 2])
def test_a_one_off_does_not_repeat_a_night_that_jitter_put_after_the_chains_creation(quick_world, nights):
    world, log = quick_world, []
    world.advance(night(0) - world.clock.now)
    for schedule in (NIGHTLY, night(0)):
        deploy(world, counting(world, log, "job", recurring=schedule, jitter="1h"))
        world.advance(timedelta(days=nights) - 2 * HOUR)
    assert [at.date() for _, at, _ in log] == [night(number).date() for number in range(nights)]


@pytest.mark.parametrize("between", [night(9), "0 3 1 6 *", "every 1d from 2027-01-01T09:00:00Z"])
def test_a_one_off_does_not_repeat_a_night_of_an_earlier_schedule(quick_world, between):
    world, log = quick_world, []
    for schedule in (NIGHTLY, between, night(0)):
        deploy(world, counting(world, log, "job", recurring=schedule))
        world.advance("2d")
    assert [at for _, at, _ in log].count(night(0)) == 1


def test_a_one_off_runs_a_night_that_the_schedule_missed(quick_world):
    world, log = quick_world, []
    for schedule, down_for in ((NIGHTLY, "2m"), (NIGHTLY, "2d"), (night(0), "2m")):
        deploy(world, counting(world, log, "job", recurring=schedule), down_for)
    assert [at for _, at, _ in log] == [night(1), night(0)]


def test_rolling_back_a_one_off_that_has_yet_to_run_repeats_no_later_night(quick_world):
    world, log = quick_world, []
    for down_for in ("2m", "2d"):
        deploy(world, counting(world, log, "job", recurring=NIGHTLY), down_for)
    world.control.pause("job")
    for schedule in (night(0), NIGHTLY):
        deploy(world, counting(world, log, "job", recurring=schedule))
    world.control.resume("job")
    world.advance("1h")
    assert [at for _, at, _ in log] == [night(1)]


def test_a_one_off_runs_a_night_that_failed_but_not_those_beside_it(quick_world):
    world, job = quick_world, Job(quick_world).boot()
    job.broken.add(night(1))
    world.advance("3d")
    for number in range(3):
        deploy(world, (job := Job(world, night(number))).app)
        assert job.ran == ([night(1)] if number == 1 else [])


@pytest.mark.parametrize("fails", [False, True])
def test_a_one_off_for_the_night_that_is_running_runs_only_if_that_pass_fails(quick_world, fails):
    world, ran = quick_world, []
    app = world.app()

    def job():
        ran.append(current_pass().scheduled_at)
        if len(ran) == 1:
            app.recurring.schedule("job", night(0), key="acme")
            assert not fails

    app.actor(job, actor_name="job", max_retries=0)
    deploy(world, app).recurring.schedule("job", NIGHTLY, key="acme")
    world.advance("3h")
    assert ran == [night(0)] * (1 + fails)


def test_a_one_off_from_before_all_that_the_chain_remembers_is_reported_as_missed(quick_world):
    world, job = quick_world, Job(quick_world, "0 * * * *").boot()
    job.broken.update(night(0) + 2 * number * HOUR for number in range(20))
    world.advance("2d")
    assert night(0) + HOUR in job.ran
    deploy(world, (job := Job(world, night(0) + HOUR)).app)
    assert job.ran == [] and world.status("job").missed == 1


def test_renaming_a_parameter_that_one_chains_lease_names_stops_that_chain_alone(world):
    ran = []
    app = world.app()
    app.actor(lambda account: None, actor_name="sync")
    deploy(world, app)
    app.recurring.schedule("sync", NIGHTLY, key="leased", args=[1], singleton="account:{account}")
    app.recurring.schedule("sync", NIGHTLY, key="plain", args=[2])
    app = world.app()
    app.actor(lambda customer: ran.append(customer), actor_name="sync", max_retries=0)
    deploy(world, app)
    world.advance("2d")
    status = world.status("sync:leased")
    assert ran == [2, 2]
    assert "unreadable" not in status.problems and "account" in status.last.error


def test_with_no_worker_alive_a_declared_chain_is_not_taken_for_an_orphan(quick_world):
    world, job = quick_world, Job(quick_world).boot()
    world.control.pause("job", "a reason")
    world.stop(job.worker)
    world.advance("20s")
    assert "orphaned" not in world.status("job").problems
    assert [finding.kind for finding in world.control.findings()] == ["no_workers"]
    for control in (world.control, web_process(world, Job(world).app)):
        with pytest.raises(ValueError, match="force"):
            control.remove("job")
    assert world.status("job").reason == "a reason"
    world.control.remove("job", force=True)
    assert world.control.status() == []


def test_a_chain_that_the_app_lacks_is_an_orphan_even_with_no_worker_alive(quick_world):
    world = quick_world
    world.stop(Job(world).boot().worker)
    world.advance("20s")
    web_process(world, Job(world, None).app).remove("job")
    assert world.control.status() == []
