"""What format version 1 stored still opens: stored_v1.json is a backend whose worker died during a sequence's step."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
from dramatiq import Message
from msgspec.structs import replace

from dramatiq_recurring import current_pass
from dramatiq_recurring.backends.base import Write
from dramatiq_recurring.rules.units import DAY
from tests.operations.jobs import Job, night
from tests.world import START

STORED = Path(__file__).parents[1] / "stored_v1.json"
#: Records that the last release of format 1 left after a few deploys.
ONE_OFFS = STORED.with_name("stored_v1_one_offs.json")


def make_app(world, log, second=None):
    app = world.app()
    app.actor(lambda tenant: log.append(tenant), actor_name="sync")
    app.actor(lambda: log.append("first"), actor_name="first")
    app.actor(second or (lambda: log.append(current_pass().state)), actor_name="second", singleton="db")
    app.recurring.sequence("ops", "1 0 * * *", ["first", "second"])
    return app


def test_records_and_messages_of_version_1_open_whole(world):
    stored, log = json.loads(STORED.read_text()), []
    for record in stored["records"]:
        write = Write(record["key"], "", json.dumps(record["data"]), record["lane"], record["ripe_at"])
        world.backend.commit("v", [[write]])
        for entry in record["history"]:
            world.backend.commit("v", [[replace(write, expect="v", slot=entry["number"], entry=json.dumps(entry))]])
    world.advance("70s")
    running = world.status("ops").running
    assert (running.actor, running.done, running.total) == ("second", 3, 9)
    assert world.status("sync:idle").reason == "unpaid"

    world.boot(make_app(world, log)).process(Message(**stored["message"]))
    world.advance("3m")
    assert "first" not in log and "idle" not in log and "acme" in log and {"page": 3} in log
    assert world.outcomes("ops") == ["succeeded", "lost", "succeeded"]
    assert world.status("ops").next_at == world.start + timedelta(days=1, minutes=1)


@pytest.mark.parametrize(
    ("story", "declared", "expected"),
    [
        # It ran, and a later deploy gave it jitter.
        ("jittered", night(-1), []),
        # Its `ends_at` shut it out, and is now lifted.
        ("shut_out", night(0), [night(0)]),
        # It is overdue, and earlier than the last pass of the schedule that it replaced.
        ("older", night(-1), [night(-1)]),
        # The next run was moved while a retry was waiting.
        ("retrying", "1 0 * * *", [START + timedelta(minutes=1)]),
    ],
)
def test_a_one_off_of_version_1_is_neither_repeated_nor_lost(quick_world, story, declared, expected):
    world, record = quick_world, json.loads(ONE_OFFS.read_text())[story]
    world.backend.commit("v", [[Write("chain:job", "", json.dumps(record), "declared:job", 0)]])
    world.advance("10m")
    if not expected:
        # A one-off that is declared anew runs, unless it is known to have run.
        world.stop(Job(world, night(5)).boot().worker)
        world.advance("2m")
    job = Job(world, declared).boot()
    world.control.reschedule("job", None)
    world.advance("12h")
    assert job.ran == expected


@pytest.mark.parametrize("story", ["edited", "override", "moved"])
def test_a_one_off_repeats_no_night_that_version_1_ran_before_its_schedule_changed(quick_world, story):
    world, record = quick_world, json.loads(ONE_OFFS.read_text())[story]
    world.advance("29h8m")
    world.backend.commit("v", [[Write("chain:job", "", json.dumps(record), "declared:job", 0)]])
    job = Job(world, START + timedelta(days=1, hours=2)).boot()
    world.control.reschedule("job", None)
    world.advance("12h")
    assert job.ran == [] and world.status("job").state == "ended"


@pytest.mark.parametrize("hours", [50, 27], ids=["displaced by it", "its own, before it began"])
def test_a_one_off_runs_a_time_that_had_no_pass_under_an_override_of_version_1(quick_world, hours):
    world, record = quick_world, json.loads(ONE_OFFS.read_text())["override"]
    # The override has since had its first pass, at 03:00.
    chain, run = record["chain"], record["chain"]["run"]
    chain["previous"] = run["occurrence"]
    run["occurrence"] = run["due"] = run["occurrence"] + DAY
    world.advance("53h8m")
    world.backend.commit("v", [[Write("chain:job", "", json.dumps(record), "declared:job", 0)]])
    job = Job(world, unrun := START + timedelta(hours=hours)).boot()
    world.control.reschedule("job", None)
    world.advance("12h")
    assert job.ran == [unrun]
