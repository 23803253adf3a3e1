"""What becomes of a pass whose real process or thread is killed, frozen, cut off or stopped."""

import signal

import pytest

from tests.fleet import assert_no_overlap
from tests.proxy import Proxy

HOLDER = """
    set_up()

    @dramatiq.actor(recurring="every 1h", lease_ttl="3s")
    def job():
        note("start")
        try:
            wait_for(f"release-{WORKER}")
        except LeaseLost:
            note("interrupted")
            try:
                current_pass().save("late")
            except LeaseLost:
                note("refused")
            raise
        note("end", state=current_pass().state)

    @dramatiq.actor(queue_name="pings")
    def ping():
        note("ping")
"""


def test_another_worker_resumes_after_kill_9(either_fleet):
    fleet = either_fleet
    fleet.write(HOLDER)
    first = fleet.start()
    [lost] = fleet.wait_for("start")
    fleet.set("release-w2")
    fleet.start()
    first.kill()
    [made_up] = fleet.wait_for("end")
    assert (made_up.worker, made_up.occurrence, made_up.attempt) == ("w2", lost.occurrence, 2)
    fleet.wait_until(lambda: fleet.outcomes("job") == ["lost", "succeeded"])


def test_a_frozen_holder_is_fenced_and_its_worker_lives_on(fleet):
    fleet.write(HOLDER)
    first = fleet.start(threads=1)
    fleet.wait_for("start")
    fleet.start("--queues", "default")
    first.signal(signal.SIGSTOP)
    old, new = fleet.wait_for("start", 2)
    first.signal(signal.SIGCONT)
    fleet.wait_for("refused", worker="w1")
    fleet.run("ping.send()")
    fleet.wait_for("ping", worker="w1")
    assert fleet.control.status("job")[0].running.token == new.token > old.token
    fleet.set("release-w2")
    assert fleet.wait_for("end")[0].state is None
    fleet.wait_until(lambda: fleet.outcomes("job") == ["lost", "succeeded"])


def test_a_holder_that_is_cut_off_is_interrupted_before_another_starts(fleet, backend_server):
    fleet.write(HOLDER.replace('"3s"', '"5s"'))
    with Proxy(backend_server.port) as proxy:
        fleet.start(DRAMATIQ_RECURRING_BACKEND=backend_server.url.replace(f":{backend_server.port}", f":{proxy.port}"))
        fleet.wait_for("start")
        fleet.start()
        proxy.hang()
        [taken_over] = fleet.wait_for("start", worker="w2")
    assert fleet.events("interrupted")[0].at < taken_over.at


def test_the_lease_is_kept_until_a_body_past_its_time_limit_really_ends(fleet):
    fleet.write("""
        from dramatiq.middleware import AsyncIO
        broker, _ = set_up()
        broker.add_middleware(AsyncIO())

        @dramatiq.actor(recurring="every 200ms", time_limit=100)
        def blocked():
            try:
                note("start")
                time.sleep(2.5)
            finally:
                note("end")

        @dramatiq.actor(recurring="every 200ms", time_limit=100)
        async def stubborn():
            note("start")
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                await asyncio.sleep(2)
                note("end")
    """)
    fleet.start()
    for chain in ("blocked", "stubborn"):
        fleet.wait_for("start", 2, chain=chain)
        assert_no_overlap(fleet.events(chain=chain))
        assert fleet.control.history(chain)[-1].error == "TimeLimitExceeded"


def test_a_chain_resumes_when_the_thread_that_held_its_lease_dies(fleet):
    fleet.without_handoff()
    fleet.write("""
        class Fatal(dramatiq.Middleware):
            def before_ack(self, broker, message):
                if threading.current_thread() is doomed[0]:
                    raise SystemExit

        broker, doomed = make_broker(), [None]
        broker.add_middleware(Fatal())
        set_up(broker)

        @dramatiq.actor(recurring="every 1h", lease_ttl="2s")
        def job():
            doomed[0] = doomed[0] or threading.current_thread()
    """)
    fleet.start()
    fleet.wait_until(lambda: fleet.control.status() and fleet.outcomes("job") == ["lost", "succeeded"])


def test_a_pass_that_kills_its_process_is_made_up_three_times(fleet):
    fleet.write("""
        set_up()

        @dramatiq.actor(recurring="every 1h", lease_ttl="1s")
        def poison():
            note("start")
            wait_for(WORKER)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    for _ in range(4):
        command = fleet.start()
        # Dramatiq's main process can hang if a worker dies while it reports having booted.
        fleet.wait_until(lambda command=command: "is booting up" in command.log)
        fleet.set(command.name)
        command.wait()
    fleet.start()
    fleet.wait_until(lambda: fleet.outcomes("poison")[:4] == ["lost"] * 4)
    [status] = fleet.control.status()
    assert status.state == "scheduled"
    assert status.next_at.timestamp() == pytest.approx(fleet.events("start")[0].occurrence + 3600)
    assert len(fleet.events("start")) <= 4


def test_sigterm_moves_waiting_passes_and_lets_a_running_one_finish(either_fleet):
    fleet = either_fleet
    fleet.write("""
        set_up()

        @dramatiq.actor(recurring="every 1s")
        def long():
            note("start")
            while not current_pass().stopping:
                time.sleep(0.02)
            note("stopping")
            wait_for("release")
            note("end")

        @dramatiq.actor(recurring="every 2s")
        def short():
            note("tick")
    """)
    # Without the hand-off, a stopping worker sits on as many successors as its prefetch has room for.
    first = fleet.start(dramatiq_queue_prefetch="2")
    fleet.wait_for("start")
    fleet.wait_for("tick")
    first.terminate()
    fleet.wait_for("stopping")
    fleet.start()
    fleet.wait_for("tick", 2, worker="w2")
    fleet.set("release")
    assert first.wait() == 0
    fleet.wait_for("start", worker="w2")
    assert_no_overlap(fleet.events(chain="long"))
    assert fleet.outcomes("long") == ["succeeded"]
