"""Where chains and leases are stored. `RedisBackend` and `PostgresBackend` are in the submodules of those names."""

import re
import sys

from dramatiq import Broker
from dramatiq.brokers.stub import StubBroker

from ..errors import DeclarationError
from .base import Backend
from .memory import MemoryBackend

__all__ = ["Backend", "MemoryBackend", "backend_for_broker", "backend_for_url"]


def backend_for_url(url: str, namespace: str | None = None) -> Backend:
    scheme, separator, rest = url.strip().partition("://")
    # SQLAlchemy's URLs name a driver after a plus sign.
    scheme = re.sub(r"^(postgres|postgresql)\+\w+$", r"\1", scheme.lower())
    url = scheme + separator + rest
    if separator and scheme in ("redis", "rediss", "unix"):
        from .redis import RedisBackend

        return RedisBackend(url, namespace=namespace)
    if separator and scheme in ("postgres", "postgresql"):
        from .postgres import PostgresBackend

        return PostgresBackend(url, namespace=namespace)
    if url == "memory://":
        return MemoryBackend()
    found = f"starts with {scheme}://" if separator and re.fullmatch(r"[\w+]+", scheme) else "has no scheme"
    raise DeclarationError(f"The backend URL {found}. Write redis://..., rediss://... or postgresql://....")


def backend_for_broker(broker: Broker, namespace: str | None = None) -> Backend:
    if isinstance(broker, StubBroker):
        return MemoryBackend()
    # Importing that module would need redis-py, and no RedisBroker can exist until it has been imported.
    module = sys.modules.get("dramatiq.brokers.redis")
    if module is not None and isinstance(broker, module.RedisBroker):
        from .redis import RedisBackend

        return RedisBackend(broker.client, namespace=namespace or broker.namespace, durable=True)
    raise DeclarationError(
        f"A {type(broker).__name__} has nowhere to keep leases. Write Recurring(backend='redis://...') or"
        " Recurring(backend='postgresql://...'), or set DRAMATIQ_RECURRING_BACKEND."
    )
