"""What a backend stores about workers, rather than about chains and leases."""

from msgspec import field

from .frozen import Frozen

SERVER_KEY = "server"
PROCESS_PREFIX = "worker:"


class Liveness(Frozen, frozen=True):
    since: int
    until: int


class Fleet(Frozen, frozen=True):
    """The manifests of live workers, by digest."""

    #: When this record was first written. A worker that sees it change knows that the backend lost its data.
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
    #: A digest of what the actors' run-time chains inherit, so that a deploy which changes only that is a new manifest.
    listings: str = ""


class Listing(Frozen, frozen=True):
    """What the latest deploy says of an actor that has run-time chains, or has been renamed."""

    name: str
    #: JSON of two sets of options for its run-time chains: those under a chain's own, and those over them.
    options: str = ""
    #: A digest of whatever else in the code shapes those chains' steps.
    code: str = ""
    #: When the options last changed.
    at: int = 0
    #: While its chains are being indexed anew, the key to go on from.
    reindex_from: str = ""


class Directory(Frozen, frozen=True):
    """What outlasts deploys. rules/names.py says how names lead to identities."""

    #: The identity of each actor's name, and of each declared chain's, that isn't its own.
    actors: dict[str, str] = field(default_factory=dict)
    chains: dict[str, str] = field(default_factory=dict)
    #: By the actor's identity.
    listings: dict[str, Listing] = field(default_factory=dict)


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
    #: Format 1 counted waiting passes here. Nothing reads it.
    waiting: dict[str, int] = field(default_factory=dict)
    #: The fingerprints of the chains that wait in it, by the key of the lease.
    queued: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: Why messages that wait for a lease have to stay with the broker, if they have lately.
    refusal: str = ""
    #: Why it was refused presence, if it was.
    no_presence: str = ""
