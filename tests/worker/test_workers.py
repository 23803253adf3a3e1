"""Chains, messages and sequences under real `dramatiq` commands."""

from itertools import pairwise

import redis

from examples.fake_github import FakeGitHub
from tests.fleet import assert_no_overlap


def test_chains_keep_their_grid_and_never_overlap_across_processes(either_fleet):
    fleet = either_fleet
    fleet.write("""
        from dramatiq.middleware import AsyncIO
        broker, _ = set_up()
        broker.add_middleware(AsyncIO())

        @dramatiq.actor(recurring="every 200ms", queue_name="slow")
        def slow():
            note("start")
            time.sleep(0.5)
            note("end")

        @dramatiq.actor(recurring="every 2s")
        async def crossing():
            note("crossed")
    """)
    command = fleet.start(processes=2)
    starts, crossed = fleet.wait_for("start", 3), fleet.wait_for("crossed", 3)
    assert_no_overlap(fleet.events(chain="slow"))
    for events, period in ((starts, 200), (crossed, 2000)):
        gaps = [round((b.occurrence - a.occurrence) * 1000) for a, b in pairwise(events)]
        assert all(gap > 0 and gap % period == 0 for gap in gaps)
        assert all(event.at >= event.occurrence for event in events)
        assert all(a.token < b.token for a, b in pairwise(events))
    assert "WARNING" not in command.log and "ERROR" not in command.log


def test_workers_with_wrong_clocks_run_each_occurrence_once_and_not_early(either_fleet):
    fleet = either_fleet
    fleet.write("""
        import dramatiq.common
        true_time, true_ns, skew = time.time, time.time_ns, int(os.environ["SKEW"])
        time.time = dramatiq.common.time = lambda: true_time() + skew
        time.time_ns = lambda: true_ns() + skew * 10**9
        set_up()

        @dramatiq.actor(recurring="every 2s")
        def tick():
            note("tick", at=true_time())
    """)
    fleet.start(SKEW="300", wait=False)
    fleet.start(SKEW="-300")
    ticks = fleet.wait_for("tick", 3)
    assert all(tick.at >= tick.occurrence for tick in ticks)
    assert all(a.occurrence < b.occurrence for a, b in pairwise(ticks))


def test_singleton_messages_take_turns_and_hold_up_no_other_message(fleet):
    fleet.write("""
        set_up(singleton_queues=["billing"])

        def work(lease, n):
            note("start", lease=lease, n=n)
            wait_for("go")
            note("end", lease=lease, n=n)

        charge = dramatiq.actor(work, actor_name="charge", queue_name="billing", max_retries=0)
        rebuild = dramatiq.actor(work, actor_name="rebuild", singleton=True, max_retries=0)

        @dramatiq.actor
        def ping():
            note("ping")
    """)
    command = fleet.start(processes=2)
    fleet.run("""
        for n in range(60):
            charge.send("queue", n)
            rebuild.send("actor", n)
        ping.send()
    """)
    fleet.wait_for("ping")
    fleet.set("go")
    for lease in ("queue", "actor"):
        assert sorted(event.n for event in fleet.wait_for("end", 60, lease=lease)) == list(range(60))
        assert_no_overlap(fleet.events(lease=lease))
    assert "WARNING" not in command.log


def test_waiting_singleton_messages_outlive_their_worker(fleet):
    fleet.write("""
        set_up()

        @dramatiq.actor(singleton=True)
        def rebuild(n):
            note("start")
            while WORKER == "w1" and not current_pass().stopping:
                time.sleep(0.02)
            note("end", n=n)
    """)
    fleet.run("for n in range(30): rebuild.send(n)")
    first = fleet.start()
    fleet.wait_for("start")
    first.terminate()
    assert first.wait() == 0
    fleet.start()
    assert sorted(event.n for event in fleet.wait_for("end", 30)) == list(range(30))


