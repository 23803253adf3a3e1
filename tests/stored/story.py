"""A few minutes in which workers and an operator store one of everything.

`python -m tests.stored.story FILE` writes down the backend and the messages as they were when the last worker died.
"""

import json
import logging
import os
import socket
import sys
from datetime import timedelta
from pathlib import Path
from queue import Queue
from tempfile import TemporaryDirectory
from unittest.mock import patch

import dramatiq
from msgspec.structs import asdict

from dramatiq_recurring import current_pass
from tests.fleet import ROOT
from tests.restartable import RestartableBackend
from tests.world import START, World

from .features import every_field, of_message, of_record

JOBS = "[actors.retired]\nenabled = false\n"


class Recorder(RestartableBackend):
    """Keeps each key's latest write and its history, and the first write to show each feature."""

    def __init__(self):
        super().__init__()
        self.latest, self.firsts = {}, {}

    def commit(self, version, changes, run=""):
        now, made = super().commit(version, changes, run)
        for write in (write for writes, landed in zip(changes, made, strict=True) if landed for write in writes):
            history = self.latest.pop(write.key, {}).get("history", {})
            if write.data:
                record = asdict(write) | {"data": json.loads(write.data)}
                del record["expect"], record["slot"], record["entry"]
                entry = {str(write.slot): json.loads(write.entry)} if write.entry else {}
                self.latest[write.key] = record | {"history": history | entry}
                record["history"] = entry
                self.firsts = dict.fromkeys(of_record(record), record) | self.firsts
        return now, made


class Sets(dramatiq.JSONEncoder):
    """An app's own encoder, for arguments that JSON can't hold."""

    def encode(self, data):
        return json.dumps(data, default=sorted).encode()


class Hooked(dramatiq.Middleware):
    def before_enqueue(self, broker, message, delay):
        pass


def old_app(world):
    app = world.app()
    app.actor(lambda: current_pass().save("kept"), actor_name="digest", recurring="every 1h")
    app.actor(lambda: current_pass().save({"page": 3}), actor_name="fetch")
    app.recurring.sequence("nightly", "every 1h", ["fetch"])
    return app


def new_app(world, folder, log, during_sync=lambda: None):
    (folder / "jobs.toml").write_text(JOBS)
    app = world.app(config=folder / "jobs.toml")
    app.broker.add_middleware(Hooked())

    def actor(name, body=lambda: None, **options):
        def run(shop=None, api_key=None):
            log.append((name, shop, current_pass().state))
            body()

        app.actor(run, actor_name=name, **options)

    def fail():
        raise OSError("No space left on device")

    actor("summary", recurring="every 1h", renamed_from="digest", warn_after="1m", time_limit=600_000)
    actor("download", renamed_from="fetch")
    actor("export", fail, max_retries=2, min_backoff=4000, max_backoff=4000)
    actor("publish")
    actor("slow", lambda: world.advance("3s"))
    actor("retired", recurring="every 1h")
    actor("sync", during_sync, singleton="shop:{shop}", concurrency=2)
    actor("tenant")
    actor("paging", lambda: current_pass().next_in("6m"), jitter="1s")
    actor("stuck", lambda: world.control.cancel("stuck", by="ops") and world.advance("3s"))
    app.recurring.sequence("nightly", "every 1h", ["download"])
    app.recurring.sequence("reports", "0 * * * *", ["export", "publish"], renamed_from="exports")
    return app


def tell(folder):
    """Gives a pin: the last `records`, `earlier` ones that show what those don't, `messages` and `fields`."""
    backend, sent, records = Recorder(), [], []

    def die():
        """The second worker's messages wait in line for this pass's lease."""
        if current_pass().chain == "sync:acme" and not records:
            world.boot(new_app(world, folder, []))
            current_pass().progress(3, 9)
            for _ in range(2):
                app.broker.get_actor("sync").send("acme")
                world.advance("4s")
            records.extend(backend.latest.values())

    def put(queue, data, put=Queue.put):
        if isinstance(data, bytes):
            sent.append(json.loads(data))
        put(queue, data)

    with patch.object(Queue, "put", put), World(backend, handoff=True) as world:
        old = world.boot(old_app(world))
        world.advance("10s")
        world.stop(old)
        world.advance("20s")

        app = new_app(world, folder, [], die)
        world.boot(app)
        world.advance("10s")
        for chapter in (_go_back_in_time, _make_chains, _operate):
            chapter(world, app.recurring)
        app.recurring.schedule("sync", "every 1h", key="acme", args=["acme"])
        world.advance()

    earlier = _enough(backend.firsts.values(), of_record, set().union(*map(of_record, records)))
    messages = _enough(sent, of_message, set())
    text = json.dumps({"records": records, "earlier": earlier, "messages": messages, "fields": sorted(every_field())})
    return json.loads(
        text.replace(f"{socket.gethostname()}:{os.getpid()}:", "worker-1:100:").replace(str(ROOT), "/app")
    )


def _go_back_in_time(world, recurring):
    backend = world.backend
    backend.restart(backend.snapshot())
    world.advance("5s")
    saved = backend.snapshot()
    recurring.pause("nightly", "moving house", by="ops")
    world.advance("5s")
    backend.restart(saved)
    world.advance("3m")


def _make_chains(world, recurring):
    recurring.schedule("export", "every 1d", key="daily")
    recurring.schedule("slow", "every 1s")
    recurring.schedule("paging", "every 1d")
    recurring.schedule("stuck", "every 1d")
    recurring.schedule("sync", START + timedelta(seconds=1), key="once", args=["idle"])
    world.advance("30s")
    recurring.unschedule("slow")
    bounds = {"starts_at": START + timedelta(minutes=10), "ends_at": START + timedelta(minutes=12)}
    options = {"max_lateness": "1m", "history_limit": 5, "message_options": {"tag": "blue"}, **bounds}
    recurring.schedule("tenant", "every 1m", key="acme co", args=["acme", "hidden"], **options)
    recurring.schedule("tenant", "0 * * * *", key="held", args=["held"], paused=True)
    recurring.schedule("tenant", "every 5s", key="limited", concurrency=3, concurrency_key="api")
    dramatiq.set_encoder(Sets())
    try:
        recurring.schedule("tenant", START + timedelta(minutes=10), key="encoded", args=[{7}])
    finally:
        dramatiq.set_encoder(dramatiq.JSONEncoder())


def _operate(world, recurring):
    recurring.backfill("tenant:held", START - timedelta(hours=5), START - timedelta(hours=4), by="ops")
    recurring.reschedule("summary", "daily 05:00", by="ops")
    recurring.reschedule("stuck", START + timedelta(minutes=11), by="ops")
    recurring.trigger("summary", by="ops")
    recurring.trigger("publish", by="ops")
    recurring.trigger("reports", at=START - timedelta(hours=1), by="ops")
    recurring.backfill("reports", START - timedelta(hours=2), START, by="ops")
    world.advance("10s")
    recurring.resume("tenant:held", by="ops")
    recurring.backfill("tenant:held", START - timedelta(hours=3), START, by="ops")
    recurring.pause("tenant:held", "unpaid", by="ops")


def _enough(items, features, shown):
    """Those that add to what has been `shown`."""
    chosen = []
    for item in items:
        if features(item) - shown:
            shown = shown | features(item)
            chosen.append(item)
    return chosen


if __name__ == "__main__":
    logging.disable()
    with TemporaryDirectory() as temporary:
        Path(sys.argv[1]).write_text(json.dumps(tell(Path(temporary)), indent=1) + "\n")
