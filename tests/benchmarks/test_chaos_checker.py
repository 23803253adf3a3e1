"""The chaos run's checker convicts what it should, and excuses only what a fault explains."""

import math
from dataclasses import replace

import pytest

from benchmarks.chaos import checker, evidence
from benchmarks.chaos.evidence import Fault, Pass
from benchmarks.chaos.workload import Chain, Step

WORKLOAD = {name: Chain(name, "every 10s", 10, (Step(name, (0, 1), shared="ledger"),)) for name in ("a", "b")}
CALM_FROM = 90


def ran(chain, start, end, *, occurrence=None, attempt=1, process="w1.1", **fields):
    occurrence = start if occurrence is None else occurrence
    return Pass(chain, chain, int(occurrence * 1e6), attempt, int(start * 1e6), process, start, end, **fields)


def judge(*passes, faults=(), succeeded=(), alive="ab"):
    last = [ran(name, 100 + 2 * place, 101 + 2 * place, process="w3.1") for place, name in enumerate(alive)]
    return checker.check(WORKLOAD, [*passes, *last], faults, {one.key for one in succeeded}, 0, CALM_FROM)


def kinds(verdict):
    return {kind for kind, _ in verdict.violations}


def test_a_clean_run_passes():
    assert not judge(ran("a", 0, 1), ran("b", 1, 2), ran("a", 10, 11)).violations


@pytest.mark.parametrize("second", ["a", "b"], ids=["own lease", "shared lease"])
def test_an_overlap_is_caught(second):
    assert kinds(judge(ran("a", 0, 12), ran(second, 10, 11, process="w2.1"))) == {checker.OVERLAP}


def test_a_token_that_falls_is_caught():
    assert kinds(judge(ran("a", 5, 6), replace(ran("a", 15, 16), token=1))) == {checker.FALLING_TOKEN}


FROZEN = ran("a", 0, 20.1, writes=[(20.1, False)])
TAKEOVER = ran("a", 11, 12, occurrence=0, attempt=2, process="w2.1")
FREEZE = Fault(evidence.LONG_FREEZE, 1, 20, "w1.1")


def test_a_frozen_holder_is_counted_apart():
    verdict = judge(FROZEN, TAKEOVER, faults=[FREEZE])
    assert (verdict.violations, verdict.frozen_overlaps, verdict.refused_writes, verdict.make_ups) == ([], 1, 1, 1)


@pytest.mark.parametrize(
    "fault",
    [
        FREEZE._replace(process="w2.1"),
        FREEZE._replace(start=10),
        FREEZE._replace(end=13),
        Fault(evidence.CUT, 1, 20, "w1"),
    ],
    ids=["another process", "inside the lease", "ran on after the thaw", "only cut off"],
)
def test_no_other_fault_excuses_an_overlap(fault):
    assert checker.OVERLAP in kinds(judge(FROZEN, TAKEOVER, faults=[fault]))


def test_a_frozen_holders_accepted_write_is_caught():
    assert kinds(judge(replace(FROZEN, writes=[(20.1, True)]), TAKEOVER, faults=[FREEZE])) == {checker.LATE_WRITE}
    assert checker.LATE_WRITE in kinds(judge(FROZEN, TAKEOVER, faults=[FREEZE], succeeded=[FROZEN]))


@pytest.mark.parametrize(
    "faults",
    [
        [],
        [Fault(evidence.PURGE, 1, 1)],
        [Fault(evidence.TERMINATE, 0.5, 2, "w1.1")],
        [Fault(evidence.KILL, 8, 8, "w1.1")],
        [Fault(evidence.CUT, 0.5, 3.5, "w1")],
    ],
    ids=["no fault", "purge", "clean shutdown", "killed long after", "brief cut"],
)
def test_a_repeat_that_no_fault_explains_is_caught(faults):
    assert kinds(judge(ran("a", 0, 1), TAKEOVER, faults=faults)) == {checker.REPEAT}


def test_a_make_up_is_counted_apart():
    verdict = judge(ran("a", 0, math.inf), TAKEOVER, faults=[Fault(evidence.KILL, 0.5, 0.5, "w1.1")])
    assert (verdict.violations, verdict.make_ups, verdict.slowest_takeover) == ([], 1, (10.5, "a"))
    assert judge(ran("a", 0, 1), TAKEOVER, faults=[Fault(evidence.HANG, 0.5, 12, "w1")]).make_ups == 1


def test_no_fault_excuses_a_repeat_of_a_recorded_success_or_of_the_same_attempt():
    first, kill = ran("a", 0, 1), Fault(evidence.KILL, 1.1, 1.1, "w1.1")
    assert kinds(judge(first, TAKEOVER, faults=[kill], succeeded=[first])) == {checker.REPEAT}
    assert kinds(judge(first, replace(TAKEOVER, attempt=1), faults=[kill])) == {checker.REPEAT}


def test_a_dead_chain_is_caught():
    [(kind, text)] = judge(ran("b", 0, 1), alive="a").violations
    assert (kind, text.split()[0]) == (checker.DEAD, "b/b")


def test_a_chain_that_comes_back_too_late_is_caught():
    assert kinds(judge(ran("a", 300, 301))) == {checker.DEAD}


def test_notes_become_passes():
    key = {"process": "w1.1", "chain": "a", "token": 5_000_000}
    notes = [
        {"event": "start", "at": 5, "step": "a", "occurrence": 5_000_000, "attempt": 1, **key},
        {"event": "end", "at": 6, **key},
        {"event": "write", "at": 7, "asked": 6, "accepted": False, **key},
        {"event": "end", "at": 7, **key},
    ]
    assert evidence.passes_of(notes) == [ran("a", 5, 6, writes=[(6, False)])]
