"""What a backend stores about workers, rather than about chains and leases."""

from __future__ import annotations

from msgspec import field

from .frozen import Frozen

SERVER_KEY = "server"
PROCESS_PREFIX = "worker:"


class Liveness(Frozen, frozen=True):
    since: int
    until: int


class Fleet(Frozen, frozen=True):
    """The manifests of live workers, by digest."""

    #: Differs from what a worker saw before only if the backend lost its data.
    born: int
    restored: bool = False
    manifests: dict[str, Liveness] = field(default_factory=dict)


class Manifest(Frozen, frozen=True):
    """What a worker declares: the digest of each chain's spec, and the actors that it can run."""

    chains: dict[str, str]
    actors: tuple[str, ...]
    #: The queues of all the app's actors, and the queue of each chain. They tell two apps from two versions of one.
    queues: tuple[str, ...] = ()
    homes: dict[str, str] = field(default_factory=dict)


class Server(Frozen, frozen=True):
    """The server that the data was last compared with."""

    run: str
    lineage: str = ""
    #: When the data was last found on a server that may have lost some, and when a worker last proved a loss.
    changed_at: int = 0
    lost_at: int = 0


class Process(Frozen, frozen=True):
    """One live worker process."""

    started: int
    seen: int
    threads: int = 0
    queues: tuple[str, ...] = ()
    #: Passes that it was running.
    running: int = 0
    #: How many passes and messages wait in it, for the keys of its busiest leases.
    waiting: dict[str, int] = field(default_factory=dict)
