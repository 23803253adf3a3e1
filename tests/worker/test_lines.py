"""Messages that wait for a lease in the backend, on the manual clock."""

import gc
import logging
import threading

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker
from dramatiq.results import Results
from dramatiq.results.backends import StubBackend
from msgspec.structs import replace

from dramatiq_recurring import BackendError, Recurring
from dramatiq_recurring.backends import MemoryBackend
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.backends.lines import waiting_messages
from dramatiq_recurring.backends.store import Apply
from dramatiq_recurring.operations import leases
from dramatiq_recurring.rules import lines
from dramatiq_recurring.rules.records import Hold
from dramatiq_recurring.rules.units import SECOND
from dramatiq_recurring.worker.waiting import serving
from tests.fleet import wait_until
from tests.world import World


@pytest.fixture
def world(backend):
    with World(backend, handoff=True) as world:
        yield world


class Shop:
    """Workers that all have the same actors. A message's `during` is called while it holds its leases."""

    def __init__(self, world, workers=2, middleware=list, **actors):
        self.world, self.ran, self.during, self.workers = world, [], {}, []
        for _ in range(workers):
            self.app = world.app()
            for each in middleware():
                self.app.broker.add_middleware(each)
            for name, options in actors.items():
                setattr(self, name, self.app.actor(self._run, actor_name=name, **options))
            self.workers.append(world.boot(self.app))
        world.advance("5s")

    def _run(self, key, n=0):
        self.ran.append((key, n))
        self.during.pop((key, n), lambda: None)()
        return n

    def while_held(self, actor, key, then, seconds="1s"):
        """Gives the leases as they were just before that holder ended."""
        seen = []
        self.during[key, -1] = lambda: (then(), self.world.advance(seconds), seen.extend(self.world.control.leases()))
        actor.send(key, -1)
        self.world.advance("1m")
        assert self.ran.pop(0) == (key, -1)
        return {lease.name: lease for lease in seen}

    def left_behind(self):
        return [row[0] for prefix in ("line:", "waiting:") for row in self.world.backend.scan(prefix)]


BY_KEY = {"singleton": "shop:{key}"}


def test_a_worker_keeps_no_copy_of_the_messages_that_it_has_stored(quick_world):
    shop, kept = Shop(quick_world, sync=BY_KEY), []

    def send_and_look():
        for n in range(50):
            shop.sync.send("acme", n)
        quick_world.advance("1s")
        for key in shop.left_behind():
            kept.append(any(worker.engine.context.store.cached(key).waiting for worker in shop.workers))

    shop.while_held(shop.sync, "acme", send_and_look)
    assert len(kept) == 51 and sum(kept) <= 1
    assert len(shop.ran) == 50


def test_a_line_behind_its_own_actor_seldom_asks_and_yet_goes_on_at_once(quick_world, monkeypatch):
    world, asked, times = quick_world, [], []
    shop, peek = Shop(world, sync=BY_KEY), serving.peek
    monkeypatch.setattr(serving, "peek", lambda *args: asked.append(world.seconds) or peek(*args))
    shop.during["acme", -1] = lambda: (shop.sync.send("acme"), world.advance("1.1s"), times.append(world.seconds))
    shop.during["acme", 0] = lambda: times.append(world.seconds)
    shop.sync.send("acme", -1)
    world.advance("1m")
    ended, next_began = times
    assert next_began == ended and 0 < len(asked) < 10


def test_those_that_wait_run_in_the_order_sent_whichever_process_stored_them(world):
    shop = Shop(world, 3, sync=BY_KEY)

    def deal_round_the_consumers():
        for n in range(10):
            shop.sync.send("acme", n)
        queue = world.queues["default"].queue
        queue.extend([queue.popleft() for _ in range(4)])

    seen = shop.while_held(shop.sync, "acme", deal_round_the_consumers)
    assert seen["key:shop:{acme}"].waiting == 10
    assert shop.ran == [("acme", n) for n in range(10)] and not shop.left_behind()


