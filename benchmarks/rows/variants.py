"""Our side alone, on the work that the comparison leaves out."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict, replace

from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS, Contender
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import SEQUENCE_STEPS, Load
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


def other_workloads(plan: Plan) -> Iterator[Figure]:
    for title, usual in VARIANTS.items():
        for load in usual, replace(usual, chains=usual.chains * 10):
            for contender in plan.among(OURS_REDIS):
                windows = _watch(contender, load, plan)
                cpu = statistics.median(window.worker_cpu for window in windows)
                measure = Measure(f"p99 lateness, {load.chains:,} {title}", "ms")
                yield lateness_figure(measure, contender.name, windows, f"{cpu:.2f} ms of worker CPU a run")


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
