"""Healthy work is left alone, whatever else has a bad minute. Real workers, default settings."""

import signal
import time

import pytest

from tests import servers
from tests.fleet import most_at_once
from tests.production.waits import first_outcome, wait_for_ticks
from tests.proxy import Proxy

#: Seconds. A fast chain's lease is 10.
PAST_THE_LEASE = 13


def summary(fleet, name):
    """How a chain's first pass was recorded, how often its occurrence ran, and the most passes at once."""
    outcome, events = first_outcome(fleet, name), fleet.events(chain=name)
    runs = [event for event in events if event.event == "start" and event.occurrence == events[0].occurrence]
    return str(outcome), len(runs), most_at_once(events)


def test_a_busy_or_stopped_holder_keeps_its_lease_and_so_do_its_neighbours(fleet):
    #: For how long each worker's body holds the GIL. After 9 s a lease is no longer trusted, but hasn't run out.
    holds = {"gil": PAST_THE_LEASE, "hooks": PAST_THE_LEASE, "gevent": PAST_THE_LEASE, "brief": 9, "stopped": 0}
    fleet.write(f"""
        set_up()

        def body(seconds):
            note("start")
            try:
                if not is_set("go"):
                    wait_for("go")
                    time.sleep(0.2)
                    hold_the_gil(seconds)
                    note("awake")
                    wait_for("release")
            finally:
                note("end")

        for queue, seconds in {holds}.items():
            for name, hold in ((queue, seconds), (queue + "-neighbour", 0)):
                dramatiq.actor(lambda hold=hold: body(hold), actor_name=name, queue_name=queue, recurring="every 5s")
        dramatiq.actor(lambda: note("tick"), actor_name="tick", recurring="every 1s")
    """)
    names = [name for queue in holds for name in (queue, f"{queue}-neighbour")]
    holders = {}
    for queue in holds:
        route = "off" if queue == "hooks" else "on"
        holders[queue] = fleet.start("--queues", queue, wait=False, gevent=queue == "gevent", FLEET_HANDOFF=route)
    fleet.wait_for("start", len(names))
    fleet.start()  # It would take over any of them.

    holders["stopped"].signal(signal.SIGSTOP)
    fleet.set("go")
    wait_for_ticks(fleet, PAST_THE_LEASE + 1)
    holders["stopped"].signal(signal.SIGCONT)
    wait_for_ticks(fleet, 2)
    fleet.set("release")

    assert {name: summary(fleet, name) for name in names} == dict.fromkeys(names, ("succeeded", 1, 1))
    assert len(fleet.events("awake")) == len(names)


@pytest.mark.parametrize("kind", ["redis", "postgres"])
def test_a_backend_restart_overlaps_nothing_repeats_nothing_and_spares_a_long_pass(make_fleet, redis_server, kind):
    with servers.Redis(persist=True) if kind == "redis" else servers.Postgres() as backend, Proxy(backend.port) as link:
        fleet = make_fleet(redis_server.url, backend.url)
        fleet.write("""
            set_up()

            def declare(name, body, **options):
                def noted():
                    note("start")
                    try:
                        body()
                    finally:
                        note("end")

                dramatiq.actor(noted, actor_name=name, recurring="every 5s", **options)

            def fail():
                wait_for("down")
                raise ValueError("as planned")

            declare("long", lambda: wait_for("release"))
            declare("blocked", lambda: block_until("release"), queue_name="young")
            declare("ends", lambda: wait_for("down"), queue_name="young")
            declare("fails", fail, queue_name="young", max_retries=0)
            dramatiq.actor(lambda: note("tick"), actor_name="tick", recurring="every 1s")
        """)
        fleet.start("--queues", "default")
        fleet.wait_for("start", chain="long")
        # A lease grows with its pass, so only one that is older than the outage is long can count on outlasting it.
        wait_for_ticks(fleet, PAST_THE_LEASE + 10)
        fleet.start(threads=8, DRAMATIQ_RECURRING_BACKEND=backend.url.replace(f":{backend.port}", f":{link.port}"))
        fleet.wait_for("start", 4)
        fleet.start()

        backend.stop()
        link.cut()
        fleet.set("down")
        time.sleep(PAST_THE_LEASE - 2)
        backend.start()
        time.sleep(3)  # The young passes' holder is the last to reconnect.
        link.heal()
        wait_for_ticks(fleet, 3)
        fleet.set("release")

        assert {name: summary(fleet, name) for name in ("long", "ends", "fails")} == {
            "long": ("succeeded", 1, 1),
            "ends": ("succeeded", 1, 1),
            "fails": ("failed", 1, 1),
        }
        fleet.wait_for("start", 2, chain="blocked")
        assert most_at_once(fleet.events(chain="blocked")) == 1
        fleet.close()
