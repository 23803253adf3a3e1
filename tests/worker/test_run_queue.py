"""Who runs next, asked of the pure run queue; and that no exception leaves a claim without an owner."""

from types import SimpleNamespace

import pytest

from dramatiq_recurring.rules import claims
from dramatiq_recurring.rules.leases import Need
from dramatiq_recurring.rules.units import MILLISECOND, MINUTE, SECOND
from dramatiq_recurring.worker.adapter import messages
from dramatiq_recurring.worker.queue.passes import Delivery, QueuedPass, Wakeup
from dramatiq_recurring.worker.queue.run_queue import GRACE, LEAD, Ordinary, RunQueue
from dramatiq_recurring.worker.queue.sharing import Sharing
from dramatiq_recurring.worker.queue.threads import Threads
from dramatiq_recurring.worker.running.claims import Claim

NOW = 1_800_000_000 * SECOND


class Process:
    """A run queue whose claims are all won, unless their lease is in `taken`."""

    def __init__(self, threads, actors=("one", "another")):
        self.queue, self.now, self.taken = RunQueue(Threads(threads, actors), Sharing()), NOW, set()

    def offer(self, actor, key="", *, due=NOW, priority=0, needs=(), sent=False):
        policy = SimpleNamespace(actor=SimpleNamespace(actor_name=actor), priority=priority, make_up=True)
        name = f"{actor}{key}"
        local = QueuedPass(
            policy=policy,
            name=name,
            needs=tuple(needs),
            due=due,
            wakeup=None if sent else Wakeup(1, name, due),
            delivery=Delivery(None, None) if sent else None,
        )
        self.queue.offer(local, self.now)
        return local

    def start(self, *ordinary):
        """What one free thread begins."""
        self.queue.tick(self.now)
        while isinstance(work := self.queue.next(self.now, ordinary), list):
            for local in work:
                blocked = [number for number, need in enumerate(local.needs) if need.key in self.taken]
                if blocked:
                    lease = blocked[0] + (local.wakeup is not None)
                    local.answer = claims.Answer(claims.Verdict.WAIT, lease, since=self.now)
                else:
                    local.answer, local.starts_at = claims.START, max(local.due, self.now)
            self.queue.answered(work, self.now)
        return work

    def finish(self, work, took=SECOND):
        if isinstance(work, Ordinary):
            return self.queue.threads.release(work.actor, took)
        self.queue.ended(work, took)
        return self.queue.recorded(work, self.now)

    def run(self, count, took=SECOND, ordinary=()):
        """The names of the next few, one after another."""
        names = []
        while len(names) < count and (work := self.start(*ordinary)) is not None:
            names.append(work.actor if isinstance(work, Ordinary) else work.name)
            self.finish(work, took)
        return names


def test_threads_go_round_the_actors_and_each_actors_work_goes_by_due_time():
    process = Process(1)
    for number in (2, 0, 1):
        process.offer("tenant", number, due=NOW - MINUTE + number)
    process.offer("sweep")
    assert process.run(4) == ["tenant0", "sweep", "tenant1", "tenant2"]


def test_priority_comes_before_turns():
    process = Process(1)
    process.offer("low", priority=10, due=NOW - MINUTE)
    process.offer("high", 1)
    process.offer("high", 2)
    assert process.run(3, ordinary=[Ordinary("lowest", 20)]) == ["high1", "high2", "low"]


def test_ordinary_messages_take_turns_with_passes():
    process = Process(1)
    for number in range(3):
        process.offer("tenant", number)
    names = process.run(6, ordinary=[Ordinary("email", 0)])
    assert names == ["tenant0", "email", "tenant1", "email", "tenant2", "email"]


def test_one_actors_passes_never_take_the_last_thread_from_the_others():
    process = Process(4)
    for number in range(100):
        process.offer("tenant", number)
    assert [process.start() is not None for _ in range(4)] == [True, True, True, False]
    process.offer("sweep")
    assert process.run(2, took=MILLISECOND) == ["sweep"]
    assert process.start(Ordinary("email", 0)) == Ordinary("email", 0)


def test_an_apps_only_actor_gets_every_thread():
    process = Process(4, actors=["tenant"])
    process.offer("tenant")
    process.run(1, took=50 * MILLISECOND)
    for number in range(100):
        process.offer("tenant", number)
    assert all(process.start() for _ in range(4))


def test_slow_messages_get_every_thread_and_only_a_brief_chain_gets_the_spare():
    process, video = serving_a_brief_chain(2, ["video", "report"]), Ordinary("video", 0)
    assert [process.start(video) for _ in range(2)] == [video, video]
    process.queue.threads.spare = True
    process.offer("report")
    process.offer("sweep")
    assert process.run(3, took=MILLISECOND, ordinary=[Ordinary("email", 0)]) == ["sweep"]


def test_slow_chains_between_them_leave_a_thread_while_a_brief_chain_is_served():
    process = serving_a_brief_chain(2, ["video", "report"])
    process.start(Ordinary("video", 0))
    process.offer("report")
    assert process.start() is None
    process.now += 2 * MINUTE
    assert process.start().name == "report"


def serving_a_brief_chain(threads, slow):
    process = Process(threads)
    process.offer("sweep")
    process.run(1, took=MILLISECOND)
    for actor in slow:
        process.finish(process.start(Ordinary(actor, 0)))
    return process


def test_a_backlog_of_quick_messages_starves_no_slow_chain():
    process, email = serving_a_brief_chain(2, ["report"]), Ordinary("email", 0)
    process.finish(process.start(email), took=MILLISECOND)
    assert process.start(email) == email
    process.offer("report")
    assert "report" in process.run(30, took=MILLISECOND, ordinary=[email])


