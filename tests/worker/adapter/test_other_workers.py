"""The promises under gevent and asyncio, and where the hand-off can't be used."""

import threading
import time
from itertools import pairwise

import dramatiq
import pytest
from dramatiq.brokers.stub import StubBroker

from dramatiq_recurring import Recurring, current_pass
from tests.fleet import assert_no_overlap, wait_until
from tests.proxy import Proxy

GREENLETS = """
    import gevent.monkey
    assert gevent.monkey.is_module_patched("threading")
    set_up()

    @dramatiq.actor(recurring="every 200ms", lease_ttl="2s")
    def job():
        note("start")
        try:
            wait_for("release")
            time.sleep(0.1)
        except LeaseLost:
            note("interrupted")
            raise
        finally:
            note("end")
"""

COROUTINES = """
    broker, _ = set_up()
    broker.add_middleware(dramatiq.middleware.AsyncIO())

    @dramatiq.actor(recurring="every 200ms", lease_ttl="2s")
    async def job():
        note("start")
        try:
            while not is_set("release"):
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.1)
        except asyncio.CancelledError:
            note("interrupted")
            raise
        finally:
            note("end")
"""


@pytest.mark.parametrize(
    ("kind", "backend_server"),
    [("gevent", "redis"), ("gevent", "postgres"), ("async", "redis")],
    indirect=["backend_server"],
)
def test_a_lost_lease_interrupts_a_greenlet_or_a_coroutine_and_the_chain_goes_on(fleet, backend_server, kind):
    fleet.write(GREENLETS if kind == "gevent" else COROUTINES)
    fleet.environment["dramatiq_worker_timeout"] = "100"
    with Proxy(backend_server.port) as proxy:
        url = backend_server.url.replace(f":{backend_server.port}", f":{proxy.port}")
        command = fleet.start(gevent=kind == "gevent", threads=1, processes=2, DRAMATIQ_RECURRING_BACKEND=url)
        fleet.wait_for("start")
        proxy.hang()
        fleet.wait_for("interrupted")
        proxy.heal()
        fleet.wait_until(lambda: "lost" in fleet.outcomes("job"))
        fleet.set("release")
        fleet.wait_until(lambda: fleet.outcomes("job").count("succeeded") >= 3)
        command.terminate()
        assert command.wait() == 0
    assert_no_overlap(fleet.events())
    assert all(a.token < b.token for a, b in pairwise(fleet.events("start")))


class EagerBroker(StubBroker):
    """Runs each message inside `enqueue`, whatever its delay."""

    def __init__(self):
        super().__init__()
        self.depths, self._local = [], threading.local()

    def enqueue(self, message, *, delay=None):
        self._local.depth = getattr(self._local, "depth", 0) + 1
        self.depths.append(self._local.depth)
        proxy = dramatiq.MessageProxy(message)
        try:
            self.emit_before("process_message", proxy)
            result = self.get_actor(message.actor_name)(*proxy.args, **proxy.kwargs)
            self.emit_after("process_message", proxy, result=result)
        except dramatiq.middleware.SkipMessage:
            self.emit_after("skip_message", proxy)
        finally:
            if self.acknowledges:
                self.emit_before("ack", proxy)
                self.emit_after("ack", proxy)
            self._local.depth -= 1
        return message


@pytest.mark.parametrize(("handoff", "acknowledges"), [(True, True), (False, True), (False, False)])
def test_a_broker_that_runs_messages_inside_enqueue_neither_recurses_nor_spins(handoff, acknowledges):
    broker, passes = EagerBroker(), []
    broker.acknowledges = acknowledges
    broker.add_middleware(Recurring(handoff=handoff))

    @dramatiq.actor(broker=broker, recurring="every 1600ms")
    def tick():
        passes.append((current_pass().scheduled_at.timestamp(), time.time(), current_pass().token))

    worker, began = dramatiq.Worker(broker, worker_timeout=100), time.monotonic()
    worker.start()
    try:
        wait_until(lambda: len(passes) >= 2, 30)
    finally:
        worker.stop()
    assert set(broker.depths) == {1}
    assert len(broker.depths) < 5 * (time.monotonic() - began + 1)
    assert passes[0][0] < passes[1][0] <= passes[1][1]
    assert 0 < passes[0][2] < passes[1][2]


def test_chains_run_on_a_worker_of_another_shape_and_one_line_says_why(make_fleet, redis_server):
    fleet = make_fleet(redis_server.url)
    fleet.write("""
        import dramatiq.worker

        class Reshaped(dramatiq.worker.WorkerThread):
            def __init__(self, *, pool=None, **arguments):
                super().__init__(**arguments)

        dramatiq.worker.WorkerThread = Reshaped
        set_up()
        dramatiq.actor(lambda: note("tick"), actor_name="tick", recurring="every 300ms")
    """)
    command = fleet.start(dramatiq_worker_timeout="100")
    fleet.wait_for("tick", 3)
    [line] = [line for line in command.log.splitlines() if "[INFO]" not in line]
    assert "late" in line and "the arguments of WorkerThread" in line


def test_pausing_a_stub_brokers_worker_loses_no_delayed_or_waiting_message(handoff, monkeypatch):
    monkeypatch.setattr(dramatiq.worker, "CONSUMER_RESTART_DELAY_SECS", 0.01)
    broker, ran = StubBroker(), []
    broker.add_middleware(Recurring(handoff=handoff))
    job = dramatiq.actor(lambda n: time.sleep(0.1) or ran.append(n), broker=broker, actor_name="job", singleton=True)
    worker = dramatiq.Worker(broker, worker_timeout=10, worker_threads=2)
    worker.start()
    try:
        job.send_with_options(args=[0], delay=1000)
        for n in range(1, 5):
            job.send(n)
        wait_until(lambda: ran)
        worker.pause()
        worker.resume()
        wait_until(lambda: len(ran) >= 5, explain=lambda: ran)
    finally:
        worker.stop()
    assert sorted(ran) == list(range(5))
