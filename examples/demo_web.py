"""The dashboard on a small shop's jobs, some of them in trouble. It needs the web extra, and no server.

`python examples/demo_web.py [--port N]`
"""

from __future__ import annotations

import argparse
import logging
import random
import time

import dramatiq
from dramatiq.brokers.stub import StubBroker

from dramatiq_recurring import Recurring, current_pass, fan_out
from dramatiq_recurring.web.server import serve

broker = StubBroker()
recurring = Recurring()
broker.add_middleware(recurring)
dramatiq.set_broker(broker)


def work(seconds: float) -> None:
    time.sleep(seconds * random.uniform(0.6, 1.4))


@dramatiq.actor(recurring="after 5s", warn_after="1s")
def deliver_webhooks() -> None:
    work(random.choice([0.2, 0.2, 0.3, 0.4, 0.9]))
    this = current_pass()
    this.save({"last_event": (this.state or {"last_event": 1000})["last_event"] + random.randrange(40)})


@dramatiq.actor(recurring="every 10s", stale_after="30s")
def send_alerts() -> None:
    work(0.3)
    try:
        raise TimeoutError("no answer within 300 ms")
    except TimeoutError as error:
        raise ConnectionError("the pager API answered 503") from error


@dramatiq.actor(recurring="every 8s")
def sync_payments() -> None:
    work(1)
    if random.random() < 0.2:
        raise ConnectionError("the bank closed the connection")


@dramatiq.actor(recurring="after 15s", singleton="github", warn_after="1m", fan_out_limit=8)
def poll_reactions() -> None:
    fan_out(lambda comment: work(1), range(256))


@dramatiq.actor(recurring="every 45s", singleton="github")
def sync_labels() -> None:
    work(3)


@dramatiq.actor(recurring="*/5 * * * *")
def bill_customers() -> None:
    work(5)


@dramatiq.actor(recurring="Mon..Fri 10:00 Australia/Melbourne")
def send_digest() -> None:
    work(4)


@dramatiq.actor
def export_orders() -> None:
    work(4)


@dramatiq.actor
def build_report() -> None:
    work(8)


@dramatiq.actor
def mail_report() -> None:
    work(1)


recurring.sequence("sales-report", "every 1m", [export_orders, build_report, mail_report])


@dramatiq.actor
def sync_shop(shop: str) -> None:
    work(0.5)
    if shop == "shop-17":
        raise PermissionError("the shop's token was revoked")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run sample jobs, and serve the dashboard until Ctrl-C.")
    parser.add_argument("--port", type=int, default=8787, help="(default: 8787)")
    port = parser.parse_args().port

    # The dashboard tells of the failures, without the log's tracebacks.
    logging.disable(logging.ERROR)
    shops = [f"shop-{number}" for number in range(1, 41)]
    recurring.schedule_many(
        sync_shop, {shop: {"schedule": "every 1m", "args": [shop], "jitter": "20s"} for shop in shops}
    )
    worker = dramatiq.Worker(broker, worker_timeout=100)
    worker.start()
    while not recurring.status("bill_customers"):
        time.sleep(0.05)
    recurring.pause("bill_customers", "waiting for the new price list")
    try:
        serve(recurring, port=port)
    except ValueError as error:
        parser.error(str(error))
    finally:
        worker.stop(timeout=500)


if __name__ == "__main__":
    main()
