"""A lease for each argument, and limits of more than one, on the manual clock."""

import functools
from collections import Counter
from urllib.parse import unquote

import pytest
from dramatiq.results import Results
from dramatiq.results.backends import StubBackend
from msgspec.structs import replace

from dramatiq_recurring import DeclarationError, current_pass
from dramatiq_recurring.backends.store import Apply, Store
from dramatiq_recurring.declaring import limits
from dramatiq_recurring.rules import claims
from dramatiq_recurring.rules.records import BLANK, LEASE_PREFIX, Waiter
from dramatiq_recurring.rules.units import SECOND


class Meter:
    """Bodies that take ten seconds, and the most that ran at once under each name."""

    def __init__(self, world):
        self._world, self._running = world, Counter()
        self.most, self.done = Counter(), []

    def work(self, *names):
        for name in names:
            self._running[name] += 1
            self.most[name] = max(self.most[name], self._running[name])
        self._world.advance("10s")
        self._running.subtract(names)
        self.done.append(names)


def boot_each(world, count, declare):
    """Workers with a queue each, so that a test chooses which of them gets a message. Gives what they declared."""
    declared = []
    for number in range(count):
        app = world.app()
        declared.append(declare(app, f"q{number}"))
        world.boot(app, queues=[f"q{number}"])
    return declared


def test_each_value_has_its_own_lease_however_it_is_passed(world):
    meter = Meter(world)

    def declare(app, queue):
        @app.actor(queue_name=queue, singleton="shop:{shop}")
        def sync(note, shop=5):
            meter.work(str(shop), "all")

        return sync

    a, b, c, d = boot_each(world, 4, declare)
    a.send("by position", 5)
    b.send("by keyword, as text", shop="5")
    c.send("by default")
    d.send("another", shop=6)
    world.advance("2m")
    assert len(meter.done) == 4
    assert meter.most == {"5": 1, "6": 1, "all": 2}


@pytest.mark.parametrize(
    ("first", "second"), [(("a:b", "c"), ("a", "b:c")), (("a}:{b", "c"), ("a", "b}:{c")), (("\\", "x"), ("", "\\x"))]
)
def test_no_value_reaches_anothers_lease(quick_world, first, second):
    meter = Meter(quick_world)
    one, other = boot_each(
        quick_world,
        2,
        lambda app, queue: app.actor(
            lambda a, b: meter.work("all"), actor_name="job", queue_name=queue, singleton="{a}:{b}"
        ),
    )
    one.send(*first)
    other.send(*second)
    quick_world.advance("1m")
    assert meter.most == {"all": 2}


def test_a_pass_and_a_message_share_the_lease_of_their_value(world):
    meter, states = Meter(world), []

    def declare(app, queue):
        def refund(shop_id):
            world.advance("3s")
            states.append({status.name: status.state for status in world.control.status()})
            meter.work(shop_id)

        if queue == "q0":
            return app.actor(refund, queue_name=queue, singleton="shop:{shop_id}")
        settle = app.actor(lambda shop: meter.work(shop), actor_name=queue, queue_name=queue, singleton="shop:{shop}")
        start = "every 1h from 2027-01-04T00:00:01Z"
        return app.recurring.declare(settle, start, key="k", args=["acme" if queue == "q1" else "zenith"])

    refund, *_ = boot_each(world, 3, declare)
    refund.send("acme")
    world.advance("2m")
    assert states == [{"q1:k": "waiting", "q2:k": "scheduled"}]
    assert meter.done == [("zenith",), ("acme",), ("acme",)]
    assert meter.most == {"acme": 1, "zenith": 1}


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"singleton": "shop:{shpo}"}, "no parameter 'shpo'.*Did you mean 'shop'"),
        ({"singleton": "shop:{}"}, "no parameter ''"),
        ({"singleton": "shop:{shpo[id]}"}, "no parameter 'shpo'"),
        ({"singleton": "shop:{1}"}, "no argument at position 1"),
        ({"singleton": "shop:{shop"}, "Write a lone brace twice"),
        ({"concurrency": 2, "concurrency_key": "{account}"}, "no parameter 'account'"),
        ({"concurrency_key": "{shop}"}, "Add concurrency=N"),
        ({"concurrency": 0}, "1 or more"),
    ],
)
def test_a_wrong_limit_is_refused_at_declaration(quick_world, options, error):
    with pytest.raises(DeclarationError, match=error):
        quick_world.app().actor(lambda shop: None, actor_name="job", **options)


