"""What a backend stores about workers, rather than about chains and leases."""

from __future__ import annotations

from msgspec import field

from .frozen import Frozen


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


class Server(Frozen, frozen=True):
    """The server that the data was last compared with."""

    run: str


class Process(Frozen, frozen=True):
    """One live worker process."""

    started: int
    seen: int
