"""The middleware, configured from Django's settings."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from .. import middleware
from ..errors import DeclarationError
from ..options import Options, suggest

_PLAIN_PATHS = ("dramatiq_recurring.Recurring", "dramatiq_recurring.middleware.Recurring")


class Recurring(middleware.Recurring):
    """Takes its arguments from the `DRAMATIQ_RECURRING` setting, in capitals, and its zone from `TIME_ZONE`.

    Arguments given to the call come first, and the `DRAMATIQ_RECURRING_*` variables last.
    """

    def __init__(self, **arguments: Any) -> None:
        try:
            super().__init__(**{"timezone": settings.TIME_ZONE or "UTC", **_from_settings(), **arguments})
        except DeclarationError as error:
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING: {error}") from error


def refuse_plain(recurring: middleware.Recurring) -> None:
    """Raise if the settings list the plain middleware by its path, and so say things that it would ignore."""
    if type(recurring) is not middleware.Recurring or not settings.configured:
        return
    if not any(path in _PLAIN_PATHS for path in getattr(settings, "DRAMATIQ_BROKER", {}).get("MIDDLEWARE", ())):
        return
    if getattr(settings, "DRAMATIQ_RECURRING", None):
        ignored = "the DRAMATIQ_RECURRING setting"
    elif recurring.catalog.timezone == "UTC" and settings.TIME_ZONE not in (None, "UTC", "Etc/UTC"):
        ignored = f"TIME_ZONE={settings.TIME_ZONE!r}"
    else:
        return
    raise ImproperlyConfigured(
        f"DRAMATIQ_BROKER lists dramatiq_recurring.Recurring, which would ignore {ignored}."
        " List dramatiq_recurring.django.Recurring instead."
    )


def _from_settings() -> dict[str, Any]:
    given = getattr(settings, "DRAMATIQ_RECURRING", {})
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured(f"DRAMATIQ_RECURRING is a {type(given).__name__}. Write a dict.")
    parameters = inspect.signature(middleware.Recurring).parameters.values()
    names = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD] + list(Options.__annotations__)
    known = [name.upper() for name in names]
    for key, value in given.items():
        if key not in known:
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING has no setting {key!r}.{suggest(key, known)}")
        # Settings are often read from the environment, and the text "false" is true.
        if key in ("ENABLED", "HANDOFF") and isinstance(value, str):
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING[{key!r}] is the text {value!r}. Write True or False.")
    return {key.lower(): value for key, value in given.items()}
