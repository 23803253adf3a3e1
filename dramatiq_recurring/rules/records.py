"""What a backend stores, as JSON. Field names are part of the stored format; times are in microseconds."""

from hashlib import blake2b
from urllib.parse import quote

import msgspec

from .chain_records import Cause, Chain, TraceContext
from .fleet_records import Directory, Fleet, Manifest, Process, Server
from .frozen import Frozen
from .line_records import Line, Waiting

FORMAT_VERSION = 2

CHAIN_PREFIX = "chain:"
LEASE_PREFIX = "lease:"
BACKLOG_PREFIX = "backlog:"
MANIFEST_PREFIX = "manifest:"
FLEET_KEY = "fleet"
DIRECTORY_KEY = "directory"


class Hold(Frozen, frozen=True):
    """A claim. The same one is written to every lease that a pass takes."""

    worker: str
    #: Tells a worker its own claim when the reply to it was lost.
    ticket: int
    step: str
    #: With any jitter, as the pass sees it.
    occurrence: int
    started: int
    ttl: int
    expires: int
    warn_at: int
    cause: Cause = Cause.SCHEDULE
    attempt: int = 1
    #: Whether the pass is made up if it is lost.
    make_up: bool = True
    cancelled: bool = False
    progress: tuple[int, int | None] | None = None
    trace: TraceContext = ""
    run_trace: TraceContext = ""
    #: From this time a holder that is absent loses the lease. 0 when only `expires` counts.
    silent_at: int = 0
    #: The run of the server on which the holder had presence at its last renewal. Empty if it had none.
    presence: str = ""
    #: The pass's `concurrency`, for `status`.
    limit: int = 1
    #: The id of the cursor that the pass serves. 0 for a message that someone sent.
    cursor: int = 0
    #: The id of a message that someone sent, and the key of the line that it was taken from, if any.
    message: str = ""
    line: str = ""

    @property
    def lapses(self) -> int:
        """The earliest that the lease could be taken from its holder."""
        return self.silent_at or self.expires


class Backlog(Frozen, frozen=True):
    """A queue on which messages rest while they wait for a lease. Workers that know of `queue` send them home."""

    name: str
    queue: str
    #: When a worker last moved a message there, or had one from there in hand.
    active_at: int
    #: Format 1 counted the queue's messages here. Nothing reads it.
    counts: dict[str, int] = msgspec.field(default_factory=dict)


class Waiter(Frozen, frozen=True):
    name: str
    since: int
    until: int
    #: For a line of messages: the priority and the place of its first.
    rank: tuple[int, int] | None = None


class Record(Frozen, frozen=True):
    """The value under one key. Any record is a lease; a chain's own lease shares its record, to halve the writes."""

    #: The format that it was read from. It is always written in the latest.
    v: int
    token: int = 0
    hold: Hold | None = None
    waiters: tuple[Waiter, ...] = ()
    chain: Chain | None = None
    fleet: Fleet | None = None
    manifest: Manifest | None = None
    server: Server | None = None
    process: Process | None = None
    backlog: Backlog | None = None
    line: Line | None = None
    waiting: Waiting | None = None
    #: Writes raise it, so of two copies the later is known.
    revision: int = 0
    directory: Directory | None = None


#: Stands for a key with nothing under it.
BLANK = Record(FORMAT_VERSION)


def digest(value: object) -> str:
    return blake2b(msgspec.json.encode(value, order="deterministic"), digest_size=8).hexdigest()


def escape(name: str) -> str:
    """Any text as ASCII with no spaces or wildcards, so that backends need no escaping of their own."""
    return quote(name, safe=":", errors="surrogatepass")


def chain_key(identity: str) -> str:
    """A chain's identity is its name, unless it has been renamed. `Names.key` takes either."""
    return CHAIN_PREFIX + escape(identity)


def lease_key(name: str) -> str:
    return LEASE_PREFIX + escape(name)
