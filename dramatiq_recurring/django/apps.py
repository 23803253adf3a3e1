"""The app that supplies `manage.py recurring`. It has no models."""

import dramatiq.broker
from django.apps import AppConfig

from ..middleware import Recurring
from .middleware import refuse_plain


class RecurringConfig(AppConfig):  # type: ignore[misc]
    name = "dramatiq_recurring.django"
    label = "dramatiq_recurring"

    def ready(self) -> None:
        # Not `get_broker()`, which would make a broker if there were none.
        broker = dramatiq.broker.global_broker
        for middleware in broker.middleware if broker else ():
            if isinstance(middleware, Recurring):
                refuse_plain(middleware)
