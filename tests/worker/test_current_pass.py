from datetime import timedelta

import pytest
from dramatiq.middleware import AsyncIO

from dramatiq_recurring import LeaseLost, current_pass, fan_out


def test_last_success_at_is_the_start_of_that_pass(world):
    app, seen = world.app(), []

    @app.actor(recurring="every 1m", max_retries=0)
    def job():
        this = current_pass()
        seen.append((this.chain, this.scheduled_at, this.last_success_at, this.stopping))
        world.advance("5s")
        if len(seen) == 2:
            raise RuntimeError

    world.boot(app)
    world.advance("2m")
    minutes = [world.start + timedelta(minutes=n) for n in range(3)]
    assert seen == [
        ("job", at, last, False) for at, last in zip(minutes, [None, world.start, world.start], strict=True)
    ]


def test_state_survives_failures_crashes_and_deploys(world):
    seen = []

    def boot(schedule):
        app = world.app()

        @app.actor(recurring=schedule, max_retries=0)
        def job():
            seen.append(current_pass().state)
            current_pass().save({"cursor": len(seen), "text": "é\x00\ud800"})
            if len(seen) == 1:
                raise RuntimeError
            if len(seen) == 2:
                world.kill(worker)

        worker = world.boot(app)

    boot("every 1m")
    world.advance("1m")
    boot("every 2m")
    world.advance("2m")
    assert seen[:3] == [None, *({"cursor": n, "text": "é\x00\ud800"} for n in (1, 2))]


@pytest.mark.parametrize(
    ("state", "complaint"),
    [
        ({1, 2}, "not JSON"),
        ({1: "a"}, "would come back as text"),
        (float("nan"), "not JSON"),
        pytest.param("x" * 70_000, "over the limit of 65,536", id="long text"),
        pytest.param([[0] * 1000] * 1_000_000, "over the limit", id="a billion numbers"),
    ],
)
def test_bad_state_is_refused_and_the_old_is_kept(quick_world, state, complaint):
    app, seen = quick_world.app(), []

    @app.actor(recurring="every 1m")
    def job():
        seen.append(current_pass().state)
        current_pass().save("good")
        with pytest.raises(ValueError, match=complaint):
            current_pass().save(state)

    quick_world.boot(app)
    quick_world.advance("1m")
    assert seen == [None, "good"]
    assert quick_world.outcomes("job") == ["succeeded"] * 2


def test_progress_reaches_status_and_fan_out_feeds_it(world):
    app, seen = world.app(), []

    @app.actor(recurring="every 1h", fan_out_limit=2)
    def job():
        for step in (lambda: current_pass().progress(3, 10), lambda: fan_out(lambda _: current_pass().chain, range(5))):
            result = step()
            world.advance("2s")
            running = world.status("job").running
            seen.append((running.done, running.total))
        seen.append({outcome.value for outcome in result})

    world.boot(app)
    world.advance("1m")
    assert seen == [(3, 10), (5, 5), {"job"}]


def test_a_pass_that_has_ended_can_write_nothing(quick_world):
    app, kept = quick_world.app(), []
    app.actor(lambda: kept.append(current_pass()), actor_name="job", recurring="every 1h")
    quick_world.boot(app)
    quick_world.advance("1s")
    with pytest.raises(LeaseLost):
        kept[0].save("late")


def test_an_actor_called_directly_gets_a_detached_pass(quick_world):
    app, states = quick_world.app(), []

    @app.actor(recurring="0 0 1 1 *")
    def inner():
        current_pass().save("inner")
        current_pass().next_in("5s")
        return current_pass()

    @app.actor(recurring="every 1m")
    def outer():
        states.append(current_pass().state)
        inner()

    detached = inner()
    assert (detached.chain, detached.token, detached.attempt, detached.state, detached.stopping) == (
        "",
        0,
        1,
        None,
        False,
    )
    quick_world.boot(app)
    quick_world.advance("1m")
    assert states == [None, None]


def test_an_async_actor_has_its_pass(world):
    app, seen = world.app(), []
    app.broker.add_middleware(AsyncIO())

    @app.actor(recurring="every 5s")
    async def job():
        seen.append((current_pass().chain, current_pass().state))
        current_pass().save(len(seen))

    world.boot(app)
    world.advance("5s")
    assert seen == [("job", None), ("job", 1)]
