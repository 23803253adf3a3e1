"""What the links to Redis and to Postgres share: the check of a URL, and the connection that shows presence."""

import os
import re
import socket
import time
from collections.abc import Callable

from ..errors import DeclarationError
from .base import Beacon

NOT_PRIMARY = "Workers need an address that leads only to a primary that takes writes, with no balancing of reads."

# The kernel sends these probes even while the process is busy. They keep a firewall from forgetting an idle
# connection, and tell us if the server has.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 6}


def check_url(server: str, url: str, is_well_formed: Callable[[str], bool], form: str) -> None:
    """The parsers' own messages can quote part of a password, and so could an option that has an @ after it."""
    if is_well_formed(url):
        return
    address, _, query = url.partition("?")
    options = re.findall(r"(?:^|&)(([\w-]+)=[^&]*)", query) if is_well_formed(address) and "@" not in query else []
    wrong = next((name for option, name in options if not is_well_formed(f"{address}?{option}")), None)
    fault = f"has the option {wrong!r}, which its driver doesn't take as it is given" if wrong else "is malformed"
    raise DeclarationError(f"The {server} URL {fault}. Write {form}, and percent-encode punctuation in the password.")


class Seldom:
    """Makes a call at most once in 5 s, however often it is asked to."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call, self._next_at = call, 0.0

    def __call__(self) -> None:
        if (now := time.monotonic()) >= self._next_at:
            self._next_at = now + 5
            self._call()


class SocketBeacon(Beacon):
    """`descriptor` is the socket of an idle connection, which the server sees as coming from the port `seen_from`."""

    def __init__(
        self, descriptor: int, seen_from: str, read: Callable[[], list[bytes] | None], close: Callable[[], None]
    ) -> None:
        self._descriptor, self._read, self._close = descriptor, read, close
        _open.add(self)
        with socket.socket(fileno=socket.dup(descriptor)) as duplicate:
            # A proxy connects from a port of its own. A Unix socket has none, which servers give as 0.
            self.direct = seen_from == "0"
            if duplicate.family in (socket.AF_INET, socket.AF_INET6):
                self.direct = seen_from == str(duplicate.getsockname()[1])
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option in _KEEPALIVE.keys() & vars(socket).keys():
                    duplicate.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])

    def pings(self) -> list[int] | None:
        payloads = self._read() if self in _open else None
        return None if payloads is None else [int(payload) for payload in payloads if payload.isdigit()]

    def close(self) -> None:
        if self in _open:
            _open.discard(self)
            self._close()


_open: set[SocketBeacon] = set()


def _disown() -> None:
    """A forked child must neither keep its parent's connection open nor say goodbye on it."""
    while _open:
        # The client library still has the descriptor's number, so it is pointed at nothing rather than freed for reuse.
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, _open.pop()._descriptor, inheritable=False)
        os.close(nothing)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
