"""A lease's messages once they overflow into its holding queue, on the manual clock."""

import contextvars

import pytest

from dramatiq_recurring import BackendError
from dramatiq_recurring.backends import MemoryBackend
from dramatiq_recurring.worker.queue.run_queue import ROOM
from tests.world import World


class Ledger:
    """Two workers whose consumers fetch when they are told to, between two of their regular reads of the backend."""

    def __init__(self, world):
        self.world, self.sent, self.ran, self.workers = world, 0, [], []
        for app in (world.app(), world.app()):
            self.refund = app.actor(self._run, actor_name="refund", singleton="ledger")
            self.workers.append(world.boot(app))
        world.advance()

    def _run(self, n):
        self.ran.append(n)
        self.world.advance("21ms")

    def deal(self, worker, count):
        for _ in range(count):
            self.refund.send(self.sent)
            self.sent += 1
        self.world.clock.source.instant += 10_000
        self.workers[worker]._dramatiq.fetch()

    def places_out_of_order(self):
        self.world.advance("10s")
        assert sorted(self.ran) == list(range(self.sent))
        return max(abs(place - n) for place, n in enumerate(self.ran))


@pytest.mark.parametrize(
    "fetches",
    [
        pytest.param([(0, 150), (1, 10)], id="later than the backlog"),
        pytest.param([(1, 10), (0, 150)], id="earlier"),
        pytest.param([(1, ROOM - 2), (0, 150), (1, 10)], id="earlier and later"),
    ],
)
def test_a_backlog_that_another_process_has_just_begun_keeps_its_order(quick_world, fetches):
    ledger = Ledger(quick_world)
    for worker, count in fetches:
        ledger.deal(worker, count)
    assert ledger.places_out_of_order() <= 100


def test_a_consumer_waits_only_once_for_a_backend_that_is_down(quick_world, monkeypatch):
    ledger, calls = Ledger(quick_world), []

    def refuse(*args):
        calls.append(args)
        raise BackendError("down")

    with monkeypatch.context() as patch:
        patch.setattr(quick_world.backend, "read", refuse)
        patch.setattr(quick_world.backend, "commit", refuse)
        for _ in range(3):
            ledger.deal(0, ROOM)
    assert len(calls) == 1
    assert ledger.places_out_of_order() <= 100


def test_a_backlog_that_a_worker_begins_as_it_stops_is_run_by_another(world):
    ran, apps = [], [world.app(), world.app()]

    def overflow_and_stop():
        """All between two turns of its reviver."""
        leaving = world.boot(apps[1])
        for n in range(1, 2 * ROOM):
            actors[0].send(n)
        leaving._dramatiq.fetch()
        while leaving._dramatiq.work():
            pass
        world.stop(leaving)

    def refund(n):
        ran.append(n)
        if n == 0:
            contextvars.Context().run(overflow_and_stop)

    actors = [app.actor(refund, singleton="ledger") for app in apps]
    world.boot(apps[0])
    actors[0].send(0)
    world.advance("30s")
    assert sorted(ran) == list(range(2 * ROOM))


def test_without_the_handoff_a_lease_does_not_stand_idle_while_its_messages_go_round():
    with World(MemoryBackend(), handoff=False) as world:
        started = []

        def refund(n):
            started.append(world.seconds)
            if n == 0:
                for later in range(1, 21):
                    actor.send(later)
                world.advance("7s")

        for app in (world.app(), world.app()):
            actor = app.actor(refund, singleton="ledger")
            world.boot(app)
        actor.send(0)
        world.advance("60s")
    assert len(started) == 21 and max(started) < 7.5
