"""The checker of sent messages catches a loss, a repeat and a limit that was exceeded."""

import math

import pytest

from benchmarks.chaos import evidence as e
from benchmarks.chaos import verdict as v
from benchmarks.chaos.evidence import Fault, Notes, Run
from benchmarks.chaos.excuses import Excuses
from benchmarks.chaos.messages import MOVES_IN_FLIGHT, MessageChecker
from benchmarks.chaos.outages import Outages
from benchmarks.chaos.workload import SENT


def ran(actor, number, start, end, process="w1.1", **fields):
    return Run("", actor, number, 1, 0, process, start, end, **fields)


def judge(*runs, faults=(), also_sent=(), released=()):
    sent = dict.fromkeys([*also_sent, *((run.step, run.occurrence) for run in runs)], 0)
    verdict = v.Verdict()
    MessageChecker(verdict, Excuses(Outages(faults)), SENT).check(Notes(list(runs), sent, set(released)))
    return [kind for kind, _ in verdict.violations]


@pytest.mark.parametrize(
    ("actor", "allowed", "too_many"),
    [
        ("refund", [0], [0, 1]),
        ("restock", range(7), [0, 7]),
        ("poll", range(3), range(4)),
        ("invoice", [0, 1], [0, 7]),
        ("invoice", [0, 1], range(3)),
    ],
)
def test_one_more_than_a_limit_is_caught(actor, allowed, too_many):
    assert not judge(*(ran(actor, number, number / 10, 5) for number in allowed))
    assert judge(*(ran(actor, number, number / 10, 5) for number in too_many)) == [v.OVER_LIMIT]


def test_only_a_holder_that_was_cut_off_as_well_as_stopped_may_be_overlapped():
    runs = ran("refund", 0, 0, 40.1), ran("refund", 1, 32, 33, "w2.1")
    stop = Fault(e.LONG_FREEZE, 1, 40, "w1.1")
    assert judge(*runs, faults=[stop]) == [v.OVER_LIMIT]
    assert not judge(*runs, faults=[stop, Fault(e.CUT, 1, 40, "w1")])


def test_a_message_that_never_finished_is_caught():
    kill, cut = Fault(e.KILL, 2, 2, "w1.1"), Fault(e.CUT, 1, 30, "w1")
    interrupted = ran("refund", 0, 1, 25, interrupted=25)
    assert judge(also_sent=[("refund", 0)]) == [v.LOST_MESSAGE]
    assert judge(ran("refund", 0, 1, math.inf), faults=[kill]) == [v.LOST_MESSAGE]
    assert judge(interrupted, faults=[cut]) == [v.LOST_MESSAGE]
    assert not judge(interrupted, faults=[cut], released=["w1.1"])


@pytest.mark.parametrize(
    ("fault", "in_flight"),
    [
        (Fault(e.KILL, 11.1, 11.1, "w1.1"), True),
        (Fault(e.BROKER_RESTART, 10.5, 15), True),
        (Fault(e.KILL, 5, 5, "w3.1"), True),
        (Fault(e.KILL, 20, 20, "w1.1"), False),
        (Fault(e.TERMINATE, 10.5, 12, "w1.1"), False),
        (Fault(e.TERMINATE, 5, 6, "w3.1"), False),
        (Fault(e.BACKEND_RESTART, 10.5, 15), False),
    ],
)
def test_a_repeat_is_caught_unless_it_was_in_flight_at_a_kill_or_a_dropped_connection(fault, in_flight):
    found = judge(ran("refund", 0, 10, 11), ran("refund", 0, 80, 81, "w2.1"), faults=[fault])
    assert found == ([] if in_flight else [v.REPEATED_MESSAGE])


def test_one_kill_explains_only_so_many_repeats():
    runs = [ran("refund", n, at + n, at + n + 0.5) for n in range(MOVES_IN_FLIGHT + 1) for at in (10, 1000)]
    assert judge(*runs, faults=[Fault(e.KILL, 5, 5, "w3.1")]) == [v.REPEATED_MESSAGE]
