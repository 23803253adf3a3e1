"""The WSGI app: what happens round every request."""

from collections.abc import Iterable
from datetime import UTC, datetime
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIEnvironment

from flask import Flask, Response, g, render_template, request
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException
from werkzeug.wrappers import Request

from ..errors import BackendError, ChainNotFound
from ..operations.control import Control
from . import access, formats
from .access import Authorize
from .actions import Actions
from .pages import Pages
from .shared import Shared

BODY_LIMIT = 64 * 1024
_ZONE_COOKIE = "recurring_zone"


class Dashboard:
    """A WSGI app that works under any prefix. Making one opens no connection and starts no thread.

    Parameters:
      recurring: The app's `Recurring` middleware.
      authorize: Takes each request, a Werkzeug one, and answers "none", "view" or "act". To have actions recorded
        under a name other than `REMOTE_USER`, it answers with a pair, such as `("act", "sam")`.
      trace_url: The address of a trace, with `{trace_id}` in it. None shows ids without links.
    """

    def __init__(self, recurring: Control, *, authorize: Authorize, trace_url: str | None = None) -> None:
        if not callable(authorize):
            raise TypeError('authorize must be a function of the request that answers "none", "view" or "act".')
        self._recurring, self._authorize = recurring, authorize
        self._app = app = Flask(__name__)
        app.config["MAX_CONTENT_LENGTH"] = BODY_LIMIT
        app.jinja_options = {
            "finalize": formats.without_passwords,
            "undefined": StrictUndefined,
            "trim_blocks": True,
            "lstrip_blocks": True,
        }
        app.jinja_env.filters.update(formats.FILTERS)
        app.jinja_env.globals.update(formats.GLOBALS, trace_url=_checked(trace_url))
        app.before_request(self._begin)
        app.after_request(_finish)
        for kind in (HTTPException, ChainNotFound, BackendError):
            app.register_error_handler(kind, _explain)
        shared = Shared()
        Pages(app, recurring, shared)
        Actions(app, recurring, shared)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        return self._app(environ, start_response)

    def _begin(self) -> None:
        g.zone = formats.zone_or_utc(request.cookies.get(_ZONE_COOKIE))
        # Not Flask's proxy, whose meaning would change if `authorize` entered a context of its own Flask app.
        g.visitor = access.admit(Request(request.environ, populate_request=False, shallow=True), self._authorize)
        g.now = datetime.now(UTC)
        g.namespace = self._recurring.store.backend.namespace


def _checked(trace_url: str | None) -> str | None:
    if trace_url is None:
        return None
    trace_url = trace_url.strip()
    if "{trace_id}" not in trace_url or urlsplit(trace_url).scheme not in ("http", "https"):
        raise ValueError(
            "The trace URL must start with http:// or https://, and have {trace_id} in it."
            " Write one like https://jaeger.example.com/trace/{trace_id}."
        )
    return trace_url


def _finish(response: Response) -> Response:
    response.headers.update(access.HEADERS)
    response.headers["Cache-Control"] = "private, no-cache" if request.endpoint == "static" else "no-store"
    return response


def _explain(error: Exception) -> Response:
    if isinstance(error, ChainNotFound):
        return Response(render_template("error.html", title="No such chain", cause=str(error)), 404)
    if not isinstance(error, HTTPException):
        page = render_template("error.html", title="The backend can't be read", cause=error, live=formats.here())
        return Response(page, 503)
    # Someone who may not see the pages may not fetch their styles either.
    template = "error.html" if "visitor" in g else "refusal.html"
    return Response(
        render_template(template, title=error.name, cause=error.description), error.code, error.get_headers()
    )
