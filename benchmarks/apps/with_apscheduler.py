"""APScheduler sending to a Dramatiq actor. Run as a script, it is the scheduler."""

import time
from datetime import UTC, datetime

import dramatiq

from benchmarks import recorder
from benchmarks.apps.plain import load


@dramatiq.actor
def tick(scheduled_at):
    recorder.passes.add(scheduled_at)


def send(first):
    # A job isn't told its scheduled time. It is the latest occurrence, since one over a second late is dropped.
    now = time.time()
    tick.send(now - (now - first) % load.period)


if __name__ == "__main__":
    from apscheduler.schedulers.blocking import BlockingScheduler

    scheduler = BlockingScheduler(timezone=UTC)
    for first in load.first_occurrences(after=time.time()):
        start = datetime.fromtimestamp(first, UTC)
        scheduler.add_job(send, "interval", seconds=load.period, start_date=start, args=[start.timestamp()])
    scheduler.start()
