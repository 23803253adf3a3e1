"""The chain that people write by hand: an actor that sends its own successor. Run as a script, it starts the chains."""

import time

import dramatiq

from benchmarks import recorder
from benchmarks.apps.plain import load


@dramatiq.actor
def tick(scheduled_at):
    recorder.passes.add(scheduled_at)
    send_at(scheduled_at + load.period)


def send_at(scheduled_at):
    delay = round((scheduled_at - time.time()) * 1000)
    tick.send_with_options(args=(scheduled_at,), delay=delay if delay > 0 else None)


if __name__ == "__main__":
    # Earliest first, so that sending stays ahead of the schedule.
    for first in sorted(load.first_occurrences(after=time.time())):
        send_at(first)
