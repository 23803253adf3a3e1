"""The middleware, configured from Django's settings."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from .. import middleware
from ..backends import Backend
from ..declaring.options import Options, suggest
from ..errors import DeclarationError

_PLAIN_PATHS = ("dramatiq_recurring.Recurring", "dramatiq_recurring.middleware.Recurring")


class Recurring(middleware.Recurring):
    """Takes its arguments from the `DRAMATIQ_RECURRING` setting, in capitals, and its zone from `TIME_ZONE`.

    Arguments given to the call come first, and the `DRAMATIQ_RECURRING_*` variables last.
    """

    def __init__(self, backend: str | Backend | None = None, **arguments: Any) -> None:
        if backend is not None:
            arguments["backend"] = backend
        try:
            super().__init__(**{"timezone": settings.TIME_ZONE or "UTC", **_from_settings(), **arguments})
        except DeclarationError as error:
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING: {error}") from error


def lists_plain_middleware() -> bool:
    listed = getattr(settings, "DRAMATIQ_BROKER", {}).get("MIDDLEWARE", ()) if settings.configured else ()
    return any(path in _PLAIN_PATHS for path in listed)


def _from_settings() -> dict[str, Any]:
    given = getattr(settings, "DRAMATIQ_RECURRING", {})
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured(f"DRAMATIQ_RECURRING is a {type(given).__name__}. Write a dict.")
    parameters = inspect.signature(middleware.Recurring.__init__).parameters.values()
    names = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "self"] + list(
        Options.__annotations__
    )
    known = [name.upper() for name in names]
    for key, value in given.items():
        if key not in known:
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING has no setting {key!r}.{suggest(key, known)}")
        # Settings are often read from the environment, and the text "false" is true.
        if key in ("ENABLED", "HANDOFF") and isinstance(value, str):
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING[{key!r}] is the text {value!r}. Write True or False.")
    return {key.lower(): value for key, value in given.items()}
