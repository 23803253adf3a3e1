"""The dashboard in a Django project: `path("recurring/", include("dramatiq_recurring.django.urls"))`."""

from contextlib import suppress
from functools import cache
from io import BytesIO
from typing import Any

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.urls import re_path
from django.views.decorators.csrf import csrf_exempt

from ..middleware import get_recurring
from ..web import Access, Dashboard
from . import load_project

PERMISSION = "dramatiq_recurring.act"


def _authorize(request: Any) -> tuple[Access, str]:
    user = request.environ["django.user"]
    if not (user.is_active and user.is_staff):
        return Access.NONE, ""
    return Access.ACT if user.has_perm(PERMISSION) else Access.VIEW, user.get_username()


@cache
def _dashboard() -> Dashboard:
    # The actors tell which chains are missing. A web server may lack what they import, and then does without them.
    with suppress(ImportError):
        load_project()
    trace_url = getattr(settings, "DRAMATIQ_RECURRING_TRACE_URL", None)
    return Dashboard(get_recurring(), authorize=_authorize, trace_url=trace_url)


def _view(request: HttpRequest, rest: str) -> HttpResponse:
    if not request.user.is_authenticated:
        return redirect_to_login(request.get_full_path())
    # Built by hand, since under ASGI there is no WSGI environment to pass on.
    environ = request.META | {
        "SCRIPT_NAME": _as_wsgi(request.path.removesuffix(rest).rstrip("/")),
        "PATH_INFO": _as_wsgi("/" + rest),
        "HTTP_HOST": request.get_host(),
        "wsgi.url_scheme": request.scheme,
        "wsgi.input": BytesIO(request.body),
        "django.user": request.user,
    }
    # Imported after `..web`, whose error names the extra that supplies it.
    from werkzeug.wrappers import Response

    answer = Response.from_app(_dashboard(), environ, buffered=True)
    return HttpResponse(answer.get_data(), status=answer.status_code, headers=dict(answer.headers))


def _as_wsgi(text: str) -> str:
    return text.encode().decode("latin-1")


app_name = "dramatiq_recurring"
# The dashboard refuses cross-site requests itself, and its forms carry no token of Django's.
urlpatterns = [
    re_path(r"^$", csrf_exempt(_view), {"rest": ""}, name="dashboard"),
    re_path(r"^(?P<rest>.+)$", csrf_exempt(_view)),
]
