"""What all the parts of one worker share."""

from __future__ import annotations

import itertools
import os
import socket
import uuid
from collections.abc import Collection

from dramatiq import Broker

from ..backends.store import Store
from ..declaring.catalog import Plan
from ..rules import chains
from .loop import Outage, logger


class Context:
    """`queues` are those that the worker consumes, or empty for all. `enabled` is whether it runs chains."""

    def __init__(self, broker: Broker, store: Store, plan: Plan, queues: Collection[str], *, enabled: bool) -> None:
        self.broker = broker
        self.store = store
        self.clock = store.clock
        #: Replaced whenever the app declares something more.
        self.plan = plan
        self.enabled = enabled
        self.stopping = False
        self.pace = chains.BROKERED
        # Process ids repeat between containers, and across restarts.
        self.worker = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self.outage = Outage("backend", "no recurring or singleton pass can start")
        self._queues = queues
        self._id_prefix, self._ids = str(uuid.uuid4())[:-12], itertools.count()
        self._flaws: set[tuple[str, str]] = set()

    def message_id(self) -> str:
        """A UUID. `uuid4` gives up the GIL, which on a busy worker costs more than the rest of a pass."""
        return f"{self._id_prefix}{next(self._ids):012x}"

    def consumes(self, queue: str) -> bool:
        return not self._queues or queue in self._queues

    def report_unreadable(self, key: str, unreadable: str) -> None:
        if (key, unreadable) not in self._flaws:
            self._flaws.add((key, unreadable))
            logger.error("The record %s is left alone and doesn't run, because %s.", key, unreadable)
