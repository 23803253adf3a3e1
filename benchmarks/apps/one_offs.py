"""Run as a script, it registers one-offs that are all due now. Each records its own number."""

import time
from datetime import UTC, datetime

import dramatiq

from benchmarks import recorder
from benchmarks.apps.ours import load, recurring


@dramatiq.actor
def remind(number):
    recorder.passes.add(number)


if __name__ == "__main__":
    now = datetime.now(UTC)
    reminders = {number: {"schedule": now, "args": [number]} for number in range(load.chains)}
    began = time.time()
    recurring.schedule_many(remind, reminders)
    recorder.registrations.add(began)
    recorder.registrations.flush(load.folder)
