"""The work that a fleet is given. The driver writes it to the environment and every app reads it from there."""

import json
import os
import random
import time
from dataclasses import dataclass, field
from typing import Self

VARIABLE = "BENCHMARK_LOAD"
PROCESSES = 2
SEQUENCE_STEPS = 4
THREADS = 8
#: Seconds that a slow tenant's pass sleeps (also in apps/bullmq.js), and that a heavy pass holds the GIL.
TENANT_TAKES, HEAVY_TAKES = 0.5, 0.21
#: The most at once, in the rows that limit concurrency.
LIMIT = 8


@dataclass(frozen=True, kw_only=True)
class Load:
    """`chains` chains, each due every `period` seconds at its own phase, with a body that only notes the time."""

    chains: int
    period: int = 1
    cron: str | None = None  # For our side and BullMQ. Replaces the spread fixed rate, and must fire once a period.
    tenants: int = 0  # Hourly chains with slow passes, on the same queue. For our side, BullMQ and Celery.
    tenants_due: int = 0  # The timestamp at which they are all first due.

    # These apply to our side only.
    body: str = "sync"  # Or "async", "sequence", "endless" or "heavy".
    spans: bool = False
    singleton_queue: bool = False  # Makes the ordinary actor's queue a singleton.
    shared_lease: bool = False  # Makes the chains' actor a singleton.
    tick_options: dict = field(default_factory=dict)  # For the chains' actor.
    message_options: dict = field(default_factory=dict)
    actor_options: dict = field(default_factory=dict)  # For the actor of apps/leases.py or apps/with_limiter.py.
    count_enqueues: bool = False
    backend_apart: bool = False  # A Redis of the backend's own, so that its CPU time can be told from the broker's.
    backend_latency: float | None = None  # Seconds a round trip, added by a proxy. None: no proxy.

    # The fleet fills these in.
    folder: str = ""
    broker_url: str = ""
    backend_url: str = ""
    collector_url: str = ""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))

    @property
    def tenants_cron(self) -> str:
        """In UTC. apps/bullmq.js makes the same."""
        due = time.gmtime(self.tenants_due)
        return f"{due.tm_sec} {due.tm_min} * * * *"

    def first_occurrences(self, after: float) -> list[float]:
        """One timestamp for each of a peer's chains, scattered over a period as `jitter` scatters ours."""
        phases = random.Random(0)
        return [after + phases.uniform(0, self.period) for _ in range(self.chains)]
