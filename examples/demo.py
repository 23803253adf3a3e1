"""Run a small app with three recurring actors, and print its spans as they end. It needs the otel extra, and no server.

`python examples/demo.py [SECONDS]`
"""

from __future__ import annotations

import argparse
import itertools
import logging
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress

import dramatiq
from dramatiq.brokers.stub import StubBroker
from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from rich.console import Console
from rich.text import Text

from dramatiq_recurring import Recurring, fan_out

broker = StubBroker()
recurring = Recurring()
broker.add_middleware(recurring)
dramatiq.set_broker(broker)

tracer = trace.get_tracer("shop")
calls_to_bank = itertools.count()


@dramatiq.actor(recurring="every 1s")
def deliver_webhooks() -> None:
    time.sleep(random.uniform(0.01, 0.04))


@dramatiq.actor(recurring="every 3s")
def sync_payments() -> None:
    with tracer.start_as_current_span("GET /payments"):
        time.sleep(0.12)
        if next(calls_to_bank) % 4 < 2:
            raise ConnectionError("the bank answered 503")


@dramatiq.actor(recurring="after 3s", warn_after="2s", fan_out_limit=8)
def poll_reactions() -> None:
    fan_out(check_reactions, range(64))


def check_reactions(comment_id: int) -> None:
    time.sleep(0.4)


INTRODUCTION = """\
Three recurring actors on one worker, for {seconds:g} s. Each pass is its own trace.

  deliver_webhooks  every 1s  a fast sweep, which the other two never delay
  sync_payments     every 3s  fails half the time, and its chain goes on
  poll_reactions    after 3s  slow: reported at 2 s, and never abandoned
"""
COLOURS = {"succeeded": "green", "failed": "red", "lost": "red", "skipped": "dim"}
console = Console(highlight=False, soft_wrap=True)


class Printer(SpanProcessor):
    """Prints each pass with the spans inside it, and a warn deadline as it happens."""

    def __init__(self) -> None:
        self._began = time.time()
        self._inside: defaultdict[int, list[ReadableSpan]] = defaultdict(list)

    def on_end(self, span: ReadableSpan) -> None:
        facts = facts_of(span)
        line = Text.assemble((f"{time.time() - self._began:5.1f}s  ", "dim"), f"{span.name:<30}")
        if span.name.startswith("warn_deadline "):
            console.print(line.append(f"still running after {facts['warn_after']} s", "yellow"))
        elif span.name.startswith("pass "):
            line.append(f"{facts['outcome']:<9}", COLOURS[facts["outcome"]])
            line.append(f"{took(span):>9}  {float(facts['lateness']) * 1000:5.1f} ms late")
            for child in self._inside.pop(span.context.trace_id, []):
                line.append(f"\n{'':8}  {child.name:<37}{took(child):>9}\n{'':12}{detail(child)}".rstrip(), "dim")
            console.print(line)
        elif span.name != "fan_out.item":
            self._inside[span.context.trace_id].append(span)


def facts_of(span: ReadableSpan) -> dict[str, str]:
    return {name.rpartition(".")[2]: str(value) for name, value in (span.attributes or {}).items()}


def took(span: ReadableSpan) -> str:
    return f"{((span.end_time or 0) - (span.start_time or 0)) / 1e6:.0f} ms"


def detail(span: ReadableSpan) -> str:
    if span.name == "fan_out":
        return "{items} items, {limit} at a time".format_map(facts_of(span))
    return span.status.description or ""


def main() -> None:
    parser = argparse.ArgumentParser(description="Run three recurring actors, and print their spans.")
    parser.add_argument("seconds", nargs="?", type=float, default=15, help="how long to run (default: 15)")
    seconds = parser.parse_args().seconds
    if not 0 < seconds <= 86400:
        parser.error("seconds must be more than 0 and at most 86400")

    # The spans tell of failures and deadlines, without the log's tracebacks.
    logging.disable(logging.ERROR)
    provider = TracerProvider()
    provider.add_span_processor(Printer())
    trace.set_tracer_provider(provider)

    console.print(INTRODUCTION.format(seconds=seconds))
    worker = dramatiq.Worker(broker, worker_timeout=100)
    worker.start()
    with suppress(KeyboardInterrupt):
        time.sleep(seconds)
    worker.stop()

    console.print("\nThe worker has stopped. Its chains' history:\n")
    for status in recurring.status():
        outcomes = Counter(past.outcome for past in recurring.history(status.name))
        console.print(f"  {status.name:<18}" + ", ".join(f"{count} {name}" for name, count in sorted(outcomes.items())))


if __name__ == "__main__":
    main()
