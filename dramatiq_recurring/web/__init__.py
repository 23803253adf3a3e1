"""The dashboard: one WSGI app over `Control`. It needs the web extra."""

from ..backends.base import missing_extra

try:
    import flask  # noqa: F401
    import waitress  # noqa: F401
except ImportError as error:
    raise missing_extra("web") from error

from .access import Access
from .dashboard import Dashboard

__all__ = ["Access", "Dashboard"]
