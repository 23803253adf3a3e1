"""The rule by which a load is held, and the search for the largest that is. Neither starts a process."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from benchmarks.windows import Window

#: A size is the answer only if one that is about this much larger has failed.
STEP = 1.045
#: How fast the search climbs while nothing has failed.
STRIDE = 1.2


@dataclass(frozen=True)
class Trial:
    """One run of a fresh fleet: a short window and then, if it is a candidate that passed, the stretches of a hold."""

    chains: int
    held: bool
    served: float  # The chains that the rate of its last window would have been enough for.
    stretches: list[Window] = field(default_factory=list)


def hold(stretches: Iterable[Window], limit: float) -> tuple[bool, list[Window]]:
    """Whether every stretch held, with no drift from the first to the last, and those that it took to tell."""
    seen = []
    for stretch in stretches:
        seen.append(stretch)
        if not stretch.held(limit):
            return False, seen
    # A fleet that is 1% short is only 0.6 s behind after a minute, which the limit alone would let through.
    return seen[-1].p50 - seen[0].p50 < limit * 1000 / 4, seen


def largest_held(run: Callable[[int, bool], Trial], guess: int, *, repeats: int) -> int:
    """The largest size that lasts most of `repeats` holds, or 0. `run` is told the size, and whether to hold it."""
    passed, failed, chains = [], None, guess
    while chains:
        candidate = failed is not None and chains >= _below(failed.chains)
        trial = _majority(run, chains, repeats) if candidate else run(chains, False)
        if trial.held and candidate:
            break
        if trial.held:
            passed.append(chains)
        else:
            failed = trial
        chains = _next_size(passed, failed)
    return chains


def _majority(run: Callable[[int, bool], Trial], chains: int, repeats: int) -> Trial:
    """The trial that settles it. A tie is a failure."""
    needed = {True: repeats // 2 + 1, False: repeats - repeats // 2}
    while True:
        trial = run(chains, True)
        needed[trial.held] -= 1
        if not needed[trial.held]:
            return trial


def _next_size(passed: list[int], failed: Trial | None) -> int:
    if not failed:
        return _rounded(max(passed) * STRIDE + 1)
    low = max((chains for chains in passed if chains < failed.chains), default=0)
    halfway = math.ceil(math.sqrt(low * failed.chains)) if low else failed.chains / 2
    # What an overloaded fleet got through is usually close, but one that thrashes gets through far less than it holds.
    return max(low, min(_below(failed.chains), _rounded(max(failed.served, halfway))))


def _below(chains: int) -> int:
    return _rounded(chains / STEP)


def _rounded(size: float) -> int:
    """Down, to three figures."""
    unit = 10 ** max(0, len(str(int(size))) - 3)
    return int(size) // unit * unit
