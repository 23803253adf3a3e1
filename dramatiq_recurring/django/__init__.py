"""For `django_dramatiq`: list `dramatiq_recurring.Recurring` as middleware, and this package as an app."""

import io
from importlib import import_module

import dramatiq
from django.core.management import load_command_class
from django.core.management.base import OutputWrapper

from ..middleware import DjangoRecurring as Recurring

__all__ = ["Recurring"]


def load_project() -> dramatiq.Broker:
    """Import the very modules of actors that `rundramatiq` would."""
    worker = load_command_class("django_dramatiq", "rundramatiq")
    worker.stdout = OutputWrapper(io.StringIO())
    for module in worker.discover_tasks_modules():
        # That one would set Django up a second time.
        if module != "django_dramatiq.setup":
            import_module(module)
    return dramatiq.get_broker()
