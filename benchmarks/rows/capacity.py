"""The most chains that a contender holds for a minute."""

from collections.abc import Iterator
from dataclasses import asdict, replace

import psutil

from benchmarks.contenders import APSCHEDULER, BULLMQ, BY_HAND, CELERY, OURS_POSTGRES, OURS_REDIS, Contender
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import Load
from benchmarks.plan import Plan, progress
from benchmarks.search import Trial, hold, largest_held
from benchmarks.windows import Window, stretches, warm_up

#: In seconds, and each a whole number of periods.
SHORT, STRETCH, HOLD = 5, 10, 60
#: One failure caps a search, so it is tried again if the machine's host took this percentage of the CPU meanwhile.
MOST_STOLEN, TRIES = 2, 3
#: Both backends' figures have this title, so the table shows them beside the same peers.
AT_ONE_SECOND = Measure(f"chains at 1 s held for {HOLD} s", "chains", more_is_better=True)


def on_redis(plan: Plan) -> Iterator[Figure]:
    # The guesses are high, since a size that fails is quickly tried and says where to look next.
    for side, guess in {OURS_REDIS: 15_000, BULLMQ: 7800, APSCHEDULER: 2400, CELERY: 800}.items():
        for contender in plan.among(side):
            yield from _search(replace(AT_ONE_SECOND, ratio_target=2), contender, Load(chains=guess), plan, limit=1)


def on_postgres(plan: Plan) -> Iterator[Figure]:
    for contender in plan.among(OURS_POSTGRES):
        yield from _search(replace(AT_ONE_SECOND, ratio_target=1), contender, Load(chains=10_500), plan, limit=1)


def across_the_broker(plan: Plan) -> Iterator[Figure]:
    measure = Measure(f"passes of chains at 5 s held for {HOLD} s", "a second", ratio_target=2, more_is_better=True)
    for side, guess in {OURS_REDIS: 26_000, BY_HAND: 12_000}.items():
        for contender in plan.among(side):
            load = Load(chains=guess, period=5, count_enqueues=contender.is_ours)
            # Dramatiq's polling alone makes the hand-written chain about 1 s late, so a limit of 1 s would fail it.
            yield from _search(measure, contender, load, plan, limit=2)


def _search(measure: Measure, contender: Contender, load: Load, plan: Plan, *, limit: float) -> Iterator[Figure]:
    """`limit` is the p99 lateness allowed, in seconds."""
    trials: list[Trial] = []
    spoilt: list[int] = []

    def run(chains: int, candidate: bool) -> Trial:
        for _ in range(TRIES):
            psutil.cpu_times_percent()
            trial = _try(contender, replace(load, chains=chains), limit, candidate=candidate)
            if trial.held or (stolen := getattr(psutil.cpu_times_percent(), "steal", 0)) < MOST_STOLEN:
                break
            progress(f"  The host took {stolen:g}% of the CPU.")
        else:
            spoilt.append(chains)
        trials.append(trial)
        return trial

    chains = largest_held(run, plan.first_guess or load.chains, repeats=plan.repeats)
    failed = min(trial.chains for trial in trials if trial.chains > chains and not trial.held)
    held = [one for trial in trials if trial.chains == chains and trial.held for one in trial.stretches]
    notes = [f"not {failed / load.period:,.0f}"]
    if held:
        notes.append(f"p99 {max(one.p99 for one in held):,.0f} ms in the worst {STRETCH} s")
        notes.append(f"{1000 * sum(one.worker_cpu for one in held) / len(held):.0f} µs of worker CPU a pass")
    caveat = f"{held[-1].crossed:.0%} of successors crossed the broker" if held and load.count_enqueues else ""
    if spoilt:
        caveat = f"not to be compared: {min(spoilt):,} chains failed {TRIES} times while the host was taking the CPU"
    yield Figure(measure, contender.name, [chains / load.period], "; ".join(notes), list(map(asdict, trials)), caveat)


def _try(contender: Contender, load: Load, limit: float, *, candidate: bool) -> Trial:
    def watch(seconds: int, count: int) -> Iterator[Window]:
        for window in stretches(fleet, seconds=seconds, count=count, patience=limit):
            progress(f"  {contender.label}, {load.chains:,} chains for {seconds} s: {window}")
            yield window

    with Fleet(contender, load) as fleet:
        fleet.start()
        warm_up(fleet)
        [short] = watch(SHORT, 1)
        # A fleet that keeps pace may still be making up for its start, and a false failure would cap the search.
        if not short.held(limit) and short.rate * load.period > 0.9 * load.chains:
            [short] = watch(SHORT, 1)
        held, seen = short.held(limit), []
        if held and candidate:
            held, seen = hold(watch(STRETCH, HOLD // STRETCH), limit)
    return Trial(load.chains, held, [short, *seen][-1].rate * load.period, seen)
