"""Our side alone, on the work that the comparison leaves out."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import product

from benchmarks import recorder
from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS, Contender, python
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import LIMIT, SEQUENCE_STEPS, Load
from benchmarks.plan import Plan
from benchmarks.rows.lateness import lateness_figure
from benchmarks.windows import Window, warm_up, watch

# Each at its usual size.
VARIANTS = {
    "chains at 1 s": Load(chains=200),
    "chains at 1 s, an SDK exporting spans": Load(chains=200, spans=True),
    "chains at 1 s, async actors": Load(chains=200, body="async"),
    "chains at 1 s, 5 ms to the backend": Load(chains=200, backend_latency=0.005),
    f"sequences at 1 s, to the last of {SEQUENCE_STEPS} steps": Load(chains=50, body="sequence"),
}
FEATURES = {
    "chains at 1 s, a lease for each key": Load(chains=200, tick_options={"singleton": "shop:{index}"}),
    # Fewer, since a process claims the slots of one limit one at a time.
    f"chains at 1 s, under a limit of {LIMIT}": Load(chains=20, tick_options={"concurrency": LIMIT}),
    "chains at 1 s, `message_options` and an enqueue hook": Load(
        chains=200, message_options={"tenant": "acme"}, count_enqueues=True
    ),
}


def other_workloads(plan: Plan) -> Iterator[Figure]:
    return _at_two_sizes(VARIANTS, plan.among(OURS_REDIS), plan)


def optional_features(plan: Plan) -> Iterator[Figure]:
    return _at_two_sizes(FEATURES, plan.among(OURS_REDIS, OURS_POSTGRES, compared=False), plan)


def _at_two_sizes(loads: dict[str, Load], contenders: list[Contender], plan: Plan) -> Iterator[Figure]:
    for (title, usual), times, contender in product(loads.items(), (1, 10), contenders):
        load = replace(usual, chains=(plan.count or usual.chains) * times)
        windows = _watch(contender, load, plan)
        cpu = statistics.median(window.worker_cpu for window in windows)
        measure = Measure(f"p99 lateness, {load.chains:,} {title}", "ms")
        yield lateness_figure(measure, contender.name, windows, f"{cpu:.2f} ms of worker CPU a run")


def backfills(plan: Plan) -> Iterator[Figure]:
    """Its passes run one after another, so this is the time from one to the next. The larger is the most allowed."""
    sizes = [plan.count] if plan.count else [1000, 10_000]
    for count, contender in product(sizes, plan.among(OURS_REDIS, OURS_POSTGRES, compared=False)):
        with Fleet(contender, Load(chains=1, period=3600, cron="0 * * * *")) as fleet:
            fleet.start()
            command = "--backend", fleet.load.backend_url, "backfill", "tick:0", f"{count}h ago", "now"
            fleet.run(python("dramatiq_recurring", *command))
            fleet.wait_until(lambda n=count, f=fleet: recorder.passes.count(f.folder) >= n, timeout=10)
            if len(starts := [began for _, began in recorder.passes.read(fleet.folder)]) < 2:
                raise fleet.error("the backfill did not run")
        measure = Measure(f"a backfill of {count:,} no-op passes", "a second", more_is_better=True)
        caveat = f"over its first {len(starts):,}" if len(starts) < count else ""
        yield Figure(measure, contender.name, [(len(starts) - 1) / (max(starts) - min(starts))], caveat=caveat)


def backend_cost(plan: Plan) -> Iterator[Figure]:
    load = Load(chains=2000, backend_apart=True)
    measure = Measure(f"backend CPU for a pass, {load.chains:,} chains at 1 s", "µs")
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES):
        windows = _watch(contender, load, plan)
        costs = [window.backend_cpu * 1000 for window in windows]
        # CPU time comes in ticks, so a window with few passes can read as zero.
        cost = statistics.median(costs)
        note = f"one core would serve about {1e6 / cost:,.0f} passes a second in such batches" if cost else ""
        yield Figure(measure, contender.name, costs, note, [asdict(window) for window in windows])


def _watch(contender: Contender, load: Load, plan: Plan) -> list[Window]:
    with Fleet(contender, load) as fleet:
        fleet.start()
        warm_up(fleet)
        return watch([fleet], seconds=2, patience=0.5, repeats=plan.repeats)[0]
