"""Judges a run from the actors' notes and the list of faults. It imports nothing of the product.

The backend's history can only convict: a success in it makes a later attempt a repeat, and excuses nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from . import evidence
from .evidence import Fault, Pass, Success
from .workload import Workload

OVERLAP, REPEAT, LATE_WRITE, FALLING_TOKEN, DEAD = "overlap", "repeat", "late write", "falling token", "dead chain"

#: A chain that is this many seconds late counts as dead, even if it comes back.
DEAD_AFTER = 120
#: Seconds that a busy host may take to record an outcome, or to stop a body after a thaw.
SLACK = 2

_FREEZES = {evidence.FREEZE, evidence.LONG_FREEZE}
_SILENCING = _FREEZES | {evidence.CUT, evidence.HANG, evidence.BACKEND_RESTART, evidence.BACKEND_CRASH}


@dataclass
class Verdict:
    violations: list[tuple[str, str]] = field(default_factory=list)
    passes: int = 0
    frozen_overlaps: int = 0
    refused_writes: int = 0
    make_ups: int = 0
    retries: int = 0
    #: The most that any chain's next pass was late, and which chain's. The faults' own lengths are part of it.
    longest_stall: tuple[float, str] = (0, "")
    #: The longest from a `kill -9` to the next pass of a chain that it cut short, and that chain.
    slowest_takeover: tuple[float, str] = (0, "")

    def count(self, kind: str) -> int:
        return Counter(kind for kind, _ in self.violations)[kind]


def check(
    workload: Workload,
    passes: Sequence[Pass],
    faults: Sequence[Fault],
    successes: Collection[Success],
    began: float,
    calm_from: float,
) -> Verdict:
    """Every step must have run to its end after `calm_from`, when the last fault was over."""
    checker = _Checker(workload, faults, successes)
    # A frozen process may note its start late, so only tokens give the order in which leases were granted.
    passes = sorted(passes, key=lambda one: one.token)
    by_lease, by_occurrence, by_chain = defaultdict(list), defaultdict(list), defaultdict(list)
    for one in passes:
        for lease in workload[one.chain].leases(one.step):
            by_lease[lease].append(one)
        by_occurrence[one.key[:3]].append(one)
        by_chain[one.chain].append(one)
    for holders in by_lease.values():
        checker.check_lease(holders)
    for attempts in by_occurrence.values():
        for earlier, later in pairwise(attempts):
            checker.check_repeat(earlier, later)
    for name in workload:
        checker.check_stalls(name, by_chain[name], began)
    for name, step in idle_steps(workload, passes, calm_from):
        checker.verdict.violations.append((DEAD, f"{name}/{step} didn't run after the last fault"))
    return replace(checker.verdict, passes=len(passes))


def idle_steps(workload: Workload, passes: Sequence[Pass], since: float) -> list[tuple[str, str]]:
    """Those that have finished no occurrence later than `since`."""
    ran = {(one.chain, one.step) for one in passes if one.occurrence / 1e6 > since and one.end < float("inf")}
    return sorted({(chain.name, step.actor) for chain in workload.values() for step in chain.steps} - ran)


class _Checker:
    def __init__(self, workload: Workload, faults: Sequence[Fault], successes: Collection[Success]) -> None:
        self.verdict = Verdict()
        self._workload, self._successes = workload, successes
        self._faults = sorted(faults, key=lambda fault: fault.start)
        self._kills = {fault.process: fault.start for fault in faults if fault.kind == evidence.KILL}
        self._judged: set[int] = set()

    def check_lease(self, holders: list[Pass]) -> None:
        running: list[Pass] = []
        for earlier, later in pairwise(holders):
            running = [one for one in (*running, earlier) if self._end(one) > later.start]
            for old in running:
                self._check_overlap(old, later)
            if earlier.token == later.token:
                self._report(FALLING_TOKEN, earlier, later)
            if any(accepted and asked > later.start for asked, accepted in earlier.writes):
                self._report(LATE_WRITE, earlier, later)

    def check_repeat(self, earlier: Pass, later: Pass) -> None:
        if earlier.key in self._successes or later.attempt <= earlier.attempt:
            self._report(REPEAT, earlier, later)
        elif earlier.failed:
            self.verdict.retries += 1
        elif self._killed(earlier) or self._lease_ran_out(earlier, later):
            self.verdict.make_ups += 1
        else:
            self._report(REPEAT, earlier, later)

    def check_stalls(self, name: str, passes: list[Pass], began: float) -> None:
        verdict, period = self.verdict, self._workload[name].period
        stalls = [passes[0].start - began - period] if passes else []
        for earlier, later in pairwise(passes):
            gap = later.start - self._end(earlier)
            stalls.append(gap if later.occurrence == earlier.occurrence else gap - period)
            if self._end(earlier) < earlier.end:
                verdict.slowest_takeover = max(verdict.slowest_takeover, (gap, name))
        worst = max(stalls, default=0)
        verdict.longest_stall = max(verdict.longest_stall, (worst, name))
        if worst > DEAD_AFTER:
            verdict.violations.append((DEAD, f"{name} stalled for {worst:.0f} s"))

    def _check_overlap(self, old: Pass, new: Pass) -> None:
        frozen = any(
            fault.kind in _FREEZES
            and fault.process == old.process
            and fault.start <= new.start <= fault.end + SLACK
            and self._end(old) <= fault.end + SLACK
            for fault in self._faults
        )
        if not frozen or not self._lease_ran_out(old, new):
            return self._report(OVERLAP if old.start < self._end(new) else FALLING_TOKEN, old, new)
        if id(old) not in self._judged:
            self._judged.add(id(old))
            self.verdict.frozen_overlaps += 1
            self.verdict.refused_writes += sum(not accepted for _, accepted in old.writes)
        if old.key in self._successes or any(accepted for _, accepted in old.writes):
            self._report(LATE_WRITE, old, new)

    def _end(self, one: Pass) -> float:
        return min(one.end, self._kills.get(one.process, one.end))

    def _killed(self, one: Pass) -> bool:
        """Whether its process died before it had had a fair chance to record the outcome."""
        if (killed := self._kills.get(one.process)) is None:
            return False
        return killed - one.end - self._silence(one.process, one.end, killed) < SLACK

    def _lease_ran_out(self, one: Pass, successor: Pass) -> bool:
        """Whether faults kept its process from the backend for long enough to cost it the lease."""
        ttl = self._workload[one.chain].lease_ttl
        since = min(one.start, successor.start - ttl) - SLACK
        # A holder gives up at four fifths of its lease, and its last renewal may be another fifth old.
        return self._silence(one.process, since, min(successor.start, one.end + ttl + SLACK)) >= ttl / 2

    def _silence(self, process: str, since: float, until: float) -> float:
        total = 0.0
        for fault in self._faults:
            if fault.kind in _SILENCING and fault.process in (None, process, process.partition(".")[0]):
                start, end = max(fault.start, since), min(fault.end, until)
                if end > start:
                    total, since = total + end - start, end
        return total

    def _report(self, kind: str, earlier: Pass, later: Pass) -> None:
        if (violation := (kind, f"{earlier} and then {later}")) not in self.verdict.violations:
            self.verdict.violations.append(violation)
