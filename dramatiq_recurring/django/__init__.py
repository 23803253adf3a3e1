"""For `django_dramatiq`: list `dramatiq_recurring.Recurring` as middleware, and this package as an app."""

from .middleware import Recurring, lists_plain_middleware

__all__ = ["Recurring", "lists_plain_middleware"]
