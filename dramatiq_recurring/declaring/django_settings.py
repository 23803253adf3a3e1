"""The middleware's arguments, from Django's settings. Django is imported only once it is known to be in use."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import DeclarationError
from .options import Options, suggest

_PLAIN_PATHS = ("dramatiq_recurring.Recurring", "dramatiq_recurring.middleware.Recurring")


def lists_plain_middleware() -> bool:
    if "django_dramatiq" not in sys.modules:
        return False
    from django.conf import settings

    listed = getattr(settings, "DRAMATIQ_BROKER", {}).get("MIDDLEWARE", ()) if settings.configured else ()
    return any(path in _PLAIN_PATHS for path in listed)


@contextmanager
def arguments(parameters: Iterable[str]) -> Iterator[dict[str, Any]]:
    """Give those of `parameters` and the options that are set, and report a wrong value as Django would."""
    from django.conf import settings
    from django.core.exceptions import ImproperlyConfigured

    given = getattr(settings, "DRAMATIQ_RECURRING", {})
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured(f"DRAMATIQ_RECURRING is a {type(given).__name__}. Write a dict.")
    known = [name.upper() for name in (*parameters, *Options.__annotations__)]
    for key, value in given.items():
        if key not in known:
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING has no setting {key!r}.{suggest(key, known)}")
        # Settings are often read from the environment, and the text "false" is true.
        if key in ("ENABLED", "HANDOFF") and isinstance(value, str):
            raise ImproperlyConfigured(f"DRAMATIQ_RECURRING[{key!r}] is the text {value!r}. Write True or False.")
    try:
        yield {"timezone": settings.TIME_ZONE or "UTC"} | {key.lower(): value for key, value in given.items()}
    except DeclarationError as error:
        raise ImproperlyConfigured(f"DRAMATIQ_RECURRING: {error}") from error
