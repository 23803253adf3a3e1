"""The chaos run's checker convicts what it should, and excuses only what a fault explains."""

import math
from dataclasses import replace

import pytest

from benchmarks.chaos import evidence as e
from benchmarks.chaos import stalls
from benchmarks.chaos import verdict as v
from benchmarks.chaos.checker import PassChecker
from benchmarks.chaos.evidence import Fault, Hold, Notes, Run
from benchmarks.chaos.excuses import CUT_OFF, ROLLED_BACK, Excuses, ExcusesWithoutInfo
from benchmarks.chaos.outages import Outages
from benchmarks.chaos.verdict import Verdict
from benchmarks.chaos.workload import Chain, Step

WORKLOAD = {name: Chain(name, "every 10s", 10, (Step(name, (0, 1), shared="ledger"),)) for name in ("a", "b")}


def ran(chain, start, end, *, occurrence=None, attempt=1, process="w1.1", **fields):
    occurrence = start if occurrence is None else occurrence
    return Run(chain, chain, int(occurrence * 1e6), attempt, int(start * 1e6), process, start, end, **fields)


def judge(*passes, faults=(), succeeded=(), excuses=Excuses):
    verdict = Verdict()
    PassChecker(verdict, excuses(Outages(faults)), WORKLOAD, {(one.key, one.start) for one in succeeded}).check(passes)
    return verdict


def judge_stalls(*passes, faults=(), calm_from=-1, presence=True, holds=()):
    verdict, notes = Verdict(), Notes(list(passes))
    stalls.StallChecker(verdict, Outages(faults), {"a": WORKLOAD["a"]}, notes, holds, presence).check(0, calm_from)
    return verdict


def kinds(verdict):
    return {kind for kind, _ in verdict.violations}


def excused(verdict):
    assert not verdict.violations
    return {excuse: len(runs) for excuse, runs in verdict.excused.items()}


def test_a_clean_run_passes():
    assert not excused(judge(ran("a", 0, 1), ran("b", 1, 2), ran("a", 10, 11)))


@pytest.mark.parametrize("second", ["a", "b"], ids=["own lease", "shared lease"])
def test_an_overlap_is_caught(second):
    assert kinds(judge(ran("a", 0, 12), ran(second, 10, 11, process="w2.1"))) == {v.OVERLAP}


def test_a_token_that_falls_is_caught():
    assert kinds(judge(ran("a", 5, 6), replace(ran("a", 15, 16), token=1))) == {v.FALLING_TOKEN}


STUCK = ran("a", 0, 20.1, interrupted=20.1, writes=[(20.1, False)])
TAKEOVER = ran("a", 11, 12, occurrence=0, attempt=2, process="w2.1")
FREEZE = Fault(e.LONG_FREEZE, 1, 20, "w1.1")
CUT = Fault(e.CUT, 1, 20, "w1")


@pytest.mark.parametrize("stop", [e.LONG_FREEZE, e.GIL])
def test_a_holder_that_was_cut_off_and_could_not_be_interrupted_is_counted_apart(stop):
    verdict = judge(STUCK, TAKEOVER, faults=[FREEZE._replace(kind=stop), CUT])
    assert excused(verdict) == {CUT_OFF: 1}
    assert verdict.tally == {"passes": 2, "overlapped": 1, "refused writes": 1, "make-ups": 1}


def test_a_link_that_broke_only_late_in_a_stop_is_counted_apart_again():
    faults = [FREEZE._replace(end=12), CUT._replace(start=9, end=10)]
    verdict = judge(replace(STUCK, end=12.1, interrupted=12.1), TAKEOVER, faults=faults)
    assert (excused(verdict), verdict.tally["cut after a silence"]) == ({CUT_OFF: 1}, 1)


