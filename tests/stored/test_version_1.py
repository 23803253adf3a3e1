"""What format version 1 stored still opens: stored_v1.json is a backend whose worker died during a sequence's step."""

import json
from datetime import timedelta
from pathlib import Path

from dramatiq import Message
from msgspec.structs import replace

from dramatiq_recurring import current_pass
from dramatiq_recurring.backends.base import Write

STORED = Path(__file__).parents[1] / "stored_v1.json"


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
