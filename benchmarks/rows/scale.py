"""What chains cost while none of them is due."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from benchmarks import recorder
from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS, python
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import PROCESSES, Load
from benchmarks.plan import Plan

IDLE_SECONDS = 4
Readings = dict[Measure, float]


def many_hourly_chains(plan: Plan) -> Iterator[Figure]:
    """Includes `status` and `check` at this size, which would otherwise need the chains registered all over again."""
    return _repeat(
        plan, plan.count or 100_000, lambda fleet: _register_boot_and_idle(fleet) | _time_commands(fleet, target=3)
    )


def commands_on_few_chains(plan: Plan) -> Iterator[Figure]:
    def run(fleet: Fleet) -> Readings:
        fleet.start()
        return _time_commands(fleet, target=0.5)

    return _repeat(plan, 100, run)


def commands_on_one_of_many(plan: Plan) -> Iterator[Figure]:
    """The chains share a lease, since its holder and waiters are the most that `status` has to look for."""

    def run(fleet: Fleet) -> Readings:
        fleet.start()
        readings = {}
        for line in "trigger tick:7", "status tick:7", "history tick:7", "pause tick:7", "resume tick:7":
            readings |= _time_command(fleet, line, target=0.5)
        for line in "upcoming 1h", "upcoming 1h --json":
            readings |= _time_command(fleet, line, target=3)
        return readings

    return _repeat(plan, plan.count or 100_000, run, compared=False, shared_lease=True)


def one_offs(plan: Plan) -> Iterator[Figure]:
    """What is left once they are removed, a week later, takes a manual clock to see."""

    def run(fleet: Fleet) -> Readings:
        count, prefix = fleet.load.chains, f"{fleet.load.chains:,} one-offs"
        fleet.run(python("benchmarks.apps.one_offs"))
        [(began, ended)] = recorder.registrations.read(fleet.folder)
        fleet.start_workers()
        fleet.wait_until(lambda: recorder.passes.count(fleet.folder) >= count, timeout=30 + count / 1000)
        time.sleep(3)  # A revived copy would have come by now.
        passes = recorder.passes.read(fleet.folder)
        runs, times = Counter(number for number, _ in passes), [at for _, at in passes]
        return {
            Measure(f"{prefix}: registered in", "s", target=10): ended - began,
            Measure(f"{prefix}: all run in", "s"): max(times) - min(times) if len(runs) == count else math.inf,
            Measure(f"{prefix}: not run exactly once", "chains", target=0): count - list(runs.values()).count(1),
        }

    return _repeat(plan, plan.count or 100_000, run, compared=False, app="one_offs")


def _repeat(
    plan: Plan, chains: int, run: Callable[[Fleet], Readings], *, compared: bool = True, app: str = "ours", **shape
) -> Iterator[Figure]:
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES, compared=compared):
        runs = []
        for _ in range(plan.repeats):
            half_an_hour_off = (datetime.now(UTC).minute + 30) % 60
            # The proxy is there to count an idle worker's calls.
            latency = 0 if app == "ours" else None
            load = Load(
                chains=chains, period=3600, cron=f"{half_an_hour_off} * * * *", backend_latency=latency, **shape
            )
            with Fleet(contender.running(app), load) as fleet:
                runs.append(run(fleet))
        for measure in runs[0]:
            yield Figure(measure, contender.name, [readings[measure] for readings in runs])


def _register_boot_and_idle(fleet: Fleet) -> Readings:
    fleet.start_chains()
    [(began, ended)] = recorder.registrations.read(fleet.folder)

    launched = time.time()
    fleet.start_workers()
    booted = max(moment for _, moment in recorder.boots.read(fleet.folder))

    time.sleep(1)
    requests = fleet.proxy.requests
    time.sleep(IDLE_SECONDS)
    calls = (fleet.proxy.requests - requests) / IDLE_SECONDS / PROCESSES
    memory = fleet.worker_memory()

    prefix = f"{fleet.load.chains:,} hourly chains"
    return {
        Measure(f"{prefix}: registered in", "s", target=10): ended - began,
        Measure(f"{prefix}: workers boot in", "s", target=2): booted - launched,
        Measure(f"{prefix}: a worker's resident memory", "MB", target=100): memory,
        # The aim is "about one".
        Measure(f"{prefix}: an idle process's backend calls", "a second", target=1.5): calls,
    }


def _time_commands(fleet: Fleet, *, target: float) -> Readings:
    return _time_command(fleet, "status", target=target) | _time_command(fleet, "check", target=target)


def _time_command(fleet: Fleet, line: str, *, target: float) -> Readings:
    began = time.perf_counter()
    fleet.run(python("dramatiq_recurring", "--backend", fleet.load.backend_url, *line.split()))
    return {Measure(f"`{line}` at {fleet.load.chains:,} chains", "s", target): time.perf_counter() - began}