def test_a_chain_whose_arguments_cant_name_its_lease_is_refused(quick_world):
    app = quick_world.app()
    job = app.actor(lambda shop: None, actor_name="job", singleton="shop:{shop}")
    with pytest.raises(DeclarationError, match="'shop' names a lease, and is a list"):
        app.recurring.schedule(job, "every 1h", key="k", args=[[1]])


@pytest.mark.parametrize(("args", "cause"), [((), "missing a required argument: 'shop'"), (({},), "is a dict")])
def test_a_message_that_cant_name_its_lease_fails_alone(world, caplog, args, cause):
    app, ran = world.app(), []
    job = app.actor(lambda shop: ran.append(shop), actor_name="job", singleton="shop:{shop}")
    world.boot(app)
    bad = job.send(*args)
    job.send("acme")
    world.advance("1h")
    assert ran == ["acme"]
    assert [message.message_id for message in world.dead_letters["default"]] == [bad.message_id]
    assert cause in caplog.text


def limited(meter, count, **options):
    def declare(app, queue):
        def call(account, shop=None):
            meter.work(account, *([shop] if shop else []))

        return app.actor(call, queue_name=queue, concurrency=count, **options)

    return declare


def test_a_limit_is_reached_and_never_exceeded(world):
    meter = Meter(world)
    for actor in boot_each(world, 5, limited(meter, 3)):
        actor.send("api")
    world.advance("2m")
    assert (len(meter.done), meter.most) == (5, {"api": 3})


def test_a_limit_for_each_key_combines_with_a_singleton(world):
    meter = Meter(world)
    declare = limited(meter, 2, concurrency_key="account:{account}", singleton="shop:{shop}")
    calls = [("A", "a1"), ("A", "a1"), ("A", "a2"), ("A", "a3"), ("B", "b1")]
    for actor, call in zip(boot_each(world, 5, declare), calls, strict=True):
        actor.send(*call)
    world.advance("10m")
    assert len(meter.done) == 5
    assert meter.most == {"A": 2, "B": 1, "a1": 1, "a2": 1, "a3": 1, "b1": 1}


def test_a_message_that_waits_for_its_key_keeps_no_place_on_the_limit():
    """The key's oldest waiter is in line behind `other` in its own process, so it can't ask until `other` has run."""
    oldest, ours = Waiter("oldest", 0, 9 * SECOND), Waiter("ours", SECOND, 9 * SECOND)
    records = [replace(BLANK, waiters=(oldest,)), replace(BLANK, waiters=(ours,))]
    answer, _ = claims.choose(records, [1, 1], "ours", None, 2 * SECOND, 2 * SECOND)
    assert (answer.verdict, answer.lease) == (claims.Verdict.WAIT, 0)
    assert claims.choose([BLANK, records[1]], [1, 1], "other", None, 3 * SECOND, SECOND) == (claims.START, [0, 1])


def test_a_changed_limit_never_exceeds_the_larger(quick_world):
    meter, counts = Meter(quick_world), iter([2, 2, 2, 3, 3, 3])
    for actor in boot_each(quick_world, 6, lambda app, queue: limited(meter, next(counts))(app, queue)):
        actor.send("api")
    quick_world.advance("10m")
    assert (len(meter.done), meter.most) == (6, {"api": 3})


def test_a_dead_workers_slot_is_freed_and_its_next_holder_has_a_higher_token(world):
    tokens = []

    def declare(app, queue):
        @app.actor(queue_name=queue, concurrency=1)
        def call():
            tokens.append((current_pass().token, world.seconds))
            if len(tokens) == 1:
                world.kill(world.clock.workers[0])
                second.send()
                world.advance("1m")

        return call

    first, second = boot_each(world, 2, declare)
    first.send()
    world.advance("2m")
    assert tokens[0][0] < tokens[1][0] and 30 <= tokens[1][1] < 36


def test_idle_leases_are_deleted_and_their_tokens_never_fall(world):
    app, tokens = world.app(), []
    options = {"singleton": "shop:{shop}", "concurrency": 2, "concurrency_key": "{shop}"}
    job = app.actor(lambda shop: tokens.append(current_pass().token), actor_name="job", **options)
    worker = world.boot(app)
    for shop in range(40):
        job.send(shop)
    world.advance("1m")
    assert len(tokens) == 40
    assert list(world.backend.scan(LEASE_PREFIX)) == []
    world.stop(worker)
    world.clock.source.instant -= 3600 * 10**6
    world.boot(app)
    job.send(0)
    world.advance("1s")
    assert tokens[-1] > max(tokens[:-1])


