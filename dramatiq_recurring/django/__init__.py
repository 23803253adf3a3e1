"""For `django_dramatiq`: list `dramatiq_recurring.django.Recurring` as middleware, and this package as an app."""

from .middleware import Recurring

__all__ = ["Recurring"]
