"""The Postgres backend. `postgres.sql` has its tables. Each call is one statement, with no session state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import BackendError
from .base import DEFAULT_NAMESPACE, Backend, Row, Write
from .postgres_link import Link, Refusal

if TYPE_CHECKING:
    from psycopg_pool import ConnectionPool

_NO_TABLES = {"42P01", "42883"}  # undefined_table, undefined_function
_RACES = {"23505", "40001", "40P01"}  # unique_violation, serialization_failure, deadlock_detected
_PAGE = 10_000

_NOW = "SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
_READ = "SELECT * FROM dramatiq_recurring_read_v1($1, $2, $3, $4, $5)"
_COMMIT = "SELECT * FROM dramatiq_recurring_commit_v1($1, $2, $3)"
_HISTORY = "SELECT entry FROM dramatiq_recurring_history WHERE namespace = $1 AND key = $2"
_SCAN = (
    "SELECT key, version, data FROM dramatiq_recurring_records"
    f" WHERE namespace = $1 AND key >= $2 AND key < $3 ORDER BY key LIMIT {_PAGE}"
)


class _NumberedWrite(msgspec.Struct, gc=False):
    """A `Write` under the names of the columns."""

    change: int
    key: str
    expect: str
    data: str
    lane: str
    ripe_at: int
    slot: int
    entry: str


class PostgresBackend(Backend):
    """Keeps chains in Postgres. `pool` is a URL, or your own open `psycopg_pool.ConnectionPool`.

    The first write creates the tables. For a role that may not, run `PostgresBackend.schema()` as one that may.
    """

    def __init__(self, pool: str | ConnectionPool[Any], *, namespace: str = DEFAULT_NAMESPACE) -> None:
        self.namespace = namespace
        self._link = Link(pool)

    @staticmethod
    def schema() -> str:
        """The SQL that creates the tables and functions."""
        return files(__package__).joinpath("postgres.sql").read_text()

    def read(
        self, keys: Sequence[str], partitions: Sequence[str] = (), until: int = 0, limit: int = 0
    ) -> tuple[int, list[Row]]:
        found = self._select(_READ, msgspec.json.encode(keys), msgspec.json.encode(partitions), str(until), str(limit))
        if not found:
            return self._now(), []
        return int(found[0][2]), [(key.decode(), version.decode(), data) for key, version, data in found[1:]]

    def commit(self, version: str, changes: Sequence[Sequence[Write]]) -> tuple[int, list[bool]]:
        writes = msgspec.json.encode(
            [_NumberedWrite(n, *write) for n, change in enumerate(changes) for write in change]
        )
        try:
            [(now, refusals)] = self._link.query(_COMMIT, self.namespace, version, writes)
        except Refusal as refusal:
            if refusal.code in _NO_TABLES:
                self._create_tables()
                return self.commit(version, changes)
            if refusal.code not in _RACES:
                raise
            return self._now(), [False] * len(changes)
        refused = set(msgspec.json.decode(refusals))
        return int(now), [number not in refused for number in range(len(changes))]

    def scan(self, prefix: str) -> Iterator[Row]:
        start = prefix
        while page := self._select(_SCAN, start, prefix + "\x7f"):
            for key, version, data in page:
                yield key.decode(), version.decode(), data
            start = page[-1][0].decode() + " "

    def history(self, key: str) -> list[bytes]:
        return [entry for (entry,) in self._select(_HISTORY, key)]

    def close(self) -> None:
        self._link.close()

    def _now(self) -> int:
        return int(self._link.query(_NOW)[0][0])

    def _select(self, sql: str, *params: str | bytes) -> list[tuple[bytes, ...]]:
        """Missing tables read as empty, so that looking at a database changes nothing in it."""
        try:
            return self._link.query(sql, self.namespace, *params)
        except Refusal as refusal:
            if refusal.code not in _NO_TABLES:
                raise
            return []

    def _create_tables(self) -> None:
        try:
            self._link.query(self.schema())
        except Refusal as refusal:
            advice = "Have a role that may create them run the output of `dramatiq-recurring schema`."
            raise BackendError(f"{refusal}, while creating the tables. {advice}") from refusal
