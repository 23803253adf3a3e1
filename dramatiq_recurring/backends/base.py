"""The interface that every backend supplies: versioned values, one index, and atomic batches.

A backend knows nothing of chains or leases. Keys, partitions and versions are ASCII with no spaces or wildcards.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dramatiq import Broker

from ..errors import BackendError
from ..rules.frozen import Frozen

#: Seconds that a call may take, well inside the shortest default lease.
TIMEOUT = 2.0
DEFAULT_NAMESPACE = "dramatiq"
#: A read ends with the row that brings its data to this size, and a commit is no bigger by more than one change.
BATCH_BYTES = 2**20

#: Starts the run of a server that doesn't give its own, which can't be compared with one that the server gave.
INFERRED = "~"

#: A key, its version and its data.
Row = tuple[str, str, bytes]


def missing_extra(extra: str) -> ImportError:
    return ImportError(f'This needs the {extra} extra. Install it with: pip install "dramatiq-recurring[{extra}]"')


class Write(Frozen, frozen=True):
    key: str
    #: The version that must be there now. Empty means that the key must not exist.
    expect: str
    #: Empty deletes the key and its history. It never starts with white space.
    data: str
    #: Where and when `read` finds the key. An empty partition leaves it out of the index.
    partition: str = ""
    attend_at: int = 0
    #: Unless empty, `entry` replaces whatever is in this slot of the key's history.
    slot: int = 0
    entry: str = ""


class Rejected(BackendError):
    """The server refuses something in the data, and would again. Nothing was written."""


class Disconnected(BackendError):
    """A connection failed. The idle ones have been closed too, so the next call opens a new one."""


class Identity(NamedTuple):
    """What a server says of itself."""

    #: As `read` gives it.
    run: str
    #: Two runs with the same lineage lost no write in between.
    lineage: str
    #: Whether it may hold the only copy of a message, whatever the broker.
    keeps_messages: bool = False
    #: The most bytes that it may use. 0 if it has no such limit, or doesn't say.
    capacity: int = 0
    replica: bool = False


class Beacon(ABC):
    """The connection by which a process is present."""

    #: Whether it is known to reach the server itself, and not a proxy.
    direct = True

    @abstractmethod
    def pings(self) -> list[int] | None:
        """The times of the pings that have arrived since the last call. None once it has ended. Never waits."""

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    """Stores chains and leases. Making one opens no connection.

    Every call raises `BackendError` on failure. Those that return a time give the server's, in microseconds.
    """

    namespace: str = DEFAULT_NAMESPACE
    #: Whether the code that made it gave a namespace, which the environment then doesn't change.
    names_namespace = False
    #: Why `present` may not see a connection that `appear` has opened, and the cure.
    unseen = "The server doesn't show their connections."

    @abstractmethod
    def read(
        self, keys: Sequence[str], partitions: Sequence[str] = (), until: int = 0, limit: int = 0
    ) -> tuple[int, list[Row], str]:
        """The time, the rows, and the server's run, which changes when it restarts or another takes its place.

        The rows are one snapshot: those of `keys` that exist, in order, then up to `limit` keys due by `until`,
        partition by partition and earliest first. They stop at `BATCH_BYTES`.
        """

    @abstractmethod
    def commit(self, version: str, changes: Sequence[Sequence[Write]], run: str = "") -> tuple[int, list[bool]]:
        """The time, and whether each change was made. A change's writes land together, under `version`, or not at all.

        No key appears twice in one call. A change may be refused though its versions matched, if it met a race.
        All are refused if `run` is given and is not the server's.
        """

    @abstractmethod
    def identity(self) -> Identity:
        """Ask the server about itself."""

    def cautions(self) -> dict[str, str]:
        """Ask the server what about it weakens the guarantees: a message with the cure, by the kind of finding."""
        return {}

    @abstractmethod
    def appear(self, worker: str) -> Beacon | str:
        """Open a connection that `present` sees for as long as it lasts, or say why there can be none, and the cure."""

    def ping(self) -> None:  # noqa: B027
        """Send the server's time to every connection that `appear` has opened, in any process."""

    @abstractmethod
    def present(self, workers: Sequence[str]) -> tuple[str, set[str]]:
        """A name that changes whenever the server drops all its connections, and which of `workers` have one.

        The name is empty if this client may not look.
        """

    @abstractmethod
    def scan(self, prefix: str) -> Iterator[Row]:
        """Every key that starts with `prefix`, at least once, in no order."""

    @abstractmethod
    def count(self, bounds: Sequence[int], partitions: Sequence[str] | None = None) -> dict[str, list[int]]:
        """For each partition that has keys, or each such of `partitions`, how many are due by each of `bounds`."""

    @abstractmethod
    def indexed(
        self, partitions: Sequence[str], after: int, until: int, limit: int, every: int = 1
    ) -> list[tuple[int, str]]:
        """The earliest `limit` times in `partitions`, later than `after` and up to `until`, each with its key.

        Of each partition's keys in that time, only the first and then one in `every` are taken.
        """

    @abstractmethod
    def names(self, prefix: str, limit: int, start: str = "") -> list[str]:
        """The first `limit` keys from `start` on that start with `prefix`, in the order of their bytes."""

    def shares_server(self, broker: Broker) -> bool:
        """Whether the broker is known to keep its messages where this backend keeps its data. Makes no call."""
        return False

    @abstractmethod
    def history(self, key: str) -> list[bytes]:
        """The entries of a key, in no order."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections that this object opened. A later call opens new ones."""
