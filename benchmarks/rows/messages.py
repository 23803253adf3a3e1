"""What the middleware does to messages that aren't recurring."""

from collections.abc import Iterator

from benchmarks import recorder
from benchmarks.brokers import send_ordinary
from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS, PLAIN, Contender
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import Load
from benchmarks.plan import Plan

ORDINARY_MESSAGES = 20_000
SINGLETON_MESSAGES = 1000
PATIENCE = 20


def overhead(plan: Plan) -> Iterator[Figure]:
    measure = Measure("ordinary no-op messages", "a second", ratio_target=0.97, more_is_better=True)
    contenders = plan.among(OURS_REDIS, PLAIN)
    rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    for _ in range(plan.repeats):
        for contender in contenders:
            rates[contender.name].append(_drain_rate(contender))
        # Taking turns to go first, so that a machine which is slowing down favours neither.
        contenders.reverse()
    for name, values in rates.items():
        yield Figure(measure, name, values)


def _drain_rate(contender: Contender) -> float:
    # One live chain, so that everything the middleware runs in a worker is running.
    with Fleet(contender, Load(chains=1)) as fleet:
        fleet.start_chains()
        send_ordinary(fleet.load.broker_url, ORDINARY_MESSAGES)
        fleet.start_workers()
        starts = _wait_for_messages(fleet, ORDINARY_MESSAGES)
    # At either end, one process may be working alone.
    steady = starts[len(starts) // 10 : -len(starts) // 20]
    return (len(steady) - 1) / (steady[-1] - steady[0])


def singleton_queue(plan: Plan) -> Iterator[Figure]:
    title = f"a singleton queue of {SINGLETON_MESSAGES:,} no-op messages"
    speed = Measure(title, "a second", target=200, more_is_better=True)
    # The aim is "no storm of retries".
    retries = Measure(f"{title}: enqueued again", "times each", target=1)
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES):
        rates, repeats = [], []
        for _ in range(plan.repeats):
            with Fleet(contender, Load(chains=0, singleton_queue=True, count_enqueues=True)) as fleet:
                send_ordinary(fleet.load.broker_url, SINGLETON_MESSAGES)
                fleet.start_workers()
                starts = _wait_for_messages(fleet, SINGLETON_MESSAGES)
                rates.append((len(starts) - 1) / (starts[-1] - starts[0]))
                repeats.append(recorder.enqueues.count(fleet.folder) / SINGLETON_MESSAGES)
        yield Figure(speed, contender.name, rates)
        yield Figure(retries, contender.name, repeats)


def _wait_for_messages(fleet: Fleet, count: int) -> list[float]:
    if not fleet.wait_until(lambda: recorder.messages.count(fleet.folder) >= count, timeout=PATIENCE):
        raise fleet.error(f"only {recorder.messages.count(fleet.folder):,} of {count:,} messages ran in {PATIENCE} s")
    return sorted(began for _, began in recorder.messages.read(fleet.folder))
