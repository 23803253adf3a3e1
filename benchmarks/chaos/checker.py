"""Judges a run's passes from the actors' notes and the list of faults. It imports nothing of the product.

The backend's history can only convict: a success in it makes a later attempt a repeat, and excuses nothing.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise

from .evidence import Run, Success
from .excuses import CUT_OFF, ROLLED_BACK, Excuses
from .verdict import FALLING_TOKEN, INTERRUPTED, LATE_WRITE, OVERLAP, REPEAT, Verdict
from .workload import Workload, chain_named


class PassChecker:
    def __init__(self, verdict: Verdict, excuses: Excuses, workload: Workload, successes: Collection[Success]) -> None:
        self._verdict, self._excuses, self._workload, self._successes = verdict, excuses, workload, successes
        #: The chain and the token of each run that one of those successes belongs to.
        self._succeeded: set[tuple[str, int]] = set()

    def check(self, passes: Sequence[Run]) -> None:
        by_lease, by_occurrence = defaultdict(list), defaultdict(list)
        # A stopped process may note its start late, so only tokens give the order in which leases were granted.
        for one in sorted(passes, key=lambda one: one.token):
            for lease in chain_named(self._workload, one.chain).leases(one.step):
                by_lease[lease].append(one)
            by_occurrence[one.key[:3]].append(one)
            if one.interrupted is not None and not self._excuses.explains_interrupt(one, self._lease(one)):
                self._verdict.convict(INTERRUPTED, one)
        for key, started in self._successes:
            if alike := [one for one in by_occurrence.get(key[:3], ()) if one.key == key]:
                # A token is the time of its claim.
                nearest = min((abs(one.token / 1e6 - started), one.token) for one in alike)
                self._succeeded.add((key[0], nearest[1]))
        for holders in by_lease.values():
            self._check_lease(holders)
        for attempts in by_occurrence.values():
            for earlier, later in pairwise(attempts):
                self._check_repeat(earlier, later)
        self._verdict.tally["passes"] = len(passes)

    def _check_lease(self, holders: list[Run]) -> None:
        running: list[Run] = []
        for earlier, later in pairwise(holders):
            running = [one for one in (*running, earlier) if self._excuses.outages.end_of(one) > later.start]
            for old in running:
                self._check_overlap(old, later)
            if earlier.token == later.token:
                self._verdict.convict(FALLING_TOKEN, earlier, later)
            late = any(asked > later.start for asked in self._accepted(earlier, later))
            if late and not self._excuses.for_rollback(earlier, later, self._lease(earlier)):
                self._verdict.convict(LATE_WRITE, earlier, later)

    def _check_overlap(self, old: Run, new: Run) -> None:
        verdict = self._verdict
        excuse = self._excuses.for_overlap(old, new, self._lease(old))
        if excuse is None:
            verdict.convict(OVERLAP if old.start < self._excuses.outages.end_of(new) else FALLING_TOKEN, old, new)
            return
        if self._excuse(excuse, old, new):
            verdict.tally["overlapped"] += 1
            verdict.tally["refused writes"] += sum(not accepted for _, accepted in old.writes)
        if excuse != ROLLED_BACK and ((old.chain, old.token) in self._succeeded or self._accepted(old, new)):
            verdict.convict(LATE_WRITE, old, new)

    def _check_repeat(self, earlier: Run, later: Run) -> None:
        verdict, excuses, lease = self._verdict, self._excuses, self._lease(earlier)
        if (earlier.chain, earlier.token) in self._succeeded or later.attempt <= earlier.attempt:
            # The backend had it written down, so only forgetting explains this.
            excuse = excuses.for_rollback(earlier, later, lease)
        elif earlier.failed is not None:
            verdict.tally["retries"] += 1
            return
        elif earlier.interrupted is not None or excuses.died_too_soon(earlier):
            verdict.tally["make-ups"] += 1
            return
        else:
            excuse = excuses.for_repeat(earlier, later, lease)
        if excuse is None:
            verdict.convict(REPEAT, earlier, later)
        else:
            self._excuse(excuse, earlier, later)

    def _accepted(self, old: Run, new: Run) -> list[float]:
        """When the old holder asked for each write that was accepted, unless a rollback had undone the takeover."""
        accepted = [asked for asked, accepted in old.writes if accepted]
        left = [asked for asked in accepted if asked < new.start or not self._excuses.explains_write(asked, new)]
        if left != accepted:
            self._excuse(ROLLED_BACK, old, new)
        return left

    def _excuse(self, excuse: str, old: Run, new: Run) -> bool:
        first = self._verdict.excuse(excuse, old)
        if first and excuse == CUT_OFF and not self._excuses.link_alone_outlasted(old, new, self._lease(old)):
            self._verdict.tally["cut after a silence"] += 1
        return first

    def _lease(self, one: Run) -> float:
        return chain_named(self._workload, one.chain).lease_ttl
