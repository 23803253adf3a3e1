"""A connection that is kept open only so that the server can see it."""

from __future__ import annotations

import os
import selectors
import socket
from collections.abc import Callable

from .base import Beacon

# The kernel sends these probes even while the process is busy. They keep a firewall from forgetting an idle
# connection, and tell us if the server has.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


class SocketBeacon(Beacon):
    """`descriptor` is the socket of an idle connection, and `close` closes that connection."""

    def __init__(self, descriptor: int, close: Callable[[], None]) -> None:
        self._descriptor, self._close = descriptor, close
        _open.add(self)
        with socket.socket(fileno=socket.dup(descriptor)) as duplicate:
            if duplicate.family in (socket.AF_INET, socket.AF_INET6):
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option in _KEEPALIVE.keys() & vars(socket).keys():
                    duplicate.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])

    def is_open(self) -> bool:
        if self not in _open:
            return False
        # A server has nothing to say on this connection but goodbye.
        with selectors.DefaultSelector() as selector:
            selector.register(self._descriptor, selectors.EVENT_READ)
            return not selector.select(0)

    def close(self) -> None:
        if self in _open:
            _open.discard(self)
            self._close()


_open: set[SocketBeacon] = set()


def _disown() -> None:
    """A forked child must neither keep its parent's connection open nor say goodbye on it."""
    while _open:
        # The client library still has the number, so it must not be given to another file.
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, _open.pop()._descriptor, inheritable=False)
        os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
