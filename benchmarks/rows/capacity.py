"""The most chains that a contender holds: 99% of the passes run, and p99 lateness stays under a limit."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, replace

from benchmarks.contenders import APSCHEDULER, BULLMQ, BY_HAND, CELERY, OURS_POSTGRES, OURS_REDIS, Contender
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import Load
from benchmarks.plan import Plan, progress
from benchmarks.windows import Window, warm_up, watch

#: A comparison with another revision starts near the answer, and has to tell a smaller difference.
STRIDE, FINE_STRIDE = 1.3, 1.15
MOST_STRIDES = 6


def on_redis(plan: Plan) -> Iterator[Figure]:
    measure = Measure("chains at 1 s held, Redis", "chains", ratio_target=2, more_is_better=True)
    for side, guess in {OURS_REDIS: 9000, BULLMQ: 6000, APSCHEDULER: 2000, CELERY: 600}.items():
        for contender in plan.among(side):
            yield from Search(contender, Load(chains=guess), plan, limit=1).figures(measure)


def across_the_broker(plan: Plan) -> Iterator[Figure]:
    measure = Measure("passes held with chains at 5 s", "a second", ratio_target=2, more_is_better=True)
    for side, guess in {OURS_REDIS: 24_000, BY_HAND: 10_000}.items():
        for contender in plan.among(side):
            load = Load(chains=guess, period=5, count_enqueues=contender.is_ours)
            # Dramatiq's polling alone makes the hand-written chain about 1 s late, so a limit of 1 s would fail it.
            yield from Search(contender, load, plan, limit=2).figures(measure)


def on_postgres(plan: Plan) -> Iterator[Figure]:
    measure = Measure("chains at 1 s held, Postgres", "chains", target=2500, more_is_better=True)
    for contender in plan.among(OURS_POSTGRES):
        yield from Search(contender, Load(chains=6200), plan, limit=1).figures(measure)


class Search:
    """Strides from a guess until one size holds and another doesn't, tries between them, then repeats the answer.

    Every trial has a fresh fleet. `limit` is the p99 lateness allowed, in seconds.
    """

    def __init__(self, contender: Contender, load: Load, plan: Plan, *, limit: float) -> None:
        self.contender = contender
        self.load = load
        self.plan = plan
        self.limit = limit
        self.stride = FINE_STRIDE if plan.revision else STRIDE
        self.trials: dict[int, list[Window]] = {}

    def figures(self, measure: Measure) -> Iterator[Figure]:
        self._bracket(self.plan.first_guess or self.load.chains)
        if (low := self._most_held()) and (high := self._least_failed(above=low)) and high / low > 1.11:
            self._try(math.sqrt(low * high))
        chains = self._confirm()
        raw = [{"chains": size, **asdict(window)} for size, windows in self.trials.items() for window in windows]
        yield Figure(measure, self.contender.name, [chains / self.load.period], self._note(chains), raw)
        if self.plan.revision:
            # Both revisions try this size, and CPU time doesn't come in strides.
            first, windows = next(iter(self.trials.items()))
            cost = Measure(f"{measure.title}: worker CPU for a pass at {first:,} chains", "µs")
            yield Figure(cost, self.contender.name, [window.worker_cpu * 1000 for window in windows])

    def _bracket(self, chains: float) -> None:
        for _ in range(MOST_STRIDES):
            window = self._try(chains)
            if (low := self._most_held()) and self._least_failed(above=low):
                return
            if window.held(self.limit):
                chains *= self.stride
            else:
                # What an overloaded fleet got through is a better guess than a blind stride, within reason.
                chains = max(chains / 2, min(chains / self.stride, window.rate * self.load.period))

    def _confirm(self) -> int:
        """A size that fails in most repeats gives way to the next one down."""
        while (chains := self._most_held()) and len(self.trials[chains]) < self.plan.repeats:
            self._try(chains)
            if not self._most_held() and len(self.trials) < 2 * MOST_STRIDES:
                self._try(min(self.trials) / math.sqrt(self.stride))
        return chains

    def _try(self, size: float) -> Window:
        chains = max(1, int(float(f"{size:.2g}")))
        with Fleet(self.contender, replace(self.load, chains=chains)) as fleet:
            fleet.start()
            warm_up(fleet)
            [[window]] = watch([fleet], seconds=5, patience=self.limit)
        self.trials.setdefault(chains, []).append(window)
        progress(f"  {self.contender.label}, {chains:,} chains: {window}")
        return window

    def _holds(self, chains: int) -> bool:
        held = [window.held(self.limit) for window in self.trials[chains]]
        return held[0] and held.count(False) < self.plan.repeats / 2

    def _most_held(self) -> int:
        return max(filter(self._holds, self.trials), default=0)

    def _least_failed(self, *, above: int) -> int:
        return min((chains for chains in self.trials if chains > above), default=0)

    def _note(self, chains: int) -> str:
        failed = self._least_failed(above=chains) / self.load.period
        parts = [f"not {failed:,.0f}" if failed else "nothing larger was tried"]
        if windows := self.trials.get(chains):
            held = [window for window in windows if window.held(self.limit)]
            p99 = statistics.median(window.p99 for window in held)
            parts.insert(0, f"held in {len(held)} of {len(windows)} runs, p99 {p99:,.0f} ms")
            if self.load.count_enqueues:
                crossed = statistics.median(window.crossed for window in held)
                parts.append(f"{crossed:.0%} of successors crossed the broker")
        return "; ".join(parts)
