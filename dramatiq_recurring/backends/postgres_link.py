"""Runs a statement on a pooled connection, within a deadline."""

from __future__ import annotations

import atexit
import logging
import os
import re
import selectors
import threading
import time
from contextlib import ExitStack
from typing import Any, Self

from ..errors import BackendError, DeclarationError
from .base import TIMEOUT, Beacon, Disconnected, missing_extra
from .shield import shielded
from .sockets import NOT_PRIMARY, Seldom, SocketBeacon, check_url

try:
    import psycopg
    from psycopg import pq
    from psycopg_pool import ConnectionPool, PoolTimeout
except ImportError as error:
    raise missing_extra("postgres") from error

_POOL_NAME = "dramatiq-recurring"
_READ_ONLY = "25006"
FORBIDDEN = "42501"
_SETTINGS: dict[str, Any] = {
    "connect_timeout": int(TIMEOUT),
    "client_encoding": "UTF8",
    "fallback_application_name": _POOL_NAME,
}
#: The server gives up on a statement this many seconds before we do. While it waits for a lock it can't see us leave.
_MARGIN = 0.2
# Keeps the server from closing the idle presence connection. Only Postgres 14 and later have the setting.
_STAY = "SELECT set_config(name, '0', false) FROM pg_settings WHERE name = 'idle_session_timeout'"
# The default, epoll, takes three more system calls to wait on one socket.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
#: Without this, Pgpool-II may send a SELECT to a replica.
_ON_PRIMARY = b"/*NO LOAD BALANCE*/ "
_URL_FORM = "postgresql://[USER:PASSWORD@]HOST[:PORT]/DATABASE, with only libpq's options, such as sslmode"
_POOLED = "They reach Postgres through a pooler, whose sessions outlive their clients. Give workers a direct URL."

# The pool warns of every attempt to connect. An outage is reported once, by whoever gets the BackendError.
logging.getLogger("psycopg.pool").addFilter(lambda record: _POOL_NAME not in record.getMessage())


class Refusal(BackendError):
    """The server answered with an error. `code` is its SQLSTATE."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"Postgres: {message}")
        self.code = code


class Link:
    def __init__(self, source: str | ConnectionPool[Any]) -> None:
        if not isinstance(source, str | ConnectionPool):
            raise DeclarationError(
                f"PostgresBackend takes a URL or a psycopg_pool.ConnectionPool, not a {type(source).__name__}."
            )
        if isinstance(source, str):
            check_url("Postgres", source, _is_well_formed, _URL_FORM)
        self._source = source
        self._lock = threading.Lock()
        # By process id: a forked child must neither use nor close its parent's sockets.
        self._pools: dict[int, ConnectionPool[Any]] = {}
        self._connect_error = ""
        #: After a failover the same address may lead to the new primary, but only for new connections.
        self.seek_primary = Seldom(lambda: self._pool().drain())

    @shielded
    def query(self, sql: str, *params: str | bytes, timeout: float = TIMEOUT) -> list[tuple[bytes, ...]]:
        """Rows as text. Without parameters, `sql` may hold several statements, which share a transaction."""
        deadline = time.monotonic() + timeout
        try:
            pool = self._pool()
            while True:
                connection = pool.getconn(timeout=min(deadline - time.monotonic(), TIMEOUT))
                try:
                    if _still_open(connection.pgconn):
                        return _rows(_execute(connection.pgconn, sql, params, deadline))
                except Refusal as refusal:
                    if refusal.code != _READ_ONLY:
                        raise
                    self.seek_primary()
                    raise BackendError(f"{refusal}. {NOT_PRIMARY}") from refusal
                except (psycopg.OperationalError, OSError) as error:
                    # Whatever dropped this connection without a word may have dropped the idle ones too.
                    pool.drain()
                    raise Disconnected(f"Postgres: {_first_line(error)}") from error
                finally:
                    session = connection.pgconn
                    if session.transaction_status != pq.TransactionStatus.IDLE or session.pipeline_status:
                        connection.close()
                    pool.putconn(connection)
        except PoolTimeout as error:
            raise BackendError(f"Postgres: {self._connect_error or f'no connection within {TIMEOUT:g} s'}") from error
        except (psycopg.Error, OSError) as error:
            raise BackendError(f"Postgres: {_first_line(error)}") from error

    @shielded
    def hold_lock(self, number: int, channel: str) -> Beacon | str:
        """Take an advisory lock and listen, on a connection of its own, or say why that can't be done."""
        try:
            with ExitStack() as unless_kept:
                connection = self._connect()
                unless_kept.callback(connection.close)
                session, deadline = connection.pgconn, time.monotonic() + TIMEOUT
                about = "SELECT pg_backend_pid(), coalesce(inet_client_port(), 0)"
                [(process, port)] = _rows(_execute(session, about, (), deadline))
                # A pooler makes up the process id that it greets us with.
                if int(process) != session.backend_pid:
                    return _POOLED
                setup = f"{_STAY}; SELECT pg_advisory_lock_shared({number}); LISTEN {channel}"
                _rows(_execute(session, setup, (), deadline))

                def pings() -> list[bytes] | None:
                    return [each.extra for each in iter(session.notifies, None)] if _still_open(session) else None

                return SocketBeacon(session.socket, port.decode(), pings, unless_kept.pop_all().close)
        except Refusal as refusal:
            if refusal.code not in (FORBIDDEN, _READ_ONLY):
                raise
            return f"{refusal}. They need to take an advisory lock and LISTEN, on the primary."
        except (psycopg.Error, OSError) as error:
            raise BackendError(f"Postgres: {_first_line(error)}") from error

    def _connect(self) -> psycopg.Connection[Any]:
        """A connection outside the pool, which would lend it to others and close it when it is old."""
        pool = self._source
        if isinstance(pool, str):
            return psycopg.connect(pool, **_SETTINGS)
        url = pool.conninfo() if callable(pool.conninfo) else pool.conninfo
        settings = pool.kwargs() if callable(pool.kwargs) else pool.kwargs
        connection: psycopg.Connection[Any] = pool.connection_class.connect(url or "", **(settings or {}) | _SETTINGS)
        return connection

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            atexit.unregister(self.close)
            pool.close(timeout=TIMEOUT)

    def _pool(self) -> ConnectionPool[Any]:
        if not isinstance(self._source, str):
            return self._source
        pid = os.getpid()
        if (pool := self._pools.get(pid)) is None:
            with self._lock:
                if (pool := self._pools.get(pid)) is None:
                    pool = self._pools[pid] = self._open(self._source)
                    atexit.register(self.close)
        return pool

    def _open(self, url: str) -> ConnectionPool[Any]:
        link = self

        class Connection(psycopg.Connection[Any]):
            """Keeps the reason that a connection failed, which the pool only logs."""

            @classmethod
            def connect(cls, *args: Any, **kwargs: Any) -> Self:
                try:
                    connection = super().connect(*args, **kwargs)
                except psycopg.Error as error:
                    link._connect_error = _first_line(error)
                    raise
                link._connect_error = ""
                return connection

            def __repr__(self) -> str:
                return f"<connection of {_POOL_NAME}>"

        return ConnectionPool(
            url,
            connection_class=Connection,
            kwargs=_SETTINGS,
            name=_POOL_NAME,
            min_size=1,
            # Presence takes one more connection, outside the pool.
            max_size=11,
            # The pool's own backoff grows to minutes. Giving up early lets the next call start afresh.
            reconnect_timeout=1,
            open=True,
        )


