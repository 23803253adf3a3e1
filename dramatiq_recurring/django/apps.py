"""The app that supplies `manage.py recurring`. It has no models."""

from django.apps import AppConfig


class RecurringConfig(AppConfig):  # type: ignore[misc]
    name = "dramatiq_recurring.django"
    label = "dramatiq_recurring"
