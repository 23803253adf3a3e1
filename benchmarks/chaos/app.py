"""What each worker runs. Every body notes its start, its end and the fate of its write, in its process's own file."""

import json
import os
import random
import time
from pathlib import Path

import dramatiq
from dramatiq.brokers.redis import RedisBroker

from dramatiq_recurring import LeaseLost, Recurring, current_pass

from .workload import CHAINS, Step

broker = RedisBroker(url=os.environ["CHAOS_BROKER"])
recurring = Recurring(os.environ["CHAOS_BACKEND"])
broker.add_middleware(recurring)
dramatiq.set_broker(broker)

PROCESS = os.environ["CHAOS_PROCESS"]
_notes = os.open(os.environ["CHAOS_NOTES"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


class PlannedFailure(Exception):
    pass


def note(event: str, **fields: object) -> None:
    # One write, so that neither another thread nor `kill -9` can split a line.
    os.write(_notes, json.dumps({"event": event, "at": time.time(), "process": PROCESS, **fields}).encode() + b"\n")


def run(step: Step) -> None:
    this = current_pass()
    key = {"chain": this.chain, "token": this.token}
    try:
        occurrence = round(this.scheduled_at.timestamp() * 1e6)
        note("start", **key, step=step.actor, occurrence=occurrence, attempt=this.attempt)
        end = time.monotonic() + random.uniform(*step.takes)
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, 0.1))  # An interrupt can't land inside a sleep.
        note("end", **key)
        save(key)
        if random.random() < step.failure_rate:
            raise PlannedFailure
    except LeaseLost:
        note("end", **key)
        # As a careless clean-up would.
        save(key)
        raise
    except Exception:
        note("failure", **key)
        raise


def save(key: dict[str, object]) -> None:
    asked, accepted = time.time(), False
    try:
        current_pass().save(key)
        accepted = True
    finally:
        note("write", **key, asked=asked, accepted=accepted)


for chain in CHAINS.values():
    for step in chain.steps:
        options = {"singleton": step.shared} if step.shared else {}
        dramatiq.actor(lambda step=step: run(step), actor_name=step.actor, min_backoff=1000, **options)
    if len(chain.steps) > 1:
        recurring.sequence(chain.name, chain.schedule, [step.actor for step in chain.steps], jitter=f"{chain.period}s")
    else:
        recurring.declare(chain.name, chain.schedule, jitter=f"{chain.period}s")

# The `dramatiq` command imports this only in its worker process, whose memory is what matters.
Path(os.environ["CHAOS_NOTES"] + ".pid").write_text(str(os.getpid()))
