"""What chains cost while none of them is due."""

import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

import psutil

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
    return _repeat(plan, 100_000, lambda fleet: _register_boot_and_idle(fleet) | _time_commands(fleet, target=3))


def commands_on_few_chains(plan: Plan) -> Iterator[Figure]:
    def run(fleet: Fleet) -> Readings:
        fleet.start()
        return _time_commands(fleet, target=0.5)

    return _repeat(plan, 100, run)


def _repeat(plan: Plan, chains: int, run: Callable[[Fleet], Readings]) -> Iterator[Figure]:
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES):
        runs = []
        for _ in range(plan.repeats):
            half_an_hour_off = (datetime.now(UTC).minute + 30) % 60
            # The proxy is there to count the workers' calls.
            load = Load(chains=chains, period=3600, cron=f"{half_an_hour_off} * * * *", backend_latency=0)
            with Fleet(contender, load) as fleet:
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
    memory = max(psutil.Process(pid).memory_info().rss for pid in fleet.worker_pids) / 1e6

    prefix = f"{fleet.load.chains:,} hourly chains"
    return {
        Measure(f"{prefix}: registered in", "s", target=10): ended - began,
        Measure(f"{prefix}: workers boot in", "s", target=2): booted - launched,
        Measure(f"{prefix}: a worker's resident memory", "MB", target=100): memory,
        # The aim is "about one".
        Measure(f"{prefix}: an idle process's backend calls", "a second", target=1.5): calls,
    }


def _time_commands(fleet: Fleet, *, target: float) -> Readings:
    readings = {}
    for command in "status", "check":
        began = time.perf_counter()
        fleet.run(python("dramatiq_recurring", "--backend", fleet.load.backend_url, command))
        readings[Measure(f"`{command}` at {fleet.load.chains:,} chains", "s", target)] = time.perf_counter() - began
    return readings
