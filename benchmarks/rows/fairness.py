"""How workers share their threads between actors, their work between processes, and the CPU when there is no work."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import recorder
from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS, PLAIN, python
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import PROCESSES, TENANT_TAKES, THREADS, Load
from benchmarks.plan import Plan
from benchmarks.probes import Probes
from benchmarks.rows.lateness import lateness_figure
from benchmarks.windows import warm_up, watch

TENANTS = 2000


def beside_slow_tenants(plan: Plan) -> Iterator[Figure]:
    """The window opens as the tenants' chains have been made, so it includes their arrival at the workers."""
    beside, seconds = f"beside {TENANTS:,} slow tenants", 9
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES):
        with Fleet(contender.running("tenants"), Load(chains=1)) as fleet:
            fleet.start()
            warm_up(fleet)
            fleet.run(python("benchmarks.apps.tenants", str(TENANTS)))
            began, probes = time.time(), Probes(fleet, seconds, "probe", recorder.probes)
            [windows] = watch([fleet], seconds=seconds, patience=1)
            yield lateness_figure(Measure(f"worst lateness, a 1 s chain {beside}", "ms", 1000), contender.name, windows)
            yield probes.figure(f"worst lateness, ordinary messages {beside}")
            # Workers may take a second to hear of new chains.
            ended = sum(began + 2 <= at < began + seconds for _, at in recorder.bodies.read(fleet.folder))
        measure = Measure(f"threads that those tenants use, of {PROCESSES * THREADS}", "threads", more_is_better=True)
        yield Figure(measure, contender.name, [ended * TENANT_TAKES / (seconds - 2)])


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
