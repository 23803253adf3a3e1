"""Who may see and act, and what a browser is allowed to do with the pages."""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

from werkzeug.exceptions import Forbidden
from werkzeug.wrappers import Request

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # Not no-referrer, under which browsers send "Origin: null" with our own forms.
    "Referrer-Policy": "same-origin",
}
_NAME_LIMIT = 100


class Access(StrEnum):
    """What `authorize` answers. The plain strings do as well."""

    NONE = "none"
    VIEW = "view"
    ACT = "act"


#: Answers with the access, or with the access and the user's name.
Authorize = Callable[[Request], str | tuple[str, str]]


class Visitor(NamedTuple):
    name: str
    may_act: bool


def admit(request: Request, authorize: Authorize) -> Visitor:
    """Who is asking. Raises `Forbidden` unless they may see the pages."""
    answer = authorize(request)
    access, name = answer if isinstance(answer, tuple) else (answer, request.remote_user)
    if access not in tuple(Access):
        raise TypeError(f'authorize must answer "none", "view" or "act", not {access!r}.')
    if access == Access.NONE:
        raise Forbidden("You may not see this dashboard. Sign in, or ask for access.")
    return Visitor(str(name or "dashboard")[:_NAME_LIMIT], access == Access.ACT)


def require_acting(request: Request, visitor: Visitor) -> None:
    if not visitor.may_act:
        raise Forbidden("You may view chains, but not act on them.")
    if request.method != "POST":
        return
    # Pages can't forge either header, so this needs no token, and no secret for a server's processes to share.
    site = request.headers.get("Sec-Fetch-Site")
    if site is not None:
        if site != "same-origin":
            raise Forbidden("This request came from another site, so nothing was done.")
    # Over plain HTTP, browsers send Sec-Fetch-Site only to loopback.
    elif (request.origin or "").partition("://")[2].lower() != request.host.lower():
        raise Forbidden(
            f"The request's Origin ({request.origin or 'missing'}) is not its Host ({request.host}), so nothing was"
            " done. A proxy in front of the dashboard must pass the Host header on."
        )
