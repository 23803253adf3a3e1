"""The interface that every backend supplies: versioned values, one index, and atomic batches.

A backend knows nothing of chains or leases. Keys, partitions and versions are ASCII with no spaces or wildcards.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

#: Seconds that a call may take, well inside the shortest default lease.
TIMEOUT = 2.0
DEFAULT_NAMESPACE = "dramatiq"

#: A key, its version and its data.
Row = tuple[str, str, bytes]


def missing_extra(extra: str) -> ImportError:
    return ImportError(f'This needs the {extra} extra. Install it with: pip install "dramatiq-recurring[{extra}]"')


class Write(NamedTuple):
    key: str
    #: The version that must be there now. Empty means that the key must not exist.
    expect: str
    #: Empty deletes the key and its history.
    data: str
    #: Where and when `read` finds the key. An empty partition leaves it out of the index.
    partition: str = ""
    attend_at: int = 0
    #: Unless empty, `entry` replaces whatever is in this slot of the key's history.
    slot: int = 0
    entry: str = ""


class Backend(ABC):
    """Stores chains and leases. Making one opens no connection.

    Every call raises `BackendError` on failure. Those that return a time give the server's, in microseconds.
    """

    namespace: str = DEFAULT_NAMESPACE

    @abstractmethod
    def read(
        self, keys: Sequence[str], partitions: Sequence[str] = (), until: int = 0, limit: int = 0
    ) -> tuple[int, list[Row]]:
        """The time, and in one snapshot those of `keys` that exist, then up to `limit` keys due by `until`.

        Due keys come partition by partition, earliest first.
        """

    @abstractmethod
    def commit(self, version: str, changes: Sequence[Sequence[Write]]) -> tuple[int, list[bool]]:
        """The time, and whether each change was made. A change's writes land together, under `version`, or not at all.

        No key appears twice in one call. A change may be refused though its versions matched, if it met a race.
        """

    @abstractmethod
    def scan(self, prefix: str) -> Iterator[Row]:
        """Every key that starts with `prefix`, at least once, in no order."""

    @abstractmethod
    def history(self, key: str) -> list[bytes]:
        """The entries of a key, in no order."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections that this object opened. A later call opens new ones."""
