"""No actor starves another, and no process keeps work that it can't do. Real workers, default settings."""

import threading
import time
from collections import Counter, defaultdict
from itertools import pairwise

import dramatiq
import pytest
from dramatiq.brokers.redis import RedisBroker

from dramatiq_recurring import Recurring
from tests.fleet import most_at_once

TENANTS = 2000


def test_a_fast_chain_and_ordinary_messages_keep_their_time_beside_slow_tenants(fleet):
    fleet.write("""
        broker, recurring = set_up()

        @dramatiq.actor
        def sync_account():
            note("start")
            time.sleep(0.5)
            note("end")

        dramatiq.actor(lambda: note("tick"), actor_name="tick", recurring="every 2s")
        email = dramatiq.actor(lambda: note("email"), actor_name="email")
    """)
    fleet.start(threads=8)
    fleet.wait_for("tick")
    fleet.run(f"recurring.schedule_many(sync_account, {{n: {{'schedule': 'every 1h'}} for n in range({TENANTS})}})")
    fleet.wait_for("end", 16)
    fleet.run("for _ in range(20): email.send()")
    fleet.wait_for("email", 20, timeout=30)
    ticks = fleet.wait_for("tick", len(fleet.events("tick")) + 4, timeout=30)

    # A busy machine may cost it one occurrence. The tenants would cost it dozens.
    assert sum(round(b.occurrence - a.occurrence) - 2 for a, b in pairwise(ticks)) <= 2
    assert len(fleet.events("start")) < TENANTS / 2
    assert most_at_once(fleet.events()) >= 7


@pytest.mark.parametrize(
    ("backend_server", "chains", "slices"),
    [("redis", 8, 42), ("postgres", 100, 3)],
    ids=["redis-few-heavy", "postgres-many-brief"],
    indirect=["backend_server"],
)
def test_processes_that_join_an_overloaded_one_take_their_share(fleet, chains, slices):
    """Either load is over half as much again as a process can do. Few heavy passes never wait for a thread."""
    seconds = 4
    fleet.write(f"""
        broker, recurring = set_up()

        @dramatiq.actor
        def render():
            note("pass")
            for _ in range({slices}):  # As pure Python would, which gives the GIL up every 5 ms.
                hold_the_gil(0.005)

        for n in range({chains}):
            recurring.declare(render, "every 1s", key=n, jitter="1s")
    """)
    fleet.start(threads=8)
    fleet.wait_for("pass", 3 * chains)
    for command in [fleet.start(threads=8, wait=False) for _ in range(2)]:
        fleet.wait_until_ready(command)

    def the_last_seconds():
        """How many occurrences were missed, and the busiest process's part of the rest."""
        until = time.time() - 1
        passes = [one for one in fleet.events()[-2 * seconds * chains :] if until - seconds <= one.occurrence < until]
        shares = Counter(one.worker for one in passes)
        return seconds * chains - len(passes), max(shares.values(), default=0) / (seconds * chains)

    seen = []
    for _ in range(45):
        time.sleep(1)
        seen.append(the_last_seconds())
        if seen[-1][0] == 0 and seen[-1][1] <= 1.5 / 3:
            break
    else:
        pytest.fail(f"Missed occurrences and the largest share, second by second: {seen}")
    occurrences = defaultdict(list)
    for one in fleet.events():
        occurrences[one.chain].append(one.occurrence)
    assert all(len(set(times)) == len(times) for times in occurrences.values())


@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
def test_join_waits_for_a_singletons_message(redis_server, namespace, handoff, stopped):
    broker = RedisBroker(url=redis_server.url, namespace=namespace)
    broker.add_middleware(Recurring(handoff=handoff))
    started, release, order = threading.Event(), threading.Event(), []

    @dramatiq.actor(broker=broker, singleton=True)
    def rebuild():
        started.set()
        release.wait(60)
        order.append("ended")

    def join():
        if stopped:
            worker.stop(timeout=100)
        worker.join()
        order.append("joined")

    rebuild.send()
    worker = dramatiq.Worker(broker, worker_threads=2, worker_timeout=100)
    worker.start()
    joiner = threading.Thread(target=join, daemon=True)
    try:
        assert started.wait(60)
        joiner.start()
        joiner.join(1.5)
    finally:
        release.set()
        joiner.join(30)
        if not stopped:
            worker.stop()
    assert order == ["ended", "joined"]
