"""Five jobs that run in order on weekday mornings, and an hourly one. Their schedules are in jobs.toml.

With a real broker in place of the stub, `dramatiq weekday_queue` runs it. `python weekday_queue.py` plays a week
through on the manual clock.
"""

import logging
import os
from pathlib import Path
from zoneinfo import ZoneInfo

import dramatiq
from dramatiq.brokers.stub import StubBroker

from dramatiq_recurring import Recurring, current_pass

broker = StubBroker()
recurring = Recurring(config=Path(__file__).with_name("jobs.toml"))
broker.add_middleware(recurring)
dramatiq.set_broker(broker)


def report(what):
    print(f"{current_pass().scheduled_at.astimezone(ZoneInfo('Australia/Melbourne')):%a %d %b %H:%M}  {what}")


@dramatiq.actor
def prs_digest():
    report("sent the digest of open pull requests")


@dramatiq.actor
def ticket_digest():
    if current_pass().scheduled_at.day == 6:
        report("could not reach the ticket tracker")
        raise ConnectionError("the ticket tracker is down")
    report("sent the digest of open tickets")


@dramatiq.actor(queue_name="slow")
def sync_strings():
    report("synced translations")


@dramatiq.actor(only_if=lambda: "GIT_HOST_TOKEN" in os.environ)
def prune_branches():
    report("pruned merged branches")


@dramatiq.actor
def post_summary():
    report("posted the summary")


@dramatiq.actor
def refresh_rota():
    pass


if __name__ == "__main__":
    from dramatiq_recurring.testing import ManualClock, ManualWorker

    logging.disable()
    clock = ManualClock("2027-01-04T00:00:00+11:00")
    with ManualWorker(broker, clock):
        clock.advance("7d")
        for status in recurring.status():
            print(f"{status.name}: {status.passes} passes, next at {status.next_at}, stale after {status.stale_at}")
