"""What all the parts of one worker share."""

import os
import socket
import threading
from collections.abc import Collection
from contextlib import suppress

from dramatiq import Broker

from ..backends.store import Store
from ..declaring import directory
from ..declaring.catalog import Plan
from ..errors import BackendError
from ..rules import chains
from ..rules.format_1 import HELD
from ..rules.leases import FLOOR_KEY, Need
from ..rules.records import BLANK, chain_key
from .loops import Outage, logger


class Context:
    """`queues` are those that the worker consumes, or empty for all. `enabled` is whether it runs chains."""

    def __init__(
        self,
        broker: Broker,
        store: Store,
        plan: Plan,
        queues: Collection[str],
        *,
        threads: int,
        enabled: bool,
        handoff: bool,
        hooked: bool = False,
        overridden: bool = False,
    ) -> None:
        self.broker, self.store, self.clock = broker, store, store.clock
        #: Replaced whenever the app declares something more.
        self.plan = plan
        self.queues, self.threads, self.enabled, self.handoff = queues, threads, enabled, handoff
        #: Whether the app's broker has its own `enqueue`, and whether that or any hook watches what is sent.
        self.overridden, self.watched = overridden, overridden or hooked
        #: An app that asks for one thread may rely on nothing running at once.
        self.has_spare_thread = enabled and handoff and threads > 1
        self.stopping = False
        #: On the monotonic clock, once its threads have started.
        self.started_at: int | None = None
        #: On the monotonic clock. Until then this process has more successors than it sends.
        self.crowded_until = 0
        # Process ids repeat between containers, and across restarts.
        self.worker = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self.outage = Outage("backend", "no recurring or singleton pass can start", self.clock)
        self.broker_outage = Outage("broker", "successors stay in this process or wait in the backend", self.clock)
        #: The tickets of the claims that this process answers for, from the request until the outcome is recorded.
        #: Each is True for the pass of a chain, and False for a sent message.
        self.running: dict[int, bool] = {}
        #: The ticket of the latest claim of a message that one more loss would dead-letter.
        self.last_chance = 0
        #: Why a message that had to wait could not be stored in a line, for as long as that is still so.
        self.refusal = ""
        #: No token may be this low. None until the backend has been read.
        self.floor: int | None = None
        self._connecting = threading.Lock()
        self._reported: set[tuple[str, str]] = set()

    @property
    def pace(self) -> chains.Pace:
        if not self.handoff:
            return chains.BROKERED
        return chains.CROWDED if self.clock.monotonic() < self.crowded_until else chains.DIRECT

    def connect(self) -> None:
        """Learn the floor, enter any renames and show this process's presence, before its first claim."""
        with self._connecting:
            if self.floor is None:
                found = self.store.read([FLOOR_KEY])
                self.enter(self.plan)
                self.keep_presence()
                self.floor = found[FLOOR_KEY].record.token if FLOOR_KEY in found else 0

    def enter(self, plan: Plan) -> None:
        """Enter the plan's names, and from now on keep a copy of each of its chains, to put back after a rollback."""
        directory.enter(self.store, plan)
        for identity in self.store.names.declared if self.enabled else ():
            self.store.watched.setdefault(chain_key(identity), BLANK)

    def keep_presence(self) -> None:
        """Leases are safe without it, if slower to recover, so its failure holds nothing up."""
        with suppress(BackendError):
            self.store.keep_presence(self.worker)

    def stored(self, need: Need) -> Need:
        """The lease under the key that it has in the backend, which a rename doesn't change."""
        key = self.store.names.lease(need.key)
        return need if key == need.key else need._replace(key=key)

    def consumes(self, queue: str) -> bool:
        return not self.queues or queue in self.queues

    def report_unreadable(self, key: str, unreadable: str) -> None:
        # A record that the previous release holds is written a little later, once that pass has ended.
        if unreadable != HELD and (key, unreadable) not in self._reported:
            self._reported.add((key, unreadable))
            logger.error("The record %s is left alone and doesn't run, because %s.", key, unreadable)
