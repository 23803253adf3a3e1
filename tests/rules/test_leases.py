"""One pass at a time, fleet-wide, on the manual clock."""

from collections import Counter

import pytest
from dramatiq.results import ResultMissing, Results
from dramatiq.results.backends import StubBackend

from dramatiq_recurring import BackendError, LeaseLost, PassCancelled, current_pass


def test_a_pass_ten_times_its_lease_is_left_alone(world, caplog):
    caplog.set_level("DEBUG", "dramatiq_recurring")
    ran = []
    for _ in range(2):
        app = world.app()

        @app.actor(recurring="every 5s")
        def sweep():
            ran.append(world.seconds)
            if len(ran) == 1:
                world.advance("100s")

        world.boot(app)
    world.advance("101s")
    assert ran == [0, 100]
    assert world.outcomes("sweep") == ["succeeded"] * 2
    assert not caplog.records


def test_a_slow_pass_is_reported_while_it_runs_and_goes_on(world, caplog):
    app, seen = world.app(), []

    @app.actor(recurring="every 1h", warn_after="30s")
    def slow():
        for wait in ("29s", "1s", "1m"):
            world.advance(wait)
            seen.append(len(caplog.records))
        seen.append(world.status("slow").problems)

    world.boot(app)
    world.advance("2m")
    assert seen == [0, 1, 1, ("past its warn deadline",)]
    assert "'slow' has run past its warn deadline of 30s" in caplog.text
    assert world.outcomes("slow") == ["succeeded"]


def test_a_frozen_holder_is_refused_and_its_successor_is_undisturbed(world):
    tokens, refused = [], []

    def boot():
        app = world.app()

        @app.actor(recurring="every 1m", lease_ttl="10s")
        def job():
            this = current_pass()
            tokens.append(this.token)
            if len(tokens) > 1:
                return this.save("from the new holder")
            with world.frozen(worker):
                boot()
                world.advance("15s")
            before = world.status("job")
            for write in (lambda: this.save("late"), lambda: this.progress(1, 2), worker.engine.deadlines.renew):
                try:
                    write()
                except LeaseLost:
                    refused.append(write)
            assert this.stopping
            assert world.status("job") == before
            tokens.append("done")

        worker = world.boot(app)

    boot()
    world.advance("30s")
    assert tokens[0] < tokens[1] and tokens[2] == "done"
    assert len(refused) == 2
    assert world.outcomes("job") == ["lost", "succeeded"]
    assert (
        world.control.store.read(["chain:job"])["chain:job"].record.chain.marks["job"].state == '"from the new holder"'
    )


def test_the_token_refuses_a_holder_that_still_trusts_its_lease(world, monkeypatch):
    """As after a machine's suspension, when its monotonic clock has stood still."""
    states = []

    def boot():
        app = world.app()

        @app.actor(recurring="every 1m", lease_ttl="10s")
        def job():
            this = current_pass()
            if this.attempt > 1 or states:
                states.append(this.state)
                return this.save("new")
            with world.frozen(worker):
                boot()
                world.advance("15s")
            monkeypatch.setattr(world.clock.source, "latest", lambda: 0)
            this.save("late")

        worker = world.boot(app)

    boot()
    world.advance("1m")
    assert states == [None, "new"]
    assert world.outcomes("job") == ["lost", "succeeded", "succeeded"]


def test_a_holder_that_is_cut_off_is_interrupted_before_its_lease_expires(world):
    app, seen = world.app(), []

    def unreachable(*_):
        raise BackendError("cut off")

    @app.actor(recurring="every 5s")
    def job():
        if seen:
            return
        worker.engine.context.store.update = unreachable
        try:
            with world.frozen(worker):
                while world.seconds < 20:
                    world.advance("500ms")
                    worker.engine.guard()
        except LeaseLost:
            seen.append(world.seconds)
            world.clock.workers.append(worker)
            raise
        finally:
            del worker.engine.context.store.update

    worker = world.boot(app)
    world.advance("9s")
    assert seen == [8]
    assert world.outcomes("job")[:2] == ["lost", "succeeded"]


def test_actors_that_share_a_lease_each_get_their_turn(world):
    running, turns, results = [], Counter(), StubBackend()
    called_back, sent = [], []

    def work(name):
        assert not running
        running.append(name)
        turns[name] += 1
        world.advance("1s")
        running.pop()
        return name

    for _ in range(2):
        app = world.app()
        app.broker.add_middleware(Results(backend=results, store_results=True))
        app.actor(lambda: work("greedy"), actor_name="greedy", recurring="every 100ms", singleton="db")
        app.actor(lambda: work("modest"), actor_name="modest", recurring="every 10s", singleton="db")
        app.actor(lambda message, result: called_back.append(result), actor_name="done")
        errand = app.actor(
            lambda: work("errand"), actor_name="errand", singleton="db", max_retries=0, on_success="done"
        )
        world.boot(app)
    world.advance("3s")
    sent = [errand.send() for _ in range(3)]
    with pytest.raises(ResultMissing):
        results.get_result(sent[0])
    world.advance("55s")
    assert turns["errand"] == 3 and turns["modest"] == 6 and turns["greedy"] > 20
    assert called_back == [results.get_result(message) for message in sent] == ["errand"] * 3
    assert set(world.outcomes("greedy") + world.outcomes("modest")) == {"succeeded"}
    assert not any(world.dead_letters.values())


