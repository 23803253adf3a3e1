"""The app that supplies `manage.py recurring` and the permission to act in the dashboard. It has no tables."""

from django.apps import AppConfig


class RecurringConfig(AppConfig):  # type: ignore[misc]
    name = "dramatiq_recurring.django"
    label = "dramatiq_recurring"
