"""How workers share their threads between actors, their work between processes, and the CPU when there is no work."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks import recorder
from benchmarks.contenders import BULLMQ, CELERY, OURS_POSTGRES, OURS_REDIS, PLAIN, celery_worker
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import PROCESSES, TENANT_TAKES, THREADS, Load
from benchmarks.plan import Plan
from benchmarks.probes import Probes
from benchmarks.rows.lateness import lateness_figure
from benchmarks.windows import warm_up, watch

#: Seconds that the tenants' chains are given to be registered, and for which the others are then watched.
NOTICE, WATCHED = 8, 15


def beside_slow_tenants(plan: Plan) -> Iterator[Figure]:
    """The bodies only sleep, so ours run at the same time, and then the peers."""
    load = Load(chains=20, tenants=plan.count or 2000)
    # Its pool has a process where the others have a thread.
    celery = replace(CELERY, workers=(celery_worker(PROCESSES * THREADS),))
    for contenders in plan.among(OURS_REDIS, OURS_POSTGRES), plan.among(BULLMQ, celery):
        with contextlib.ExitStack() as stack:
            if fleets := [stack.enter_context(Fleet(contender, load)) for contender in contenders]:
                yield from _watch_tenants(fleets)


def _watch_tenants(fleets: list[Fleet]) -> Iterator[Figure]:
    for fleet in fleets:
        fleet.start_workers(until=PROCESSES * THREADS if fleet.contender.name == CELERY.name else PROCESSES)
    due = round(time.time() + NOTICE)
    for fleet in fleets:
        fleet.load = replace(fleet.load, tenants_due=due)
        fleet.start_chains()
    warm_up(*fleets, settle=0)
    if time.time() > due:
        raise fleets[-1].error(f"the chains were not running within {NOTICE} s")
    time.sleep(max(0, due - time.time()))
    probes = [Probes(fleet, WATCHED, "probe", recorder.probes) for fleet in fleets if fleet.contender.is_ours]
    beside = f"beside {fleets[0].load.tenants:,} slow tenants"
    measure = Measure(f"p99 lateness, {fleets[0].load.chains} chains at 1 s {beside}", "ms", 1000, never="starved")
    for fleet, windows in zip(fleets, watch(fleets, seconds=WATCHED, patience=1), strict=True):
        # From when they have all arrived.
        ended = sum(due + 3 <= at < due + WATCHED for _, at in recorder.bodies.read(fleet.folder))
        used = f"the tenants use {ended * TENANT_TAKES / (WATCHED - 3):.0f} of {PROCESSES * THREADS} threads"
        figure = lateness_figure(measure, fleet.contender.name, windows, used)
        yield replace(figure, caveat=figure.caveat and f"{figure.caveat} in the first {WATCHED} s")
    for each in probes:
        yield each.figure(f"worst lateness, ordinary messages {beside}")


def joining_processes(plan: Plan) -> Iterator[Figure]:
    """Two join one that has 1.7 times what it can do. The bodies use no CPU, so the contenders run at the same time."""
    load, title = Load(chains=8, body="heavy"), "25 to 30 s after two processes join an overloaded one"
    with contextlib.ExitStack() as stack:
        contenders = plan.among(OURS_REDIS, OURS_POSTGRES)
        fleets = [stack.enter_context(Fleet(one.running("ours", processes=1), load)) for one in contenders]
        for fleet in fleets:
            fleet.start_workers(until=1)
            fleet.start_chains()
        warm_up(*fleets)
        joined = []
        for fleet in fleets:
            joined.append(time.time())
            fleet.start_workers(until=2)
            fleet.start_workers(until=3)
        time.sleep(32 if fleets else 0)
        for fleet, began in zip(fleets, joined, strict=True):
            booted = {pid: recorder.boots.read(fleet.folder, pid)[0][1] for pid in fleet.worker_pids}
            passes = [
                sum(began + 25 <= due < began + 30 for due, _ in recorder.passes.read(fleet.folder, pid))
                for pid in sorted(booted, key=booted.get)
            ]
            name, due = fleet.contender.name, load.chains * 5
            note = f"passes by process, oldest first: {', '.join(map(str, passes))}"
            busiest = max(passes) * len(passes) / max(sum(passes), 1)
            yield Figure(Measure(f"{title}: the busiest", "times its share", target=1.5), name, [busiest], note)
            yield Figure(Measure(f"{title}: missed", "%", target=0), name, [100 * (1 - sum(passes) / due)])


def idle_wakeups(plan: Plan) -> Iterator[Figure]:
    """Counts every time that a thread blocks, so one call to the backend is several. Needs Linux."""
    measure, seconds = Measure("an idle process's wake-ups, beyond plain Dramatiq's", "a second", target=10), 10
    if not (contenders := plan.among(OURS_REDIS, OURS_POSTGRES)):
        return
    with contextlib.ExitStack() as stack:
        fleets = [stack.enter_context(Fleet(one, Load(chains=1, period=86_400))) for one in (PLAIN, *contenders)]
        for fleet in fleets:
            fleet.start()
        time.sleep(4)  # Dramatiq's consumers slow their polling down.
        before = [_wakeups(fleet) for fleet in fleets]
        time.sleep(seconds)
        plain, *rates = [(_wakeups(one) - was) / seconds / PROCESSES for one, was in zip(fleets, before, strict=True)]
        stock, *threads = [psutil.Process(fleet.worker_pids[0]).num_threads() for fleet in fleets]
    for contender, rate, count in zip(contenders, rates, threads, strict=True):
        note = f"plain Dramatiq has {plain:.0f}; {count - stock} more threads, the backend client's included"
        yield Figure(measure, contender.name, [rate - plain], note)


def _wakeups(fleet: Fleet) -> int:
    statuses = [path for pid in fleet.worker_pids for path in Path(f"/proc/{pid}/task").glob("*/status")]
    lines = (line for path in statuses for line in path.read_text().splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt_switches"))
