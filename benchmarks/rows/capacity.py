"""The most chains that a contender holds for a minute."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, repeat
from statistics import mean

from benchmarks.contenders import BULLMQ, OURS_POSTGRES, OURS_REDIS, Contender
from benchmarks.figures import Figure
from benchmarks.fleet import Fleet, running
from benchmarks.host import Host
from benchmarks.load import Load
from benchmarks.plan import Plan, progress
from benchmarks.search import Trial, hold, largest_held
from benchmarks.windows import Window, watch

#: In seconds: what a hold is judged in, how long it lasts, and the p99 lateness that it allows.
STRETCH, HOLD, LIMIT = 10, 60, 2
#: The seconds before the first stretch, and the stretches in which a fleet must come to hold its load.
WARM_UP, CHANCES = 5, 3
#: Seconds before a pass at which our workers take its chain from the backend.
HORIZON = 60
#: One failure caps a search, so it is tried this often while the machine's host is taking the CPU.
TRIES = 3


def at_five_seconds(plan: Plan) -> Iterator[Figure]:
    guesses = {OURS_REDIS: 40_700, OURS_POSTGRES: 28_000, BULLMQ: 32_000}
    return _searches("chains held at 5 s (CPU a pass, share enqueued)", Load(chains=0, period=5), guesses, plan)


def with_bodies(plan: Plan) -> Iterator[Figure]:
    """The threads would let 32,000 such bodies run each second."""
    load = Load(chains=0, period=5, body_seconds=0.002, threads=32)
    return _searches("the same with 2 ms bodies", load, {OURS_REDIS: 30_000, BULLMQ: 38_600}, plan)


def at_two_minutes(plan: Plan) -> Iterator[Figure]:
    guesses = {OURS_REDIS: 545_000, BULLMQ: 709_000}
    return _searches("chains held at 2 minutes", Load(chains=0, period=120), guesses, plan)


def _searches(title: str, load: Load, guesses: dict[Contender, int], plan: Plan) -> Iterator[Figure]:
    for contender in plan.among(*guesses):
        yield _search(title, contender, load, plan.guess(title, contender, guesses[contender]), plan.count)


def _search(title: str, contender: Contender, load: Load, guess: int, only: int | None) -> Figure:
    last: list[Window] = []
    disturbed = False

    def run(chains: int, candidate: bool) -> Trial:
        nonlocal last, disturbed
        for _ in range(TRIES):
            host = Host()
            held, last = _try(contender, replace(load, chains=chains), candidate=candidate)
            if held or not host.was_busy():
                break
            progress("  The host took the CPU.")
        else:
            disturbed = True
        return Trial(chains, held, last[-1].rate * load.period)

    chains = (only if run(only, True).held else 0) if only else largest_held(run, guess)
    readings = [(chains, ""), (mean(window.worker_cpu for window in last), " µs")]
    if contender.is_ours:
        readings.append((round(100 * mean(window.enqueued for window in last)), "%"))
    return Figure(title, contender.label, readings, disturbed)


def _try(contender: Contender, load: Load, *, candidate: bool) -> tuple[bool, list[Window]]:
    """Whether it held, and the windows that said so. What is not a candidate for the answer needs one good stretch."""
    # The passes that are judged must have been sent by workers that were under the full load. BullMQ sends none ahead.
    unjudged = HORIZON // STRETCH if candidate and contender.is_ours and load.period > HORIZON else 0
    with running(contender, load) as fleet:
        windows = _stretches(fleet)
        for window in islice(windows, unjudged):
            if _losing(window, load):
                return False, [window]
        # A fleet that is late but gaining may only be making up for its start.
        for window in islice(windows, CHANCES):
            if window.held(LIMIT) or _losing(window, load):
                break
        rest = islice(windows, HOLD // STRETCH - 1 if candidate else 0)
        return hold(chain([window], rest), LIMIT)


def _stretches(fleet: Fleet) -> Iterator[Window]:
    windows = watch(fleet, chain([WARM_UP], repeat(STRETCH)), patience=LIMIT)
    for window in islice(windows, 1, None):
        progress(f"  {fleet.contender.name}, {fleet.load.chains:,} chains: {window}")
        yield window


def _losing(window: Window, load: Load) -> bool:
    return not window.held(LIMIT) and window.rate * load.period < load.chains