def test_passes_and_ordinary_messages_starve_neither_each_other(make_fleet, redis_server):
    fleet = make_fleet(redis_server.url)
    fleet.write("""
        _, recurring = set_up()

        @dramatiq.actor
        def sweep():
            note("swept")
            time.sleep(0.05)

        @dramatiq.actor
        def chore():
            note("chore")
            time.sleep(0.1)

        for key in range(20):
            recurring.declare(sweep, "every 100ms", key=key)
    """)
    fleet.run("for _ in range(3000): chore.send()")
    fleet.start(threads=2)
    fleet.wait_for("chore", 15)
    fleet.wait_until(lambda: len({event.chain for event in fleet.events("swept")}) == 20)


def test_a_sequence_runs_in_order_on_two_queues_through_a_failure_a_skip_and_a_crash(fleet):
    fleet.write("""
        _, recurring = set_up(lease_ttl="3s")

        def step(name):
            note("step", name=name)
            if name == "b":
                raise RuntimeError
            if name == "d" and current_pass().attempt == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        for name, queue in zip("abcde", ["odd", "even"] * 3):
            dramatiq.actor(lambda n=name: step(n), actor_name=name, queue_name=queue, only_if=lambda n=name: n != "c")
        recurring.sequence("ops", "every 1h", list("abcde"))
    """)
    for queue in ("odd", "even", "even"):
        fleet.start("--queues", queue, wait=False)
    fleet.wait_until(lambda: fleet.control.status() and len(fleet.outcomes("ops")) == 6)
    assert "".join(event.name for event in fleet.events("step")) == "abdde"
    assert {event.name for event in fleet.events("step", worker="w1")} == {"a", "e"}
    assert fleet.outcomes("ops") == ["succeeded", "failed", "skipped", "lost", "succeeded", "succeeded"]


def test_control_reaches_live_workers(fleet):
    fleet.write("""
        _, recurring = set_up()

        @dramatiq.actor
        def sync(tenant):
            note("start")
            wait_for("never")
    """)
    fleet.start()
    fleet.run("recurring.schedule(sync, '0 0 1 1 *', key='acme', args=['acme'])")
    fleet.control.trigger("sync:acme")
    fleet.wait_for("start")
    assert fleet.control.cancel("sync:acme")
    assert fleet.wait_until(lambda: fleet.control.history("sync:acme"))[0].error == "PassCancelled"


def test_a_poll_cut_short_by_its_time_limit_resumes_from_its_cursor(fleet, redis_server):
    fleet.write("""
        from examples.reaction_poll import Comments, poll
        set_up()
        comments = Comments(range(1, 257))

        @dramatiq.actor(recurring="after 1s", time_limit=1000, fan_out_limit=1)
        def poll_reactions():
            note("start", cursor=current_pass().state, monotonic=time.monotonic())
            poll(os.environ["API"], comments)
    """)
    with FakeGitHub(latency=0.24) as github:
        fleet.start(API=github.url)
        _, second = fleet.wait_for("start", 2)[:2]
        resumed = fleet.wait_until(lambda: [r for r in github.requests if r.started > second.monotonic])
        before = [request for request in github.requests if request.started < second.monotonic]
    cut_short = fleet.control.history("poll_reactions")[-1]
    freed = (cut_short.started_at + cut_short.duration).timestamp() - (second.at - second.monotonic)
    assert cut_short.error == "TimeLimitExceeded"
    assert all(request.ended < freed for request in before)
    assert resumed[0].comment_id == second.cursor["after"] + 1 > 1
    assert github.peak == 1
    assert not redis.Redis.from_url(redis_server.url).keys(f"{fleet.namespace}:*XQ*")


def test_a_worker_counts_the_passes_of_chains_and_not_leased_messages(quick_world):
    world, app, seen = quick_world, quick_world.app(), []

    def look():
        world.advance("30s")
        seen.extend(worker.running for worker in world.control.workers())

    app.actor(look, actor_name="chain", recurring="0 1 * * *")
    message = app.actor(look, actor_name="message", singleton=True)
    world.boot(app)
    message.send()
    world.advance("1h")
    assert seen == [0, 1]