def test_a_singleton_queue_runs_one_message_at_a_time(world):
    log = []

    def work(name):
        log.append(f"+{name}")
        world.advance("2s")
        log.append(f"-{name}")

    for _ in range(3):
        app = world.app(singleton_queues=["billing"])
        app.actor(lambda: work("run"), actor_name="run", recurring="every 1h", queue_name="billing")
        charge = app.actor(work, actor_name="charge", queue_name="billing")
        world.boot(app)
    for name in "abc":
        charge.send(name)
    world.advance("1m")
    assert sorted(log[::2]) == ["+a", "+b", "+c", "+run"]
    assert [start[1:] for start in log[::2]] == [end[1:] for end in log[1::2]]


def test_keyed_chains_have_a_lease_each_unless_the_actor_is_a_singleton(world):
    running, most = Counter(), Counter()

    def work(actor):
        running[actor] += 1
        most[actor] = max(most[actor], running[actor])
        world.advance("8s")
        running[actor] -= 1

    for _ in range(4):
        app = world.app()
        for name, options in {"free": {}, "single": {"singleton": True}}.items():
            app.actor(work, actor_name=name, queue_name=name, **options)
            for key in "ab":
                app.recurring.declare(name, "every 1h", key=key, args=[name])
        world.boot(app, queues=["free" if len(world.clock.workers) < 2 else "single"])
    world.advance("5m")
    assert most == {"free": 2, "single": 1}
    assert [status.passes for status in world.control.status()] == [1] * 4


def test_no_pass_runs_without_the_backend_and_the_chain_recovers(world, monkeypatch):
    app, ran = world.app(), []
    app.actor(lambda: ran.append(world.seconds), actor_name="tick", recurring="every 5s")
    ordinary = app.actor(lambda: ran.append("ordinary"), actor_name="ordinary")
    single = app.actor(lambda: ran.append("single"), actor_name="single", singleton=True)
    world.boot(app)
    world.advance("1s")

    def refuse(*_):
        raise BackendError("read only")

    with monkeypatch.context() as patch:
        patch.setattr(world.backend, "commit", refuse)
        ordinary.send()
        single.send()
        world.advance("21s")
    assert ran == [0, "ordinary"]
    world.advance("8s")
    assert ran.count("single") == 1 and ran[-2:] == [25, 30]


def test_a_claim_whose_reply_was_lost_is_not_a_lost_pass(world, monkeypatch):
    app, ran = world.app(), []
    app.actor(lambda: ran.append(world.seconds), actor_name="tick", recurring="every 1h", max_retries=0)
    world.boot(app)
    commit, lost = world.backend.commit, []

    def lose_first_claim(version, changes, run=""):
        reply = commit(version, changes, run)
        if '"hold"' in changes[0][0].data and not lost:
            lost.append(True)
            raise BackendError("timed out")
        return reply

    monkeypatch.setattr(world.backend, "commit", lose_first_claim)
    world.advance("1s")
    assert lost and len(ran) == 1
    assert world.outcomes("tick") == ["succeeded"]


def test_a_long_wait_earns_a_chain_no_extra_turns(quick_world):
    world, turns = quick_world, []

    def work(name, takes):
        turns.append(name)
        world.advance(takes)

    holder, waiter = world.app(), world.app()
    holder.actor(lambda: work("hold", "10m"), actor_name="hold", queue_name="own", recurring="every 24h", singleton="L")
    waiter.actor(
        lambda: work("fast", "2s"), actor_name="fast", recurring="every 1s from 2027-01-04T00:00:01Z", singleton="L"
    )
    waiter.actor(
        lambda: work("slow", "2s"), actor_name="slow", recurring="every 1s from 2027-01-04T00:00:30Z", singleton="L"
    )
    world.boot(holder)
    world.boot(waiter)
    world.advance("12m")
    assert turns[:21] == ["hold"] + ["fast", "slow"] * 10


def test_declaring_one_key_a_singleton_covers_the_actors_messages(quick_world):
    world, log = quick_world, []

    def work(first=False):
        log.append("start")
        if first:
            sync.send()
        world.advance("10s")
        log.append("end")

    for _ in range(2):
        app = world.app()
        sync = app.actor(work)
        app.recurring.declare(sync, "every 1h", key="k", args=[True], singleton=True)
        world.boot(app)
    world.advance("1m")
    assert log == ["start", "end"] * 2


def test_a_body_that_survives_a_cancellation_is_still_told_of_a_lost_lease(quick_world):
    world, seen = quick_world, []
    app = world.app()

    def boot_another():
        other = world.app()
        other.actor(lambda: None, actor_name="job", recurring="every 1h")
        world.boot(other)

    @app.actor(recurring="every 1h")
    def job():
        with pytest.raises(PassCancelled):
            world.control.cancel("job")
            world.advance("5s")
        with world.frozen(worker):
            boot_another()
            world.advance("130s")
        with pytest.raises(LeaseLost):
            worker.engine.deadlines.renew()
        seen.append("both")

    worker = world.boot(app)
    world.advance("5m")
    assert seen == ["both"]
