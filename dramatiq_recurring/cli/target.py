"""Finds the chains that a command is about: through an app, or straight from a backend's URL."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import cached_property, partial
from importlib import import_module
from zoneinfo import ZoneInfo

from dramatiq import Broker

from ..backends import backend_for_url
from ..backends.clock import Clock
from ..backends.store import Store
from ..declaring import environment
from ..middleware import Recurring, get_recurring
from ..operations.control import Control
from ..schedules import parse_zone
from .output import one_line


class Target:
    """Imports and connects only when asked, since some commands need neither."""

    def __init__(self, load: Callable[[], Broker] | None = None, url: str = "", namespace: str = "") -> None:
        self._load, self._url, self._namespace = load, url, namespace
        self._store: Store | None = None

    @cached_property
    def app(self) -> Recurring | None:
        if self._load is None:
            return None
        try:
            # What the app prints would spoil our output for whatever reads it.
            with redirect_stdout(sys.stderr):
                broker = self._load()
        except (Exception, SystemExit) as error:
            raise ValueError(f"The app can't be imported: {one_line(error)}") from error
        return get_recurring(broker)

    @cached_property
    def control(self) -> Control:
        if self.app is not None:
            return self.app
        if not self._url:
            raise ValueError(
                "Say where the chains are, with --app MODULE, --backend URL or DRAMATIQ_RECURRING_BACKEND."
            )
        self._store = Store(backend_for_url(self._url, self._namespace), Clock())
        return Control(self._store)

    def zone(self, given: str | None, chain: str | None = None) -> ZoneInfo:
        """Where times are read and shown: in the zone given, or else the chain's own, the app's or UTC."""
        if not given and chain is not None:
            given = self.control.detail(chain).zone
        return parse_zone(given or (self.app.timezone if self.app else "UTC"))

    def no_chains(self) -> str:
        namespace = self.control.store.backend.namespace
        return f"The backend has no chains in the namespace {namespace!r}. Has a worker started with these settings?"

    def close(self) -> None:
        if self._store is not None:
            self._store.backend.close()


def from_options(options: Namespace) -> Target:
    if options.app is None:
        if options.modules:
            raise ValueError("--import adds a module to an app. Give --app too.")
        return Target(None, _setting(options.backend, "BACKEND"), _setting(options.namespace, "NAMESPACE"))
    if options.backend is not None or options.namespace is not None:
        raise ValueError("An app has its own backend and namespace. Give --app, or --backend and --namespace.")
    return Target(partial(_import_app, options.app, options.modules))


def _setting(given: str | None, name: str) -> str:
    return (environment.setting(name) or "") if given is None else given


def _import_app(app: str, modules: Sequence[str]) -> Broker:
    from ..worker.adapter.apps import import_broker

    sys.path.insert(0, os.getcwd())
    broker = import_broker(app)
    for module in modules:
        import_module(module)
    return broker