def test_actors_that_share_a_lease_go_by_priority_and_then_by_sending(world):
    shop = Shop(world, sync=BY_KEY | {"priority": 5}, close=BY_KEY | {"priority": 5}, urgent=BY_KEY)

    def send():
        for n, actor in enumerate([shop.sync, shop.sync, shop.close, shop.sync, shop.close, shop.urgent, shop.urgent]):
            actor.send("acme", n)

    shop.while_held(shop.sync, "acme", send)
    assert [n for _, n in shop.ran] == [5, 6, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("sent", ["before", "after"])
def test_actors_that_share_a_lease_keep_their_order_through_a_restart(quick_world, monkeypatch, sent):
    world, actors = quick_world, {"close": {"singleton": "shop:{0}"}, "sync": BY_KEY}
    shop = Shop(world, **actors)

    def queue_and_stop():
        for n in range(3):
            shop.sync.send("acme", n)
        if sent == "before":
            shop.close.send("acme", 3)
        world.advance("1s")
        for worker in shop.workers:
            worker.engine.drain()

    shop.while_held(shop.sync, "acme", queue_and_stop)
    for worker in shop.workers:
        world.stop(worker)
    if sent == "after":
        shop.close.send("acme", 3)
    with monkeypatch.context() as patch:
        # The new worker comes upon the later message first.
        patch.setattr(serving.random, "sample", lambda *_: ["close"])
        restarted = Shop(world, 1, **actors)
    world.advance("5s")
    assert restarted.ran == [("acme", n) for n in range(4)]


def test_a_message_that_waits_for_its_own_keys_limit_holds_up_no_lease_that_all_keys_need(quick_world):
    bank = {"concurrency": 1, "concurrency_key": "bank:{key}"}
    shop = Shop(quick_world, 3, export=bank, refund=bank | {"singleton": "ledger"})

    def refund_while_the_ledger_is_taken():
        shop.during["b", 0] = lambda: ([shop.refund.send(key, 1) for key in "ab"], quick_world.advance("1s"))
        shop.refund.send("b", 0)

    shop.while_held(shop.export, "a", refund_while_the_ledger_is_taken, "10s")
    assert shop.ran == [("b", 0), ("b", 1), ("a", 1)]


def test_a_higher_broker_priority_goes_first(quick_world):
    shop = Shop(quick_world, sync=BY_KEY)
    shop.while_held(
        shop.sync, "a", lambda: [shop.sync.send_with_options(args=["a", n], broker_priority=n % 2) for n in range(4)]
    )
    assert [n for _, n in shop.ran] == [1, 3, 0, 2]


def test_one_keys_backlog_under_a_shared_limit_keeps_its_order_and_holds_up_no_other_key(quick_world):
    shop = Shop(quick_world, 3, sync=BY_KEY | {"concurrency": 2})

    def fill_the_limit_and_send():
        shop.during["other", 0] = lambda: (send(), quick_world.advance("1s"))
        shop.sync.send("other", 0)

    def send():
        for n in range(100):
            shop.sync.send("big", n)
        shop.sync.send("small", 0)

    shop.during["big", 0] = lambda: quick_world.advance("5s")
    shop.while_held(shop.sync, "first", fill_the_limit_and_send, "2s")
    assert shop.ran == [("other", 0), ("big", 0), ("small", 0), *[("big", n) for n in range(1, 100)]]
    assert not shop.left_behind()


def test_a_line_that_no_worker_can_run_is_passed_over_and_reported(quick_world):
    world = quick_world
    shop = Shop(world, 1, sync=BY_KEY)
    old = Shop(world, 1, retired=BY_KEY | {"queue_name": "old"})

    def store_and_stop():
        old.retired.send("acme", 1)
        world.advance("1s")
        world.stop(old.workers[0])
        shop.sync.send("acme", 2)

    old.workers[0].engine.context.queues = {"old"}
    shop.while_held(shop.sync, "acme", store_and_stop)
    world.advance("2m")
    [finding] = leases.findings(world.control.store)
    assert shop.ran == [("acme", 2)] and finding.needs_person and "1 messages of 'retired'" in finding.message

    back = Shop(world, 1, retired={})
    assert back.ran == [("acme", 1)] and not shop.left_behind()


def test_an_operator_sees_and_drops_what_waits(world):
    shop, seen = Shop(world, sync=BY_KEY), []

    def send_and_drop():
        sent = [shop.sync.send("acme", n).message_id for n in range(150)]
        world.advance("1s")
        store = world.control.store
        assert waiting_messages(store) == {("sync", "key:shop:{key}"): 150}
        assert [each.message_id for each in leases.waiting(store, "key:shop:{acme}", 3)] == sent[:3]
        seen.extend([leases.drop(store, "key:shop:{other}"), leases.drop(store, "key:shop:{acme}")])

    shop.while_held(shop.sync, "acme", send_and_drop)
    assert seen == [0, 150] and not shop.ran and not shop.left_behind()


def test_messages_that_wait_for_a_chains_own_lease_are_shown(quick_world):
    shop = Shop(quick_world, 0)
    for _ in range(2):
        app = quick_world.app()
        report = app.actor(lambda key="", n=0: shop._run(key, n), actor_name="report", recurring="0 3 * * *")
        quick_world.boot(app)
    seen = shop.while_held(report, "", lambda: [report.send("", n) for n in range(5)])
    assert [(each.name, len(each.holders), each.waiting) for each in seen.values()] == [("chain:report", 1, 5)]


def test_a_renamed_actors_line_is_found_by_either_name(quick_world):
    Shop(quick_world, 1, old={"singleton": True}).old.send("acme")
    quick_world.advance("1s")
    quick_world.stop(quick_world.clock.workers[0])
    shop, found = Shop(quick_world, new={"singleton": True, "renamed_from": "old"}), []

    def send_and_look():
        shop.new.send("acme", 1)
        quick_world.advance("1s")
        found.extend(len(quick_world.control.waiting(name)) for name in ("old", "new"))

    shop.while_held(shop.new, "acme", send_and_look)
    assert found == [1, 1]


def test_a_chain_that_waits_in_two_processes_is_counted_once(quick_world):
    world, counts = quick_world, []
    for queue in ("a", "b", "c"):
        app = world.app()
        for n in range(3):
            app.actor(print, actor_name=f"c{n}", recurring="every 1h from 2027-01-04T00:00:02Z", singleton="ledger")

        @app.actor(singleton="ledger")
        def hog():
            for _ in range(3):
                world.advance("20s")
                counts.extend(lease.waiting for lease in world.control.leases())

        world.boot(app, queues=["default", queue])
    hog.send()
    world.advance("1s")
    assert counts[1:] == [3, 3]


def test_a_killed_holders_message_is_first_again_and_is_dead_lettered_after_three_losses(quick_world):
    world = quick_world
    shop, seen = Shop(world, 5, sync=BY_KEY), []

    def die():
        [worker] = [w for w in world.clock.workers if w.engine.deadlines.passes]
        world.kill(worker)
        seen.extend((lease.holders[0].silent, lease.waiting) for lease in world.control.leases())
        shop.during["acme", 0] = die
        # Nothing that it does from here on reaches the backend.
        worker.engine.writer.submit = lambda *_, **__: None

    shop.during["acme", 0] = die
    shop.while_held(shop.sync, "acme", lambda: [shop.sync.send("acme", n) for n in range(3)])
    world.advance("5m")
    assert [n for _, n in shop.ran] == [0, 0, 0, 1, 2] and seen == [(True, 2)] * 3
    assert [message.args for message in world.dead_letters["default"]] == [("acme", 0)] and not shop.left_behind()


def test_it_is_still_the_message_that_was_sent(world):
    heard, results = [], StubBackend()

    class Witness(dramatiq.Middleware):
        def after_ack(self, broker, message):
            heard.append((message.args[1], message.queue_name, message.options.get("retries", 0)))

    options = {"store_results": True, "max_retries": 1, "min_backoff": 10, "max_backoff": 10}
    shop, sent = Shop(world, 2, lambda: [Witness(), Results(backend=results)], sync=BY_KEY | options), []
    shop.during["acme", 1] = lambda: 1 / 0
    shop.while_held(shop.sync, "acme", lambda: sent.extend(shop.sync.send("acme", n) for n in range(3)))
    assert [results.get_result(message) for message in sent] == [0, 1, 2]
    assert sorted(heard) == [(n, "default", retries) for n, retries in [(-1, 0), (0, 0), (1, 1), (1, 1), (2, 0)]]


class Skips(dramatiq.Middleware):
    def __init__(self, skipped):
        self._skipped = skipped

    def after_skip_message(self, broker, message):
        self._skipped.append(message.args)


def test_skip_drops_only_what_finds_another_run_at_work(backend, handoff):
    with World(backend, handoff) as world:
        skipped = []
        shop = Shop(world, 2, lambda: [Skips(skipped)], sync=BY_KEY | {"when_busy": "skip"})
        shop.while_held(shop.sync, "acme", lambda: (shop.sync.send("acme", 0), shop.sync.send("zenith", 0)))
        assert (shop.ran, skipped) == ([("zenith", 0)], [("acme", 0)])


@pytest.mark.parametrize("why", ["its own hold", "a silent holder", "a dead holder", "an outage"])
def test_skip_drops_nothing_for(handoff, monkeypatch, why):
    with World(MemoryBackend(), handoff) as world:
        shop = Shop(world, sync=BY_KEY | {"when_busy": "skip"})
        message = shop.sync.message("acme", 0)

        def during():
            [holder] = [worker for worker in shop.workers if worker.engine.deadlines.passes]
            with monkeypatch.context() as patch:
                if why == "an outage":
                    for call in ("read", "commit"):
                        patch.setattr(world.backend, call, refuse)
                elif why == "a dead holder":
                    world.kill(holder)
                elif why == "a silent holder":
                    patch.setattr(holder.engine.deadlines, "renew", lambda: 0)
                    world.advance("10s")
                shop.app.broker.enqueue(message if why == "its own hold" else shop.sync.message("acme", 1))
                world.advance("2s")

        shop.during["acme", 0] = during
        shop.app.broker.enqueue(message)
        world.advance("1m")
        assert len(shop.ran) == 2


def refuse(*_):
    raise BackendError("down")


def test_coalesce_merges_only_into_a_message_that_has_not_been_taken(world):
    skipped = []
    shop = Shop(world, 2, lambda: [Skips(skipped)], sync=BY_KEY | {"when_busy": "coalesce"})
    shop.during["acme", 1] = lambda: (shop.sync.send("acme", 1), shop.sync.send("acme", 1), world.advance("1s"))
    shop.while_held(shop.sync, "acme", lambda: [shop.sync.send("acme", n) for n in (1, 2, 1, 1, 2)])
    assert [n for _, n in shop.ran] == [1, 2, 1] and len(skipped) == 4 and not shop.left_behind()


@pytest.mark.parametrize("why", ["less safe", "cap", "pickled"])
def test_a_backend_that_may_not_hold_a_message_leaves_it_with_the_broker(quick_world, monkeypatch, why):
    world, seen = quick_world, []
    identity = world.backend.identity
    monkeypatch.setattr(world.backend, "identity", lambda: identity()._replace(keeps_messages=why != "less safe"))
    monkeypatch.setattr(world.backend, "shares_server", lambda broker: False)
    if why == "cap":
        monkeypatch.setattr(lines, "_MOST_BYTES", 100)
    if why == "pickled":
        monkeypatch.setattr("dramatiq.message.global_encoder", dramatiq.PickleEncoder())
    shop = Shop(world, sync=BY_KEY)

    def send():
        for n in range(5):
            shop.sync.send("acme", n)
        world.advance("3s")
        seen.extend([*shop.left_behind(), *leases.findings(world.control.store)])

    shop.while_held(shop.sync, "acme", send)
    [finding] = seen
    assert sorted(n for _, n in shop.ran) == list(range(5)) and why in finding.message


def test_a_stub_brokers_join_waits_for_lines_and_raises_their_failures():
    broker, recurring, go, ran = StubBroker(), Recurring(), threading.Event(), []
    broker.add_middleware(recurring)

    @dramatiq.actor(broker=broker, singleton=True, max_retries=0)
    def refund(n):
        assert go.wait(60)
        ran.append(n)
        if n == 99:
            raise KeyError(n)

    def fill(count):
        go.clear()
        ran.clear()
        for n in range(count):
            refund.send(n)
        wait_until(lambda: [lease.waiting for lease in recurring.leases()] == [count - 1])

    worker = dramatiq.Worker(broker, worker_timeout=50)
    worker.start()
    try:
        fill(100)
        go.set()
        with pytest.raises(KeyError):
            broker.join("default", timeout=60_000)
        assert ran == list(range(100))
        fill(50)
        go.set()
        worker.join()
        assert len(ran) == 50
        fill(50)
        broker.flush_all()
        go.set()
        broker.join("default", timeout=60_000)
        assert ran == [0]
    finally:
        go.set()
        worker.stop()


@pytest.mark.parametrize("lease", [BY_KEY, {}])
def test_a_line_is_served_after_its_actor_is_renamed(quick_world, lease):
    world = quick_world
    shop = Shop(world, old=BY_KEY)

    def queue_and_stop():
        shop.old.send("acme", 1)
        world.advance("1s")
        world.clock.workers.clear()

    shop.during["acme", 0] = queue_and_stop
    shop.old.send("acme", 0)
    world.advance("2s")
    assert shop.ran == [("acme", 0)] and shop.left_behind()
    renamed = Shop(world, 1, new=lease | {"renamed_from": "old"})
    for _ in range(10):
        world.advance("20s")
    assert (renamed.ran, renamed.left_behind()) == ([("acme", 1)], [])


def test_a_renamed_actor_runs_the_line_that_was_stored_under_its_old_name(quick_world):
    world = quick_world
    old = Shop(world, 1, sync=BY_KEY)
    shop = Shop(world, 1, hog=BY_KEY | {"queue_name": "hogs"})
    old.workers[0].engine.context.queues, shop.workers[0].engine.context.queues = {"default"}, {"hogs"}
    shop.while_held(
        shop.hog, "acme", lambda: (old.sync.send("acme", 1), world.advance("1s"), world.stop(old.workers[0]))
    )
    assert shop.left_behind()
    new = Shop(world, 1, synchronise=BY_KEY | {"renamed_from": "sync"})
    world.advance("2m")
    assert new.ran == [("acme", 1)] and not new.left_behind()


def test_a_message_sent_to_another_queue_is_run_by_that_queues_workers(quick_world):
    world, ran = quick_world, []
    shop = Shop(world, 1, sync=BY_KEY)
    shop.workers[0].engine.context.queues = {"default"}
    app = world.app()
    sync = app.actor(lambda key, n: ran.append(n), actor_name="sync", **BY_KEY)
    app.broker.declare_queue("gpu")
    world.boot(app, queues=["gpu"])
    shop.while_held(shop.sync, "acme", lambda: app.broker.enqueue(sync.message("acme", 1).copy(queue_name="gpu")))
    assert (ran, shop.ran) == ([1], [])


def test_a_message_that_is_dead_lettered_for_its_losses_is_no_success(quick_world, monkeypatch):
    monkeypatch.setattr(lines, "MOST_LOSSES", 0)
    shop = Shop(quick_world, sync=BY_KEY, done={})
    shop.while_held(shop.sync, "acme", lambda: shop.sync.send_with_options(args=["acme", 1], on_success="done"))
    assert len(quick_world.dead_letters["default"]) == 1 and not shop.ran


def test_messages_that_can_no_longer_be_decoded_hold_up_no_others(quick_world, monkeypatch):
    shop = Shop(quick_world, sync=BY_KEY)

    class Stricter(dramatiq.JSONEncoder):
        def decode(self, data):
            fields = super().decode(data)
            return fields if isinstance(fields["args"][1], int) else int("not a number")

    def send():
        for n in ("a", "b", "c", "d", 1):
            shop.sync.send("acme", n)
        quick_world.advance("1s")
        monkeypatch.setattr("dramatiq.message.global_encoder", Stricter())

    shop.while_held(shop.sync, "acme", send)
    assert shop.ran == [("acme", 1)]


def test_coalesce_loses_no_later_step_of_a_pipeline(quick_world):
    shop = Shop(quick_world, sync=BY_KEY | {"when_busy": "coalesce"}, publish={})

    def send():
        shop.sync.send("acme", 1)
        dramatiq.pipeline([shop.sync.message("acme", 1), shop.publish.message("page")], broker=shop.app.broker).run()

    shop.while_held(shop.sync, "acme", send)
    assert ("page", 1) in shop.ran


@pytest.mark.parametrize("first", [{"retries": 1}, {"group_completion_uuid": "one"}])
def test_coalesce_costs_no_message_its_retries_and_no_group_a_member(quick_world, first):
    shop = Shop(quick_world, sync=BY_KEY | {"when_busy": "coalesce"})
    both = first, {} if "retries" in first else first
    shop.while_held(shop.sync, "acme", lambda: [shop.sync.send_with_options(args=["acme"], **each) for each in both])
    assert len(shop.ran) == 2


def test_coalesce_merges_nothing_into_a_message_that_will_be_too_late(quick_world, monkeypatch):
    monkeypatch.setattr("time.time_ns", lambda: int(quick_world.clock.now.timestamp() * 1e9))
    shop = Shop(quick_world, sync=BY_KEY | {"when_busy": "coalesce", "max_lateness": "10s"})
    shop.while_held(
        shop.sync, "acme", lambda: (shop.sync.send("acme", 1), quick_world.advance("15s"), shop.sync.send("acme", 1))
    )
    assert shop.ran == [("acme", 1)]


def test_a_message_whose_storing_was_never_confirmed_runs_once(quick_world, monkeypatch):
    world, shop, commit = quick_world, Shop(quick_world, sync=BY_KEY), quick_world.backend.commit

    def send():
        def lose_the_reply(version, changes, run=""):
            made = commit(version, changes, run)
            if any(write.key.startswith("waiting:") for change in changes for write in change):
                for call in ("read", "commit"):
                    patch.setattr(world.backend, call, refuse)
                refuse()
            return made

        with monkeypatch.context() as patch:
            patch.setattr(world.backend, "commit", lose_the_reply)
            shop.sync.send("acme", 1)
            world.advance("6s")

    shop.while_held(shop.sync, "acme", send)
    assert shop.ran == [("acme", 1)]


@pytest.mark.parametrize(("held", "runs"), [(39, True), (40, False)])
def test_skip_looks_at_every_slot_of_a_wide_limit(handoff, held, runs):
    with World(MemoryBackend(), handoff) as world:
        shop = Shop(world, 1, sync={"concurrency": 40, "when_busy": "skip"})
        context = shop.workers[0].engine.context
        [need] = context.plan.gated["sync"][0].limits.fixed

        def take(record, now):
            return replace(
                record, token=now, hold=Hold("other", 1, "sync", now, now, 30 * SECOND, now + 30 * SECOND, 0)
            )

        context.store.update([Apply(f"{need.key}/{n}" if n else need.key, take) for n in range(held)])
        for n in range(10):
            shop.sync.send("acme", n)
        world.advance("2m")
        assert len(shop.ran) == (10 if runs else 0)


def test_the_ticket_of_a_dead_letter_that_never_arrives_is_deleted(quick_world):
    world, shop = quick_world, Shop(quick_world, 1, sync=BY_KEY)
    brokers, message = shop.workers[0].engine.brokers, shop.sync.message("acme")
    brokers._broker, brokers.send_quietly = None, lambda message: None
    brokers.bury(None, message.encode())
    assert any("rejected" in row[0] for row in world.backend.scan(""))
    world.advance("8d")
    assert not any("rejected" in row[0] for row in world.backend.scan(""))


def corrupt_the_first_in_line(world):
    [line] = [row[0] for row in world.backend.scan("line:")]
    place, key = world.backend.indexed([line], -1, lines.BEYOND, 1)[0]
    [(_, version, _)] = world.backend.read([key])[1]
    assert world.backend.commit("damaged", [[Write(key, version, "{", line, place)]])[1] == [True]


@pytest.mark.parametrize("when_busy", ["wait", "coalesce"])
def test_a_corrupt_message_is_reported_and_holds_up_nothing_in_its_line(quick_world, caplog, when_busy):
    world, shop = quick_world, Shop(quick_world, sync=BY_KEY | {"when_busy": when_busy})

    def send():
        shop.sync.send("acme", 1), shop.sync.send("acme", 2)
        world.advance("1s")
        corrupt_the_first_in_line(world)
        shop.sync.send("acme", 1)

    shop.while_held(shop.sync, "acme", send)
    assert shop.ran == [("acme", 2), ("acme", 1)] and "The record waiting:" in caplog.text


def test_a_corrupt_message_in_a_limits_line_holds_up_no_keys_line(quick_world):
    world, shop = quick_world, Shop(quick_world, sync=BY_KEY | {"concurrency": 1})

    def send():
        shop.sync.send("zenith", 1)
        world.advance("1s")
        corrupt_the_first_in_line(world)
        shop.sync.send("acme", 2)

    shop.while_held(shop.sync, "acme", send)
    assert shop.ran == [("acme", 2)]


def test_a_line_whose_messages_were_deleted_by_hand_holds_up_no_other_actor(quick_world):
    world, shop = quick_world, Shop(quick_world, sync=BY_KEY, refund=BY_KEY)

    def send():
        shop.sync.send("acme", 1)
        world.advance("1s")
        [(key, version, _)] = world.backend.scan("waiting:")
        assert world.backend.commit("damaged", [[Write(key, version, None)]])[1] == [True]
        shop.refund.send("acme", 2)

    shop.while_held(shop.sync, "acme", send)
    assert shop.ran == [("acme", 2)]


def test_a_keyed_limit_is_shown_as_declared_beside_a_plain_lease(quick_world):
    shop = Shop(quick_world, refund={"singleton": "ledger", "concurrency": 4, "concurrency_key": "bank:{key}"})
    seen = shop.while_held(shop.refund, "acme", lambda: None)
    assert {name: lease.limit for name, lease in seen.items()} == {"group:ledger": 1, "limit:key:bank:{acme}": 4}


@pytest.mark.parametrize("why", ["routed", "cap"])
def test_check_stops_saying_that_lines_are_off(quick_world, monkeypatch, why):
    world, shop = quick_world, Shop(quick_world, sync=BY_KEY)
    for worker in shop.workers:
        worker.broker.declare_queue("gpu")
    monkeypatch.setattr(lines, "_MOST_BYTES", 400)

    def send():
        for n in range(2):
            shop.app.broker.enqueue(
                shop.sync.message("acme", n).copy(queue_name="gpu" if why == "routed" else "default")
            )

    shop.while_held(shop.sync, "acme", send, "0.1s")
    assert len(shop.ran) == 2 and not leases.findings(world.control.store)


def test_a_failed_message_can_be_collected(handoff):
    class Failure(Exception):
        pass

    with World(MemoryBackend(), handoff) as world:
        app = world.app()

        def fail():
            raise Failure

        app.actor(fail, actor_name="sent", singleton=True, max_retries=0).send()
        app.actor(fail, actor_name="chain", recurring="every 5s")
        world.boot(app)
        logging.disable()
        try:
            world.advance("12s")
        finally:
            logging.disable(logging.NOTSET)
        assert len(world.dead_letters["default"]) == 1
        world.dead_letters["default"].clear()
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Failure]
