"""`dramatiq-recurring web`: the dashboard on a server of its own."""

import logging
import os
import socket
import sys
from hmac import compare_digest
from ipaddress import ip_address

from waitress.server import create_server
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Forbidden, Unauthorized
from werkzeug.wrappers import Request

from ..operations.control import Control, local_user
from .access import Access, Authorize
from .dashboard import BODY_LIMIT, Dashboard

PASSWORD_VARIABLE = "DRAMATIQ_RECURRING_WEB_PASSWORD"
_SHORTEST_PASSWORD = 12


def serve(
    control: Control,
    *,
    host: str = "127.0.0.1",
    port: int = 8787,
    trace_url: str | None = None,
    read_only: bool = False,
) -> None:
    """Serve until interrupted. Port 0 takes any that is free."""
    host = host.strip().strip("[]")
    dashboard = Dashboard(control, authorize=_gate(host, Access.VIEW if read_only else Access.ACT), trace_url=trace_url)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ValueError(f"Can't listen on port {port} of {host}: {error.strerror}.") from None
    with listener:
        address = f"[{host}]" if ":" in host else host
        print(f"The dashboard is at http://{address}:{listener.getsockname()[1]}/", file=sys.stderr, flush=True)
        # It warns whenever a request waits for a thread, as happens each time several tabs wake together.
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        create_server(dashboard, sockets=[listener], threads=8, max_request_body_size=BODY_LIMIT).run()


def _gate(host: str, access: Access) -> Authorize:
    password = os.environ.get(PASSWORD_VARIABLE, "").strip()
    if password:
        if len(password) < _SHORTEST_PASSWORD:
            raise ValueError(f"{PASSWORD_VARIABLE} is too short. Give it {_SHORTEST_PASSWORD} characters or more.")
        return lambda request: (access, _signed_in(request, password))
    if not _is_loopback(host):
        raise ValueError(f"Other machines could reach {host!r}, so it needs a password. Set {PASSWORD_VARIABLE}.")
    user = local_user()

    def local(request: Request) -> tuple[str, str]:
        # Any site can point a name of its own at 127.0.0.1, and then read whatever answers to that name.
        name = request.host if request.host.endswith("]") else request.host.rsplit(":", 1)[0]
        if not _is_loopback(name.strip("[]")):
            raise Forbidden(f"This dashboard answers only to localhost. For other names, set {PASSWORD_VARIABLE}.")
        return access, user

    return local


def _signed_in(request: Request, password: str) -> str:
    given = request.authorization
    if given is None or not compare_digest((given.password or "").encode(), os.fsencode(password)):
        challenge = WWWAuthenticate("basic", {"realm": "dramatiq-recurring", "charset": "UTF-8"})
        raise Unauthorized("Sign in with your own name and the dashboard's password.", www_authenticate=challenge)
    return given.username or ""


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
