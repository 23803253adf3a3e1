"""Imported by the apps that a `Fleet` runs."""

import ctypes
import json
import os
import shlex
import time
from pathlib import Path

import dramatiq

from dramatiq_recurring import Recurring, current_pass

FOLDER = Path(os.environ["FLEET_FOLDER"])
NAMESPACE = os.environ["FLEET_NAMESPACE"]
WORKER = os.environ.get("FLEET_WORKER", "")


def make_broker(**options):
    url = os.environ["FLEET_BROKER"]
    if url.startswith("amqp"):
        from dramatiq.brokers.rabbitmq import RabbitmqBroker

        return RabbitmqBroker(url=url, **options)
    if url.startswith("postgres"):
        from dramatiq_postgres import PostgresBroker

        return PostgresBroker(url=url, **options)
    from dramatiq.brokers.redis import RedisBroker

    return RedisBroker(url=url, namespace=NAMESPACE, **options)


def set_up(broker=None, **options):
    """Gives the global broker and its middleware, which takes its backend and namespace from the environment."""
    broker = broker or make_broker()
    recurring = Recurring(handoff=os.environ["FLEET_HANDOFF"] == "on", **options)
    broker.add_middleware(recurring)
    dramatiq.set_broker(broker)
    return broker, recurring


def note(event, **fields):
    """Append a line for the test to read. One write, so lines from several processes never mix."""
    this = current_pass()
    line = {"event": event, "at": time.time(), "worker": WORKER, "pid": os.getpid(), "chain": this.chain}
    line |= {"occurrence": this.scheduled_at.timestamp(), "attempt": this.attempt, "token": this.token, **fields}
    with open(FOLDER / "events", "ab", buffering=0) as file:
        file.write(json.dumps(line).encode() + b"\n")


def is_set(flag):
    return (FOLDER / f"flag-{flag}").exists()


def wait_for(flag):
    while not is_set(flag):
        time.sleep(0.02)


def block_until(flag):
    """Wait inside one system call, where no interrupt can land."""
    os.system(f"until [ -e {shlex.quote(str(FOLDER))}/flag-{flag} ]; do sleep 0.2; done")


def hold_the_gil(seconds):
    """Stop every other thread and greenlet of the process, as a long C call does, but with no CPU."""
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
