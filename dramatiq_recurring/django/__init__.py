"""For `django_dramatiq`: list `dramatiq_recurring.Recurring` as middleware, and this package as an app."""

from ..middleware import DjangoRecurring as Recurring

__all__ = ["Recurring"]