def test_a_message_that_may_not_have_the_spare_thread_keeps_no_chain_from_a_free_lease():
    process, ledger = serving_a_brief_chain(2, ["video", "refund"]), [Need("ledger")]
    video, _ = (process.start(Ordinary("video", 0)) for _ in range(2))
    process.queue.threads.spare = True
    for number in range(2):
        process.offer("refund", number, needs=ledger, sent=True)
    process.offer("sweep", needs=ledger)
    assert process.run(3, took=MILLISECOND) == ["sweep"]
    process.finish(video)
    process.queue.threads.spare = False
    assert process.run(3) == ["refund0", "refund1"]


def test_a_chain_whose_key_changes_while_it_waits_leaves_no_line_stuck():
    process, api = Process(4), Need("api")
    for name, needs in (("busy", [api]), ("other", [Need("new")])):
        process.offer(name, needs=needs, sent=True)
    running = [process.start(), process.start()]
    process.offer("sync", needs=[Need("old"), api])
    process.offer("sync", needs=[Need("new"), api], due=NOW - 1)
    for work in reversed(running):
        process.finish(work)
    process.offer("later", needs=[Need("new")], sent=True)
    assert "later" in process.run(5)


def test_a_pass_is_claimed_early_and_never_run_early():
    process = Process(2)
    local = process.offer("sweep", due=NOW + SECOND)
    assert process.start() is None and LEAD <= NOW + SECOND - process.queue.wake_at(NOW) < 1.5 * LEAD
    process.now += SECOND - LEAD
    assert process.start() is None and local.answer is claims.START
    process.now += LEAD
    assert process.start() is local


@pytest.mark.parametrize("slow", [0, 12])
def test_one_call_claims_several_brief_passes_for_each_thread_that_will_share_them(slow):
    process = Process(16)
    process.offer("tenant")
    process.run(1, took=10 * MILLISECOND)
    for _ in range(slow):
        process.start(Ordinary("report", 0))
    for number in range(200):
        process.offer("tenant", number)
    assert len(process.queue.next(NOW, ())) == (16 - slow) * 5


def test_claims_that_find_no_thread_are_given_back():
    process = Process(1)
    process.offer("quick")
    process.run(1, took=MILLISECOND)
    batch = [process.offer("quick", number) for number in range(3)]
    assert process.start() is batch[0]
    assert process.queue.tick(NOW + SECOND) == batch[1:]


def test_a_chain_waits_behind_one_message_of_a_long_line():
    process, ledger = Process(2), [Need("ledger")]
    for number in range(20):
        process.offer("refund", number, needs=ledger, sent=True)
    process.offer("settle", needs=ledger)
    assert process.run(3) == ["refund0", "settle", "refund1"]


def test_a_pass_that_waits_for_its_own_key_keeps_no_shared_slot():
    process, api = Process(4), Need("api", 2)
    process.taken = {"shop1"}
    process.offer("call", 1, needs=[Need("shop1"), api], sent=True)
    process.offer("call", 2, needs=[Need("shop2"), api], sent=True)
    assert process.run(2) == ["call2"]


def test_only_messages_that_a_lease_keeps_waiting_leave_the_process():
    process, acme, api = Process(1), Need("acme"), Need("api", 8)
    process.taken = {"acme"}
    refused = [process.offer("refund", number, needs=[acme], sent=True) for number in range(3)]
    for number in range(3):
        process.offer("call", number, needs=[api], sent=True)
    assert process.start().name == "call0"
    assert process.queue.overflow(NOW + GRACE - 1, lambda _: None) == []
    assert process.queue.overflow(NOW + GRACE, lambda _: None) == [(local, acme) for local in refused]


@pytest.mark.parametrize(("module", "name"), [(Claim, "was_eventful"), (messages, "apply_policy")])
def test_an_exception_between_a_claim_and_its_passes_stops_no_chain(world, monkeypatch, module, name):
    app, ran, faults = world.app(), [], [RuntimeError("unexpected")]
    for number in range(5):
        app.actor(lambda number=number: ran.append(number), actor_name=f"job{number}", recurring="every 5s")
    world.boot(app)
    world.advance("1s")
    original = getattr(module, name)

    def once(*args):
        if faults:
            raise faults.pop()
        return original(*args)

    monkeypatch.setattr(module, name, once)
    world.advance("8s")
    ran.clear()
    world.advance("5s")
    assert not faults and sorted(ran) == list(range(5))
    assert not any(status.running for status in world.control.status())


def test_a_process_takes_a_shared_chain_only_if_that_evens_out_the_load():
    def running(chains):
        sharing, times = Sharing(), range(NOW - MINUTE, NOW, SECOND // chains)
        offers = [sharing.share(200 * MILLISECOND, now, 200 * MILLISECOND, SECOND) for now in times]
        return sharing, [offer for offer in offers if offer is not None][-1]

    (light, light_offer), (heavy, heavy_offer) = running(1), running(5)
    assert not heavy.take(light_offer, 0.2, NOW) and not heavy.take(heavy_offer, 0.2, NOW)
    assert 1 <= sum(light.take(heavy_offer, 0.2, NOW) for _ in range(5)) <= 3


def test_a_process_that_is_behind_with_instant_passes_is_relieved_by_one_that_runs_more_on_time():
    late, punctual = Sharing(), Sharing()
    offers = [late.share(50, NOW, SECOND // 2, SECOND) for _ in range(5000)]
    assert not any(punctual.share(50, NOW, 50, None) for _ in range(6000))
    assert punctual.take(max(filter(None, offers)), 50 / SECOND, NOW)
    assert 0 < len(list(filter(None, offers))) <= 500
