"""Finds an app's broker as Dramatiq itself does."""

import dramatiq.broker
from dramatiq import Broker


def global_broker() -> Broker | None:
    """Unlike `get_broker`, this makes none."""
    return dramatiq.broker.global_broker


def import_broker(app: str) -> Broker:
    """`app` is as for the `dramatiq` command."""
    from dramatiq import cli

    broker: Broker = cli.import_broker(app)[1]
    return broker