def _is_well_formed(url: str) -> bool:
    """Whether libpq reads the URL, and takes no part of a password for something that an error would quote."""
    try:
        settings = psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.Error:
        return False
    ports = re.fullmatch(r"[\d,]*", str(settings.get("port", "")))
    return ports is not None and url.count("@") <= 1 and "@" not in str(settings.get("dbname"))


def _still_open(connection: pq.abc.PGconn) -> bool:
    """Notice a server that closed an idle connection: the first read takes its farewell, the second the close."""
    try:
        connection.consume_input()
        connection.consume_input()
    except psycopg.OperationalError:
        return False
    return True


def _execute(connection: pq.abc.PGconn, sql: str, params: tuple[str | bytes, ...], deadline: float) -> pq.abc.PGresult:
    """Goes below psycopg's cursors, which would wait for ever on a server that has stopped answering."""
    allowed = max(deadline - time.monotonic() - _MARGIN, _MARGIN)
    deadline = time.monotonic() + allowed + _MARGIN
    give_up = _ON_PRIMARY + b"SELECT set_config('statement_timeout', '%d', true)" % (allowed * 1000)
    if params:
        # One round trip and one transaction, so the setting is gone before a pooler lends the session to another.
        connection.enter_pipeline_mode()
        connection.send_query_params(give_up, None)
        connection.send_query_params(
            _ON_PRIMARY + sql.encode(), [p.encode() if isinstance(p, str) else p for p in params]
        )
        connection.pipeline_sync()
    else:
        connection.send_query(give_up + b";" + sql.encode())
    results: list[pq.abc.PGresult] = []
    with _Selector() as selector:
        selector.register(connection.socket, selectors.EVENT_READ)
        while True:
            unsent = connection.flush()
            while not unsent and not connection.is_busy():
                result = connection.get_result()
                if result is not None and result.status != pq.ExecStatus.PIPELINE_SYNC:
                    results.append(result)
                elif result is not None or not params or connection.status == pq.ConnStatus.BAD:
                    if result is not None:
                        connection.exit_pipeline_mode()
                    return next((each for each in results if each.status == pq.ExecStatus.FATAL_ERROR), results[-1])
            selector.modify(connection.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0))
            if not selector.select(max(deadline - time.monotonic(), 0)):
                raise TimeoutError(f"no answer within {TIMEOUT:g} s")
            connection.consume_input()


def _rows(result: pq.abc.PGresult) -> list[tuple[bytes, ...]]:
    if result.status == pq.ExecStatus.FATAL_ERROR:
        code = result.error_field(pq.DiagnosticField.SQLSTATE) or b""
        message = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        if not code:
            raise psycopg.OperationalError(message.decode(errors="replace"))
        raise Refusal(code.decode(), _first_line(message.decode(errors="replace")))
    value, rows = result.get_value, range(result.ntuples)
    columns = [[value(row, column) or b"" for row in rows] for column in range(result.nfields)]
    return list(zip(*columns, strict=True))


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]
