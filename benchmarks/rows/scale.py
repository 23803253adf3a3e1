"""What very many chains cost: to register, to boot beside, and to operate."""

import math
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from benchmarks import recorder
from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS, python
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import PROCESSES, Load
from benchmarks.plan import Plan

IDLE_SECONDS = 10
Readings = dict[Measure, float]


def a_million_chains(plan: Plan) -> Iterator[Figure]:
    """Daily, and spread over the day, so that the workers are running passes while the commands are timed."""

    def run(fleet: Fleet) -> Readings:
        prefix = f"{fleet.load.chains:,} daily chains"
        fleet.run(fleet.contender.register, timeout=600)
        [(began, ended)] = recorder.registrations.read(fleet.folder)
        launched = time.time()
        fleet.start_workers()
        booted = max(moment for _, moment in recorder.boots.read(fleet.folder))
        # `check` would fail for the chains that fell due before there was a worker.
        time.sleep(5)
        readings = _time_commands(fleet, target=3) | _time_command(fleet, "status tick:7", target=0.5)
        readings |= _time_command(fleet, "upcoming", target=3)
        return {
            Measure(f"{prefix}: registered in", "s", target=60): ended - began,
            Measure(f"{prefix}: workers boot in", "s", target=2): booted - launched,
            Measure(f"{prefix}: a worker's resident memory", "MB", target=100): fleet.worker_memory(),
        } | readings

    return _repeat(plan, Load(chains=plan.count or 1_000_000, period=86_400), run)


def commands_on_few_chains(plan: Plan) -> Iterator[Figure]:
    def run(fleet: Fleet) -> Readings:
        fleet.start()
        return _time_commands(fleet, target=0.5)

    return _repeat(plan, _hourly(100), run)


def commands_on_one_of_many(plan: Plan) -> Iterator[Figure]:
    """The chains share a lease, since its holder and waiters are the most that `status` has to look for."""

    def run(fleet: Fleet) -> Readings:
        fleet.start()
        readings = _idle_calls(fleet)
        hour_ago = f"{datetime.now(UTC) - timedelta(hours=1):%Y-%m-%dT%H}:{int(fleet.load.cron.split()[0]):02}Z"
        readings |= _time_command(fleet, f"trigger tick:7 --at {hour_ago}", target=0.5, name="trigger tick:7 --at TIME")
        for line in (
            *(f"{command} tick:7" for command in ("status", "history", "pause", "resume")),
            "reschedule tick:8 'every 2h'",
            "backfill tick:9 '40d ago' now",
        ):
            readings |= _time_command(fleet, line, target=0.5)
        for line in "upcoming 1h", "upcoming 1h --json", "backfill tick:6 '400d ago' now", "pause 'tick:77*'":
            readings |= _time_command(fleet, line, target=3)
        return readings | _time_command(fleet, "pause 'tick:*'", target=10)

    # The proxy is there to count an idle worker's calls.
    return _repeat(plan, _hourly(plan.count or 100_000, shared_lease=True, backend_latency=0), run, compared=False)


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

    return _repeat(plan, _hourly(plan.count or 100_000), run, compared=False, app="one_offs")


def _hourly(chains: int, **shape) -> Load:
    """Chains that are next due in half an hour."""
    return Load(chains=chains, period=3600, cron=f"{(datetime.now(UTC).minute + 30) % 60} * * * *", **shape)


def _repeat(
    plan: Plan, load: Load, run: Callable[[Fleet], Readings], *, compared: bool = True, app: str = "ours"
) -> Iterator[Figure]:
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES, compared=compared):
        runs = []
        for _ in range(plan.repeats):
            with Fleet(contender.running(app), load) as fleet:
                runs.append(run(fleet))
        for measure in runs[0]:
            yield Figure(measure, contender.name, [readings[measure] for readings in runs])


def _idle_calls(fleet: Fleet) -> Readings:
    time.sleep(1)
    requests = fleet.proxy.requests
    time.sleep(IDLE_SECONDS)
    calls = (fleet.proxy.requests - requests) / IDLE_SECONDS / PROCESSES
    # The aim is "about one".
    return {Measure(f"{fleet.load.chains:,} hourly chains: an idle process's backend calls", "a second", 1.5): calls}


def _time_commands(fleet: Fleet, *, target: float) -> Readings:
    return _time_command(fleet, "status", target=target) | _time_command(fleet, "check", target=target)


def _time_command(fleet: Fleet, line: str, *, target: float, name: str = "") -> Readings:
    began = time.perf_counter()
    fleet.run(python("dramatiq_recurring", "--backend", fleet.load.backend_url, *shlex.split(line)))
    return {Measure(f"`{name or line}` at {fleet.load.chains:,} chains", "s", target): time.perf_counter() - began}