@pytest.mark.parametrize(
    "faults",
    [
        [FREEZE],
        [FREEZE._replace(kind=e.GIL)],
        [CUT],
        [FREEZE, CUT._replace(process="w2")],
        [FREEZE._replace(process="w2.1"), CUT],
        [FREEZE._replace(start=10), CUT._replace(start=10)],
        [FREEZE._replace(end=13), CUT],
        [FREEZE, Fault(e.BACKEND_RESTART, 1, 10.5)],
    ],
    ids=[
        "only stopped",
        "only busy",
        "only cut off",
        "another's link",
        "another was stopped",
        "inside the lease",
        "ran on after the thaw",
        "stopped through a restart",
    ],
)
def test_no_other_fault_excuses_an_overlap(faults):
    assert v.OVERLAP in kinds(judge(STUCK, TAKEOVER, faults=faults))


def test_without_info_only_a_new_process_that_came_first_may_repeat_what_was_rolled_back():
    crash, boot = Fault(e.BACKEND_CRASH, 5, 6, back_to=-9), Fault(e.REPLACEMENT, 4, 6, "w2.2")
    for at, faults, allowed in (7, [crash, boot], True), (7, [crash], False), (12, [crash, boot], False):
        passes = ran("a", 0, 1), ran("a", at, at + 1, occurrence=0, process="w2.2")
        assert kinds(judge(*passes, faults=faults, excuses=ExcusesWithoutInfo)) == (set() if allowed else {v.REPEAT})


@pytest.mark.parametrize(("crashed", "back_to", "allowed"), [(19, -5, True), (19, 18, False), (14, -5, False)])
def test_a_late_write_is_excused_only_until_an_undone_takeover_could_be_put_back(crashed, back_to, allowed):
    faults = [FREEZE, CUT, Fault(e.BACKEND_CRASH, crashed, crashed + 1, back_to=back_to)]
    verdict = judge(replace(STUCK, writes=[(20.1, True)]), TAKEOVER, faults=faults)
    assert kinds(verdict) == (set() if allowed else {v.LATE_WRITE})


def test_after_a_rollback_a_success_counts_only_for_the_run_that_had_it():
    again, faults = replace(TAKEOVER, attempt=1), [FREEZE, CUT, Fault(e.BACKEND_CRASH, 3, 4, back_to=-5)]
    assert not kinds(judge(STUCK, again, faults=faults, succeeded=[again]))
    assert kinds(judge(STUCK, again, faults=faults, succeeded=[STUCK, again])) == {v.LATE_WRITE}


def test_an_overlapped_holders_accepted_write_is_caught():
    assert kinds(judge(replace(STUCK, writes=[(20.1, True)]), TAKEOVER, faults=[FREEZE, CUT])) == {v.LATE_WRITE}
    assert v.LATE_WRITE in kinds(judge(STUCK, TAKEOVER, faults=[FREEZE, CUT], succeeded=[STUCK]))


@pytest.mark.parametrize(
    ("faults", "needless"),
    [([], True), ([FREEZE], True), ([CUT._replace(start=18)], True), ([CUT], False)],
    ids=["no fault", "only stopped", "brief cut", "long cut"],
)
def test_an_interrupt_is_caught_unless_the_backend_was_out_of_reach(faults, needless):
    assert kinds(judge(STUCK, faults=faults)) == ({v.INTERRUPTED} if needless else set())


@pytest.mark.parametrize(
    "faults",
    [
        [],
        [Fault(e.PURGE, 1, 1)],
        [Fault(e.TERMINATE, 0.5, 2, "w1.1")],
        [Fault(e.KILL, 8, 8, "w1.1")],
        [Fault(e.CUT, 0.5, 3.5, "w1")],
        [Fault(e.LONG_FREEZE, 0.9, 20, "w1.1")],
        [Fault(e.BACKEND_RESTART, 0.5, 10.5)],
        [Fault(e.BACKEND_CRASH, 2, 3, back_to=-5)],
        [Fault(e.BACKEND_CRASH, 8, 9, back_to=6), Fault(e.KILL, 7, 7, "w1.1")],
    ],
    ids=[
        "no fault",
        "purge",
        "clean shutdown",
        "killed long after",
        "brief cut",
        "stopped",
        "backend restart",
        "rolled back under a live worker",
        "rolled back to after it",
    ],
)
def test_a_repeat_that_no_fault_explains_is_caught(faults):
    assert kinds(judge(ran("a", 0, 1), TAKEOVER, faults=faults)) == {v.REPEAT}


