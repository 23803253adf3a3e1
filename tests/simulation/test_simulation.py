"""The same examples every time. `SIMULATION_EXAMPLES=2000` tries that many fresh and longer ones."""

import logging
import os
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis.stateful import run_state_machine_as_test
from msgspec.structs import replace

from dramatiq_recurring.rules import leases
from dramatiq_recurring.worker.claims import Claim
from dramatiq_recurring.worker.loops import IDLE
from dramatiq_recurring.worker.queue.lines import Lines
from dramatiq_recurring.worker.reviver import Reviver

from .machine import Faults
from .model import Violation
from .world import SIZE, World

EXAMPLES = int(os.environ.get("SIMULATION_EXAMPLES", "0"))
QUICK = settings(
    max_examples=80,
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    # No shrinking: dropping one fault changes the timing of all that follows.
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
LONG = settings(QUICK, max_examples=EXAMPLES or 1, stateful_step_count=50, derandomize=False, print_blob=True)


@pytest.fixture(autouse=True)
def _no_swallowed_errors(caplog):
    """The engine logs what it doesn't expect and goes on."""
    caplog.set_level(logging.CRITICAL, "dramatiq")
    caplog.set_level(logging.ERROR, "dramatiq_recurring")


@pytest.mark.timeout(0 if EXAMPLES else 180)
def test_the_promises_hold_through_any_mix_of_faults(caplog):
    run_state_machine_as_test(Faults, settings=LONG if EXAMPLES else QUICK)
    assert not caplog.records


def test_one_seed_gives_one_history():
    def history(seed):
        with closing(World(seed)) as world:
            world.mischief = {"lose": 0.3, "repeat": 0.3, "delay": 0.3}
            world.timeline.run(10)
            world.workers[0].freeze(15)
            world.replace(1, crash=True)
            world.recover()
            return [(body.name, body.slot) for body in world.model.bodies]

    assert history(1) == history(1) != history(2)


def test_a_sequence_outlives_a_crash_in_a_step_that_the_deploy_removes():
    with closing(World(seed=1)) as world:
        assert world.await_pass("clean")
        world.release = 1
        for slot in range(SIZE):
            world.replace(slot, crash=True)
        world.recover()


def assert_caught(kinds):
    with pytest.raises(Violation, match=f"^({kinds}):"):
        run_state_machine_as_test(Faults, settings=settings(QUICK, max_examples=300))


def test_a_missing_token_check_is_caught(monkeypatch):
    monkeypatch.setattr(leases, "holds", lambda record, token: record.hold is not None)
    assert_caught("overlap|late write|false success")


def test_a_missing_claim_is_caught(monkeypatch):
    decide = Claim.decide

    def as_if_free(claim, records, now):
        return decide(claim, [replace(record, hold=None) if record.hold else record for record in records], now)

    monkeypatch.setattr(Claim, "decide", as_if_free)
    assert_caught("overlap")


def test_a_missing_reviver_is_caught(monkeypatch):
    step, calls = Reviver.step, Counter()

    def only_at_boot(reviver):
        # Its first steps start the chains. Without those there would be nothing to lose.
        calls[reviver] += 1
        return step(reviver) if calls[reviver] <= 2 else IDLE

    monkeypatch.setattr(Reviver, "step", only_at_boot)
    assert_caught("dead")


def test_a_run_queue_that_never_moves_a_line_on_is_caught(monkeypatch):
    monkeypatch.setattr(Lines, "release", lambda lines, local: [])
    assert_caught("dead")
