"""How long a chain stalls when the worker that runs its pass is killed."""

import contextlib
import math
import time
from collections.abc import Iterator

from benchmarks import recorder
from benchmarks.contenders import OURS_POSTGRES, OURS_REDIS
from benchmarks.figures import Figure, Measure
from benchmarks.fleet import Fleet
from benchmarks.load import PROCESSES, Load
from benchmarks.plan import Plan

PATIENCE = 45


def after_a_kill(plan: Plan) -> Iterator[Figure]:
    """The kill comes early in the pass, when its lease has longest to run. The runs mostly wait, so they overlap."""
    measure = Measure("next pass after `kill -9`, with overlap prevented", "s", target=12)
    runs: dict[str, list[tuple[Fleet, float]]] = {}
    with contextlib.ExitStack() as stack:
        for contender in plan.among(OURS_REDIS, OURS_POSTGRES):
            # Killing one process stops its whole `dramatiq` command, so each has its own.
            separate = contender.running("ours", processes=1, commands=PROCESSES)
            for _ in range(plan.repeats):
                fleet = stack.enter_context(Fleet(separate, Load(chains=1, body="endless")))
                runs.setdefault(contender.name, []).append((fleet, _kill_mid_pass(fleet)))
        for name, kills in runs.items():
            yield Figure(measure, name, [_stall(fleet, killed_at) for fleet, killed_at in kills])


def _kill_mid_pass(fleet: Fleet) -> float:
    fleet.start()
    if not fleet.wait_until(lambda: recorder.passes.count(fleet.folder), timeout=PATIENCE):
        raise fleet.error("no pass began")
    fleet.crash(recorder.passes.pids(fleet.folder)[0])
    return time.time()


def _stall(fleet: Fleet, killed_at: float) -> float:
    if not fleet.wait_until(
        lambda: recorder.passes.count(fleet.folder) > 1, timeout=killed_at + PATIENCE - time.time()
    ):
        return math.inf
    resumed_at = sorted(began for _, began in recorder.passes.read(fleet.folder))[1]
    if resumed_at < killed_at:
        raise fleet.error("two passes overlapped")
    return resumed_at - killed_at