def test_a_pass_that_ended_while_cut_off_is_counted_apart():
    assert excused(judge(ran("a", 0, 1), TAKEOVER, faults=[Fault(e.HANG, 0.5, 12, "w1")])) == {CUT_OFF: 1}


@pytest.mark.parametrize("gone", [Fault(e.KILL, 7, 7, "w1.1"), Fault(e.GIL, 7, 30, "w1.1")], ids=["dead", "silent"])
def test_a_rolled_back_claim_that_nobody_could_vouch_for_is_counted_apart(gone):
    first, faults = ran("a", 0, 1), [Fault(e.BACKEND_CRASH, 8, 9, back_to=-5), gone]
    assert excused(judge(first, replace(TAKEOVER, attempt=1), faults=faults, succeeded=[first])) == {ROLLED_BACK: 1}


def test_the_make_up_of_a_killed_pass_needs_no_excuse():
    verdict = judge(ran("a", 0, math.inf), TAKEOVER, faults=[Fault(e.KILL, 0.5, 0.5, "w1.1")])
    assert (excused(verdict), verdict.tally["make-ups"]) == ({}, 1)


def test_a_kill_excuses_no_repeat_of_a_recorded_success_or_of_the_same_attempt():
    first, kill = ran("a", 0, 1), Fault(e.KILL, 1.1, 1.1, "w1.1")
    assert kinds(judge(first, TAKEOVER, faults=[kill], succeeded=[first])) == {v.REPEAT}
    assert kinds(judge(first, replace(TAKEOVER, attempt=1), faults=[kill])) == {v.REPEAT}


def test_a_dead_chain_is_caught():
    [(kind, text)] = judge_stalls(ran("a", 0, 1), calm_from=90).violations
    assert (kind, text.split()[0]) == (v.DEAD, "a/a")


def test_a_chain_that_comes_back_too_late_is_caught():
    assert kinds(judge_stalls(ran("a", 300, 301))) == {v.DEAD}


KILLED, KILL = ran("a", 0, math.inf), Fault(e.KILL, 0.5, 0.5, "w1.1")


def left_until(seen):
    return Hold("a", "w1.1", start=0, renewed=0, seen=seen)


@pytest.mark.parametrize(
    ("resumed", "faults", "causes"),
    [
        (11, [], []),
        (30, [], [stalls.UNTRACED]),
        (30, [Fault(e.LONG_FREEZE, 5, 29, "w3.1")], [stalls.UNTRACED]),
        (30, [Fault(e.BACKEND_RESTART, 5, 25)], []),
        (30, [Fault(e.BACKEND_RESTART, 9, 10), Fault(e.BACKEND_RESTART, 19, 20)], [stalls.SEVERAL]),
        (120, [Fault(e.BACKEND_RESTART, 5, 25)], [stalls.UNPROVEN]),
        (160, [Fault(e.BACKEND_RESTART, 5, 25)], [stalls.UNTRACED]),
    ],
)
def test_a_recovery_slower_than_its_faults_and_a_lease_is_listed_with_its_cause(resumed, faults, causes):
    make_up = ran("a", resumed, resumed + 1, occurrence=0, attempt=2, process="w2.1")
    verdict = judge_stalls(KILLED, make_up, faults=[KILL, *faults], holds=[left_until(resumed)])
    assert [slow.cause for slow in verdict.slow_recoveries] == causes
    assert all(str(KILL) in slow.trace and str(KILLED) in slow.trace for slow in verdict.slow_recoveries)
    assert verdict.slowest_takeover == (resumed - 0.5, "a")


