"""Dramatiq brokers for the apps, and for the driver when it queues ordinary work."""

import contextlib

import dramatiq


def connect(url: str) -> dramatiq.Broker:
    # Imported late, so that a worker's boot time and memory include only the client that it uses.
    if url.startswith("amqp"):
        from dramatiq.brokers.rabbitmq import RabbitmqBroker

        return RabbitmqBroker(url=url)
    from dramatiq.brokers.redis import RedisBroker

    return RedisBroker(url=url)


def send_ordinary(url: str, count: int, *, seconds: float = 0) -> None:
    """Queue `count` messages for the actor of apps/plain.py, each of which sleeps for `seconds`."""
    with contextlib.closing(connect(url)) as broker:
        broker.declare_queue("default")
        for _ in range(count):
            broker.enqueue(dramatiq.Message("default", "ordinary", args=(seconds,), kwargs={}, options={}))
