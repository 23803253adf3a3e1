"""How late a pass starts when the workers have time to spare."""

import contextlib
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict

from benchmarks import recorder
from benchmarks.brokers import send_ordinary
from benchmarks.contenders import BULLMQ, BY_HAND, OURS, OURS_POSTGRES, OURS_REDIS, PEERS
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import Load
from benchmarks.plan import Plan
from benchmarks.windows import Window, warm_up, watch

BACKLOG = 20_000
BURST_PERIOD = 5


def when_idle(plan: Plan) -> Iterator[Figure]:
    """The contenders run at the same time: together they leave the machine mostly idle, and they share any noise."""
    if not (contenders := plan.among(*OURS, *PEERS)):
        return
    for load, seconds in (Load(chains=20, period=1), 5), (Load(chains=6, period=5), 10):
        measure = Measure(f"p99 lateness, {load.chains} chains at {load.period} s", "ms", ratio_target=0.25)
        with contextlib.ExitStack() as stack:
            fleets = [stack.enter_context(Fleet(contender, load)) for contender in contenders]
            for fleet in fleets:
                fleet.start()
            warm_up(*fleets)
            watched = watch(fleets, seconds=seconds, patience=2, repeats=plan.repeats)
        for contender, windows in zip(contenders, watched, strict=True):
            yield lateness_figure(measure, contender.name, windows)


def in_a_burst(plan: Plan) -> Iterator[Figure]:
    """Each window has one burst in it. Celery takes no part, since its crontab has no field for seconds."""
    load = Load(chains=plan.count or 5000, period=BURST_PERIOD, cron=f"*/{BURST_PERIOD} * * * * *")
    measure = Measure(f"p99 lateness, {load.chains:,} cron chains due in the same second", "ms", 400, ratio_target=0.5)
    for contender in plan.among(OURS_REDIS, OURS_POSTGRES, BULLMQ):
        with Fleet(contender, load) as fleet:
            fleet.start()
            # The first burst may have met the registration.
            warm_up(fleet, settle=0)
            time.sleep(-(time.time() + 0.3) % load.period)
            [windows] = watch([fleet], seconds=load.period, patience=0.3, repeats=max(3, plan.repeats))
        yield lateness_figure(measure, contender.name, windows)


def behind_a_backlog(plan: Plan) -> Iterator[Figure]:
    measure = Measure(f"p99 lateness, 20 chains at 1 s behind {BACKLOG:,} messages of 20 ms", "ms", target=100)
    for contender in plan.among(*OURS, BY_HAND):
        with Fleet(contender, Load(chains=20)) as fleet:
            windows = _watch_with_backlog(fleet, plan.repeats)
        yield lateness_figure(measure, contender.name, windows)


def _watch_with_backlog(fleet: Fleet, repeats: int) -> list[Window]:
    sent = 0

    def top_up() -> None:
        nonlocal sent
        # The second round makes up for what the workers took during the first.
        for _ in range(2):
            missing = BACKLOG - (sent - recorder.messages.count(fleet.folder))
            send_ordinary(fleet.load.broker_url, missing, seconds=0.02)
            sent += missing

    fleet.start()
    warm_up(fleet)
    return watch([fleet], seconds=5, patience=1, repeats=repeats, before_each=top_up)[0]


def lateness_figure(measure: Measure, contender: str, windows: list[Window], *notes: str) -> Figure:
    # Passes that never ran have no lateness, and leaving them out mustn't flatter the rest.
    values = [window.p99 if window.share >= 0.9 else math.inf for window in windows]
    p50 = statistics.median(window.p50 for window in windows)
    share = statistics.mean(window.share for window in windows)
    parts = [f"p50 {p50:,.1f} ms"] if math.isfinite(p50) else []
    caveat = f"{share:.0%} of the passes ran" if share < 0.99 else ""
    return Figure(measure, contender, values, "; ".join([*parts, *notes]), list(map(asdict, windows)), caveat)