@pytest.mark.parametrize(
    ("presence", "cut_at", "cause"),
    [(True, 5, stalls.UNWITNESSED), (True, 50, stalls.UNTRACED), (False, 50, stalls.NO_PRESENCE)],
)
def test_a_death_costs_two_minutes_only_if_no_worker_could_prove_it(presence, cut_at, cause):
    make_up = ran("a", 120, 121, occurrence=0, attempt=2, process="w2.1")
    faults = [KILL, Fault(e.CUT, cut_at, cut_at + 1, "w2")]
    verdict = judge_stalls(KILLED, make_up, faults=faults, presence=presence, holds=[left_until(120)])
    assert [slow.cause for slow in verdict.slow_recoveries] == [cause]


@pytest.mark.parametrize(
    ("restarted", "second", "dead"),
    [
        (125, Hold("ledger", "w2.1", 121, 121, 241), False),
        (100, Hold("ledger", "w2.1", 121, 121, 241), True),
        (125, Hold("ledger", "w2.1", 121, 121, 150), True),
        (125, Hold("another", "w2.1", 121, 121, 241), True),
    ],
    ids=["unproved", "its death could be proved", "it was soon freed", "not its lease"],
)
def test_a_second_wait_of_two_minutes_needs_a_second_holder_whose_death_could_not_be_proved(restarted, second, dead):
    restarts = [Fault(e.BACKEND_RESTART, at, at + 5) for at in (5, restarted)]
    faults = [KILL, Fault(e.KILL, 122, 122, "w2.1"), *restarts]
    make_up = ran("a", 242, 243, occurrence=0, attempt=2, process="w3.1")
    verdict = judge_stalls(KILLED, make_up, faults=faults, holds=[left_until(120), second])
    assert kinds(verdict) == ({v.DEAD} if dead else set())


@pytest.mark.parametrize(
    ("fault", "holds", "resumed", "cause"),
    [
        (Fault(e.LONG_FREEZE, 11, 35, "w2.1"), [Hold("a", "w2.1", 11, 11, 35)], 36, stalls.UNSTARTED),
        (Fault(e.LONG_FREEZE, 11, 35, "w2.1"), [], 36, stalls.UNTRACED),
        (Fault(e.PURGE, 11, 11), [Hold("a", "w2.1", 11, 11, 45)], 46, stalls.UNTRACED),
        (Fault(e.PURGE, 23, 23), [Hold("a", "w2.1", 11, 11, 21)], 29, stalls.RESENT),
        (Fault(e.PURGE, 2, 2), [Hold("a", "w2.1", 11, 11, 21)], 29, stalls.UNTRACED),
    ],
)
def test_a_stall_between_passes_is_traced_to_a_silent_claim_or_a_lost_successor(fault, holds, resumed, cause):
    verdict = judge_stalls(ran("a", 0, 1), ran("a", resumed, resumed + 1), faults=[fault], holds=holds)
    assert [slow.cause for slow in verdict.slow_recoveries] == [cause]


def test_notes_become_runs_as_their_files_grow(tmp_path):
    lines = [
        '{"event": "start", "at": 5, "chain": "a", "step": "a", "occurrence": 5000000, "attempt": 1, "token": 5000000',
        '{"event": "end", "at": 6',
        '{"event": "interrupt", "at": 7',
        '{"event": "write", "at": 8, "asked": 7, "accepted": false',
    ]
    text, notes = "".join(line + ', "process": "w1.1", "run": 0}\n' for line in lines), Notes()
    for length in 20, 180, len(text):
        (tmp_path / "w1.1.notes").write_text(text[:length])
        notes.catch_up(tmp_path)
    assert notes.passes == [ran("a", 5, 6, interrupted=7, writes=[(7, False)])]