def test_an_idle_lease_that_is_used_again_keeps_no_other_from_being_deleted(world, monkeypatch):
    app, commit, used = world.app(), world.backend.commit, []
    job = app.actor(lambda shop: None, actor_name="job", singleton="shop:{shop}")
    other = Store(world.backend, world.boot(app).engine.context.clock)

    def use_one_first(version, changes, run=""):
        if doomed := [write.key for writes in changes for write in writes if not write.data]:
            used.append(doomed[0])
            other.update([Apply(doomed[0], lambda record, now: replace(record, token=now))])
        return commit(version, changes, run)

    for shop in range(40):
        job.send(shop)
    world.advance("1s")
    monkeypatch.setattr(world.backend, "commit", use_one_first)
    world.advance("12s")
    assert [key for key, _, _ in world.backend.scan(LEASE_PREFIX)] == used and len(used) == 1


def test_a_backlog_on_one_lease_holds_up_no_other(world):
    results, ran, seen = StubBackend(), [], []

    def declare(app, queue):
        app.broker.add_middleware(Results(backend=results, store_results=True))

        @app.actor(queue_name=queue, singleton="shop:{shop}", max_retries=0)
        def refund(shop, number):
            ran.append((shop, number))
            if number is None:
                sent.extend(other.send("acme", number) for number in range(30))
                other.send("zenith", 0)
                world.advance("3s")
                seen.extend([ran[1:], world.control.leases()])
            return number

        return refund

    sent = []
    first, other = boot_each(world, 2, declare)
    first.send("acme", None)
    world.advance("5m")
    assert seen[0] == [("zenith", 0)]
    [lease] = seen[1]
    assert (lease.name, [holder.actor for holder in lease.holders]) == ("key:shop:{acme}", ["refund"])
    assert [results.get_result(message) for message in sent] == list(range(30))
    assert len(ran) == 32 and world.control.leases() == []
    if world.handoff:
        assert lease.waiting == 30
        assert [number for _, number in ran[2:]] == list(range(30))


def test_an_argument_that_a_decorator_supplies_needs_no_value(world):
    app, ran = world.app(), []

    def sync(shop, *, db):
        ran.append((shop, db))

    job = app.actor(functools.wraps(sync)(lambda shop: sync(shop, db="injected")), singleton="shop:{shop}")
    world.boot(app)
    job.send("acme")
    job.send_with_options(args=["zenith"], eta=None)
    world.advance("1s")
    assert ran == [("acme", "injected"), ("zenith", "injected")]


def with_session(fn):
    return functools.wraps(fn)(lambda *args, **kwargs: fn("session", *args, **kwargs))


def with_named_parameters(fn):
    return functools.wraps(fn)(lambda account, page=1: fn("session", account, page))


def lease_of(world, fn, template, *args, **kwargs):
    actor = world.app().actor(fn, actor_name="job", singleton=template)
    [need] = limits.of_options(actor, [{"singleton": template}], ()).needs(args, kwargs)
    return unquote(need.key).removeprefix("lease:key:")


@pytest.mark.parametrize(
    ("template", "args", "kwargs"),
    [
        ("{0}", [7], {}),
        ("{0}", [], {"user": 7}),
        ("{user[id]}", [{"id": 7}], {}),
        ("{user['id']}", [{"id": 7}], {}),
        ("{user.id}", [], {"user": {"id": "7"}}),
        ("{0[ids][1]}", [{"ids": [6, 7]}], {}),
    ],
)
def test_a_position_or_a_field_names_a_lease(quick_world, template, args, kwargs):
    assert lease_of(quick_world, lambda user: None, template, *args, **kwargs) == "{7}"


def test_a_missing_field_is_named(quick_world):
    with pytest.raises(ValueError, match=r"no 'user\[id\]'"):
        lease_of(quick_world, lambda user: None, "{user[id]}", {"name": "x"})


def test_a_lease_behind_a_decorator_that_supplies_the_first_parameter(quick_world):
    def sync(session, account, page=1): ...

    assert lease_of(quick_world, with_session(sync), "{0}", "acme", 2) == "{acme}"
    assert lease_of(quick_world, with_named_parameters(sync), "{account}", "acme", 2) == "{acme}"
    with pytest.raises(ValueError, match="If a decorator supplies a parameter"):
        lease_of(quick_world, with_session(sync), "{account}", "acme")
